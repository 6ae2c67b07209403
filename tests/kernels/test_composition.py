"""Kernels under JAX's transforms, and under each of our own options and operators."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import sparselap
from tests.kernels import blocks
from tests.kernels.blocks import assert_near, block, fused, matrix, mixed, point

ALL = {"rows", "attention", "determinant"}
plain = partial(sparselap.forward_laplacian)


def scaled(w, x):
    return block(x * w) + jnp.tanh(mixed(x, 3, 5) @ jnp.outer(w, w)).sum()


def mesh():
    return Mesh(np.array(jax.devices()[:2]), "x")


def sharded(fn):
    return jax.shard_map(
        jax.vmap(fn), mesh=mesh(), in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")
    )


BATCHINGS = {
    "vmap": jax.vmap,
    "last axis": lambda fn: lambda xs: jax.vmap(fn, 1)(xs.T),
    "vmap of jit": lambda fn: jax.vmap(jax.jit(fn)),
    "batched_vmap": lambda fn: sparselap.batched_vmap(fn, 3),
    "shard_map": sharded,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.core if x == "shard_map" else pytest.mark.slow)
        for x in BATCHINGS
    ],
)
def test_walkers_join_the_grid(forced, name):
    xs = point(4, 5)
    assert_near(jax.jit(BATCHINGS[name](fused(block)))(xs), jax.jit(jax.vmap(plain(block)))(xs))
    assert set(forced.names) == ALL


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="vmap lacks rules for an Explicit axis")
@pytest.mark.slow
def test_walkers_on_an_explicit_axis(forced):
    xs = point(4, 5)
    with jax.set_mesh(Mesh(mesh().devices, "x", axis_types=(AxisType.Explicit,))):
        got = jax.jit(jax.vmap(fused(block)))(jax.device_put(xs, PartitionSpec("x")))
    assert_near(got, jax.jit(jax.vmap(plain(block)))(xs))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_pmap(forced):
    xs = point(min(jax.device_count(), 2), 5)
    assert_near(jax.pmap(fused(block))(xs), jax.jit(jax.vmap(plain(block)))(xs))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_parameters_and_walkers_in_different_vmaps(forced):
    def run(transform):
        over_walkers = jax.vmap(transform(scaled, argnums=1), (None, 0))
        return jax.jit(jax.vmap(over_walkers, (0, None)))(point(2, 5), point(3, 5))

    assert_near(run(fused), run(plain))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_without_jit(forced):
    with jax.disable_jit():
        got = fused(block)(point(5))
    assert_near(got, jax.jit(plain(block))(point(5)))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert blocks.kernels_in(jax.vmap(fused(scaled, argnums=1)), point(2, 5), point(2, 5))


def test_windows(forced):
    def fn(x):
        q = blocks.local(x, 4)
        return block(x) + jnp.tanh(jax.nn.softmax(q @ q.T) @ q).sum()

    x = point(4, 2)
    assert_near(jax.jit(fused(fn, chunk_size=3))(x), blocks.exact(fn, x))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_devices_that_split_the_directions(forced):
    spec = PartitionSpec()
    split = jax.shard_map(fused(block, axis_name="x"), mesh=mesh(), in_specs=spec, out_specs=spec)
    assert_near(jax.jit(split)(point(7)), blocks.exact(block, point(7)))
    assert set(forced.names) == ALL


LOOPS = {
    "scan": lambda f, h: jax.lax.scan(lambda h, w: (f(h * w), None), h, matrix(2, 6))[0],
    "while": lambda f, h: jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, h)
    )[1],
    "cond": lambda f, h: jax.lax.cond(h[0, 0] < 2, f, jnp.sin, h),
    "checkpoint": lambda f, h: jax.checkpoint(f)(h),
}


@pytest.mark.parametrize("name", blocks.cases(LOOPS, "scan"))
def test_layers_inside_control_flow(forced, name):
    def layer(h):
        return jnp.tanh(blocks.dense(jax.nn.softmax(h @ h.T) @ h, 6))

    def fn(x):
        return LOOPS[name](layer, mixed(x, 4, 6))

    assert_near(jax.jit(fused(fn))(point(5)), blocks.exact(fn, point(5)))
    assert set(forced.names) == {"rows", "attention"}


@pytest.mark.core
def test_grad_goes_through_the_bodies(forced):
    def gradient(kernels):
        one = sparselap.laplacian(scaled, argnums=1, kernels=kernels)
        loss = lambda w, xs: jax.vmap(one, (None, 0))(w, xs).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(point(5), point(2, 5))

    with pytest.warns(UserWarning, match=r"test_composition.py:\d+: .*kernels are replaced"):
        assert_near(gradient(True), gradient(False))
    assert not forced.names


@pytest.mark.slow
def test_a_training_step_that_stops_the_gradient_first_keeps_its_kernels(forced):
    def gradient(kernels):
        def loss(w, x):
            energy = sparselap.laplacian(scaled, argnums=1, kernels=kernels)
            return energy(jax.lax.stop_gradient(w), x) * scaled(w, x)

        return jax.jit(jax.grad(loss))(point(5), point(5))

    assert_near(gradient(True), gradient(False))
    assert set(forced.names) == ALL


@pytest.mark.slow
def test_a_laplacian_of_a_laplacian(forced):
    def twice(kernels):
        once = sparselap.laplacian(block, kernels=kernels)
        return jax.jit(sparselap.laplacian(once, kernels=kernels))(point(3))

    with pytest.warns(UserWarning, match="kernels are replaced"):
        assert_near(twice(True), twice(False))


def test_an_outer_transform_without_kernels_walks_the_bodies():
    def fn(x):
        return jnp.tanh(blocks.dense(mixed(x, 2, 4), 4)).sum()

    def twice(kernels):
        return sparselap.laplacian(sparselap.laplacian(fn, kernels=kernels))

    with pytest.warns(UserWarning, match="kernels are replaced"):
        assert not blocks.kernels_in(twice(True), point(3))
        assert_near(*(jax.jit(twice(on))(point(3)) for on in (True, False)))


@pytest.mark.core
@pytest.mark.skipif("jax_custom_jvp3" not in jax.config.values, reason="this JAX lacks the flag")
def test_a_body_may_hold_primitives_that_jax_expands_before_lowering(forced):
    def fn(x):
        q = mixed(x, 4, 4)
        return jax.nn.softmax(q @ q.T) @ q

    flags = {
        name: jax.config.values[name] for name in ("jax_custom_jvp3", "jax_softmax_custom_jvp")
    }
    try:
        for name in flags:
            jax.config.update(name, True)
        assert_near(jax.jit(fused(fn))(point(3)), jax.jit(plain(fn))(point(3)))
    finally:
        for name, before in flags.items():
            jax.config.update(name, before)
    assert forced.names == ["attention"]


OPERATORS = {
    "laplacian": (sparselap.laplacian, ALL),
    "kinetic_energy": (partial(sparselap.kinetic_energy, masses=np.arange(1.0, 6)), ALL),
    "ForwardLaplacianOperator": (lambda f, **kw: sparselap.ForwardLaplacianOperator(**kw)(f), ALL),
    "sigma": (partial(sparselap.second_order, sigma=matrix(5, 3)), ALL),
    "signed": (partial(sparselap.second_order, a=matrix(5)), {"rows"}),
    "matrix": (partial(sparselap.second_order, a=matrix(5, 5)), {"rows"}),
    "hessian_diagonal": (sparselap.hessian_diagonal, ALL),
    "stochastic": (
        lambda f, **kw: sparselap.stochastic_laplacian(f, 3, jax.random.key(0), **kw),
        ALL,
    ),
}


@pytest.mark.parametrize("name", blocks.cases(OPERATORS, "kinetic_energy"))
def test_every_operator_takes_the_option(forced, name):
    operator, kernels = OPERATORS[name]
    assert_near(*(jax.jit(operator(block, kernels=on))(point(5)) for on in (True, False)))
    assert set(forced.names) == kernels


def test_prints_keep_their_order(forced):
    heard = []

    def fn(x):
        h = jnp.tanh(blocks.dense(mixed(x, 2, 4), 4))
        jax.debug.callback(lambda _: heard.append(1), h, ordered=True)
        h = h + jnp.tanh(blocks.dense(h, 4))
        jax.debug.callback(lambda _: heard.append(2), x, ordered=True)
        return h

    jax.block_until_ready(jax.jit(fused(fn))(point(3)))
    jax.effects_barrier()
    assert heard == [1, 2] and forced.names
