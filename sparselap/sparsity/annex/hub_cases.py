"""Each operation on a Jacobian with hubs. It applies to the terms and to the hubs' own Jacobian,
or, where the two cannot be kept apart, it joins them first."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from sparselap.sparsity.addition import add
from sparselap.sparsity.annex.hubs import Hubs, at_rows, hubs_of, only_rows, pick, split
from sparselap.sparsity.blocks import to_partners
from sparselap.sparsity.concatenation import concatenate
from sparselap.sparsity.contraction import contract, for_product
from sparselap.sparsity.einsum import Contraction
from sparselap.sparsity.forms import as_terms, densify, under
from sparselap.sparsity.indexing import Coordinates, scatter, take
from sparselap.sparsity.inner import sum_of_products
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import projections
from sparselap.sparsity.measures import (
    changes_along_rows,
    dense_bytes,
    dependencies,
    is_dense,
    is_indexed_at_run_time,
    width,
)
from sparselap.sparsity.pointwise import select
from sparselap.sparsity.rearrange import (
    cut,
    flip,
    inverse,
    reshape,
    reshape_groups,
    resized,
    surviving_axis,
)


def _opened(jacobian: Jacobian) -> tuple[Jacobian, Hubs]:
    assert isinstance(jacobian._annex, Hubs)
    return jacobian._without_annex, jacobian._annex


@as_terms.case(Hubs)
def _as_terms(jacobian: Jacobian) -> Jacobian:
    terms, hubs = _opened(jacobian)
    places = inverse(hubs.rows, jacobian.shape[hubs.axis])
    return add(terms, only_rows(as_terms(hubs.data), hubs.axis, places))


@reshape.case(Hubs)
def _reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    terms, hubs = _opened(jacobian)
    terms, axis, before = reshape(terms, shape), hubs.axis, jacobian.shape
    if (to := surviving_axis(before, shape, axis)) is not None:
        return hubs.holding(reshape(hubs.data, resized(shape, to, len(hubs))), to).beside(terms)
    # Their axis is split or merged, which is a gather. After that, it stays as it is.
    old, new = next(pair for pair in reshape_groups(before, shape) if axis in pair[0])
    sizes = [shape[to] for to in new]
    between = (*before[: old.start], *sizes, *before[old.stop :])
    flat = np.arange(math.prod(sizes)).reshape(
        (1,) * old.start + tuple(sizes) + (1,) * (len(before) - old.stop)
    )
    at = dict(zip(old, np.unravel_index(flat, before[old.start : old.stop]), strict=True))
    kept = {a: a + (a > axis) * (len(new) - len(old)) for a in range(len(before)) if a not in old}
    return add(terms, reshape(take(replace(jacobian, _terms=()), between, at, kept), shape))


@cut.case(Hubs)
def _cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    terms, hubs = _opened(jacobian)
    if hubs.axis in ranges:
        jacobian = only_rows(jacobian, hubs.axis, np.array(ranges[hubs.axis], int))
        return cut(jacobian, {axis: span for axis, span in ranges.items() if axis != hubs.axis})
    terms = cut(terms, ranges)
    return hubs.holding(cut(hubs.data, ranges)).beside(terms)


@flip.case(Hubs)
def _flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    for axis in axes:
        jacobian = only_rows(jacobian, axis, np.arange(jacobian.shape[axis])[::-1])
    return jacobian


@take.case(Hubs)
def _take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    where: Any = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Whatever reads a hub is a hub."""
    terms, hubs = _opened(jacobian)
    at = coordinates.get(hubs.axis)
    if 0 in shape or isinstance(at, Array):
        return take(as_terms(jacobian), shape, coordinates, kept, where, names)
    terms = take(terms, shape, coordinates, kept, where, names)
    if at is None:
        to = kept[hubs.axis]
        wide = take(hubs.data, resized(shape, to, len(hubs)), coordinates, kept)
        wide = wide if where is None else select(wide, hubs.read(where, to))
        return hubs.holding(wide, to).beside(terms)
    at = np.asarray(inverse(hubs.rows, jacobian.shape[hubs.axis])[at])
    hits = (at >= 0) & (where if isinstance(where, np.ndarray) else True)
    if not hits.any():
        return terms
    if hits.size == 1:  # A single element, which has no axis to be kept apart along.
        return take(hubs.data, shape, {**coordinates, hubs.axis: at}, kept, where)
    along = projections(hits)
    to = min(range(hits.ndim), key=lambda to: (len(along[to]) == 1, along[to].mean()))
    rows = np.flatnonzero(along[to])
    own = {a: pick(c, to, rows) for a, c in {**coordinates, hubs.axis: at.clip(0)}.items()}
    wide = take(hubs.data, resized(shape, to, len(rows)), own, kept, pick(hits, to, rows))
    wide = select(wide, pick(where, to, rows)) if isinstance(where, Array) else wide
    if pick(hits, to, rows).all():
        return Hubs(to, rows, wide).beside(terms)
    return add(terms, Hubs(to, rows, wide).beside(terms._with([])))


