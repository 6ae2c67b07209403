"""Gathers by run-time indices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import models
from sparselap import explain, jacobian_sparsity, laplacian, second_order, sparsity
from tests.interpreter.execution.meshes import cube, mesh, set_mesh
from tests.oracle import (
    assert_agrees,
    assert_close,
    dot_flops,
    equations,
    jets,
    largest_array,
    normal,
    reference,
)
from tests.sparsity.uneven.layers import nearest

W = normal(3, 4)


def width(fn, *args):
    found = []
    jax.eval_shape(
        lambda *a: found.extend(sparsity.width(y.jacobian) for y in jets(fn, a, "auto")), *args
    )
    return max(found)


def edges(r, k=2):
    return jnp.tanh((r[nearest(r, k)] - r[:, None]) @ W)


def attention(r, k=2):
    h, near = jnp.tanh(r @ W), nearest(r, k)
    weights = jax.nn.softmax(jnp.einsum("if,ikf->ik", h, jnp.sin(h)[near]))
    return jnp.einsum("ik,ikf->if", weights, h[near] * (r[near] @ W))


def two_rounds(r, k=2):
    h = jnp.tanh(attention(r, k))
    return h * jnp.sin(h[nearest(r, k)].sum(1))


# Each function, and its width: 3 for a particle, 3 for each neighbour, and so on.
SPARSE = {
    "edges": (edges, 6),
    "sum": (lambda r: jnp.tanh(edges(r).mean(1) @ W.T), 9),
    "max": (lambda r: jnp.sin(edges(r).max(1)), 9),
    "softmax": (attention, 9),
    "two rounds": (two_rounds, 27),
    "argsort": (lambda r: jnp.sin(r[jnp.argsort(r[:, 0])] @ W) * (r @ W), 6),
    "sort": (lambda r: jnp.sin(jnp.sort(r, 0)), 1),
    "top_k values": (lambda r: jnp.exp(lax.top_k(-((r[:, None] - r) ** 2).sum(-1), 3)[0]), 6),
    "scatter": (
        lambda r: jnp.sin(jnp.zeros((2, 2, 4)).at[nearest(r, 1)[:2, 0] % 2].add(edges(r)[:2])),
        9,  # In the mean.
    ),
    "vmap": (lambda r: jax.vmap(lambda x, i: jnp.sin(r[i] @ x).prod())(r, nearest(r, 2)), 9),
    "checkpoint": (lambda r: jnp.sin(jax.checkpoint(edges)(r).sum(1)), 9),
    "custom rule": (lambda r: jax.vmap(cube)(edges(r).sum(1)), 9),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.core] * (n == "two rounds")) for n in SPARSE]
)
def test_stays_sparse_and_right(name):
    fn, expected = SPARSE[name]
    assert width(fn, normal(100, 3)) == expected
    assert_agrees(fn, normal(12, 3), thresholds=["auto"])


def test_wide_terms_are_matched_by_sorting():
    fn, r = partial(two_rounds, k=5), normal(50, 3)
    assert 64 < width(fn, r) < r.size
    assert_agrees(lambda r: jnp.sin(fn(r)[:, 0] * fn(r)[::-1, 1]), r, thresholds=[1.0])


@pytest.mark.core
def test_dense_once_the_width_would_pass_the_number_of_inputs():
    assert width(partial(two_rounds, k=4), normal(20, 3)) == 60


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
def test_repeats_self_edges_and_padding_without_compiling_again(mode):
    def fn(r, near):
        heard = r.at[near].get(mode=mode, **{"fill_value": 0.5} if mode == "fill" else {})
        return jnp.sin(jnp.tanh((heard - r[:, None] / 2) @ W).sum(1))

    def plain(r, near):
        return jnp.einsum(
            "...ii", jax.jacfwd(jax.jacfwd(lambda z: fn(z.reshape(8, 3), near)))(r.ravel())
        )

    r, rng = normal(8, 3), np.random.default_rng(0)
    ours = jax.jit(laplacian(fn, argnums=0)).lower(r, np.zeros((8, 3), int)).compile()
    for near in (
        rng.integers(-10, 10, (8, 3)),
        np.arange(24).reshape(8, 3) // 3,
        np.full((8, 3), 8),
    ):
        assert_close(ours(r, near), jax.jit(plain)(r, near))


@pytest.mark.core
def test_a_self_edge_cancels_before_it_is_squared():
    def fn(r, near):
        d = r[near] - r[:, None]
        return jnp.sin((d / jnp.sqrt((d * d).sum(-1, keepdims=True) + 1e-12)).sum(1)).sum()

    r, near = normal(10, 3), np.stack([np.arange(10), np.arange(10)[::-1]], 1)
    got = jax.jit(laplacian(fn, argnums=0))(np.float32(r), near)
    assert_close(got, reference(partial(fn, near=near), r)[0][2], rtol=1e-4)


def test_under_vmap_grad_another_operator_and_itself():
    def fn(w, r):
        return jnp.sin(edges(r @ w).sum(1)).sum()

    def plain(g, a=1):
        return lambda w, r: (a * jnp.diag(jax.hessian(g, 1)(w, r).reshape(18, 18))).sum()

    def trained(g):
        return jax.jit(jax.grad(lambda w, rs: (jax.vmap(g, (None, 0))(w, rs) ** 2).sum()))

    w, rs, a = normal(3, 3), normal(2, 6, 3), normal(18)
    assert_close(trained(second_order(fn, a, argnums=1))(w, rs), trained(plain(fn, a))(w, rs))
    twice = laplacian(laplacian(fn, argnums=1), argnums=1)
    assert_close(jax.jit(twice)(w, rs[0]), jax.jit(plain(plain(fn)))(w, rs[0]))


def test_the_mask_holds_for_any_indices():
    mask = jacobian_sparsity(lambda x, i: x[i], normal(20, 2), np.zeros(3, int), argnums=0)
    np.testing.assert_array_equal(mask[:, 0], np.tile(np.eye(2, dtype=bool), (20, 1)))


@pytest.mark.core
def test_a_thousand_particles_need_no_more_than_the_function_does():
    fn, params, (r,) = models.neighbour_net(1000, 1)
    own = max(v.aval.size for e in equations(jax.make_jaxpr(fn)(params, r)) for v in e.outvars)
    assert largest_array(partial(fn, params), r) <= 2 * own
    *rows, total = explain(fn, params, r, argnums=1).rows
    assert max(row.width for row in rows) == 27 and total.reason == "truly dense"


def test_a_determinant_of_neighbours_stays_sparse():
    def fn(r):
        h = jnp.tanh((r[nearest(r, 3)] - r[:, None]) @ normal(3, 4)).sum(1)
        return jnp.linalg.slogdet(jnp.sin(h @ normal(4, len(r))) + 3 * jnp.eye(len(r)))[1]

    assert_agrees(fn, normal(8, 3), thresholds=["auto"])
    assert largest_array(fn, normal(100, 3)) <= 12 * 301 * 101  # Dense: 300 x 101 x 100.


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_inside_shard_map(kind):
    one, rs, spec = laplacian(attention), normal(4, 12, 3), PartitionSpec("w")
    with set_mesh(devices := mesh(kind, w=4)):
        sharded = jax.shard_map(jax.vmap(one), mesh=devices, in_specs=spec, out_specs=spec)
        got = jax.jit(sharded)(jax.device_put(rs, NamedSharding(devices, spec)))
    assert_close(got, jax.jit(jax.vmap(one))(rs))


def test_layers_in_a_scan_are_as_sparse_as_in_a_python_loop():
    weights = normal(2, 3, 3)

    def step(near, h, w):
        return jnp.tanh(h[near].mean(1) @ w), h[0]

    def scanned(r):
        return jax.lax.scan(partial(step, nearest(r, 2)), r, weights)

    def looped(r):
        near = nearest(r, 2)
        return step(near, step(near, r, weights[0])[0], weights[1])[0]

    assert_agrees(scanned, normal(20, 3), thresholds=["auto"])
    r = normal(200, 3)
    assert dot_flops(lambda r: scanned(r)[0], r) == dot_flops(looped, r)


@pytest.mark.core
@pytest.mark.parametrize(
    "read", [lambda a: jnp.take(a, 2), jnp.median, lambda a: jnp.take(a, 99, fill_value=1)]
)
def test_a_gather_with_a_scalar_result(read):
    assert_agrees(lambda x: read(jnp.sin(x)) ** 2, normal(4, 3), thresholds=["auto"])
