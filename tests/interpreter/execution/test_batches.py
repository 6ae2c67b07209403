"""A plain `vmap`, which runs in blocks of walkers that are chosen when the program is lowered."""

import re
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sparselap
from benchmarks.workloads import CASES
from sparselap import compat
from sparselap.frontend.call import RULES
from sparselap.interpreter.execution import batches, primitive
from tests.interpreter.execution.meshes import collectives, mesh, set_mesh
from tests.oracle import WHOLE, assert_close, equations, normal

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or compat.scan_is_unsound(), reason="these are a CPU's loops"
)
W, XS = normal(3, 8), normal(23, 5, 3)


def model(w, x):
    h = jnp.tanh(x @ (w * jnp.cos(w)))
    return jnp.sin(jnp.tanh(h @ h.T) @ h).sum()


def energy(f=model, **options):
    return sparselap.value_grad_and_laplacian(f, argnums=1, **options)


def over_walkers(fn):
    return jax.vmap(fn, (None, 0))


def loops(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("stablehlo.while")


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def assert_same(around, *args, f=model, jit=jax.jit):
    """`around` gives the same for the default transform as for one without any loop."""
    got, want = (jit(around(energy(f, chunk_size=size)))(*args) for size in (None, WHOLE))
    jax.tree.map(assert_close, got, want)


@pytest.fixture
def blocks(monkeypatch):
    """Return the function that sets the walkers in a block. They are 4 until it is called."""

    def of(size):
        monkeypatch.setattr(batches.Target, "block_size", lambda *_: size)

    of(4)
    return of


@pytest.mark.core
@pytest.mark.parametrize(("count", "size"), [(0, 4), (1, 1), (4, 4), (5, 1), (8, 4), (23, 4)])
def test_any_batch_size(blocks, count, size):
    blocks(size)
    assert loops(over_walkers(energy()), W, XS[:count]) == (count > size)
    assert_same(over_walkers, W, XS[:count])


def total(fn):
    return lambda w, xs: sum((y**2).sum() for y in over_walkers(fn)(w, xs))


AROUND = {
    "vmap of jit": lambda fn: over_walkers(jax.jit(fn)),
    "last axis": lambda fn: lambda w, xs: jax.vmap(fn, (None, 2), -1)(w, xs.transpose(1, 2, 0)),
    "parameters alone": lambda fn: lambda w, xs: jax.vmap(fn, (0, None))(w * xs[:, :1, :1], xs[0]),
    "nested": lambda fn: (
        lambda w, xs: over_walkers(over_walkers(fn))(w, xs[:22].reshape(11, 2, 5, 3))
    ),
    "two loops": lambda fn: (
        lambda w, xs: jax.vmap(jax.jit(over_walkers(fn)), (0, None))(jnp.stack([w, -w, w / 2]), xs)
    ),
    "grad": lambda fn: jax.grad(total(fn), (0, 1)),
    "grad of jit": lambda fn: jax.grad(jax.jit(total(jax.jit(fn)))),
    "checkpoint": lambda fn: jax.grad(jax.checkpoint(total(fn))),
    "jvp": lambda fn: lambda w, xs: jax.jvp(over_walkers(fn), (w, xs), (w**2, jnp.cos(xs))),
    "second derivative": lambda fn: lambda w, xs: jax.hessian(lambda c: total(fn)(c * w, xs))(1.0),
    "batched_vmap": lambda fn: sparselap.batched_vmap(fn, 9, (None, 0)),
    "outer transform": lambda fn: over_walkers(
        lambda w, x: sparselap.laplacian(lambda c: total(fn)(w, c * jnp.stack([x, -x / 2])))(
            x[0, 0]
        )
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.core] * (x in ("grad", "two loops"))) for x in AROUND],
)
def test_other_transforms_keep_the_blocks(blocks, name):
    assert loops(AROUND[name](energy()), W, XS)
    assert_same(AROUND[name], W, XS)


def slope(fn):
    return jax.value_and_grad(lambda w, x: fn(w, x)[2] ** 2, (0, 1))