@scatter.case(Hubs)
def _scatter(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    independent: Mapping[int, int],
) -> Jacobian:
    terms, hubs = _opened(jacobian)
    if hubs.axis in independent.values():
        return scatter(as_terms(jacobian), shape, coordinates, kept, independent)
    own = {axis: hubs.read(at, hubs.axis) for axis, at in coordinates.items()}
    terms = scatter(terms, shape, coordinates, kept, independent)
    return add(terms, scatter(hubs.data, shape, own, kept, independent))


@add.case(Hubs)
def _add(*jacobians: Jacobian, cancelling: bool = False) -> Jacobian:
    present = [jacobian for jacobian in jacobians if not jacobian.is_zero]
    if len(present) == 1 and not cancelling:
        return present[0]
    axis = next(filter(None, map(hubs_of, present))).axis
    rows, *halves = split(present, [axis] * len(present))
    terms, wide = (add(*half, cancelling=cancelling) for half in halves)
    return Hubs(axis, rows, wide).beside(terms)


@concatenate.case(Hubs)
def _concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    firsts = np.cumsum([0, *(piece.shape[axis] for piece in pieces)])
    found = {i: hubs for i, piece in enumerate(pieces) if (hubs := hubs_of(piece))}
    if across := next((hubs for hubs in found.values() if hubs.axis != axis), None):
        rows, *halves = split(pieces, [across.axis] * len(pieces))
        terms, wide = (concatenate(half, axis) for half in halves)
        return Hubs(across.axis, rows, wide).beside(terms)
    rows = np.concatenate([hubs.rows + firsts[i] for i, hubs in found.items()])
    wide = concatenate([hubs.data for hubs in found.values()], axis)
    return Hubs(axis, rows, wide).beside(concatenate([x._without_annex for x in pieces], axis))


@contract.case(Hubs)
def _contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    terms, hubs = _opened(jacobian)
    terms, label = contract(terms, constant, spec), spec.left[hubs.axis]
    if constant is not None and label in spec.right:
        constant = hubs.read(constant, spec.right.index(label))
    wide = contract(hubs.data, constant, spec)
    if label not in spec.out:
        return add(terms, wide)
    return hubs.holding(wide, spec.out.index(label)).beside(terms)


@sum_of_products.case(Hubs)
def _sum_of_products(left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
    if left.is_zero or right.is_zero:
        return None
    sides = (left, spec.left), (right, spec.right)
    label = next(own[hubs.axis] for side, own in sides if (hubs := hubs_of(side)))
    axes = [own.index(label) if label in own else None for _, own in sides]
    rows, *halves = split([left, right], axes)
    rest, wide = (sum_of_products(a, b, spec) for a, b in halves)
    if wide is not None and label in spec.out:
        size = next(side.shape[own.index(label)] for side, own in sides if label in own)
        wide = at_rows(wide, spec.out.index(label), rows, size)
    return wide if rest is None else rest if wide is None else rest + wide


@densify.case(Hubs)
def _densify(jacobian: Jacobian) -> Array:
    terms, hubs = _opened(jacobian)
    size = jacobian.shape[hubs.axis]
    return densify(terms) + at_rows(densify(hubs.data), hubs.axis + 1, hubs.rows, size)


@dependencies.case(Hubs)
def _dependencies(jacobian: Jacobian) -> np.ndarray:
    terms, hubs = _opened(jacobian)
    found = dependencies(terms)
    found[(slice(None),) * (hubs.axis + 1) + (hubs.rows,)] = dependencies(hubs.data)
    return found


def _on_both(operation: Callable[..., Jacobian], jacobian: Jacobian, *args: Any) -> Jacobian:
    terms, hubs = _opened(jacobian)
    terms = operation(terms, *args)
    return hubs.holding(operation(hubs.data, *args)).beside(terms)


def _of_both(measure: Callable[..., Any], combine: Callable[..., Any], jacobian: Jacobian) -> Any:
    terms, hubs = _opened(jacobian)
    return combine([measure(terms), measure(hubs.data)])


under.case(Hubs)(partial(_on_both, under))
to_partners.case(Hubs)(partial(_on_both, to_partners))
for_product.case(Hubs)(lambda left, right, _: (left, right))
width.case(Hubs)(partial(_of_both, width, max))
dense_bytes.case(Hubs)(partial(_of_both, dense_bytes, sum))
is_dense.case(Hubs)(partial(_of_both, is_dense, any))
is_indexed_at_run_time.case(Hubs)(partial(_of_both, is_indexed_at_run_time, any))
changes_along_rows.case(Hubs)(lambda j: not is_dense(j) and changes_along_rows(j._without_annex))
