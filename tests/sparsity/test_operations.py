"""The operations against NumPy, on Jacobians with arbitrary sparsity patterns."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparselap import sparsity
from sparselap.sparsity import Contraction, Directions, Jacobian
from sparselap.sparsity.operations.addition import sum_terms
from tests.oracle import assert_close
from tests.sparsity.arrays import COUNT, dense_of, random_terms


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
        left, right = map(sum_terms, zeros, terms)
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
