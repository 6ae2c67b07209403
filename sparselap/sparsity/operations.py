"""The operations on a Jacobian of any form.

Each applies the operation of the same name in `hubs.py` to the terms, and to the data of a list of
entries, in which the entries stand where the rows would. What has no form for entries takes the
Jacobian `unlisted`.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import hubs, listing
from sparselap.sparsity.blocks import mixed
from sparselap.sparsity.bundle import Bundle
from sparselap.sparsity.directions import Directions, Metric
from sparselap.sparsity.entries import Entries
from sparselap.sparsity.hubs import resized
from sparselap.sparsity.jacobian import Jacobian, Shape, from_dense
from sparselap.sparsity.listed_inner import listed_inner
from sparselap.sparsity.listing import attached, terms_of, unlisted
from sparselap.sparsity.lookups import Coordinates
from sparselap.sparsity.masks import cover
from sparselap.sparsity.products import Contraction
from sparselap.sparsity.rearrange import reshape_groups


def listed_axis(jacobian: Jacobian) -> int | None:
    """The axis of the rows, if the Jacobian holds a list of entries."""
    return jacobian._entries.axis if jacobian._entries else None


def whole(jacobian: Jacobian) -> Jacobian:
    """The same Jacobian as terms alone."""
    return hubs.whole(unlisted(jacobian))


def _elementwise(operation: Callable[..., Jacobian], jacobian: Jacobian, *args: Any) -> Jacobian:
    """Arrays among `args` broadcast to the Jacobian's shape."""
    terms = operation(terms_of(jacobian), *args)
    if not (entries := jacobian._entries):
        return terms
    axis = entries.axis - len(jacobian.shape)
    own = [entries.read(x, axis) if isinstance(x, Array | np.ndarray) else x for x in args]
    return attached(terms, replace(entries, data=operation(entries.data, *own)))


scale: Callable[[Jacobian, Any], Jacobian] = partial(_elementwise, hubs.scale)
select: Callable[[Jacobian, Any], Jacobian] = partial(_elementwise, hubs.select)
convert, conjugate = partial(_elementwise, hubs.convert), partial(_elementwise, hubs.conjugate)
real_part = partial(_elementwise, hubs.real_part)
imaginary_part = partial(_elementwise, hubs.imaginary_part)


def broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    terms = hubs.broadcast(terms_of(jacobian), shape, axes)
    if not (entries := jacobian._entries):
        return terms
    to = (
        len(shape) - len(jacobian.shape) + entries.axis if axes is None else int(axes[entries.axis])
    )
    if shape[to] != jacobian.shape[entries.axis]:
        return hubs.broadcast(unlisted(jacobian), shape, axes)
    data = hubs.broadcast(entries.data, resized(shape, to, len(entries)), axes)
    return attached(terms, replace(entries, axis=to, data=data))


def transpose(jacobian: Jacobian, permutation: Sequence[int]) -> Jacobian:
    shape = tuple(jacobian.shape[axis] for axis in permutation)
    return broadcast(jacobian, shape, np.argsort(permutation).tolist())


def reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    if entries := jacobian._entries:
        size, groups = jacobian.shape[entries.axis], reshape_groups(jacobian.shape, shape)
        new = next((new for old, new in groups if entries.axis in old), range(0))
        if sorted(n for n in shape[new.start : new.stop] if n > 1) == [size]:
            to = new[shape[new.start : new.stop].index(size)]
            data = hubs.reshape(entries.data, resized(shape, to, len(entries)))
            terms = hubs.reshape(terms_of(jacobian), shape)
            return attached(terms, replace(entries, axis=to, data=data))
    return hubs.reshape(unlisted(jacobian), shape)


def _only(entries: Entries, chosen: np.ndarray, size: int) -> Entries:
    """The rows `chosen` out of `size`. The others are cleared, or `grad` would meet their NaNs."""
    entries, rank = entries.moved(hubs.inverse(chosen, size)), len(entries.data.shape)
    return replace(entries, data=hubs.select(entries.data, entries.live(rank)))


def cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    terms = hubs.cut(terms_of(jacobian), ranges)
    if not (entries := jacobian._entries):
        return terms
    if (axis := entries.axis) in ranges:
        entries = _only(entries, np.array(ranges[axis], int), jacobian.shape[axis])
    data = hubs.cut(entries.data, {a: span for a, span in ranges.items() if a != axis})
    return attached(terms, replace(entries, data=data))


def flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    terms = hubs.flip(terms_of(jacobian), axes)
    if not (entries := jacobian._entries):
        return terms
    if (axis := entries.axis) in axes:
        entries = entries.moved(np.arange(jacobian.shape[axis])[::-1])
    return attached(
        terms, replace(entries, data=hubs.flip(entries.data, [a for a in axes if a != axis]))
    )


