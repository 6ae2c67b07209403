"""Each operation on a Jacobian with a list of entries. It applies to the terms, and to the list's
data, in which the entries stand where the rows would. What has no such form takes it `unlisted`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.addition import add
from sparselap.sparsity.annex.entries import Entries, entries_of
from sparselap.sparsity.annex.entry_inner import listed_inner
from sparselap.sparsity.annex.hubs import hubs_of
from sparselap.sparsity.annex.listing import (
    is_clear_of,
    row_cover,
    separated,
    sum_of_lists,
    unlisted,
    without_entries,
)
from sparselap.sparsity.blocks import to_partners
from sparselap.sparsity.concatenation import concatenate
from sparselap.sparsity.contraction import contract, for_product
from sparselap.sparsity.einsum import Contraction
from sparselap.sparsity.forms import as_terms, densify, under
from sparselap.sparsity.indexing import Coordinates, scatter, take
from sparselap.sparsity.inner import sum_of_products
from sparselap.sparsity.jacobian import Jacobian, Shape, from_dense
from sparselap.sparsity.measures import (
    changes_along_rows,
    dense_bytes,
    dependencies,
    is_dense,
    is_indexed_at_run_time,
    width,
)
from sparselap.sparsity.pointwise import scale, select
from sparselap.sparsity.rearrange import (
    broadcast,
    cut,
    flip,
    inverse,
    reshape,
    resized,
    surviving_axis,
)
from sparselap.sparsity.slots import laid_along


def _opened(jacobian: Jacobian) -> tuple[Jacobian, Entries]:
    assert isinstance(jacobian._annex, Entries)
    return jacobian._without_annex, jacobian._annex


@reshape.case(Entries)
def _reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    terms, entries = _opened(jacobian)
    if (to := surviving_axis(jacobian.shape, shape, entries.axis)) is None:
        return reshape(unlisted(jacobian), shape)
    data = reshape(entries.data, resized(shape, to, len(entries)))
    return entries.holding(data, to).beside(reshape(terms, shape))


@cut.case(Entries)
def _cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    terms, entries = _opened(jacobian)
    terms = cut(terms, ranges)
    if (axis := entries.axis) in ranges:
        entries = _only(entries, np.array(ranges[axis], int), jacobian.shape[axis])
    data = cut(entries.data, {a: span for a, span in ranges.items() if a != axis})
    return entries.holding(data).beside(terms)


@flip.case(Entries)
def _flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    terms, entries = _opened(jacobian)
    terms = flip(terms, axes)
    if (axis := entries.axis) in axes:
        entries = entries.moved(np.arange(jacobian.shape[axis])[::-1])
    return entries.holding(flip(entries.data, [a for a in axes if a != axis])).beside(terms)


def _only(entries: Entries, chosen: np.ndarray, size: int) -> Entries:
    """The rows `chosen` out of `size`. The others are cleared, or `grad` would meet their NaNs."""
    entries, rank = entries.moved(inverse(chosen, size)), len(entries.data.shape)
    return replace(entries, data=select(entries.data, entries.in_use(rank)))


@take.case(Entries)
def _take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    where: Any = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Entries survive unless a row may be read twice: how many it has is not known."""
    if 0 in shape or not (own := _taken(jacobian, shape, coordinates, kept)):
        return take(unlisted(jacobian), shape, coordinates, kept, where, names)
    taken = own.beside(take(without_entries(jacobian), shape, coordinates, kept, None, names))
    return taken if where is None else select(taken, where)


def _taken(
    jacobian: Jacobian, shape: Shape, coordinates: Coordinates, kept: Mapping[int, int]
) -> Entries | None:
    _, entries = _opened(jacobian)
    axis = entries.axis
    others = {a: at for a, at in coordinates.items() if a != axis}
    if axis not in kept:
        at = coordinates[axis]
        if others or not (
            isinstance(at, np.ndarray) and 1 < len(np.unique(at)) == max(at.shape) == at.size
        ):
            return None
        entries = _only(entries, at.ravel(), jacobian.shape[axis])
        to = int(np.argmax(at.shape))
        axes = [kept.get(a, to) for a in range(len(jacobian.shape))]
        data = broadcast(entries.data, resized(shape, to, len(entries)), axes)
        return replace(entries, axis=to, data=data)
    data = take(entries.data, resized(shape, kept[axis], len(entries)), coordinates, kept)
    return replace(entries, axis=kept[axis], data=data)


@add.case(Entries)
def _add(*jacobians: Jacobian, cancelling: bool = False) -> Jacobian:
    present = [jacobian for jacobian in jacobians if not jacobian.is_zero]
    listed = [jacobian for jacobian in present if entries_of(jacobian)]
    total = partial(add, cancelling=cancelling)
    terms = total(*map(without_entries, present))
    if len(present) == 1:
        return _lists(listed)[0].beside(terms)
    return _joined(terms, listed, _lists(listed)) or total(*map(unlisted, present))


def _lists(jacobians: Sequence[Jacobian]) -> list[Entries]:
    return list(filter(None, map(entries_of, jacobians)))


