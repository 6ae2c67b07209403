"""What stays sparse. A dense fallback would pass every test of values, so these read the masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from sparselap import laplacian
from tests.oracle import (
    assert_agrees,
    assert_close,
    assert_exact_mask,
    equations,
    largest_array,
    masks,
    normal,
    primitives,
    traced,
)

X, W = normal(5, 3), normal(3, 4)
N = 90
BIG = normal(N, 3)
DENSE_PAIRS = 3 * N * N * N


def rows(x):
    return jnp.tanh(x @ W)


def pairs(x):
    return x[:, None] - x[None]


def two_streams(x):
    return jnp.concatenate([jnp.concatenate([rows(x), rows(x) * x.sum()], 1)], 0)


def test_a_run_time_slice_stays_a_slice_and_sparse_along_whole_axes():
    def f(x):
        row = jnp.argmax(x[:, 0]) - 7  # Negative, and so counted from the end or clamped.
        taken = lax.dynamic_slice_in_dim(jnp.sin(x), row, 2)
        updated = (lax.dynamic_update_slice_in_dim(a, taken**2, -row, 0) for a in (x, X))
        return *updated, lax.dynamic_update_slice_in_dim(jnp.sin(x), X[:2], row, 0)

    assert_agrees(f, X)
    assert all(mask.sum(0).max() == len(X) for mask in masks(f, X))
    assert not {"gather", "scatter"} & set(primitives(f, X, threshold=0))


EXACT = {
    "slice after a wide concatenation": lambda x: jnp.concatenate(
        [rows(x), rows(x)[1:].sum(0)[None] / 9]
    )[:2, :],
    "split of two streams": lambda x: jnp.split(two_streams(x), 2, 1),
    "slices of two streams": lambda x: (two_streams(x)[1:, :3:2], two_streams(x)[:, 1]),
    "gathers from two streams": lambda x: (
        two_streams(x)[np.array([[0], [2], [4]]), np.array([1, 3])],
        two_streams(x)[:, np.array([[0, 1], [2, 3]])],
    ),
    "gathers from pieces that are no slices": lambda x: [
        jnp.concatenate([x, jnp.sin(x[::-1])], 1)[index]
        for index in [
            (np.array([0, 2]), np.array([1, 3])),
            (np.array([0, 2]), np.array([[1], [3]])),
            (slice(None), np.array([3, 1])),
            (slice(None), np.array([1, 1])),
            (slice(None), np.array([0, 1, 3])),
        ]
    ],
    "row of a stack": lambda x: jnp.stack([rows(x), rows(x) * x.sum()])[0],
    "transpose and reshape": lambda x: rows(x).T.reshape(2, 10)[:, ::3],
    "flip, roll, tile": lambda x: jnp.tile(jnp.roll(x[::-1], 1, 1), (2, 1)),
    "stack and unstack": lambda x: jnp.stack(list(rows(x))[::2], 1),
    "pad": lambda x: lax.pad(rows(x), x[0, 0], [(1, -1, 1), (2, 0, 0)]),
    "numpy indices": lambda x: rows(x)[np.array([4, -1, 0])],
    "jnp.triu_indices": lambda x: jnp.sin(pairs(x)[jnp.triu_indices(5, 1)]),
    "indices through jit": lambda x: jax.jit(lambda a, i: a[(i * 2) % 5])(rows(x), jnp.arange(3)),
    "fill": lambda x: rows(x).at[np.array([1, 7])].get(mode="fill", fill_value=1.0),
    "take_along_axis": lambda x: jnp.take_along_axis(x, np.array([[2], [0], [1], [1], [0]]), 1),
    "columns of a quadratic": lambda x: -(x**2 @ W + x @ W)[:, np.array([0, 0, 3, 1])],
    "columns of a linear map": lambda x: lax.pad(x @ W, x[0, 0], [(0, 0, 0), (0, 0, 1)]),
    "diagonal": lambda x: jnp.diagonal(rows(x)),
    "static mask": lambda x: jnp.where(jnp.arange(5)[:, None] < 2, x, x[::-1] ** 2),
    "set": lambda x: x.at[1:3].set(rows(x)[3:, :3]),
    "set with duplicates": lambda x: x.at[np.array([1, 1])].set(x[jnp.array([3, 3])] ** 2),
    "multiply": lambda x: x.at[np.array([0, 2])].multiply(x[3:], unique_indices=True),
    "subtract": lambda x: x.at[np.array([0, 0])].subtract(x[3:] ** 2),
    "segment_sum": lambda x: jax.ops.segment_sum(rows(x), np.array([2, 0, 2, 9, 2]), 4),
    "dynamic slices": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (9, 1), (2, 2)), (0, 0)
    ),
    "gram matrix": lambda x: rows(x) @ rows(x).T,
    "softplus and silu": lambda x: nn.softplus(x) * nn.silu(x),
    "complex modulus": lambda x: jnp.abs(jnp.exp(1j * x @ W) + 2),
    "product over rows": lambda x: x[:4].prod(0),
    "periodic wrap": lambda x: (x % 0.7, jnp.sin(x[1:] - x[:-1] - 0.7 * jnp.round(x[1:] / 0.7))),
    "fft of rows": lambda x: jnp.abs(jnp.fft.fft(rows(x))),
    "inverse for each row": lambda x: jnp.linalg.inv(rows(x).reshape(5, 2, 2)),
}


@pytest.mark.core
@pytest.mark.parametrize("name", EXACT)
def test_mask_is_exact(name):
    assert_exact_mask(EXACT[name], X)


ROW_LOCAL = {
    "relu": lambda h: nn.relu(h),
    "elu, gelu, hard_tanh": lambda h: nn.elu(h) + nn.gelu(h) + nn.hard_tanh(h),
    "max": lambda h: h - h.max(1, keepdims=True),
    "log_softmax": nn.log_softmax,
    "sort and top_k": lambda h: jnp.sort(h)[:, :2] * lax.top_k(h, 2)[0],
    "cumulative": lambda h: jnp.cumsum(h, 1) * jnp.cumprod(h, 1),
    "run-time columns": lambda h: h[:, jnp.argsort(h[0])],
    "run-time column for each row": lambda h: jnp.take_along_axis(h, h.argmax(1)[:, None], 1),
    "run-time scatter": lambda h: h.at[:, h[0].argmax()].add(h[:, 0]),
    "cholesky": lambda h: jnp.linalg.cholesky(h[:, :, None] * h[:, None] + jnp.eye(4))[:, -1],
    "convolution": lambda h: lax.conv(h[:, None], W[None, :1, :2], (1,), "SAME")[:, 0],
    "pooling": lambda h: lax.reduce_window(h, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"),
    "polyval": lambda h: jnp.polyval(W[0], h),
    "inner grad": jax.grad(lambda h: jnp.sin(h[:, 1:] * h[:, :-1]).sum()),
}


@pytest.mark.parametrize("name", ROW_LOCAL)
def test_rows_stay_apart(name):
    def f(x):
        return jnp.sin(ROW_LOCAL[name](rows(x)))

    assert_agrees(f, X, thresholds=["auto"])
    assert masks(f, X, threshold=3)[0].sum(0).max() == 3


def triu_sum(x, xp):
    i, j = xp.triu_indices(len(x), 1)
    return (1 / (1 + jnp.linalg.norm(x[i] - x[j], axis=-1))).sum()


PAIRS = {
    "kernel times input": lambda x: jnp.sin(jnp.exp(-(pairs(x) ** 2).sum(-1)) @ x).sum(),
    "normalised kernel": lambda x: (lambda k: jnp.sin(k / k.sum(1, keepdims=True) @ x).sum())(
        1 / (1 + (pairs(x) ** 2).sum(-1))
    ),
    "numpy pair sum": lambda x: triu_sum(x, np),
    "jax pair sum": lambda x: triu_sum(x, jnp),
    "pair network": lambda x: jnp.tanh(
        jnp.tanh(jnp.concatenate([pairs(x), pairs(x) ** 2], -1) @ normal(6, 4)).mean(1)
    ).sum(),
    "minimum image": lambda x: jnp.exp(
        -((pairs(x) - 2 * jnp.round(pairs(x) / 2)) ** 2).sum(-1)
    ).sum(),
    "nearest distance": lambda x: ((pairs(x) ** 2).sum(-1) + 99 * jnp.eye(len(x))).min(1).sum(),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_need_no_dense_pair_jacobian(name):
    assert_agrees(PAIRS[name], X)
    for threshold in (6, "auto"):
        assert largest_array(PAIRS[name], BIG, threshold=threshold) < DENSE_PAIRS / 8
    assert largest_array(PAIRS[name], BIG, threshold=0) >= DENSE_PAIRS / 2


def test_a_product_over_pairs_widens_gradually():
    def f(x):
        return (1 + (pairs(x) ** 2).sum(-1) / 1e3)[np.triu_indices(len(x), 1)].prod()

    assert_agrees(f, X)
    assert largest_array(f, BIG) < DENSE_PAIRS / 8


def test_a_tracked_value_with_an_empty_mask_goes_through_the_generic_rule():
    assert_agrees(lambda x: jnp.cumprod(jnp.pad(x, 2, constant_values=2)[:2], 0), X)


def test_a_stencil_stays_a_short_sum():
    def smooth(layers):
        def f(u):
            for _ in range(layers):
                u = jnp.tanh(u + sum(jnp.roll(u, s, a) for s in (1, -1) for a in (0, 1)) / 4)
            return u

        return f

    u = normal(16, 16)
    assert masks(smooth(3), u)[0].sum(0).max() == 25
    assert sum(primitives(smooth(6), u).values()) < 4 * sum(primitives(smooth(3), u).values())


@pytest.mark.parametrize(
    "activation", [nn.silu, nn.gelu, lambda a: a * jnp.tanh(a) / (2 + jnp.cos(a))]
)
def test_an_elementwise_chain_costs_one_sum_over_directions(activation):
    assert primitives(lambda v: activation(v @ W), X, threshold=0)["reduce_sum"] == 1


def test_derived_dots_copy_precision_and_element_type():
    def f(x):
        h = x.astype(jnp.float32)
        h = lax.dot(h, W.astype(np.float32), precision="high", preferred_element_type=jnp.float64)
        return lax.dot(jnp.sin(h), h.T, precision="high", preferred_element_type=jnp.float64)

    dots = [
        e.params for e in equations(traced(f, X, threshold=0)) if e.primitive.name == "dot_general"
    ]
    assert len(dots) > 5
    assert {(p["precision"][0], p["preferred_element_type"]) for p in dots} == {
        (lax.Precision.HIGH, np.dtype(float))
    }


def test_padded_molecule_equals_the_unpadded_one():
    def log_psi(x, present):
        both = present[:, None] & present
        h = rows(x)
        h = nn.softmax(h @ h.T, where=present) @ h
        off = both & ~jnp.eye(len(x), dtype=bool)
        distance = jnp.sqrt(jnp.where(off, (pairs(x) ** 2).sum(-1), 1))
        matrix = jnp.where(both, jnp.sin(h @ normal(4, 5)[:, : len(x)]), jnp.eye(len(x)))
        return jnp.linalg.slogdet(matrix)[1] + jnp.where(off, 1 / distance, 0).sum()

    run = jax.jit(laplacian(log_psi, argnums=0))
    assert_close(
        run(np.pad(X[:3], ((0, 2), (0, 0))), np.arange(5) < 3), run(X[:3], np.ones(3, bool))
    )


def test_a_select_stops_nan_in_every_kind_of_term():
    def f(x):
        bad = jnp.sqrt(x - 9)
        return [jnp.where(x > 9, y, x**2) for y in (bad, bad.sum(), bad @ W[:, :3], bad.sum(0) * x)]

    for threshold in (0, "auto"):
        for y in jax.jit(laplacian(f, threshold))(X):
            assert_close(y, np.full(X.shape, 2.0))


def test_an_envelope_sums_over_directions_at_the_shape_of_the_distances():
    def decays(x):
        distance = jnp.linalg.norm(x[:, None] - normal(4, 3), axis=-1, keepdims=True)
        return jnp.exp(-distance * normal(4, 50, seed=1) ** 2)

    def envelope(x):
        return (normal(4, 50) * decays(x)).sum(1)

    assert_agrees(envelope, X)
    assert largest_array(envelope, BIG) == N * 4 * 50
    assert "reduce_max" not in primitives(decays, BIG)  # No scale had to be kept from overflowing.


def test_a_few_slots_are_summed_without_a_reduction():
    assert "reduce_sum" not in primitives(lambda x: jnp.sin(rows(x) @ normal(4, 4)), X)


def test_the_laplacian_of_a_short_sum_of_large_slices_needs_no_reduction():
    def f(x):
        return jnp.sin(x[:, :, None] * normal(3, 2000)).sum(1)

    assert_agrees(f, X, thresholds=["auto"])
    assert primitives(f, X)["reduce_sum"] == 1  # The value's.


@pytest.mark.core
def test_the_laplacian_of_a_short_sum_can_be_mapped_and_differentiated():
    def f(x):
        return jnp.sin(x[:, None] * normal(3, 2**13)).sum(0).mean()

    def slopes(fn):
        return jax.jit(jax.grad(lambda xs: jax.vmap(fn)(xs).sum()))(X)

    assert_close(slopes(laplacian(f)), slopes(lambda x: jnp.trace(jax.hessian(f)(x))))
    assert_agrees(laplacian(f), X[0])
