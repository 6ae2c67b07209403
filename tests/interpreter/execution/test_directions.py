"""Directions across devices: `axis_name`."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks import models
from sparselap import forward_laplacian, kinetic_energy, laplacian
from tests.cases import CASES
from tests.interpreter.execution.meshes import (
    WALKERS,
    W,
    attention,
    batches_psum,
    collectives,
    mesh,
    with_everything,
)
from tests.oracle import assert_close, equations, normal, reference


def everywhere(fn, devices=4, **options):
    return jax.shard_map(fn, mesh=mesh(d=devices), in_specs=P(), out_specs=P(), **options)


def small(w, r):
    return jnp.sin(attention(jnp.tanh(r @ w))).sum()


@cache
def expected(fn, walker=0):
    return reference(partial(fn, W), WALKERS[walker])[0]


def assert_triple(got, want):
    for a, b in zip(jax.tree.leaves(got), want, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("chunk_size", [None, pytest.param(3, marks=pytest.mark.core)])
def test_each_device_gets_the_whole_result(chunk_size):
    one = forward_laplacian(with_everything, argnums=1, axis_name="d", chunk_size=chunk_size)
    got = jax.jit(everywhere(one))(W, WALKERS[0])
    for device in range(4):
        own = jax.tree.map(lambda y, i=device: y.addressable_shards[i].data, got)
        assert_triple(own, expected(with_everything))


@pytest.mark.parametrize(
    "name",
    """control/scan_pattern_grows control/while_data_dependent control/custom_vjp linalg/solve
    complex/slogdet_with_sign indexing/top_k shapes/scalar_input shapes/pytree_in_out
    shapes/integer_and_bool_outputs shapes/constant_output shapes/zero_size_slice""".split(),
)
def test_any_function_that_runs_on_one_device(name):
    fn, args = CASES[name]
    got = jax.jit(everywhere(forward_laplacian(fn, axis_name="d"), 3))(*args)
    jax.tree.map(assert_close, got, jax.jit(forward_laplacian(fn))(*args))


@pytest.mark.parametrize(
    "mapped",
    [
        pytest.param(everywhere, marks=pytest.mark.core),
        partial(everywhere, check_vma=False),
        lambda g: lambda *a: jax.vmap(lambda _: g(*a), axis_name="d")(jnp.zeros(4))[2],
    ],
    ids=["typed", "untyped", "vmap"],
)
@pytest.mark.slow
def test_gradients_inside_and_outside(mapped):
    def loss(w, **options):
        out = forward_laplacian(small, argnums=1, **options)(w, WALKERS[0])
        return out.x * out.laplacian + (out.jacobian.dense_array**3).sum()

    want, shared = jax.jit(jax.grad(loss))(W), partial(loss, axis_name="d")
    assert_close(jax.jit(mapped(jax.grad(shared)))(W), want)
    assert_close(jax.jit(jax.grad(mapped(shared)))(W), want)


def test_gradient_inside_pmap():
    def gradient(**options):
        return jax.grad(laplacian(small, argnums=1, **options))

    mapped = jax.pmap(gradient(axis_name="d"), "d", in_axes=(0, None))
    assert_close(mapped(np.stack([W] * 4), WALKERS[0]), [jax.jit(gradient())(W, WALKERS[0])] * 4)


def test_outside_jit():
    assert_triple(
        everywhere(forward_laplacian(small, argnums=1, axis_name="d"))(W, WALKERS[0]),
        expected(small),
    )


@batches_psum
def test_with_sharded_walkers():
    one = laplacian(small, argnums=1, axis_name="d", chunk_size=3)
    specs = {"in_specs": (P(), P("w")), "out_specs": P("w")}
    sharded = jax.shard_map(jax.vmap(one, (None, 0)), mesh=mesh(w=2, d=2), **specs)
    assert_close(jax.jit(sharded)(W, WALKERS[:4]), [expected(small, i)[2] for i in range(4)])


@batches_psum
def test_over_two_axes_and_nested_on_one_each():
    both = partial(jax.shard_map, mesh=mesh(a=2, b=2), in_specs=P(), out_specs=P())
    got = jax.jit(both(forward_laplacian(small, argnums=1, axis_name=("a", "b"))))(W, WALKERS[0])
    assert_triple(got, expected(small))
    nested = laplacian(laplacian(lambda r: (r @ r) ** 2, axis_name="a"), axis_name="b")
    assert_close(jax.jit(both(nested))(normal(3)), 120.0)


@pytest.mark.slow
def test_four_devices_need_a_third_of_the_memory_and_exchange_only_results():
    fn, params, (x,) = models.psiformer(60, 1, width=128, layers=2, dets=8)
    alone = jax.jit(forward_laplacian(fn, argnums=1, chunk_size=x.size)).lower(params, x).compile()
    traced = jax.jit(everywhere(forward_laplacian(fn, argnums=1, axis_name="d"))).trace(params, x)
    shared = traced.lower().compile()
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (alone, shared)]
    assert sizes[0] >= 3 * sizes[1] and collectives(shared)
    used = list(equations(traced.jaxpr))
    assert max(e.outvars[0].aval.size for e in used if "psum" in e.primitive.name) == x.size
    assert not [e for e in used if e.primitive.name in ("scan", "while")]


@pytest.mark.core
@pytest.mark.parametrize(
    ("fn", "spec", "message"),
    [
        (laplacian(laplacian(jnp.prod, axis_name="d"), axis_name="d"), P(), "own mesh axis"),
        (laplacian(lambda x: x * lax.axis_index("d"), axis_name="d"), P(), "own mesh axis"),
        (laplacian(jnp.prod, axis_name="d"), P("d"), "differs between the devices along 'd'"),
        (laplacian(jnp.prod, axis_name="e"), P(), "not the name of an enclosing axis"),
    ],
)
def test_refusals(fn, spec, message):
    with pytest.raises(ValueError, match=rf"test_directions.py:\d+.*{message}"):
        jax.eval_shape(jax.shard_map(fn, mesh=mesh(d=4), in_specs=spec, out_specs=P()), normal(8))


@pytest.mark.core
def test_pmap_gives_nan_for_arguments_that_differ_between_the_devices():
    mapped = jax.pmap(kinetic_energy(small, argnums=1, axis_name="d"), "d")
    ws, rs = np.stack([W] * 4), np.stack([WALKERS[0]] * 4)
    _, gradient, curvature = expected(small)
    assert_close(mapped(ws, rs), [-(curvature + gradient @ gradient) / 2] * 4)
    assert np.isnan([mapped(ws, WALKERS[:4]), mapped(ws + normal(4, 3, 4), rs)]).all()
    noisy = laplacian(lambda x, k: jnp.sin(x * jax.random.normal(k)), argnums=0, axis_name="d")
    keys = jax.vmap(jax.random.key)(10**6 + np.array([[0, 0, 0, 0], [0, 0, 0, 1]]).ravel())
    same, different = map(jax.pmap(partial(noisy, 1.0), "d"), keys.reshape(2, 4))
    assert np.isfinite(same).all() and np.isnan(different).all()
    tiny = jax.pmap(lambda m, x: kinetic_energy(jnp.prod, m, axis_name="d")(1e-6 * x), "d")
    assert np.isnan(
        [tiny(np.ones(4), normal(4, 2)), tiny(np.arange(1.0, 5), np.ones((4, 2)))]
    ).all()
