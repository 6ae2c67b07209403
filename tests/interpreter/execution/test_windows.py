import re
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import io_callback

import sparselap
from benchmarks import models
from benchmarks.workloads import CASES
from sparselap import compat
from sparselap.interpreter.execution.primitive import Schedule
from tests.oracle import (
    WHOLE,
    assert_agrees,
    assert_close,
    dot_flops,
    equations,
    normal,
    reference,
    traced,
)

X, W = normal(5, 3), normal(3, 3)


def mixing(x, w=W):
    h = jnp.tanh(x @ w)
    return jnp.sin(jax.nn.softmax(h @ h.T) @ h * h)


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("size", [1, pytest.param(4, marks=pytest.mark.core), 5, 14, 15, 99])
def test_any_size(size):
    assert_agrees(mixing, X, thresholds=["auto"], chunk_size=size)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("-14")])
def test_workloads(name):
    fn, params, walkers = CASES[name].small()
    assert_agrees(partial(fn, params), walkers[0], thresholds=["auto"], chunk_size=4)


@sparselap.custom_laplacian
def cube(a):
    return a**3


@cube.deflaplacian
def _(a):
    x, jacobian, laplacian = a.x, a.jacobian.dense_array, a.laplacian
    return sparselap.Triple(
        x**3, 3 * x**2 * jacobian, 3 * x**2 * laplacian + 6 * x * (jacobian**2).sum(0)
    )


