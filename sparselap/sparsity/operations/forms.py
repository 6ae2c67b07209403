"""These functions return the same Jacobian in another form."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from sparselap.sparsity.arrays.axes import expand
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Jacobian, UnevenRows
from sparselap.sparsity.storage.patterns import Pattern
from sparselap.sparsity.storage.terms import Term


def densify(jacobian: Jacobian) -> Array:
    """Return the Jacobian as a plain array `(directions, *shape)`, or a window's rows of that."""
    if uneven := jacobian._uneven:
        return uneven.densify(jacobian._even)
    return to_array(jacobian, None)


def to_array(jacobian: Jacobian, pattern: Pattern | None) -> Array:
    """Return the Jacobian as one full-size array, in the slots of `pattern`.

    The pattern must cover it. None means dense.
    """
    jacobian = as_terms(jacobian)
    shape = (pattern.width if pattern else jacobian.directions.slots, *jacobian.shape)
    if jacobian.is_zero:
        return jnp.zeros(shape, jacobian.dtype)
    return expand(sum_in_slots(jacobian._terms, pattern, jacobian.directions), shape)


def sum_in_slots(terms: Iterable[Term], pattern: Pattern | None, directions: Directions) -> Array:
    """Align `terms` to the slots of `pattern` and add them up. Constant axes keep size 1."""
    first, *rest = (term.premultiplied().aligned(pattern, directions).product() for term in terms)
    return sum(rest, first)


def partition(jacobian: Jacobian) -> tuple[Jacobian, Jacobian]:
    """Split a Jacobian into its dense terms and its sparse terms. It must store no rows apart."""
    assert jacobian._uneven is None
    dense = [term for term in jacobian._terms if term.pattern is None]
    return jacobian._with(dense), jacobian._with(t for t in jacobian._terms if t.pattern)


def as_terms(jacobian: Jacobian) -> Jacobian:
    """Return the same Jacobian as a plain sum of terms, with no rows stored apart.

    A sum over a graph's edges stores some rows apart: see `sparsity/uneven/`. Merging them pads
    every row to the widest.
    """
    return jacobian._uneven.merged(jacobian._even) if jacobian._uneven else jacobian


def of_one_class(
    jacobians: Sequence[Jacobian],
) -> tuple[type[UnevenRows] | None, Sequence[Jacobian]]:
    """Return how `jacobians` store rows apart (`Hubs`, `CooList` or None), and those to use.

    Where hubs meet a COO list, neither form can hold the result, so all are merged into terms.
    For a matrix, the hubs become lists instead.
    """
    classes = {type(jacobian._uneven) for jacobian in jacobians if jacobian._uneven}
    if len(classes) > 1 and jacobians[0].directions.for_matrix:
        return of_one_class([j._uneven.as_list(j._even) if j._uneven else j for j in jacobians])
    if len(classes) > 1:
        return None, list(map(as_terms, jacobians))
    return next(iter(classes), None), jacobians


def with_directions(jacobian: Jacobian, directions: Directions) -> Jacobian:
    """Return the same Jacobian, to be used with the threshold and the metric of `directions`."""
    if hubs := jacobian._hubs:
        jacobian = replace(jacobian, _uneven=hubs.holding(with_directions(hubs.data, directions)))
    return replace(jacobian, directions=directions)
