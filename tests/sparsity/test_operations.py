"""The operations against NumPy, on Jacobians with arbitrary masks."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparselap import sparsity
from sparselap.sparsity import Contraction, Directions, Jacobian
from sparselap.sparsity.addition import summed
from sparselap.sparsity.masks import Mask
from sparselap.sparsity.terms import DenseTerm, Term
from tests.oracle import assert_close

COUNT = 24


def random_terms(rng, shape):
    def some_axes():
        return tuple(size if rng.random() < 0.6 else 1 for size in shape)

    for _ in range(rng.integers(1, 4)):
        scale = rng.standard_normal((1, *some_axes())) if rng.random() < 0.5 else None
        if rng.random() < 0.2:
            yield DenseTerm(rng.standard_normal((COUNT, *some_axes())), scale)
            continue
        width = rng.choice([1, 2, 3, 10])
        index = rng.random((COUNT, *some_axes())).argsort(0)[:width].astype(np.int32)
        data = rng.standard_normal((width, *some_axes()))
        if rng.random() < 0.5:
            unused = rng.random((rng.choice([1, width]), *some_axes())) < 0.3
            index, data = np.where(unused, COUNT, index), np.where(unused, 0, data)
        yield Term.of(Mask(index, COUNT), data, scale)


def dense_of(terms, shape):
    total = np.zeros((COUNT, *shape))
    for term in terms:
        index = term.mask.index if term.mask else np.arange(COUNT).reshape(-1, *[1] * len(shape))
        for d in range(COUNT):
            total[d] += np.where(index == d, term.product(), 0).sum(0)
    return total


@st.composite
def contractions(draw):
    roles = draw(st.lists(st.sampled_from(["lro", "lr", "lo", "ro", "l"]), max_size=4))
    sides = [
        tuple(draw(st.permutations([i for i, role in enumerate(roles) if side in role])))
        for side in "lro"
    ]
    return Contraction(*sides), [draw(st.integers(1, 5)) for _ in roles]


@given(contractions(), st.sampled_from([0, 3, "auto", 1.0]), st.integers(0, 2**32))
def test_add_contract_and_inner(contraction, threshold, seed):
    (spec, sizes), rng = contraction, np.random.default_rng(seed)
    shapes = [tuple(sizes[label] for label in side) for side in (spec.left, spec.right)]
    terms = [list(random_terms(rng, shape)) for shape in shapes]
    a, b = map(dense_of, terms, shapes)

    @jax.jit
    def run(terms):
        zeros = (Jacobian(Directions(COUNT, threshold), shape, np.dtype(float)) for shape in shapes)
        left, right = map(summed, zeros, terms)
        product = sparsity.contract(left, b[0] + 1, spec)
        inners = [
            sparsity.inner(*args)
            for args in ((left, left), (left, right, spec), (product, product))
        ]
        return (
            sparsity.densify(left),
            sparsity.densify(product),
            *(0 if x is None else x for x in inners),
        )

    product = np.einsum(a, [9, *spec.left], b[0] + 1, spec.right, [9, *spec.out])
    both = np.einsum(a, [9, *spec.left], b, [9, *spec.right], spec.out)
    for got, want in zip(
        run(terms), (a, product, (a * a).sum(0), both, (product**2).sum(0)), strict=True
    ):
        assert_close(np.broadcast_to(got, want.shape), want)
