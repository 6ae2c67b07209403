"""These helpers make equal and opposite derivatives cancel exactly.

On the diagonal of x[:, None] - x, the two sides' Jacobians are equal and opposite. A softened
distance has a slope of 1e6 there, so in float32 any rounding error that is left becomes a wrong
Laplacian. The sides must therefore be rounded alike, and meet before anything squares them.

Such a sum is an *outer* one, as in an outer product: each side is broadcast along an axis on which
the other varies.
"""

from collections.abc import Sequence
from itertools import combinations

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap.sparsity.arrays.axes import Shape
from sparselap.sparsity.operations.forms import sum_in_slots
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.terms import DenseTerm, Term


def terms_to_add(jacobians: Sequence[Jacobian]) -> list[Term]:
    """Return the terms of all `jacobians`, in a form in which those of an outer difference cancel.

    In floats, (a + b) - (a + b) is zero, but a + b - a - b is not. So if a side has several dense
    terms, each side adds up its own terms before they meet the other's.
    """
    sides = [jacobian._terms for jacobian in jacobians]
    dense = [found for side in sides if (found := [term for term in side if not term.pattern])]
    several = len(dense) > 1 and max(map(len, dense)) > 1
    shapes = (lax.broadcast_shapes(*(term.compact_shape for term in side)) for side in dense)
    if several and any(are_outer_shapes(*pair) for pair in combinations(shapes, 2)):
        return [
            DenseTerm(sum_in_slots(map(rounded, j._terms), None, j.directions)) for j in jacobians
        ]
    return [term for side in sides for term in side]


def are_outer_dense_terms(a: Term, b: Term) -> bool:
    """Say whether both terms are dense, and each is broadcast along an axis where the other varies.

    Those of x[:, None] - x are. Unless they are merged, their diagonals cancel only after being
    squared, or scaled by a large slope. A softmax's logits and their mean are not: the mean varies
    along fewer axes than the logits do, and along no others.
    """
    shapes = (a.data.shape, b.data.shape), (a.compact_shape, b.compact_shape)
    return not (a.pattern or b.pattern) and any(are_outer_shapes(*pair) for pair in shapes)


def are_outer_shapes(a: Shape, b: Shape) -> bool:
    """Say whether each shape is larger than the other along some axis, as (n, 1) and (1, n) are."""
    difference = np.subtract(a, b)
    return bool((difference < 0).any() and (difference > 0).any())


def rounded(term: Term) -> Term:
    """Multiply the term's scale into its data, and force that product to be rounded, by a select.

    In a · b - a · b, a fused multiply-add would round only one of the products, and leave their
    difference.
    """
    product = term.product()
    return Term.of(term.pattern, jnp.where(jnp.isfinite(product), product, product - product))