AROUND = {
    "scan": lambda x: lax.scan(lambda h, _: (mixing(h), h.sum()), x, length=3),
    "rows of a scan": lambda x: lax.scan(
        lambda h, r: (jnp.sin(h * r), h), x[0], jnp.tile(x, 4)[:, :3]
    ),
    "wide rows of a scan": lambda x: lax.scan(
        lambda h, r: (jnp.sin(h * r), h),
        1.0,
        jnp.sin(x.ravel() + sum(jnp.roll(x.ravel(), k) for k in range(9))),
    ),
    "while": lambda x: lax.while_loop(
        lambda s: s[1] < 2, lambda s: (mixing(s[0]), s[1] + 1), (x, 0)
    ),
    "cond": lambda x: mixing(lax.cond(x[0, 0] > 0, mixing, jnp.cos, mixing(x))),
    "checkpoint": lambda x: mixing(jax.checkpoint(mixing)(x)),
    "custom rule": lambda x: mixing(cube(mixing(jax.vmap(cube)(jnp.sin(x))))),
    "generic rule": lambda x: jnp.cumprod(mixing(jnp.cumprod(x, 1)), 0),
    "nested": lambda x: sparselap.laplacian(mixing, chunk_size=7)(x),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.slow
def test_around(name):
    assert_agrees(AROUND[name], X, thresholds=[1.0, 0], chunk_size=4)


def test_all_transforms_triples_weights_and_aux():
    def results(**options):
        def log_psi(x):
            return mixing(x).sum() * (1 + 1j), {"largest": x.argmax()}

        seeded = sparselap.Triple(X, normal(7, 5, 3), normal(5, 3, seed=1))
        return jax.jit(
            lambda: (
                sparselap.kinetic_energy(log_psi, X**2, has_aux=True, **options)(X),
                sparselap.value_grad_and_laplacian(log_psi, has_aux=True, **options)(X),
                sparselap.forward_laplacian(mixing, **options)(seeded),
            )
        )()

    jax.tree.map(assert_close, results(chunk_size=2), results())


@pytest.mark.core
def test_under_vmap_and_grad():
    def gradient(**options):
        each = jax.vmap(sparselap.laplacian(mixing, argnums=0, **options), (0, None))
        return jax.jit(jax.grad(lambda x, w: (each(x, w) ** 2).sum(), (0, 1)))(normal(2, 5, 3), W)

    jax.tree.map(assert_close, gradient(chunk_size=4), gradient())


@pytest.mark.slow
def test_with_sharded_walkers():
    script = """
import jax, numpy as np, sparselap
jax.config.update("jax_num_cpu_devices", 2)
from tests.interpreter.execution.test_windows import mixing, normal
each = jax.vmap(sparselap.laplacian(mixing, chunk_size=4))
mesh, spec, x = jax.sharding.Mesh(jax.devices(), "w"), jax.P("w"), normal(4, 5, 3)
sharded = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec))
np.testing.assert_allclose(sharded(x), jax.jit(each)(x), atol=1e-4)
spread = jax.device_put(x, jax.NamedSharding(jax.make_mesh((2,), ("w",)), spec))
np.testing.assert_allclose(jax.jit(each)(spread), jax.jit(each)(x), atol=1e-4)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode
        == 0
    )


def test_a_callback_runs_once():
    calls = []

    def step(h, _):
        jax.debug.callback(calls.append, h)
        return mixing(h), None

    def f(x):
        return step(lax.scan(step, mixing(x), length=2)[0], None)[0]

    got = jax.jit(sparselap.laplacian(f, chunk_size=4))(X)
    jax.effects_barrier()
    assert len(calls) == 3
    assert_close(got, reference(f, X)[0][2])


def test_a_callback_whose_result_would_change_between_windows_is_refused():
    def step(h, _):
        return h * io_callback(np.random.rand, jax.ShapeDtypeStruct((), float)), None

    with pytest.raises(NotImplementedError, match=r"test_windows.py:\d+.*io_callback.*chunk_size"):
        sparselap.laplacian(lambda x: lax.scan(step, mixing(x), length=2)[0], chunk_size=4)(X)


def with_rule(body, look=lambda out: None):
    def rule(a):
        out = sparselap.forward_laplacian(body)(a)
        look(out)
        return out

    marked = sparselap.custom_laplacian(body)
    marked.deflaplacian(rule)
    return marked


def test_a_callback_after_a_rule_with_a_loop_runs_once():
    calls, g = [], with_rule(lambda x: lax.scan(lambda h, _: (mixing(h), None), x, length=2)[0])

    def f(x):
        jax.debug.callback(calls.append, h := g(mixing(x)))
        return jnp.sin(h)

    got = jax.jit(sparselap.laplacian(f, chunk_size=4))(X)
    jax.effects_barrier()
    assert len(calls) == 1
    assert_close(got, reference(f, X)[0][2])


def test_an_effect_on_a_window_of_derivatives_is_refused():
    g = with_rule(jnp.sin, lambda out: jax.debug.print("{}", out.laplacian))
    with pytest.raises(NotImplementedError, match=r"test_windows.py:\d+.*side effect.*chunk_size"):
        sparselap.laplacian(lambda x: g(mixing(x)), chunk_size=4)(X)


@pytest.mark.core
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_many_windows_add_up_in_half_precision(dtype):
    def f(x):
        return ((jnp.sin(x) @ jnp.ones((1024, 4), dtype)) ** 2).sum()

    assert jax.jit(sparselap.laplacian(f, chunk_size=np.uint8(2)))(jnp.zeros(1024, dtype)) == 8192


@pytest.mark.core
def test_only_jacobians_are_multiplied_in_the_loop():
    fn, params, walkers = models.pinn(12, 1, hidden=(40, 40, 40))
    f = partial(fn, params)
    (loop,) = (e for e in traced(f, walkers[0], chunk_size=3).eqns if e.primitive.name == "scan")
    dots = [e for e in equations(loop.params["jaxpr"]) if e.primitive.name == "dot_general"]
    assert dots and all(3 in e.outvars[0].aval.shape for e in dots)
    assert dot_flops(f, walkers[0], chunk_size=3) < 0.4 * dot_flops(f, walkers[0])


@pytest.mark.core
@pytest.mark.parametrize("model", [models.lapnet, models.ferminet])
def test_no_array_holds_all_directions_of_a_layer(model):
    n, width = 40, 32
    fn, params, walkers = model(n, 1, width=width, layers=2, dets=1)
    jaxpr = traced(partial(fn, params), walkers[0], chunk_size=3)
    shapes = {v.aval.shape for eqn in equations(jaxpr) for v in eqn.outvars}
    assert max(map(np.prod, shapes)) <= 3 * n * n * 32  # The pair stream's sparse terms.
    assert not [shape for shape in shapes if 3 * n in shape and np.prod(shape) > 3 * n * n * 4]


@pytest.mark.slow
@pytest.mark.parametrize(("differentiated", "saving"), [(False, 5), (True, 5)])
def test_memory(differentiated, saving):
    fn, params, walkers = models.psiformer(60, 1, width=128, layers=2, dets=8)

    def need(size):
        energy = sparselap.kinetic_energy(fn, argnums=1, chunk_size=size)
        return temporary_bytes(jax.grad(energy) if differentiated else energy, params, walkers[0])

    assert saving * need(6) < need(WHOLE)


@pytest.mark.parametrize("size", [0, -1, 2.0, "auto", True])
def test_bad_size(size):
    with pytest.raises(ValueError, match=r"test_windows.py:\d+: chunk_size"):
        sparselap.laplacian(mixing, chunk_size=size)


def exported(fn, *args, platform):
    return export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


def wide(x):
    return jnp.sin(jnp.tanh(mixing(x) @ normal(3, 400)) @ normal(400, 50) / 20).sum()


on_a_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu" or compat.scan_is_unsound(), reason="they are no default here"
)


@on_a_cpu
def test_by_default_a_cpu_alone_takes_large_jacobians_in_windows():
    x, default = normal(40, 3), sparselap.value_grad_and_laplacian(wide)
    whole = sparselap.value_grad_and_laplacian(wide, chunk_size=WHOLE)
    jax.tree.map(assert_close, jax.jit(default)(x), jax.jit(whole)(x))
    assert "stablehlo.while" in exported(default, x, platform="cpu")
    assert "stablehlo.while" not in exported(default, x, platform="cuda")
    assert "stablehlo.while" in exported(sparselap.laplacian(wide, 6), x, platform="cpu")
    full = sparselap.second_order(wide, a=normal(120, 120))
    assert "stablehlo.while" not in exported(full, x, platform="cpu")

    def slope(transform):
        return jax.jit(jax.grad(lambda xs: jax.vmap(transform)(xs)[2].sum()))(x[None])

    assert_close(slope(default), slope(whole))


def deep(w, x):
    h = mixing(x) @ w
    for seed in range(4):
        h = jnp.tanh(h @ normal(400, 400, seed=seed) / 20)
    return h.sum()


@on_a_cpu
@pytest.mark.core
def test_default_windows_hold_no_tracer():
    each = jax.vmap(sparselap.laplacian(deep, argnums=1), (None, 0))
    with jax.checking_leaks():
        program = jax.jit(each).trace(normal(3, 400), normal(1, 40, 3))
    assert "stablehlo.while" in program.lower().as_text()


OUTSIDE = {
    "plain": lambda f: f,
    "vmap": lambda f: lambda w, x: jax.vmap(jax.jit(f), (0, None))(jnp.stack([w, -2 * w]), x),
    "grad": jax.grad,
    "laplacian": lambda f: lambda w, x: sparselap.laplacian(lambda c: f(c * w, x))(1.0),
}


@on_a_cpu
@pytest.mark.parametrize("name", OUTSIDE)
@pytest.mark.slow
def test_the_program_for_other_platforms_gives_the_same(monkeypatch, name):
    w, x = normal(3, 400) / 2, normal(40, 3)
    want = jax.jit(OUTSIDE[name](sparselap.laplacian(deep, argnums=1, chunk_size=WHOLE)))(w, x)
    choose = Schedule.graph
    monkeypatch.setattr(Schedule, "graph", lambda s, body, _, *rest: choose(s, body, False, *rest))
    program = jax.jit(OUTSIDE[name](sparselap.laplacian(deep, argnums=1)))
    assert_close(program(w, x), want)
    assert name != "plain" or "stablehlo.while" not in program.lower(w, x).as_text()


@on_a_cpu
@pytest.mark.parametrize(
    ("outer", "inner", "loops"), [(1, 1, False), (2, 1, False), (1, 9, True), (3, 3, True)]
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad], ids=["plain", "grad"])
@pytest.mark.slow
def test_by_default_the_batch_counts(outer, inner, loops, wrap):
    each = jax.vmap(jax.vmap(sparselap.laplacian(wide)))
    mapped = wrap(lambda xs: each(xs).sum())
    assert (
        "stablehlo.while" in exported(mapped, normal(outer, inner, 12, 3), platform="cpu")
    ) == loops


def test_by_default_symbolic_shapes_get_one_window():
    laplacian = sparselap.laplacian(lambda x, z: jnp.sin(z * (x**2).sum()).sum(), argnums=0)
    x, rows = normal(50), jax.ShapeDtypeStruct(export.symbolic_shape("b"), float)
    assert_close(export.export(jax.jit(laplacian))(x, rows).call(x, x), laplacian(x, x))


def test_by_default_sparse_programs_get_no_loop():
    jaxpr = traced(lambda x: jnp.tanh(x @ normal(3, 50)), normal(400, 3), chunk_size=None)
    assert not {"scan", "cond"} & {eqn.primitive.name for eqn in equations(jaxpr)}


@on_a_cpu
def test_training_a_small_model_repeats_no_product():
    fn, params, walkers = models.pinn(50, 256)

    def dots(**options):
        each = jax.vmap(sparselap.laplacian(fn, argnums=1, **options), (None, 0))
        gradient = jax.grad(lambda p: each(p, walkers.astype(np.float32)).sum())
        program = jax.jit(gradient).lower(jax.tree.map(np.float32, params)).as_text()
        return Counter(re.findall(r"stablehlo\.(\w+)", program))

    default, repeating = dots(), dots(chunk_size=12)
    assert default["while"] and default["dot_general"] < repeating["dot_general"]
    assert default["optimization_barrier"] >= 3  # One for each wide layer's cotangent.
