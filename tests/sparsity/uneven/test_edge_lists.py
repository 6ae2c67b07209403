"""Message passing on static and on traced edge lists, and with sparse matrices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

from benchmarks import models
from sparselap import jacobian_sparsity, laplacian
from tests.oracle import assert_agrees, assert_close, equations, largest_array, normal
from tests.sparsity.uneven.layers import EDGE_VALUES, REDUCTIONS, layer, ring_with_hubs


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_nodes_mask_is_its_neighbourhood(reduction):
    senders, receivers = (ends[1:] for ends in ring_with_hubs(30, (4, 20)))  # Node 0 hears none.
    heard = np.zeros((30, 30), bool)
    heard[senders, receivers] = heard[receivers, receivers] = True
    fn = partial(layer, senders=senders, receivers=receivers, reduction=reduction)
    mask = jacobian_sparsity(fn, normal(30, 2)).reshape(30, 2, 30, 3)
    np.testing.assert_array_equal(mask, np.broadcast_to(heard[:, None, :, None], mask.shape))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("degree", [1000, 2000])
def test_a_hub_does_not_make_every_node_wide(reduction, degree):
    senders, receivers = ring_with_hubs(2000, (7, degree))
    fn = partial(layer, senders=senders, receivers=receivers, reduction=reduction, width=16)
    assert largest_array(fn, normal(2000, 3)) < 6000 * 2000 * 16 / 8


def test_a_hub_stays_apart_through_reshapes():
    def fn(x):
        senders, receivers = ring_with_hubs(len(x), (7, len(x)))
        h = jax.ops.segment_sum(x[senders], receivers, len(x))
        return jnp.sin(jnp.sin(h.ravel()).reshape(-1, 2)).reshape(-1, 2, 2)

    assert_agrees(fn, normal(20, 4), thresholds=["auto"])
    assert largest_array(fn, normal(2000, 4)) < 100 * 2000 * 4


@pytest.mark.parametrize(
    "after",
    [
        lambda h: h.reshape(2, -1, 4),  # As with two types of edges.
        lambda h: h.reshape(5, 2, -1),
        lambda h: jax.ops.segment_sum(h, np.arange(len(h)) % 3 + jnp.isnan(h).any(), 3),
    ],
    ids=["split", "regrouped", "summed by graph"],
)
def test_a_hub_stays_apart_where_its_axis_does_not_last(after):
    def fn(x):
        senders, receivers = ring_with_hubs(len(x), (7, len(x)))
        return jnp.sin(after(jax.ops.segment_sum(jnp.sin(x[senders]), receivers, len(x))))

    assert_agrees(fn, normal(20, 4), thresholds=["auto"])
    assert largest_array(fn, normal(2000, 4)) < 8000 * 2000 * 4 / 16


def uneven(n):
    """A ring in which the first 8 nodes all hear each other, and none is a hub."""
    pairs = np.indices((8, 8)).reshape(2, -1)
    return np.concatenate([ring_with_hubs(n), ring_with_hubs(n)[::-1], pairs], 1)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_second_round_pads_no_node_to_both_the_highest_degree_and_width(transposed):
    def fn(x):
        senders, receivers = uneven(len(x))
        h = jnp.tanh(x @ normal(2, 3))
        for _ in range(2):
            messages = h[senders] * h[receivers] / 2
            if transposed:
                h = jnp.sin(jnp.zeros_like(h.T).at[:, receivers].add(messages.T)).T
            else:
                h = jnp.sin(jax.ops.segment_sum(messages, receivers, len(x)))
        return h

    x = normal(40, 2)
    assert_agrees(fn, x, thresholds=["auto", 22])
    assert_agrees(fn, x, thresholds=[22], chunk_size=30)
    assert largest_array(fn, x) <= 22 * uneven(40).shape[1] * 3


def test_a_round_that_turns_the_nodes_dense_is_not_padded():
    def fn(x):
        senders, receivers = uneven(len(x))
        for _ in range(2):
            x = jnp.sin(jax.ops.segment_sum(x[senders], receivers, len(x)))
        return x

    x = normal(40, 1)
    assert_agrees(fn, x, thresholds=[10])
    assert largest_array(fn, x, threshold=10) <= 40 * 40


def test_few_traced_edges_and_a_batch_of_graphs():
    def fn(x):
        edges = np.arange(12).reshape(2, 2, 3) % 5 + jnp.isnan(x).any()
        return jax.vmap(partial(layer, edge="copy"))(x, *edges)

    assert_agrees(fn, normal(2, 10, 2), thresholds=["auto"])


def largest_with_traced_edges(fn, n):
    edges = np.zeros((2, 5 * n), int)
    jaxpr = jax.make_jaxpr(laplacian(fn, argnums=0, chunk_size=3 * n))(normal(n, 3), *edges)
    return max(v.aval.size for eqn in equations(jaxpr) for v in eqn.outvars)


@pytest.mark.core
@pytest.mark.parametrize("edge", EDGE_VALUES)
def test_a_total_over_traced_edges_is_linear_in_their_number(edge):
    def total(x, senders, receivers):
        h = jnp.tanh(x @ normal(3, 8))
        return jnp.sin(jnp.sin(EDGE_VALUES[edge](h[senders], h[receivers])).sum())

    assert largest_with_traced_edges(total, 500) <= 6 * 2500 * 8


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_traced_edges_reach_their_nodes_without_turning_dense(reduction):
    assert (
        largest_with_traced_edges(lambda *a: layer(*a, reduction=reduction).sum(), 500)
        <= 6 * 6 * 2500  # The slots of each edge, compared in pairs.
    )


@pytest.mark.parametrize("edges", [np.zeros((2, 0), int), np.array([[0, 9, 1, 1], [1, 1, 9, -1]])])
def test_empty_graphs_and_padding(edges):
    for shift in (lambda x: 0, lambda x: jnp.isnan(x).any()):
        assert_agrees(
            lambda x, s=shift: layer(x, *(e + s(x) for e in edges)),
            normal(6, 2),
            thresholds=["auto"],
        )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_training_a_batch(traced):
    edges = ring_with_hubs(12, (4, 20))

    def fn(w, x, given):
        return layer(x @ w, *(given if traced else edges), reduction="softmax").sum()

    def plain(w, x, given):
        return jnp.trace(jax.hessian(fn, 1)(w, x, given).reshape(24, 24))

    def trained(g):
        batched = jax.vmap(g, (None, 0, None))
        return jax.jit(jax.grad(lambda *args: (batched(*args) ** 2).sum()))

    args = normal(2, 2), normal(2, 12, 2), edges
    assert_close(trained(laplacian(fn, argnums=1))(*args), trained(plain)(*args))


def test_graph_attention_is_right_and_linear_in_the_nodes():
    fn, params, (x,) = models.graph_attention(30, 1, width=4, heads=2)
    assert_agrees(partial(fn, params), x, thresholds=["auto"])
    small, large = (
        largest_array(partial(fn, params), x)
        for fn, params, (x,) in (models.graph_attention(n, 1) for n in (300, 3000))
    )
    assert large <= 12 * small


def adjacency(n, *hubs):
    senders, receivers = ring_with_hubs(n, *hubs)
    indices = np.concatenate([np.stack([receivers, senders], 1), [[n, n]]])  # The last is padding.
    return BCOO((jnp.asarray(normal(len(indices))), jnp.asarray(indices)), shape=(n, n))


@pytest.mark.core
def test_sparse_matrices():
    matrix, large = adjacency(10, (2, 12)), adjacency(2000, (2, 2000))

    def fn(x):
        h = jnp.sin(x)
        return jnp.sin(matrix @ h), jnp.sin(h.T @ matrix), jnp.sin(matrix.T @ h[:, 0])

    assert_agrees(fn, normal(10, 2), thresholds=[0, "auto"])
    assert largest_array(lambda x: jnp.sin(large @ jnp.sin(x)), normal(2000, 3)) < 100 * 2000 * 3


@pytest.mark.parametrize("own_entries", [False, True])
def test_sparse_matrices_under_vmap(own_entries):
    def fn(x):
        matrix = adjacency(len(x))

        def product(column):
            data = matrix.data * (column[0] if own_entries else 1)
            return BCOO((data, matrix.indices), shape=matrix.shape) @ column

        return jnp.sin(jax.vmap(product, 1, 1)(jnp.sin(x)))

    assert_agrees(fn, normal(6, 2), thresholds=["auto"])
    assert largest_array(fn, normal(500, 2)) < 10 * 500 * 2


class Tensor:
    """Another library's array, which offers what PyTorch's does."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.core