INSIDE = {
    "grad": slope,
    "jvp": lambda fn: lambda w, x: jax.jvp(fn, (w, x), (w**2, jnp.cos(x))),
    "jit and checkpoint": lambda fn: jax.jit(slope(jax.checkpoint(jax.jit(fn)))),
    "hessian": lambda fn: lambda w, x: jax.hessian(lambda c: fn(c * w, x)[2])(1.0),
    "jacrev": lambda fn: jax.jacrev(lambda w, x: fn(w, x)[1]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.core] * (x == "grad")) for x in INSIDE]
)
def test_a_derivative_for_each_walker_gets_blocks(blocks, name):
    # A Hessian differentiates a `vmap` of its own, which has to choose its blocks at once.
    assert loops(over_walkers(INSIDE[name](energy())), W, XS) or name == "hessian"
    assert_same(lambda fn: over_walkers(INSIDE[name](fn)), W, XS)


def test_gradients_for_each_walker_take_little_memory():
    batch = jax.ShapeDtypeStruct((20_011, 12, 3), float)
    assert temporary_bytes(over_walkers(slope(energy())), normal(3, 64), batch) < 100e6


@pytest.mark.core
@pytest.mark.parametrize(
    "mapper", [over_walkers, lambda f: sparselap.batched_vmap(f, 4, (None, 0))]
)
def test_the_last_walkers_infinite_gradient_stays_infinite(blocks, mapper):
    def each(c, walker):
        return energy(lambda c, x: model(W, x) + jnp.sqrt(c + walker[1]))(c, walker[0])[0]

    gaps = np.arange(len(XS) - 1, -1, -1.0)
    assert jax.jit(jax.grad(lambda c: mapper(each)(c, (XS, gaps)).sum()))(0.0) == np.inf


@pytest.mark.core
def test_batched_vmap_overrides_the_blocks(blocks):
    assert loops(sparselap.batched_vmap(jax.jit(energy()), 23, (None, 0)), W, XS) == 0
    assert loops(sparselap.batched_vmap(energy(), 10, (None, 0)), W, XS[:20]) == 1


@pytest.mark.core
def test_transposition(blocks):
    def transposed(fn):
        def run(c, xs):
            return jax.linear_transpose(lambda c: over_walkers(fn)(c, xs)[2], c)(xs[:, 0, 0])

        return run

    assert_same(transposed, 2.0, XS, f=lambda c, x: c * model(W, x))


def test_a_result_without_a_tangent_is_not_differentiated(blocks):
    def f(w, x):
        return model(w, x), jnp.abs(x).min() - jnp.abs(x).min()

    def root(w):
        return jnp.sqrt(over_walkers(energy(f, has_aux=True))(w, XS)[1])

    assert_close(jax.jit(lambda w: jax.jvp(root, (w,), (w,))[1])(W), np.zeros(len(XS)))


@pytest.mark.core
def test_results_that_all_walkers_share_have_no_axis(blocks):
    def f(w, x):
        (x, steps), _ = lax.scan(lambda c, _: ((jnp.sin(c[0]), c[1] + 1), None), (x, 0), length=2)
        return model(w, x), (steps, 2 * w, 7, x.argmax())

    def run(**options):
        each = jax.vmap(energy(f, has_aux=True, **options), (None, 0), (0, (None, None, None, 0)))
        return jax.jit(each)(W, XS)

    jax.tree.map(assert_close, run(), run(chunk_size=WHOLE))


def test_work_that_all_walkers_share_is_done_once(blocks):
    text = jax.jit(over_walkers(energy())).lower(W, XS).as_text()
    (shared,) = re.finditer(r"cosine.*tensor<3x8xf64>", text)
    assert shared.start() < text.index("stablehlo.while")


def test_a_bad_walker_spoils_no_other(blocks):
    xs = np.concatenate([XS[:-1], np.full((1, 5, 3), np.nan)])
    slopes = jax.jit(jax.grad(total(energy()), 1))(W, xs)
    assert np.isfinite(slopes[:-1]).all() and np.isnan(slopes[-1]).all()


@pytest.mark.core
@pytest.mark.parametrize("kind", ["print", "pure"])
def test_callbacks_run_as_often_as_under_any_vmap(blocks, kind):
    calls = []

    def f(w, x):
        if kind == "print":
            jax.debug.callback(calls.append, w)
            jax.debug.callback(calls.append, x)
            return model(w, x)
        call = partial(jax.pure_callback, lambda a: calls.append(a) or a, vmap_method="expand_dims")
        return model(w, x * call(x, lax.stop_gradient(x)))

    jax.block_until_ready(jax.jit(over_walkers(energy(f)))(W, XS))
    jax.effects_barrier()
    assert len(calls) == (1 + len(XS) if kind == "print" else 1)


