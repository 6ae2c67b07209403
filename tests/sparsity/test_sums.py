"""The sums and barriers that keep a CPU's loops short."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sparselap
from sparselap import compat
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.sums import fused_sum
from tests.interpreter.execution.meshes import mesh
from tests.oracle import assert_close, equations, normal

pytestmark = pytest.mark.core
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's loops")


def has_a_loop(text):
    """Only the reduction that XLA fuses has a subtraction."""
    return "stablehlo.subtract" in text


@on_a_cpu
@pytest.mark.parametrize(
    ("shape", "axis", "fused"),
    [
        ((21, 7, 256), 0, True),
        ((21, 7, 256), 2, True),
        ((3, 126, 100), 1, True),
        ((37, 900), 0, False),
        ((3000, 12), 1, False),
        ((21, 8), 0, False),
    ],
)
def test_a_large_sum_is_one_loop(shape, axis, fused):
    x, fn = normal(*shape), jax.jit(lambda x: fused_sum(x * x, axis))
    assert has_a_loop(fn.lower(x).as_text()) == fused
    assert_close(fn(x), (x * x).sum(axis))


@pytest.mark.parametrize("axis", range(3))
def test_a_sum_under_transforms(axis):
    def transformed(total):
        batched = jax.vmap(lambda x: total(jnp.sin(x), 1), axis)
        return jax.jit(jax.value_and_grad(lambda x: jnp.cos(batched(x)).sum()))(normal(3, 4, 5))

    jax.tree.map(assert_close, transformed(fused_sum), transformed(jnp.sum))


@on_a_cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_devices_share_a_plain_sum(kind):
    x = jax.device_put(normal(16, 4096), NamedSharding(mesh(kind, b=4), P("b")))
    fn = jax.jit(lambda x: fused_sum(cpu_barrier(x), 0))
    assert_close(fn(x), np.asarray(x).sum(0))
    assert not has_a_loop(export.export(fn)(np.asarray(x)).mlir_module())


@on_a_cpu
@pytest.mark.parametrize("shape", [(4096,), (64, 64)])
def test_a_barrier_holds_on_every_release(shape):
    x = np.where(normal(*shape) > 1, -0.0, normal(*shape))
    compiled = jax.jit(lambda x: -cpu_barrier(-x)).lower(x).compile()
    assert np.asarray(compiled(x)).tobytes() == x.tobytes()
    assert len(re.findall(r" negate\(", compiled.as_text())) == 2 or compat.HONOURS_BARRIERS


@on_a_cpu
@pytest.mark.parametrize(
    ("last", "loops"), [(lambda h: jnp.linalg.slogdet(h)[1], 1), (lambda h: jnp.sin(h).sum(), 0)]
)
def test_only_a_product_with_a_transpose_is_summed_in_a_loop(last, loops):
    def f(x):
        return last(jnp.tanh(x @ normal(24, 40 * 40) / 5).reshape(40, 40))

    text = jax.jit(sparselap.laplacian(f)).lower(normal(24)).as_text()
    assert len(re.findall(r"reducer\(.*\n.*negate.*\n.*subtract", text)) == loops
    assert_close(jax.jit(sparselap.laplacian(f))(normal(24)), jnp.trace(jax.hessian(f)(normal(24))))


def test_a_window_that_takes_in_sparse_rows_is_stored():
    def f(x):
        dense = jnp.tanh(x.ravel() @ normal(36, 12 * 5)).reshape(12, 5)
        return jnp.sin(dense + jnp.tanh(x @ normal(3, 5))).sum()

    jaxpr = jax.make_jaxpr(sparselap.laplacian(f, chunk_size=18))(normal(12, 3))
    stored = [
        e.outvars[0].aval.shape for e in equations(jaxpr) if e.primitive.name == "cpu_barrier"
    ]
    assert (18, 12, 5) in stored
