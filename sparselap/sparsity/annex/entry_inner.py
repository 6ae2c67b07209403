"""The sum over directions, where a Jacobian holds a list of entries.

Each entry meets what the other Jacobian has along the entry's direction and in the entry's row. The
other's own list may run along another axis, as in Σ tr(M M): then that is a full column.
"""

from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from sparselap.sparsity.annex.entries import Entries, entries_of
from sparselap.sparsity.annex.hubs import hubs_of
from sparselap.sparsity.annex.listing import (
    array_of,
    as_data,
    is_clear_of,
    row_cover,
    without_entries,
)
from sparselap.sparsity.einsum import Contraction
from sparselap.sparsity.forms import as_terms
from sparselap.sparsity.inner import sum_of_products
from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.pointwise import scale
from sparselap.sparsity.rearrange import resized
from sparselap.sparsity.slots import expand, gather, keep, laid_along
from sparselap.sparsity.terms import Term


def listed_inner(left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
    first = without_entries(left)
    second = first if left is right else without_entries(right)
    parts = [sum_of_products(first, second, spec)]
    parts += [*_of_entries(left, right, spec), *_of_entries(right, first, spec.swapped())]
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None


def _of_entries(left: Jacobian, right: Jacobian, spec: Contraction) -> Iterator[Array]:
    """The entries of `left` with all of `right`."""
    if not (entries := entries_of(left)):
        return
    right, directions = as_terms(right) if hubs_of(right) else right, left.directions
    label, size = spec.left[entries.axis], left.shape[entries.axis]
    axis, data, rank = spec.right.index(label), entries.data, len(left.shape)
    if directions.metric:
        weights = directions.metric.applied(
            jnp.ones(len(entries), jnp.finfo(data.dtype).dtype), entries.directions, None
        )
        data = scale(data, laid_along(weights, entries.axis, rank))
    out = spec.out if label in spec.out else (label, *spec.out)
    shape = resized(right.shape, axis, len(entries))

    def total(other: Jacobian) -> Array:
        part = sum_of_products(data, other, replace(spec, out=out))
        assert part is not None
        at = out.index(label)
        part = expand(part, resized(part.shape, at, len(entries)))
        if label in spec.out:
            return entries.summed(part, at, size)
        return keep(part, entries.in_use(part.ndim, 0)).sum(0)

    clear = (
        axis == entries.axis
        and len(right.shape) == rank
        and is_clear_of(left, row_cover(right, axis))
    )
    for term in right._terms:
        if not term.mask:
            picked = _from_dense(term, entries, axis, right)
            yield directions.over_all_windows(total(as_data(expand(picked, shape))))
        elif not clear:
            yield total(as_data(expand(_from_indexed(term, entries, axis, right), shape)))
    if other := entries_of(right):
        same = (other.origin, other.places, other.axis) == (entries.origin, entries.places, axis)
        yield total(other.data if same else as_data(_from_entries(other, entries, axis, right)))


def _from_dense(term: Term, entries: Entries, axis: int, right: Jacobian) -> Array:
    rank, slots = len(right.shape), right.directions.dense_slots(entries.directions)
    rows = entries.rows if term.data.shape[axis + 1] > 1 else jnp.zeros_like(slots)
    at = {0: laid_along(slots.clip(0), axis, rank), axis + 1: laid_along(rows, axis, rank)}
    picked = gather(term.data, at, {other + 1: other for other in range(rank) if other != axis})
    picked = picked if term.scale is None else picked * entries.read(term.scale[0], axis)
    return keep(picked, laid_along(slots >= 0, axis, rank))


def _from_indexed(term: Term, entries: Entries, axis: int, right: Jacobian) -> Array:
    assert term.mask
    held = entries.read(right.directions.resolved(term.mask.index), axis + 1)
    hits = held == laid_along(entries.directions, axis + 1, len(right.shape) + 1)
    return keep(entries.read(term.product(), axis + 1), hits).sum(0)


def _from_entries(other: Entries, entries: Entries, axis: int, right: Jacobian) -> Array:
    rank, size = len(right.shape), right.shape[other.axis]
    table = other.table(right.directions.count, size)
    rows = laid_along(entries.rows, axis, rank)
    theirs = rows if other.axis == axis else laid_along(jnp.arange(size), other.axis, rank)
    numbers = gather(table, {0: laid_along(entries.directions, axis, rank), 1: theirs}, {})
    at = {axis: rows, other.axis: numbers.clip(0)}
    kept = {a: a for a in range(rank) if a not in at}
    return keep(gather(array_of(other), at, kept), numbers >= 0)
