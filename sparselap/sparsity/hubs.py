"""The operations, for Jacobians in which a few rows are far wider than the rest.

A term is as wide as its widest element, so a graph's hub would make every node wide. Such rows are
a Jacobian of their own, which may have hubs again. Each function here applies the plain operation
of the same name to both parts. What has no form here takes the Jacobian `whole`.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import addition, concatenation, contraction, lookups, pointwise, rearrange
from sparselap.sparsity import jacobian as plain
from sparselap.sparsity.bundle import Bundle
from sparselap.sparsity.bundle import bundle as plain_bundle
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.inner import inner as plain_inner
from sparselap.sparsity.jacobian import Hubs, Jacobian, Shape
from sparselap.sparsity.masks import projections
from sparselap.sparsity.products import Contraction
from sparselap.sparsity.slots import gather, keep, laid_along


def joined(rest: Jacobian, axis: int, rows: np.ndarray, wide: Jacobian) -> Jacobian:
    """`rest`, which is zero at the sorted `rows`, with `wide` in their place."""
    if wide.is_zero:
        return rest
    return wide if len(rows) == rest.shape[axis] else replace(rest, _hubs=Hubs(axis, rows, wide))


def parts(jacobian: Jacobian) -> Iterator[Jacobian]:
    yield _rest(jacobian)
    if jacobian._hubs:
        yield from parts(jacobian._hubs.jacobian)


def whole(jacobian: Jacobian) -> Jacobian:
    """The same Jacobian without hubs, and so as wide as they are."""
    if not jacobian._hubs:
        return jacobian
    axis, rows, wide = jacobian._hubs
    return addition.add(
        _rest(jacobian), _rows(whole(wide), axis, inverse(rows, jacobian.shape[axis]))
    )


def mapped(operation: Callable[..., Jacobian]) -> Callable[..., Jacobian]:
    """An operation that treats each element alike."""

    def on_both(jacobian: Jacobian, *args: Any) -> Jacobian:
        rest, hubs = operation(_rest(jacobian), *args), jacobian._hubs
        return joined(rest, hubs.axis, hubs.rows, on_both(hubs.jacobian, *args)) if hubs else rest

    return on_both


def _with_array(operation: Callable[..., Jacobian], jacobian: Jacobian, array: Any) -> Jacobian:
    rest = operation(_rest(jacobian), array)
    if not jacobian._hubs:
        return rest
    axis, rows, wide = jacobian._hubs
    own = _pick(array, axis - len(jacobian.shape), rows)
    return joined(rest, axis, rows, _with_array(operation, wide, own))


scale: Callable[[Jacobian, Any], Jacobian] = partial(_with_array, pointwise.scale)
select: Callable[[Jacobian, Any], Jacobian] = partial(_with_array, pointwise.select)
convert, conjugate = mapped(pointwise.convert), mapped(pointwise.conjugate)
real_part, imaginary_part = mapped(pointwise.real_part), mapped(pointwise.imaginary_part)


def broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    rest = rearrange.broadcast(_rest(jacobian), shape, axes)
    if not jacobian._hubs:
        return rest
    axis, rows, wide = jacobian._hubs
    to = len(shape) - len(jacobian.shape) + axis if axes is None else int(axes[axis])
    return joined(rest, to, rows, broadcast(wide, resized(shape, to, len(rows)), axes))


def reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    rest = rearrange.reshape(_rest(jacobian), shape)
    if not jacobian._hubs:
        return rest
    (axis, rows, wide), before = jacobian._hubs, jacobian.shape
    old, new = next(pair for pair in rearrange.reshape_groups(before, shape) if axis in pair[0])
    if (size := before[axis]) == math.prod(sizes := [shape[to] for to in new]) == max(sizes):
        to = new[sizes.index(size)]
        return joined(rest, to, rows, reshape(wide, resized(shape, to, len(rows))))
    # Their axis is split or merged, which is a gather. After that, it stays as it is.
    between = (*before[: old.start], *sizes, *before[old.stop :])
    flat = np.arange(math.prod(sizes)).reshape(
        (1,) * old.start + tuple(sizes) + (1,) * (len(before) - old.stop)
    )
    at = dict(zip(old, np.unravel_index(flat, before[old.start : old.stop]), strict=True))
    kept = {a: a + (a > axis) * (len(new) - len(old)) for a in range(len(before)) if a not in old}
    return add(rest, reshape(take(replace(jacobian, _terms=()), between, at, kept), shape))


def cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    if jacobian._hubs and (axis := jacobian._hubs.axis) in ranges:
        jacobian = _rows(jacobian, axis, np.array(ranges[axis], int))
        return cut(jacobian, {other: span for other, span in ranges.items() if other != axis})
    rest, hubs = rearrange.cut(_rest(jacobian), ranges), jacobian._hubs
    return joined(rest, hubs.axis, hubs.rows, cut(hubs.jacobian, ranges)) if hubs else rest


def flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    if not jacobian._hubs:
        return rearrange.flip(jacobian, axes)
    for axis in axes:
        jacobian = _rows(jacobian, axis, np.arange(jacobian.shape[axis])[::-1])
    return jacobian


def take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: lookups.Coordinates,
    kept: Mapping[int, int],
    where: Any = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Whatever reads a hub is a hub."""
    hubs = jacobian._hubs
    at = coordinates.get(hubs.axis) if hubs else None
    if not hubs or 0 in shape or isinstance(at, Array):
        return lookups.take(whole(jacobian), shape, coordinates, kept, where, names)
    rest = lookups.take(_rest(jacobian), shape, coordinates, kept, where, names)
    if at is None:
        to, rows = kept[hubs.axis], hubs.rows
        wide = take(hubs.jacobian, resized(shape, to, len(rows)), coordinates, kept)
        return joined(
            rest, to, rows, wide if where is None else select(wide, _pick(where, to, rows))
        )
    at = np.asarray(inverse(hubs.rows, jacobian.shape[hubs.axis])[at])
    hits = (at >= 0) & (where if isinstance(where, np.ndarray) else True)
    if not hits.any():
        return rest
    if hits.size == 1:  # A single element, which has no axis to be kept apart along.
        return take(hubs.jacobian, shape, {**coordinates, hubs.axis: at}, kept, where)
    along = projections(hits)
    to = min(range(hits.ndim), key=lambda to: (len(along[to]) == 1, along[to].mean()))
    rows = np.flatnonzero(along[to])
    own = {a: _pick(c, to, rows) for a, c in {**coordinates, hubs.axis: at.clip(0)}.items()}
    wide = take(hubs.jacobian, resized(shape, to, len(rows)), own, kept, _pick(hits, to, rows))
    wide = select(wide, _pick(where, to, rows)) if isinstance(where, Array) else wide
    if _pick(hits, to, rows).all():
        return joined(rest, to, rows, wide)
    return add(rest, joined(rest._with([]), to, rows, wide))


