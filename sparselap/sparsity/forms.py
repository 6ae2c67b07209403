"""The same Jacobian in another form."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import Mask
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import expand


@Operation
def densify(jacobian: Jacobian) -> Array:
    """The plain array `(directions, *shape)`."""
    return pack(jacobian, None)


def pack(jacobian: Jacobian, mask: Mask | None) -> Array:
    """The full-size array of a Jacobian in the slots of `mask` (None: dense), which covers it."""
    shape = (mask.width if mask else jacobian.directions.slots, *jacobian.shape)
    if jacobian.is_zero:
        return jnp.zeros(shape, jacobian.dtype)
    first, *rest = (
        term.folded().aligned(mask, jacobian.directions).product() for term in jacobian._terms
    )
    return expand(sum(rest, first), shape)


def partition(jacobian: Jacobian) -> tuple[Jacobian, Jacobian]:
    """The dense terms and the indexed terms of a Jacobian that has no annex."""
    dense = [term for term in jacobian._terms if term.mask is None]
    return jacobian._with(dense), jacobian._with(t for t in jacobian._terms if t not in dense)


@Operation
def as_terms(jacobian: Jacobian) -> Jacobian:
    """Without an annex, and so as wide as its widest row."""
    return jacobian


@Operation
def under(jacobian: Jacobian, directions: Directions) -> Jacobian:
    """For further operations with the threshold or the metric of `directions`."""
    return replace(jacobian, directions=directions.knowing(jacobian.directions))
