"""Any sequence of operations, on a Jacobian of any form, against the same on a dense array.

A step takes `(rng, jacobian, dense)` and returns the last two. A JAX array as an index counts as
known only at run time, and a NumPy array as static.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparselap import sparsity
from sparselap.sparsity import Contraction, Directions, Edges, FixedSlots, Jacobian
from sparselap.sparsity.arrays.axes import laid_along
from sparselap.sparsity.operations.addition import sum_terms
from sparselap.sparsity.storage.terms import AliasedTerm
from sparselap.sparsity.uneven.coo import CooList
from sparselap.sparsity.uneven.hubs import Hubs
from tests.oracle import assert_close
from tests.sparsity.arrays import COUNT, dense_of, random_terms

ROWS = COUNT // 2


def of_terms(rng, directions, shape=(3, 4)):
    terms = list(random_terms(rng, shape))
    like = Jacobian(directions, shape, np.dtype(float))
    return sum_terms(like, jax.tree.map(jnp.asarray, terms)), dense_of(terms, shape)


def gathered(rng, directions, rows):
    """Those `rows` of a matrix in which each element is a direction."""
    seed = sparsity.seed(directions, jnp.zeros((ROWS, 2)), np.arange(COUNT), None)
    weights, shape = rng.standard_normal((len(rows), 2)), (len(rows), 2)
    taken = sparsity.take(seed, shape, {0: rows[:, None]}, {1: 1})
    return sparsity.scale(taken, weights), weights


def dense_rows(rows, weights):
    return np.eye(COUNT).reshape(COUNT, ROWS, 2)[:, rows] * weights


def with_aliases(rng, directions):
    rows = rng.integers(ROWS, size=5)
    jacobian, weights = gathered(rng, directions, jnp.array(rows))
    return jacobian, dense_rows(rows, weights)


def summed_by(targets, dense, size):
    return np.einsum("dej,en->dnj", dense, targets[:, None] == np.arange(size))


def with_hubs(rng, directions):
    targets = rng.permutation([*range(10), *[rng.integers(10)] * 9])
    rows = rng.integers(4, size=len(targets))
    edges, weights = gathered(rng, directions, rows)
    links = Edges(edges.shape, (10, 2), np.arange(len(rows)), targets, {1: 1})
    jacobian = sparsity.static_segment_sum(edges, links)
    return jacobian, summed_by(targets, dense_rows(rows, weights), 10)


def with_entries(rng, directions):
    rows, targets = rng.integers(ROWS, size=7), rng.integers(7, size=7)  # 6 is dropped.
    edges, weights = gathered(rng, directions, jnp.array(rows))
    jacobian = sparsity.traced_segment_sum(
        edges, (6, 2), 0, jnp.array(targets)[:, None], {1: 1}, "targets"
    )
    return jacobian, summed_by(targets, dense_rows(rows, weights), 6)


def broadcastable(rng, shape):
    return rng.standard_normal([size if rng.random() < 0.6 else 1 for size in shape])


def either(rng, array):
    return jnp.array(array) if rng.random() < 0.5 else array


def scale(rng, j, a):
    factor = broadcastable(rng, j.shape)
    return sparsity.scale(j, factor), a * factor


def apply_scales(rng, j, a):
    return sparsity.apply_scales(j), a


def select(rng, j, a):
    where = broadcastable(rng, j.shape) > -0.5
    return sparsity.select(j, either(rng, where)), a * where


def broadcast(rng, j, a):
    axis = int(rng.integers(a.ndim))
    a = np.stack([a, a], axis + 1)
    return sparsity.broadcast(j, a.shape[1:], [i for i in range(a.ndim - 1) if i != axis]), a


def transpose(rng, j, a):
    order = rng.permutation(len(j.shape))
    return sparsity.transpose(j, order.tolist()), a.transpose(0, *order + 1)


def reshape(rng, j, a):
    a = a.reshape(COUNT, *[(-1,), (1, *j.shape), j.shape[::-1]][rng.integers(3)])
    return sparsity.reshape(j, a.shape[1:]), a


def cut(rng, j, a):
    axis = int(rng.integers(len(j.shape)))
    span = range(rng.integers(j.shape[axis] // 2 + 1), j.shape[axis], rng.integers(1, 3))
    return sparsity.cut(j, {axis: span}), a.take(span, axis + 1)


def flip(rng, j, a):
    axis = int(rng.integers(len(j.shape)))
    return sparsity.flip(j, [axis]), np.flip(a, axis + 1)


def along_an_axis(rng, j):
    """An axis, the function that lays an index along it, and the other axes."""
    axis, rank = int(rng.integers(len(j.shape))), len(j.shape)
    kept = {other: other for other in range(rank) if other != axis}
    return axis, lambda at: {axis: laid_along(at, axis, rank)}, kept


def take(rng, j, a):
    axis, laid, kept = along_an_axis(rng, j)
    at = rng.choice(j.shape[axis], min(j.shape[axis], 4), replace=rng.random() < 0.5)
    a = a.take(at, axis + 1)
    return sparsity.take(j, a.shape[1:], laid(either(rng, at)), kept), a


def scatter(rng, j, a):
    axis, laid, kept = along_an_axis(rng, j)
    at = rng.integers(3, size=j.shape[axis])
    a = np.moveaxis(np.tensordot(a, np.eye(3)[at], (axis + 1, 0)), -1, axis + 1)
    return sparsity.scatter(j, a.shape[1:], laid(jnp.array(at)), kept, kept), a


def companion(rng, j, a):
    """Another Jacobian of the same shape."""
    if rng.random() < 0.3:
        return of_terms(rng, j.directions, j.shape)
    return [scale, select, flip][rng.integers(3)](rng, j, a)


def add(rng, j, a):
    other, b = companion(rng, j, a)
    return sparsity.add(j, other, cancelling=rng.random() < 0.3), a + b


def concatenate(rng, j, a):
    (other, b), axis = companion(rng, j, a), int(rng.integers(len(j.shape)))
    return sparsity.concatenate([j, other], axis), np.concatenate([a, b], axis + 1)


def contract(rng, j, a):
    labels, axis = tuple(range(len(j.shape))), int(rng.integers(len(j.shape)))
    matrix, out = rng.standard_normal((j.shape[axis], 3)), (*labels[:axis], 8, *labels[axis + 1 :])
    product = sparsity.contract(j, jnp.array(matrix), Contraction(labels, (axis, 8), out))
    return product, np.einsum(a, [9, *labels], matrix, [axis, 8], [9, *out])


def pack(rng, j, a):
    slots = FixedSlots.of(j)
    return slots.unpack(slots.pack(j)), a


def cross_a_jit(rng, j, a):
    return jax.jit(lambda j: j)(j), a


FORMS = {f.__name__: f for f in (of_terms, with_aliases, with_hubs, with_entries)}
STEPS = [scale, select, broadcast, transpose, reshape, cut, flip, take, scatter]
STEPS += [apply_scales, add, add, concatenate, contract, pack, cross_a_jit]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.sampled_from(["auto", 1.0, 6]),
    st.integers(0, 2**32),
)
def test_values_inner_products_and_masks(form, steps, threshold, seed):
    rng, wanted = np.random.default_rng(seed), []

    @jax.jit
    def run():
        j, a = FORMS[form](rng, Directions(COUNT, threshold))
        for step in steps:
            j, a = step(rng, j, a)
        other, b = companion(rng, j, a)
        assert j.shape == a.shape[1:] and sparsity.dependencies(j)[a != 0].all()
        wanted[:] = a, (a * a).sum(0), (a * b).sum(0)
        return sparsity.densify(j), sparsity.inner(j, j), sparsity.inner(j, other)

    for got, want in zip(run(), wanted, strict=True):
        assert_close(np.broadcast_to(0 if got is None else got, want.shape), want)


def test_each_start_has_its_form():
    rng, directions = np.random.default_rng(0), Directions(COUNT)
    assert isinstance(with_aliases(rng, directions)[0]._terms[0], AliasedTerm)
    assert isinstance(with_hubs(rng, directions)[0]._uneven, Hubs)
    assert isinstance(with_entries(rng, directions)[0]._uneven, CooList)