def _joined(
    terms: Jacobian, sources: Sequence[Jacobian], lists: Sequence[Entries]
) -> Jacobian | None:
    """The sum of `terms` and `lists`, which come from `sources`. None if it is better dense."""
    axis, directions = lists[0].axis, terms.directions
    size = terms.shape[axis]
    count = sum({entries.origin: len(entries) for entries in lists}.values())
    full = any(not t.mask and t.data.shape[1:] == terms.shape for t in terms._terms)
    crossed = any(entries.axis != axis for entries in lists)
    if full or crossed or hubs_of(terms) or policy.too_many_entries(directions, count, size):
        return None
    entries, home = sum_of_lists(lists, size, directions.count), row_cover(terms, axis)
    if all(is_clear_of(source, home) for source in sources):
        return entries.beside(terms)
    return separated(terms, entries)


@concatenate.case(Entries)
def _concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    lists = _lists(pieces)
    terms = concatenate(list(map(without_entries, pieces)), axis)
    ends, placed = np.cumsum([piece.shape[axis] for piece in pieces]).tolist(), []
    for piece, end in zip(pieces, ends, strict=True):
        if (entries := entries_of(piece)) and entries.axis == axis:
            placed.append(entries.moved(np.arange(end - piece.shape[axis], end)))
        elif entries:
            data, sizes = entries.data, (end - piece.shape[axis], ends[-1] - end)
            before, after = (data._with([], resized(data.shape, axis, n)) for n in sizes)
            placed.append(replace(entries, data=concatenate([before, data, after], axis)))
    if all(entries.axis == axis for entries in lists) and not hubs_of(terms):  # Rows stay apart.
        return sum_of_lists(placed, terms.shape[axis], terms.directions.count).beside(terms)
    sources = [piece for piece in pieces if entries_of(piece)]
    return _joined(terms, sources, placed) or concatenate(list(map(unlisted, pieces)), axis)


@contract.case(Entries)
def _contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    terms, entries = _opened(jacobian)
    terms, label = contract(terms, constant, spec), spec.left[entries.axis]
    directions, summed = jacobian.directions, label not in spec.out
    largest = max(math.prod(terms.shape), math.prod(jacobian.shape))
    if summed and len(entries) * math.prod(terms.shape) > directions.count * largest:
        return contract(unlisted(jacobian), constant, spec)  # A matrix that mixes the rows.
    if constant is not None and label in spec.right:
        axis = spec.right.index(label)
        constant = entries.read(constant, axis)
        constant = jnp.broadcast_to(constant, resized(constant.shape, axis, len(entries)))
    data = contract(entries.data, constant, replace(spec, out=(label,) * summed + spec.out))
    if not summed:
        return entries.holding(data, spec.out.index(label)).beside(terms)
    slots = directions.dense_slots(entries.directions)
    dense = entries.landed(densify(data)[0], 0, slots, directions.slots, 1)
    return add(terms, from_dense(directions, dense[:, 0]))


@for_product.case(Entries)
def _for_product(left: Jacobian, right: Jacobian, spec: Contraction) -> tuple[Jacobian, Jacobian]:
    """Entries would each meet all of the other operand, if that lacks their rows."""
    sides = (left, spec.left, right, spec.right), (right, spec.right, left, spec.left)
    if not any(
        (entries := entries_of(a)) and not b.is_zero and own[entries.axis] not in other
        for a, own, b, other in sides
    ):
        return left, right
    first = unlisted(left)
    return for_product(first, first if left is right else unlisted(right), spec)


@sum_of_products.case(Entries)
def _sum_of_products(left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
    if left.is_zero or right.is_zero:
        return None
    left, right = for_product(left, right, spec)
    return (listed_inner if _lists([left, right]) else sum_of_products)(left, right, spec)


@to_partners.case(Entries)
def _to_partners(jacobian: Jacobian, partners: np.ndarray, weights: Array) -> Jacobian:
    terms, entries = _opened(jacobian)
    terms = to_partners(terms, partners, weights)
    axis, rank, held = entries.axis, len(jacobian.shape), entries.directions
    lists = [
        replace(
            entries,
            directions=jnp.asarray(partner)[held],
            data=scale(entries.data, laid_along(weight[held], axis, rank)),
            origin=object(),
        )
        for partner, weight in zip(partners, weights, strict=True)
    ]
    return separated(terms, sum_of_lists(lists, jacobian.shape[axis], jacobian.directions.count))


@width.case(Entries)
def _width(jacobian: Jacobian) -> int:
    """Entries count by their mean number in a row."""
    terms, entries = _opened(jacobian)
    return min(width(terms) - (-len(entries) // len(entries.places)), jacobian.directions.count)


as_terms.case(Entries)(lambda j: as_terms(unlisted(j)))
densify.case(Entries)(lambda j: densify(unlisted(j)))
scatter.case(Entries)(lambda j, *args: scatter(unlisted(j), *args))
under.case(Entries)(lambda j, other: replace(under(j._without_annex, other), _annex=j._annex))
dependencies.case(Entries)(lambda j: dependencies(j._without_annex) | True)
dense_bytes.case(Entries)(lambda j: dense_bytes(j._without_annex))
is_dense.case(Entries)(lambda j: is_dense(j._without_annex))
is_indexed_at_run_time.case(Entries)(lambda _: True)
changes_along_rows.case(Entries)(lambda _: False)