def test_foreign_tensors_come_in_by_dlpack():
    x, i = Tensor(np.array([1.0, 2.0])), Tensor(np.array([1, 1]))
    ours = laplacian(lambda x, i: (x[i] ** 3).sum(), argnums=0)
    assert ours(jnp.from_dlpack(x), jnp.from_dlpack(i)) == 24
    for position, args in enumerate([(x, i.array), (x.array, i)]):
        message = rf"test_edge_lists.py:\d+: argument {position} is a .*Tensor.*from_dlpack"
        with pytest.raises(TypeError, match=message):
            ours(*args)


def test_hubs_that_between_them_cover_every_row():
    def fn(x):
        a, b = (
            jax.ops.segment_sum(jnp.sin(x[senders]), receivers, 16)[:2]
            for senders, receivers in (ring_with_hubs(16, (node, 20)) for node in (0, 1))
        )
        return jnp.sin(a * b)

    assert_agrees(fn, normal(16, 2), thresholds=["auto", 1.0])


def test_attention_on_traced_edges_is_sparse_if_it_divides_last():
    def attention(x, senders, receivers):
        weights = jnp.exp((x[senders] * x[receivers]).sum(-1, keepdims=True))
        above, below = (
            jax.ops.segment_sum(y, receivers, len(x)) for y in (weights * x[senders], weights)
        )
        return jnp.tanh(above / (1 + below)).sum()

    assert largest_with_traced_edges(attention, 500) <= 1500 * 500  # A table of their positions.


def test_a_sum_over_many_thousands_of_edges():
    """NumPy 2.4 unravels an array of this size wrongly if its last axis has size 1."""
    sources, targets = np.random.default_rng(0).integers(0, 30, (2, 9000))
    assert_agrees(
        lambda x: jax.ops.segment_sum(jnp.sin(x[sources]), targets, 30) ** 2,
        normal(30, 2),
        thresholds=(0, "auto"),
    )
