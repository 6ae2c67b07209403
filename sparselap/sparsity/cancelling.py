"""Making equal and opposite derivatives cancel exactly.

On the diagonal of x[:, None] - x, the two sides' Jacobians are equal and opposite. A softened
distance has a slope of 1e6 there, so in float32 any rounding error that is left becomes a wrong
Laplacian. The sides must therefore be rounded alike, and meet before anything squares them.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations

import jax.numpy as jnp
import numpy as np

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.jacobian import Jacobian, together
from sparselap.sparsity.terms import DenseTerm, Term


def prepared(jacobians: Sequence[Jacobian]) -> list[Term]:
    """The terms of all `jacobians`, in a form in which those of a pair difference cancel."""
    sides = [jacobian._terms for jacobian in jacobians]
    dense = [found for side in sides if (found := [term for term in side if not term.mask])]
    crossing = any(extents_cross(_reach(a), _reach(b)) for a, b in combinations(dense, 2))
    if crossing and max(map(len, dense)) > 1:
        return [_as_one(side, together(jacobians).directions) for side in sides]
    return [term for side in sides for term in side]


def _reach(terms: Iterable[Term]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(term.extent for term in terms))


def _as_one(terms: Iterable[Term], directions: Directions) -> Term:
    """In floats, (a + b) - (a + b) is zero, but a + b - a - b is not. So each side of a pair
    difference adds up its own terms before they meet the other's."""
    first, *rest = (rounded(term).aligned(None, directions).data for term in terms)
    return DenseTerm(sum(rest, first))


def dense_terms_cross(a: Term, b: Term) -> bool:
    """Whether both are dense, and each is broadcast along an axis on which the other is not.

    Those of x[:, None] - x are, and on the diagonal they are equal and opposite. Left apart, they
    would cancel only after being squared, or scaled by a large slope. A softmax's mean crosses
    nothing: it varies along fewer axes than the logits do, and along no others.
    """
    shapes = (a.data.shape, b.data.shape), (a.extent, b.extent)
    return not (a.mask or b.mask) and any(extents_cross(*pair) for pair in shapes)


def extents_cross(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    difference = np.subtract(a, b)
    return bool((difference < 0).any() and (difference > 0).any())


def rounded(term: Term) -> Term:
    """With the scale multiplied in, behind a select. In a · b - a · b, a fused multiply-add would
    round only one of the products, and leave their difference."""
    product = term.product()
    return Term.of(term.mask, jnp.where(jnp.isfinite(product), product, product - product))