@pytest.mark.core
def test_a_collective_sees_the_whole_batch(blocks):
    def f(w, x):
        return model(w, x - lax.pmean(lax.stop_gradient(x), "b") + lax.axis_index("b") / 9)

    assert_same(lambda fn: jax.vmap(fn, (None, 0), axis_name="b"), W, XS, f=f)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_numbers_do_not_depend_on_the_blocks(blocks, impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), len(XS))

    def f(key, x):
        return model(jax.random.normal(jax.random.split(key)[0], W.shape), x)

    assert_same(jax.vmap, keys, XS, f=f)


@pytest.mark.parametrize("around", [over_walkers, lambda fn: jax.grad(total(fn))], ids=["", "grad"])
def test_a_second_eager_call_compiles_nothing(blocks, caplog, around):
    def f(w, x):
        return jnp.sin(jnp.tanh(x @ w) * x.sum()).sum()

    assert_same(around, W, XS[:7], f=f, jit=lambda fn: fn)
    with jax.log_compiles():
        around(energy(f))(W, XS[:7])
    assert "Compiling" not in caplog.text


def test_debug_nans_sees_only_the_results(blocks):
    with jax.debug_nans():
        assert_same(over_walkers, W, XS, jit=lambda fn: fn)


@pytest.mark.core
def test_a_symbolic_batch_size(blocks):
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("b, 5, 3"), float)
    assert_same(over_walkers, W, XS, jit=lambda fn: export.export(jax.jit(fn))(W, batch).call)


@pytest.mark.core
def test_an_export_for_several_platforms(blocks):
    def exported(fn):
        return export.export(jax.jit(fn), platforms=["cuda", "cpu"])(W, XS).call

    assert_same(over_walkers, W, XS, jit=exported)


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize(
    "how", ["compiler", "auto", "set auto", "explicit", "set explicit", "shard_map"]
)
def test_sharded_walkers_stay_on_their_devices(blocks, how, differentiated):
    if "explicit" in how and jax.__version_info__ < (0, 10):
        pytest.skip("this JAX cannot batch every operation over an Explicit axis")
    blocks(2)
    devices, xs = mesh(AxisType.Explicit if "explicit" in how else AxisType.Auto, b=4), XS[:20]
    shardings = NamedSharding(devices, P()), NamedSharding(devices, P("b"))

    def around(fn):
        return jax.grad(total(fn), 1) if differentiated else over_walkers(fn)

    fn = around(energy())
    if how == "shard_map":
        fn = jax.shard_map(fn, mesh=devices, in_specs=(P(), P("b")), out_specs=P("b"))
    args = (W, xs) if how == "compiler" else jax.device_put((W, xs), shardings)
    with set_mesh(devices) if "set" in how else nullcontext():
        lowered = jax.jit(fn, in_shardings=shardings).lower(*args)
        compiled = lowered.compile()
        got = compiled(*args)
    assert "stablehlo.while" in lowered.as_text() and not collectives(compiled)
    jax.tree.map(assert_close, got, jax.jit(around(energy(chunk_size=WHOLE)))(W, xs))


def test_pmap(blocks):
    xs = XS[:20].reshape(4, 5, 5, 3)
    assert_same(over_walkers, W, xs, jit=partial(jax.pmap, in_axes=(None, 0)))


def test_chunk_size_and_tiny_programs_leave_plain_equations():
    def is_held(fn):
        return primitive.NAME in str(jax.make_jaxpr(over_walkers(fn))(W, XS))

    assert is_held(energy()) and is_held(energy(sparsity_threshold=0))
    assert not is_held(energy(chunk_size=WHOLE))
    assert not is_held(lambda w, x: sparselap.laplacian(jnp.sin)(x[0]))


@pytest.mark.core
def test_the_function_is_walked_once_and_no_tracer_is_held(blocks, monkeypatch):
    dots, rule = [], RULES.by_name["dot_general"]
    monkeypatch.setitem(RULES.by_name, "dot_general", lambda *a: dots.append(1) or rule(*a))
    with jax.checking_leaks():
        assert loops(over_walkers(energy()), W, XS)
    assert len(dots) == 3


