"""Walkers across devices."""

from contextlib import nullcontext
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import models
from sparselap import batched_vmap, kinetic_energy, laplacian
from tests.interpreter.execution.meshes import (
    WALKERS,
    W,
    batches_psum,
    collectives,
    mesh,
    set_mesh,
    with_everything,
)
from tests.oracle import assert_close, normal, reference


@cache
def expected():
    one = jax.jit(lambda r: jax.jacfwd(jax.grad(with_everything, 1), 1)(W, r).reshape(15, 15))
    return np.array([np.trace(one(r)) for r in WALKERS])


def run_sharded(batched, params, walkers, how):
    """The result of `batched(params, walkers)`, which must need no collective."""
    devices = mesh(AxisType.Explicit if "explicit" in how else AxisType.Auto, walkers=4)
    shardings = NamedSharding(devices, P()), NamedSharding(devices, P("walkers"))
    if "shard_map" in how:
        specs = P(), P("walkers")
        batched = jax.shard_map(batched, mesh=devices, in_specs=specs, out_specs=P("walkers"))
    args = (params, walkers) if how == "compiler" else jax.device_put((params, walkers), shardings)
    with set_mesh(devices) if "set" in how else nullcontext():
        options = {"in_shardings": shardings} if how == "compiler" else {}
        compiled = jax.jit(batched, **options).lower(*args).compile()
        result = compiled(*args)
    assert not collectives(compiled) and len(result.addressable_shards[0].data) == len(walkers) / 4
    return result


def explicit_vmap_is_incomplete(how):
    if how == "set explicit" and jax.__version_info__ < (0, 10):
        pytest.skip(
            "this JAX cannot batch every select, factorisation or scatter over an Explicit axis"
        )


@pytest.mark.parametrize(
    "how",
    [
        "auto",
        "set explicit",
        "shard_map",
        pytest.param("set explicit shard_map", marks=pytest.mark.core),
    ],
)
def test_control_flow_and_custom_rules(how):
    explicit_vmap_is_incomplete(how)
    batched = jax.vmap(laplacian(with_everything, argnums=1), (None, 0))
    assert_close(run_sharded(batched, W, WALKERS, how), expected())


@pytest.mark.parametrize("how", ["set auto", "shard_map"])
def test_windows_in_batches(how):
    one = laplacian(with_everything, argnums=1, chunk_size=4)
    batched = batched_vmap(one, 2 if "shard_map" in how else 8, (None, 0))
    assert_close(run_sharded(batched, W, WALKERS, how), expected())


def test_pmap():
    one = laplacian(with_everything, argnums=1, chunk_size=4)
    mapped = jax.pmap(batched_vmap(one, 2, (None, 0)), in_axes=(None, 0))
    assert_close(np.ravel(mapped(W, WALKERS.reshape(4, 5, 5, 3))), expected())


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_a_wave_function_on_an_explicit_axis(chunk_size):
    explicit_vmap_is_incomplete("set explicit")
    fn, params, walkers = models.psiformer(4, 12, width=8, layers=1, dets=2)
    one = kinetic_energy(fn, argnums=1, chunk_size=chunk_size)
    got = run_sharded(batched_vmap(one, 8, (None, 0)), params, walkers, "set explicit")
    assert_close(got, jax.jit(jax.vmap(one, (None, 0)))(params, walkers))


@pytest.mark.parametrize("how", ["compiler", "auto", "set explicit"])
@pytest.mark.parametrize("most", [4, 9, 12])
def test_batched_vmap_moves_no_walker(how, most):
    batched = batched_vmap(lambda w, r: jnp.sin(r @ w), most, (None, 0))
    assert_close(run_sharded(batched, W, WALKERS, how), np.sin(WALKERS @ W))


@pytest.mark.core
@batches_psum
def test_a_sum_over_sharded_weights_is_right():
    def f(w, r):
        return jnp.sin(lax.psum((jnp.tanh(r @ w) * r[:, :1]).sum(1), "model")).sum()

    def whole(r):
        return jnp.sin((jnp.tanh(r @ W) * r[:, :1]).sum(1)).sum()

    shard = partial(jax.shard_map, mesh=mesh(model=4), in_specs=(P(None, "model"), P()))
    ((_, _, want),) = reference(whole, WALKERS[0])
    inside = shard(laplacian(f, argnums=1), out_specs=P())
    outside = laplacian(shard(f, out_specs=P()), argnums=1)
    assert_close([jax.jit(g)(W, WALKERS[0]) for g in (inside, outside)], [want, want])