def add(*jacobians: Jacobian, cancelling: bool = False, paired: bool = False) -> Jacobian:
    present = [jacobian for jacobian in jacobians if not jacobian.is_zero]
    hubs = next(filter(None, (jacobian._hubs for jacobian in present)), None)
    if not hubs or (len(present) == 1 and not cancelling):
        return addition.add(*jacobians, cancelling=cancelling, paired=paired)
    rows, rests, wides = _split(present, [hubs.axis] * len(present))
    rest = addition.add(*rests, cancelling=cancelling, paired=paired)
    return joined(rest, hubs.axis, rows, add(*wides, cancelling=cancelling, paired=paired))


def concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    all_hubs = [piece._hubs for piece in pieces if piece._hubs]
    if not all_hubs:
        return concatenation.concatenate(pieces, axis)
    if across := next((hubs for hubs in all_hubs if hubs.axis != axis), None):
        rows, rests, wides = _split(pieces, [across.axis] * len(pieces))
        rest = concatenation.concatenate(rests, axis)
        return joined(rest, across.axis, rows, concatenate(wides, axis))
    firsts = np.cumsum([0, *(piece.shape[axis] for piece in pieces)])
    moved = [p._hubs.rows + first for p, first in zip(pieces, firsts, strict=False) if p._hubs]
    wide = concatenate([hubs.jacobian for hubs in all_hubs], axis)
    rest = concatenation.concatenate(list(map(_rest, pieces)), axis)
    return joined(rest, axis, np.concatenate(moved), wide)


def contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    rest = contraction.contract(_rest(jacobian), constant, spec)
    if not jacobian._hubs:
        return rest
    axis, rows, wide = jacobian._hubs
    label = spec.left[axis]
    if constant is not None and label in spec.right:
        constant = _pick(constant, spec.right.index(label), rows)
    wide = contract(wide, constant, spec)
    return joined(rest, spec.out.index(label), rows, wide) if label in spec.out else add(rest, wide)


def for_product(left: Jacobian, right: Jacobian, spec: Contraction) -> tuple[Jacobian, Jacobian]:
    return (
        (left, right) if left._hubs or right._hubs else contraction.for_product(left, right, spec)
    )


def inner(left: Jacobian, right: Jacobian, form: Contraction | None = None) -> Array | None:
    labels = tuple(range(len(left.shape)))
    spec = form or Contraction(labels, labels, labels)
    sides = (left, spec.left), (right, spec.right)
    found = [own[side._hubs.axis] for side, own in sides if side._hubs]
    if not found or left.is_zero or right.is_zero:
        return plain_inner(_rest(left), _rest(right), spec)
    axes = [own.index(found[0]) if found[0] in own else None for _, own in sides]
    rows, rests, wides = _split([left, right], axes)
    rest, wide = inner(rests[0], rests[1], spec), inner(wides[0], wides[1], spec)
    if wide is not None and found[0] in spec.out:
        size = next(side.shape[own.index(found[0])] for side, own in sides if found[0] in own)
        wide = _spread(wide, spec.out.index(found[0]), rows, size)
    return wide if rest is None else rest if wide is None else rest + wide


def bundle(jacobians: Sequence[Jacobian], independent: Sequence[Sequence[int]]) -> Bundle:
    return plain_bundle(list(map(whole, jacobians)), independent)