def steps_of_loops(fn, *args, platform):
    text = export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()
    return text.count("stablehlo.while")


def test_an_accelerator_loops_only_over_a_batch_that_does_not_fit():
    def looped(count):
        batch = jax.ShapeDtypeStruct((count, 5, 3), float)
        return [
            steps_of_loops(over_walkers(energy()), W, batch, platform=x) for x in ("cpu", "cuda")
        ]

    assert [looped(n) for n in (10, 10**4, 10**7)] == [[0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(("processes", "looped"), [(1, 1), (2, 0)])
def test_a_device_s_own_limit_counts_only_in_a_single_process(monkeypatch, processes, looped):
    small = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**20})
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: [small])
    monkeypatch.setattr(jax, "process_count", lambda *_, **__: processes)
    batch = jax.ShapeDtypeStruct((1000, 5, 3), float)
    assert steps_of_loops(over_walkers(energy()), W, batch, platform="cuda") == looped


@pytest.mark.parametrize("differentiated", [False, True])
def test_memory_does_not_grow_with_the_batch(differentiated):
    one = sparselap.laplacian(model, argnums=1)
    fn = (
        jax.grad(lambda w, xs: over_walkers(one)(w, xs).sum())
        if differentiated
        else over_walkers(one)
    )
    batch = jax.ShapeDtypeStruct((20_011, 12, 3), float)  # A dense Jacobian takes 4.4 GB.
    assert temporary_bytes(fn, normal(3, 64), batch) < 100e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["psiformer-14", "slater-jastrow-128", "neighbour-net-128"])
def test_workloads_take_little_memory_at_any_batch_size(name):
    with compat.x64(False):
        fn, params, walkers = CASES[name].full()
        batch = jax.ShapeDtypeStruct((4099, *walkers.shape[1:]), walkers.dtype)
        assert temporary_bytes(over_walkers(energy(fn)), params, batch) < 200e6


def test_explain_names_the_blocks_that_a_batch_gets():
    report = sparselap.explain(model, W, XS[0], argnums=1)
    size = report.blocks.cpu
    assert f"{size:,} on a CPU" in str(report) and size < report.blocks.accelerator
    for count, expected in ((size, 0), (size + 1, 1)):
        batch = jax.ShapeDtypeStruct((count, 5, 3), float)
        assert loops(over_walkers(energy()), W, batch) == expected
    assert "at once" in str(sparselap.explain(model, W, XS[0], argnums=1, chunk_size=4))


def test_repeated_equations_are_lowered_once():
    def f(w, x):
        def angle(y):
            return jnp.arctan2(lax.stop_gradient(x), y)

        return model(w, x * angle(2.0) + angle(2.0) * angle(3.0))

    def count(**options):
        text = jax.jit(over_walkers(energy(f, **options))).lower(W, XS).as_text()
        return text.count("stablehlo.atan2")

    assert (count(), count(chunk_size=WHOLE)) == (2, 3)
    assert_same(over_walkers, W, XS, f=f)


def test_training_multiplies_only_matrices_by_the_weights(blocks):
    def f(w, x):
        return jnp.tanh(jnp.tanh(x.ravel() @ normal(15, 3)) @ w).sum()

    jaxpr = jax.make_jaxpr(jax.grad(total(energy(f))))(W, XS)
    dots = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert max(len(e.params["dimension_numbers"][0][0]) for e in dots) == 1
    assert_same(lambda fn: jax.grad(total(fn)), W, XS, f=f)


def test_training_with_complex_products(blocks):
    def around(fn):
        return jax.grad(lambda w, xs: abs(over_walkers(fn)(w, xs)[2]).sum())

    assert_same(around, W, XS, f=lambda w, x: jnp.exp(1j * jnp.tanh(x @ w) @ w.T).sum())


def test_a_backward_rule_sees_the_cotangent_of_the_whole_batch(blocks):
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-0.1, 0.1),))

    def around(fn):
        return jax.grad(lambda ws, xs: jax.vmap(total(fn), (0, None))(ws, xs).sum())

    assert_same(around, np.stack([W, -W]), XS, f=lambda w, x: model(clipped(w), x))


def test_equations_under_different_settings_are_not_merged():
    def f(key, x):
        def draw(partitionable):
            with jax.threefry_partitionable(partitionable):
                return jax.random.normal(key, W.shape)

        return model(draw(True) - draw(False), x)

    assert_same(over_walkers, jax.random.key(0), XS, f=f)