@pytest.mark.core
@batches_psum
def test_a_sum_over_walkers_is_refused_unless_it_is_a_constant():
    def f(x, stop=lambda y: y):
        return jnp.sin(x - lax.pmean(stop(x), "walkers")).sum()

    xs, spec = normal(4, 3), P("walkers")
    for mapped in (
        partial(jax.pmap, axis_name="walkers"),
        partial(jax.vmap, axis_name="walkers"),
        lambda g: jax.shard_map(jax.vmap(g), mesh=mesh(walkers=4), in_specs=spec, out_specs=spec),
    ):
        with pytest.raises(NotImplementedError, match=r"test_walkers.py:\d+.*'walkers'.*Move it"):
            mapped(laplacian(f))(xs)
        got = mapped(laplacian(partial(f, stop=lax.stop_gradient)))(xs)
        assert_close(got, -np.sin(xs - xs.mean(0)).sum(1))


@pytest.mark.core
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_input_is_right(kind):
    def f(r, constrain=lambda h: h):
        h = constrain(jnp.tanh(r @ W))
        return jnp.sin(h * h.sum(0)).sum()

    r, rows = normal(8, 3), NamedSharding(mesh(kind, rows=4), P("rows"))
    ((_, _, want),) = reference(f, r)
    if kind == AxisType.Auto:
        f = partial(f, constrain=lambda h: lax.with_sharding_constraint(h, rows))
    with set_mesh(rows.mesh):
        assert_close(jax.jit(laplacian(f))(jax.device_put(r, rows)), want)


@pytest.mark.core
@pytest.mark.parametrize("f", [lambda r: jnp.cumprod(r, 1), lambda r: jnp.sin(r).sum(0) ** 2])
def test_derivatives_that_cannot_follow_an_explicit_axis_are_refused(f):
    rows = NamedSharding(mesh(AxisType.Explicit, rows=4), P("rows"))
    refusal = pytest.raises(NotImplementedError, match=r"test_walkers.py:\d+.*make the axis Auto")
    with set_mesh(rows.mesh), refusal:
        jax.jit(laplacian(f))(jax.device_put(normal(8, 3), rows))


@pytest.mark.parametrize("how", ["set explicit", "shard_map"])
def test_a_difference_by_run_time_indices(how):
    explicit_vmap_is_incomplete(how)

    def f(w, r):
        h = jnp.sin(r @ w)
        return ((h[jnp.argsort(r[:, 0])] - h) ** 2).sum()

    batched = jax.vmap(laplacian(f, argnums=1), (None, 0))
    assert_close(run_sharded(batched, W, WALKERS, how), jax.jit(batched)(W, WALKERS))


def test_det_on_an_explicit_axis():
    explicit_vmap_is_incomplete("set explicit")
    batched = jax.vmap(laplacian(lambda x: jnp.linalg.det(jnp.sin(x + x.mean()))))
    devices, walkers = mesh(AxisType.Explicit, walkers=4), normal(8, 4, 4)
    sharded = jax.device_put(walkers, NamedSharding(devices, P("walkers")))
    with set_mesh(devices):
        got = jax.jit(batched)(sharded)
    assert_close(got, jax.jit(batched)(walkers))


@pytest.mark.parametrize("in_axes", [0, 2])
def test_determinants_keep_their_closed_form_from_one_mesh_to_the_next(in_axes):
    """The matrices are singular, so JAX's own rule is wrong. Every axis could be the batch."""
    m = np.triu(np.ones((4, 4)))
    m[1, 1] = 0

    def f(_, t):
        matrices = jnp.stack([m + t * np.diag([1.0, 1, 0, 0])] * 4, in_axes)
        return jax.vmap(jnp.linalg.det, in_axes)(matrices).sum()

    for how in "shard_map", "set explicit shard_map":
        got = run_sharded(jax.vmap(laplacian(f, argnums=1), (None, 0)), W, np.zeros(8), how)
        assert_close(got, np.full(8, 4 * 2.0))
