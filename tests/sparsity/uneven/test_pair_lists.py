"""Sums over traced edge lists, whose Jacobians are lists of entries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparselap
from benchmarks import models
from tests.oracle import WHOLE, assert_agrees, assert_close, dot_flops, largest_array, normal
from tests.sparsity.uneven.layers import ring_with_hubs
from tests.sparsity.uneven.test_random_graphs import agrees, chunk_sizes, thresholds

N, F = 24, 3


def edge_list(n, count, seed=0):
    """Unsorted, with repeats, self-edges, negative indices and padding."""
    edges = np.random.default_rng(seed).integers(-2, n + 2, (2, count))
    edges[:, 1:2], edges[1, 2:3] = edges[:, :1], edges[0, 2:3]
    return edges


def summed(x, i, j, mode="drop", seed=0):
    h = jnp.tanh(x @ normal(x.shape[1], F, seed=seed))
    return h.at[i].add(jnp.sin(h[i] * h[j] + x[j, :1]), mode=mode)


def dense(h, width=F):
    return h @ normal(h.shape[-1], width) / 2


def orbitals(h, x):
    a = dense(h, 2 * len(h)).reshape(len(h), 2, -1).swapaxes(0, 1) * jnp.cos(x[:, :1])
    return a / len(h) + jnp.eye(len(h))


def spins(h):
    half = len(h) // 2
    return jnp.concatenate([dense(h[half:]), jnp.sin(h[:half])])


# What may follow a sum, with the input and the edges at hand. None makes a dense row.
SPARSE = {
    "layers": lambda h, x, i, j: h + jax.nn.gelu(dense(h)),
    "norm": lambda h, x, i, j: jax.nn.standardize(h, epsilon=0.1),
    "softmax": lambda h, x, i, j: jax.nn.softmax(h),
    "local factor": lambda h, x, i, j: h * jnp.exp(-(x[:, 1:] ** 2)),
    "another row's factor": lambda h, x, i, j: h * jnp.roll(x, 1, 0)[:, :1],
    "backflow": lambda h, x, i, j: dense(jnp.sin(x + h[:, :2])),
    "second list": lambda h, x, i, j: h.at[j[::2]].add(jnp.cos(dense(x)[i[::2]])),
    "two lists multiplied": lambda h, x, i, j: h * summed(x, j[:6], i[:6], seed=1),
    "spins": lambda h, x, i, j: spins(h),
    "reversed": lambda h, x, i, j: h[::-1, ::-1] * x[:, :1],
    "permuted": lambda h, x, i, j: h[np.random.default_rng(0).permutation(len(h))],
    "features joined": lambda h, x, i, j: dense(jnp.sin(jnp.concatenate([h, x, h**2], 1))),
    "features picked": lambda h, x, i, j: jnp.sin(h[:, np.array([2, 0, 0])] * h[:, j[:F] % F]),
    "rows masked": lambda h, x, i, j: jnp.where(np.arange(len(h))[:, None] % 3, h, x[:, :1]),
    "relu": lambda h, x, i, j: jax.nn.relu(h - 0.1) * h,
    "transposed": lambda h, x, i, j: jnp.tanh(normal(F, F) @ h.T).T,
    "outer product": lambda h, x, i, j: jnp.einsum("nf,ng->nfg", h, jnp.sin(h)).mean(1),
    "weights by row": lambda h, x, i, j: jnp.einsum("nf,nfg->ng", h, normal(len(h), F, F)) / 2,
    "centred": lambda h, x, i, j: jnp.tanh(h - h.mean(0)),
    "short loop": lambda h, x, i, j: jax.lax.fori_loop(0, 2, lambda _, h: jnp.sin(dense(h)), h),
    "list in chunks": lambda h, x, i, j: jax.lax.scan(
        jax.checkpoint(lambda h, e: (h.at[e[0]].add(dense(x[e[1]]) ** 2), None)),
        h,
        jnp.stack([jnp.stack([i[::3], j[::3]]), jnp.stack([j[::3], i[::-3]])]),
        reverse=True,
    )[0],
    "complex": lambda h, x, i, j: (jnp.exp(1j * h) * (h + 1j)).imag,
}
DENSE = {
    "second round": lambda h, x, i, j: h.at[i].add(jnp.tanh(h[j])),
    "shifted": lambda h, x, i, j: h * jnp.roll(h, 1, 0),
    "rows mixed": lambda h, x, i, j: jnp.tanh(normal(len(h), len(h)) @ h / 4),
    "attention": lambda h, x, i, j: jax.nn.softmax(h @ h.T) @ h,
    "pairs": lambda h, x, i, j: jnp.cos(h[:, None] - h).mean(1),
    "flattened": lambda h, x, i, j: jnp.sin(h.reshape(F, -1)).T * h,
    "cumulated": lambda h, x, i, j: jnp.sin(jnp.cumsum(h, 1)),
    "long loop": lambda h, x, i, j: jax.lax.fori_loop(0, 40, lambda _, h: jnp.sin(h), h),
    "branch": lambda h, x, i, j: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, h),
}
ENDS = {
    "rows": lambda h, x: jnp.tanh(h),
    "total": lambda h, x: jnp.tanh(h.sum(0) / 4) * jnp.sin(h[3]),
    "pooled by attention": lambda h, x: jax.nn.softmax(dense(h, 2), axis=0).T @ h,
    "slogdet": lambda h, x: jnp.linalg.slogdet(orbitals(h, x))[1],
    "det by columns": lambda h, x: jnp.linalg.det(orbitals(h, x).mT),
}
STEPS = SPARSE | DENSE


def network(steps, end, mode="drop"):
    def fn(x, i, j):
        h = summed(x, i, j, mode)
        for name in steps:
            h = STEPS[name](h, x, i, j)
        return ENDS[end](h, x)

    return fn


def traced(fn, edges):
    return lambda x: fn(x, *(edges + jnp.isnan(x).any()))


def right(fn, x, edges, chunk_size=WHOLE):
    assert_agrees(traced(fn, np.asarray(edges)), x, thresholds=["auto"], chunk_size=chunk_size)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_after_a_sum(name):
    right(network([name], "rows"), normal(N, 2), edge_list(N, N))


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("chunk_size", [WHOLE, 7])
@pytest.mark.slow
def test_each_end(name, chunk_size):
    right(network(["spins"], name), normal(N, 2), edge_list(N, N), chunk_size)


@settings(max_examples=settings().max_examples // 4)
@given(
    st.lists(st.sampled_from([*SPARSE, *STEPS]), max_size=3),
    st.sampled_from(list(ENDS)),
    st.sampled_from(["drop", "clip", "fill"]),
    st.sampled_from([0, 1, 12, 30]),
    thresholds,
    chunk_sizes,
)
def test_random_networks(steps, end, mode, count, threshold, chunk_size):
    edges = edge_list(N, count, len(steps))
    agrees(network(steps, end, mode), normal(N, 2), edges, threshold, chunk_size)


@pytest.mark.parametrize("name", SPARSE)
def test_no_row_turns_dense(name):
    n = 200
    fn = traced(network([name], "total"), edge_list(n, 2 * n))
    assert largest_array(fn, normal(n, 2)) <= 2 * n * n  # A table of directions by rows, at most.


def test_a_second_traced_sum_pools_the_entries_too():
    def fn(x, i, j):
        return jnp.sin(jax.ops.segment_sum(jnp.tanh(summed(x, i, j)), j % 20, 20))

    right(fn, normal(40, 2), edge_list(40, 40))


@pytest.mark.parametrize(
    "meet",
    [jnp.multiply, lambda a, b: jnp.concatenate([a, b]), lambda a, b: a @ b.T],
    ids=["product", "concatenation", "dot"],
)
def test_a_list_meets_hubs(meet):
    senders, receivers = ring_with_hubs(N, (3, 20))

    def fn(x, i, j):
        hubs = jax.ops.segment_sum(jnp.sin(dense(x))[senders], receivers, N)
        return jnp.sin(meet(summed(x, i, j), hubs / 4))

    right(fn, normal(N, 2), edge_list(N, N))


def test_a_determinant_costs_its_entries():
    def flops(n, threshold):
        fn = traced(network([], "slogdet"), edge_list(n, 2 * n))
        return dot_flops(fn, normal(n, 2), threshold=threshold)

    assert flops(100, "auto") < 9 * flops(50, "auto") and 20 * flops(100, "auto") < flops(100, 0)


def test_a_pair_list_costs_what_padded_rows_do():
    n, k, w = 128, 6, normal(32, 32)
    near = np.random.default_rng(0).integers(n, size=(n, k))

    def rows(x, near):
        h = jnp.tanh(dense(x, 32))
        return jnp.tanh(jnp.tanh(h + (h[:, None] * h[near]).sum(1)) @ w).sum()

    def pairs(x, i, j):
        h = jnp.tanh(dense(x, 32))
        return jnp.tanh(jnp.tanh(h.at[i].add(h[i] * h[j])) @ w).sum()

    edges = np.stack([np.repeat(np.arange(n), k), near.ravel()])
    padded = dot_flops(traced(rows, near[None]), normal(n, 3))
    assert dot_flops(traced(pairs, edges), normal(n, 3)) <= 1.1 * padded


def test_the_workload_takes_few_flops():
    fn, params, walkers = models.pair_list(128, 1)
    assert sum(row.flops for row in sparselap.explain(fn, params, walkers[0], argnums=1).rows) < 5e9


@pytest.mark.core
def test_training_a_batch():
    fn, edges = network(["layers"], "slogdet"), np.stack([edge_list(N, N, seed) for seed in (0, 1)])

    def gradient(threshold):
        def loss(w):
            one = sparselap.laplacian(lambda x, e: fn(x * w, *e).sum(), threshold, argnums=0)
            return jax.vmap(one)(normal(2, N, 2), edges).sum()

        return jax.jit(jax.grad(loss))(normal(2))

    assert_close(gradient("auto"), gradient(0))


@pytest.mark.slow
def test_a_signed_coefficient_and_a_nested_laplacian():
    fn, x = traced(network(["centred"], "slogdet"), edge_list(N, N)), normal(N, 2)
    a = normal(N, 2, seed=1)
    signed = (sparselap.second_order(fn, a, sparsity_threshold=t) for t in ("auto", 0))
    assert_close(*(jax.jit(operator)(x) for operator in signed))
    small = traced(network([], "total"), edge_list(12, 6))
    assert_agrees(sparselap.laplacian(small), normal(12, 2), thresholds=["auto"])


def test_self_edges_cancel_before_they_are_squared():
    def fn(x, i, j):
        offset = x[i] - x[j]
        unit = offset / jnp.sqrt((offset**2).sum(1, keepdims=True) + 1e-10)
        return (x.at[i].add(unit) ** 2).sum()

    fn, x = traced(fn, edge_list(N, N) % N), normal(N, 3)
    exact = jax.jit(sparselap.laplacian(fn))(x)
    assert_close(jax.jit(sparselap.laplacian(fn))(np.float32(x)), exact, 1e-4)


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_what_an_edge_reads_from_its_receiver_needs_no_entry(mode):
    def fn(x, i, j):
        return jnp.tanh(jax.ops.segment_sum(jnp.sin(x[i] * x[j]).sum(1), i, len(x), mode=mode))

    right(fn, normal(N, 2), edge_list(N, N))
    report = sparselap.explain(fn, normal(100, 2), *np.int32(edge_list(100, 300)), argnums=0)
    assert report.rows[-1].width == {"drop": 2 + 2 * 3, "clip": 4 * 3}[mode]


def test_padding_that_is_sliced_off_spoils_no_gradient():
    edges = np.array([[0, 1, 2, 3, N, N], [1, 2, 5, 7, N, N]])

    def fn(w, r, i, j):
        distance = jnp.sqrt(((r[i] - r[j]) ** 2).sum(-1, keepdims=True))
        return jnp.tanh(
            jax.ops.segment_sum(jnp.exp(-distance * np.arange(1, 3)), i, N + 1)[:-1] @ w
        ).sum()

    def gradient(threshold):
        return jax.jit(jax.grad(sparselap.laplacian(fn, threshold, argnums=1)))(
            normal(2, 2), normal(N, 2), *edges
        )

    assert_close(gradient("auto"), gradient(0))


@pytest.mark.parametrize(
    "other",
    [
        lambda i: i.astype(np.int32),
        lambda i: jax.lax.broadcast_in_dim(i, (2, 2, 1), (1, 0))[..., 0],
    ],
)
def test_indices_that_only_look_alike(other):
    i = np.array([[0, 5], [7, np.iinfo(np.int64).max]])
    right(lambda r, i: jnp.sin(r[i] + r[other(i)]), normal(30), [i])