def scatter(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: lookups.Coordinates,
    kept: Mapping[int, int],
    independent: Mapping[int, int],
) -> Jacobian:
    hubs = jacobian._hubs
    if not hubs or hubs.axis in independent.values():
        return lookups.scatter(whole(jacobian), shape, coordinates, kept, independent)
    own = {axis: _pick(at, hubs.axis, hubs.rows) for axis, at in coordinates.items()}
    rest = lookups.scatter(_rest(jacobian), shape, coordinates, kept, independent)
    return add(rest, scatter(hubs.jacobian, shape, own, kept, independent))


def is_local(jacobian: Jacobian, axis: int, across: int) -> bool:
    return not jacobian._hubs and plain.is_local(jacobian, axis, across)


def densify(jacobian: Jacobian) -> Array:
    """The plain array `(directions, *shape)`."""
    array = plain.pack(_rest(jacobian), None)
    if not jacobian._hubs:
        return array
    axis, rows, wide = jacobian._hubs
    return array + _spread(densify(wide), axis + 1, rows, jacobian.shape[axis])


def dependencies(jacobian: Jacobian) -> np.ndarray:
    found = plain.dependencies(_rest(jacobian))
    if hubs := jacobian._hubs:
        found[(slice(None),) * (hubs.axis + 1) + (hubs.rows,)] = dependencies(hubs.jacobian)
    return found


def under(jacobian: Jacobian, policy: Directions) -> Jacobian:
    """The same Jacobian, for further operations with another threshold."""
    return mapped(lambda part: replace(part, directions=policy.knowing(part.directions)))(jacobian)


def width(jacobian: Jacobian) -> int:
    return max(map(plain.width, parts(jacobian)))


def dense_bytes(jacobian: Jacobian) -> int:
    return sum(map(plain.dense_bytes, parts(jacobian)))


def stored_bytes(jacobian: Jacobian) -> int:
    return sum(map(plain.stored_bytes, parts(jacobian)))


def _rest(jacobian: Jacobian) -> Jacobian:
    return replace(jacobian, _hubs=None) if jacobian._hubs else jacobian


def _split(
    jacobians: Sequence[Jacobian], axes: Sequence[int | None]
) -> tuple[np.ndarray, list[Jacobian], list[Jacobian]]:
    """The rows at which any has a hub along its axis; each without those rows; and each at them.
    One without an axis is the same in both."""
    pairs = list(zip(jacobians, axes, strict=True))
    rows = np.unique(
        np.concatenate([j._hubs.rows for j, a in pairs if j._hubs and j._hubs.axis == a])
    )
    halves = {(j, axis): _halves(j, axis, rows) for j, axis in dict.fromkeys(pairs)}
    return rows, [halves[pair][0] for pair in pairs], [halves[pair][1] for pair in pairs]


def _halves(jacobian: Jacobian, axis: int | None, rows: np.ndarray) -> tuple[Jacobian, Jacobian]:
    if axis is None:
        return jacobian, jacobian
    if (hubs := jacobian._hubs) and hubs.axis == axis and len(hubs.rows) == len(rows):
        return _rest(jacobian), hubs.jacobian
    if len(rows) == jacobian.shape[axis]:  # Kept apart again, the same hubs would meet forever.
        return _rest(jacobian)._with([]), whole(jacobian)
    jacobian = jacobian if hubs and hubs.axis == axis else whole(jacobian)
    outside = laid_along(inverse(rows, jacobian.shape[axis]) < 0, axis, len(jacobian.shape))
    return pointwise.select(_rest(jacobian), outside), _rows(jacobian, axis, rows)


def _rows(jacobian: Jacobian, axis: int, rows: np.ndarray) -> Jacobian:
    """The positions `rows` along `axis`, with zeros for -1."""
    at, shape = (
        laid_along(rows, axis, len(jacobian.shape)),
        resized(jacobian.shape, axis, len(rows)),
    )
    kept = {other: other for other in range(len(shape)) if other != axis}
    return take(jacobian, shape, {axis: at.clip(0)}, kept, at >= 0)


def _pick(array: Any, axis: int, rows: np.ndarray) -> Any:
    """The `rows` of an array, unless it only broadcasts along `axis`."""
    if not -np.ndim(array) <= axis < np.ndim(array) or array.shape[axis] == 1:
        return array
    if isinstance(array, np.ndarray):
        return array.take(rows, axis)
    axis %= array.ndim
    kept = {other: other for other in range(array.ndim) if other != axis}
    return gather(jnp.asarray(array), {axis: laid_along(rows, axis, array.ndim)}, kept)


def _spread(array: Array, axis: int, rows: np.ndarray, size: int) -> Array:
    """`array` at `rows` of `size` positions, and zero elsewhere."""
    at = inverse(rows, size)
    return keep(_pick(array, axis, at.clip(0)), laid_along(at >= 0, axis, array.ndim))


def inverse(rows: np.ndarray, size: int) -> np.ndarray:
    positions = np.full(size, -1)
    positions[rows] = np.arange(len(rows))
    return positions


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