def take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    where: Any = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Entries survive unless a row may be read twice: how many it has is not known."""
    entries = jacobian._entries
    if not (entries and 0 not in shape and (own := _taken(jacobian, shape, coordinates, kept))):
        return hubs.take(unlisted(jacobian), shape, coordinates, kept, where, names)
    taken = attached(hubs.take(terms_of(jacobian), shape, coordinates, kept, None, names), own)
    return taken if where is None else select(taken, where)


def _taken(
    jacobian: Jacobian, shape: Shape, coordinates: Coordinates, kept: Mapping[int, int]
) -> Entries | None:
    entries = jacobian._entries
    assert entries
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
        data = hubs.broadcast(entries.data, resized(shape, to, len(entries)), axes)
        return replace(entries, axis=to, data=data)
    data = hubs.take(entries.data, resized(shape, kept[axis], len(entries)), coordinates, kept)
    return replace(entries, axis=kept[axis], data=data)


def add(*jacobians: Jacobian, cancelling: bool = False, paired: bool = False) -> Jacobian:
    present = [jacobian for jacobian in jacobians if not jacobian.is_zero]
    listed = [jacobian for jacobian in present if jacobian._entries]
    if not listed:
        return hubs.add(*jacobians, cancelling=cancelling, paired=paired)
    if len(present) == 1:
        return attached(
            hubs.add(terms_of(present[0]), cancelling=cancelling, paired=paired), *_lists(listed)
        )
    terms = hubs.add(*map(terms_of, present), cancelling=cancelling, paired=paired)
    return _joined(terms, listed, _lists(listed)) or hubs.add(
        *map(unlisted, present), cancelling=cancelling, paired=paired
    )


def _lists(jacobians: Sequence[Jacobian]) -> list[Entries]:
    return [jacobian._entries for jacobian in jacobians if jacobian._entries]


def _joined(
    terms: Jacobian, sources: Sequence[Jacobian], lists: Sequence[Entries]
) -> Jacobian | None:
    """The sum of `terms` and `lists`, which come from `sources`. None if it is better dense."""
    axis, directions = lists[0].axis, terms.directions
    size = terms.shape[axis]
    count = sum({entries.origin: len(entries) for entries in lists}.values())
    full = any(not t.mask and t.data.shape[1:] == terms.shape for t in terms._terms)
    crossed = any(entries.axis != axis for entries in lists)
    if full or crossed or terms._hubs or listing.too_many(directions, count, size):
        return None
    entries, home = listing.united(lists, size, directions.count), listing.row_cover(terms, axis)
    if all(listing.is_clear_of(source, home) for source in sources):
        return attached(terms, entries)
    return listing.separated(terms, entries)


def concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    lists = _lists(pieces)
    if not lists:
        return hubs.concatenate(pieces, axis)
    terms = hubs.concatenate(list(map(terms_of, pieces)), axis)
    ends, placed = np.cumsum([piece.shape[axis] for piece in pieces]).tolist(), []
    for piece, end in zip(pieces, ends, strict=True):
        if (entries := piece._entries) and entries.axis == axis:
            placed.append(entries.moved(np.arange(end - piece.shape[axis], end)))
        elif entries:
            data, sizes = entries.data, (end - piece.shape[axis], ends[-1] - end)
            before, after = (data._with([], resized(data.shape, axis, n)) for n in sizes)
            placed.append(replace(entries, data=hubs.concatenate([before, data, after], axis)))
    if all(entries.axis == axis for entries in lists) and not terms._hubs:  # Rows stay apart.
        return attached(terms, listing.united(placed, terms.shape[axis], terms.directions.count))
    sources = [piece for piece in pieces if piece._entries]
    return _joined(terms, sources, placed) or hubs.concatenate(list(map(unlisted, pieces)), axis)


def contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    if not (entries := jacobian._entries):
        return hubs.contract(jacobian, constant, spec)
    terms, label = hubs.contract(terms_of(jacobian), constant, spec), spec.left[entries.axis]
    directions, summed = jacobian.directions, label not in spec.out
    largest = max(math.prod(terms.shape), math.prod(jacobian.shape))
    if summed and len(entries) * math.prod(terms.shape) > directions.count * largest:
        return hubs.contract(unlisted(jacobian), constant, spec)  # A matrix that mixes the rows.
    if constant is not None and label in spec.right:
        axis = spec.right.index(label)
        constant = entries.read(constant, axis)
        constant = jnp.broadcast_to(constant, resized(constant.shape, axis, len(entries)))
    data = hubs.contract(entries.data, constant, replace(spec, out=(label,) * summed + spec.out))
    if not summed:
        return attached(terms, replace(entries, axis=spec.out.index(label), data=data))
    slots = directions.dense_slots(entries.directions)
    dense = entries.landed(hubs.densify(data)[0], 0, slots, directions.slots, 1)
    return hubs.add(terms, from_dense(directions, dense[:, 0]))


def sum_over(jacobian: Jacobian, axes: Sequence[int], weights: Array | None = None) -> Jacobian:
    """Σ weights · Jacobian over `axes`; `weights` has the Jacobian's shape."""
    labels = tuple(range(len(jacobian.shape)))
    out = tuple(axis for axis in labels if axis not in axes)
    return contract(jacobian, weights, Contraction(labels, labels, out))