def test_a_shared_result_of_a_custom_rule_has_no_axis(blocks):
    pair = jax.custom_jvp(lambda w, x: (2 * w, jnp.sin(x)))
    pair.defjvp(lambda xs, ts: (pair(*xs), (2 * ts[0], jnp.cos(xs[1]) * ts[1])))

    def f(w, x):
        w, x = pair(w, x)
        return model(w, x), w

    each = jax.vmap(energy(f, has_aux=True), (None, 0), (0, None))
    assert_close(jax.jit(each)(W, XS)[1], 2 * W)


@pytest.mark.core
def test_transposition_beside_a_result_that_is_not_linear(blocks):
    def transposed(**options):
        def linear(c):
            fn = sparselap.laplacian(lambda x: (c * model(W, x), model(W, 2 * x)), **options)
            return jnp.multiply(*jax.vmap(fn)(XS))

        return jax.jit(jax.linear_transpose(linear, 1.0))(XS[:, 0, 0])

    assert_close(transposed(), transposed(chunk_size=WHOLE))


@pytest.mark.core
@pytest.mark.parametrize("message", ["out-of-bounds", "nan"])
def test_checkify_sees_the_functions_own_steps(message):
    def f(i, x):
        step = jnp.asarray(W)[i, 0] if message != "nan" else jnp.isnan(jnp.log(2.0 - i))
        return model(W, x) + step

    checked = checkify.checkify(jax.jit(over_walkers(energy(f))), checkify.automatic_checks)
    assert checked(1, XS)[0].get() is None
    assert message in checked(7, XS)[0].get()


def test_checkify_reports_a_nan_in_the_results():
    fn = over_walkers(
        energy(lambda w, x: jnp.sqrt(1e3 * w[0, 0] ** 2 * model(w, x) ** 2 - x[0, 0]))
    )
    checked = jax.jit(checkify.checkify(fn, checkify.nan_checks))
    assert checked(W, -np.abs(XS))[0].get() is None
    assert "nan" in checked(0 * W, np.abs(XS))[0].get()


@pytest.mark.parametrize("how", ["checkpoint", "scan"])
def test_an_energy_that_is_not_differentiated_keeps_its_blocks_under_grad(blocks, how):
    def around(fn):
        def loss(w, xs):
            return over_walkers(fn)(lax.stop_gradient(w), xs)[2] @ jnp.sin(xs @ w).sum((1, 2))

        def steps(w, xs):
            return lax.scan(lambda xs, _: (xs / 2, loss(w, xs)), xs, length=2)[1].sum()

        return jax.grad(steps if how == "scan" else jax.checkpoint(loss))

    assert loops(around(energy()), W, XS) > loops(around(energy(chunk_size=WHOLE)), W, XS)
    assert_same(around, W, XS)


@pytest.mark.parametrize("around", [over_walkers, lambda fn: jax.grad(total(fn))], ids=["", "grad"])
def test_a_rule_that_reads_a_local_constant_gets_blocks(blocks, around):
    def f(w, x):
        k = jnp.arange(1.0, 4.0)
        wave = jax.custom_jvp(lambda x: jnp.sin(k * x))
        wave.defjvp(lambda xs, ts: (wave(*xs), k * jnp.cos(k * xs[0]) * ts[0]))
        return model(w, wave(x))

    assert loops(around(energy(f)), W, XS)
    plain = energy(lambda w, x: model(w, jnp.sin(np.arange(1.0, 4.0) * x)), chunk_size=WHOLE)
    jax.tree.map(assert_close, *(jax.jit(around(fn))(W, XS) for fn in (energy(f), plain)))


def test_a_block_of_a_backward_pass_allows_for_the_steps_of_a_scan(monkeypatch):
    monkeypatch.setattr(batches, "_KEPT", 0)

    def f(length, w, x):
        h = jnp.tanh(x @ w)
        return lax.scan(lambda h, _: (jnp.sin(h * h.mean()), None), h, length=length)[0].sum()

    xs = jax.ShapeDtypeStruct((4096, 5, 3), float)
    short, long = (
        temporary_bytes(jax.grad(total(energy(partial(f, n)))), W, xs) for n in (20, 200)
    )
    assert long < 2 * short