def sums_narrowly(jacobian: Jacobian, axes: Sequence[int], copies: int) -> bool:
    """Whether the sum over `axes` stays sparse, and is worth `copies` arrays of its width."""
    jacobian, directions = whole(jacobian), jacobian.directions
    masks = [term.mask for term in jacobian._terms if term.mask]
    if len(masks) < len(jacobian._terms):
        return False
    width = cover(masks, axes).width if masks else 0
    costly = directions.threshold == "auto" and width * copies > 2 * directions.count
    return not (costly or directions.too_wide(width))


def for_product(left: Jacobian, right: Jacobian, spec: Contraction) -> tuple[Jacobian, Jacobian]:
    """Entries would each meet all of the other operand, if that lacks their rows."""
    sides = (left, spec.left, right, spec.right), (right, spec.right, left, spec.left)
    if not any(
        a._entries and not b.is_zero and own[a._entries.axis] not in other
        for a, own, b, other in sides
    ):
        return (left, right) if _lists([left, right]) else hubs.for_product(left, right, spec)
    first = unlisted(left)
    return hubs.for_product(first, first if left is right else unlisted(right), spec)


def inner(left: Jacobian, right: Jacobian, form: Contraction | None = None) -> Array | None:
    labels = tuple(range(len(left.shape)))
    spec = form or Contraction(labels, labels, labels)
    if (metric := left.directions.metric) and any(_is_silent(x, metric) for x in (left, right)):
        return None
    if metric and metric.partners is not None:
        left, right = (under(x, replace(x.directions, metric=None)) for x in (left, right))
        if width(left) <= width(right):
            left = mixed(left, metric)
        else:
            right = mixed(right, metric)
    if _lists([left, right]):
        left, right = for_product(left, right, spec)
    if _lists([left, right]) and not (left.is_zero or right.is_zero):
        return listed_inner(left, right, spec)
    first = terms_of(left)
    return hubs.inner(first, first if left is right else terms_of(right), spec)


def _is_silent(jacobian: Jacobian, metric: Metric) -> bool:
    """Whether all its directions have a weight that is known to be zero."""
    if metric.silent is None or jacobian._hubs or jacobian._entries:
        return False
    silent, terms = np.append(metric.silent, True), jacobian._terms
    return all(t.mask and not t.has_aliases and silent[t.mask.index].all() for t in terms)


def bundle(jacobians: Sequence[Jacobian], independent: Sequence[Sequence[int]]) -> Bundle:
    jacobians, metric = list(map(whole, jacobians)), jacobians[0].directions.metric
    if not metric or metric.partners is None:
        return hubs.bundle(jacobians, independent)
    weighted = (mixed(under(x, replace(x.directions, metric=None)), metric) for x in jacobians)
    return hubs.bundle([*jacobians, *weighted], [*independent, *independent]).halved()


def scatter(jacobian: Jacobian, *args: Any) -> Jacobian:
    return hubs.scatter(unlisted(jacobian), *args)


sum_edges = listing.by_edges


def is_local(jacobian: Jacobian, axis: int, across: int) -> bool:
    return not jacobian._entries and hubs.is_local(jacobian, axis, across)


def densify(jacobian: Jacobian) -> Array:
    """The plain array `(directions, *shape)`."""
    return hubs.densify(unlisted(jacobian))


def dependencies(jacobian: Jacobian) -> np.ndarray:
    return hubs.dependencies(terms_of(jacobian)) | bool(jacobian._entries)


def under(jacobian: Jacobian, policy: Directions) -> Jacobian:
    """The same Jacobian, for further operations with another threshold."""
    return replace(hubs.under(terms_of(jacobian), policy), _entries=jacobian._entries)


def width(jacobian: Jacobian) -> int:
    """Entries count by their mean number in a row."""
    entries = jacobian._entries
    mean = -(-len(entries) // len(entries.places)) if entries else 0
    return min(hubs.width(terms_of(jacobian)) + mean, jacobian.directions.count)


def stored_bytes(jacobian: Jacobian) -> int:
    lists = (entries.data for entries in _lists([jacobian]))
    return sum(map(hubs.stored_bytes, (terms_of(jacobian), *lists)))


def dense_bytes(jacobian: Jacobian) -> int:
    return hubs.dense_bytes(terms_of(jacobian))
