"""Gathers and scatters of a Jacobian's elements, at coordinates that may be traced."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.addition import summed
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import Mask, Matches, cover, shrink
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.pointwise import select
from sparselap.sparsity.policy import FEW
from sparselap.sparsity.runtime_index import aliased_index
from sparselap.sparsity.slots import Part, expand, gather, keep, place, scatter_add
from sparselap.sparsity.terms import Term

Coordinates = Mapping[int, np.ndarray | Array]


@Operation
def take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    where: np.ndarray | Array | None = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Read the elements at `coordinates`, and send each other axis to `kept[axis]`, in order.

    The coordinates are in range, and have the output's rank with size 1 on the kept axes.
    Rows 2 and 0 of a 3 x 4 matrix are `take(jacobian, (2, 4), {0: [[2], [0]]}, {1: 1})`.
    The result is zero outside `where`. Coordinates with equal `names` are equal at run time.
    """
    if 0 in shape:
        return jacobian._with([], shape)
    traced = [axis for axis, at in coordinates.items() if not isinstance(at, np.ndarray)]
    directions, terms = jacobian.directions, []

    def move(part: Part) -> Part:
        read = {a + 1: c[None] for a, c in coordinates.items() if part.shape[a + 1] > 1}
        if not read:
            squeezed = part.reshape(len(part), *(part.shape[axis + 1] for axis in kept))
            return place(squeezed, list(kept.values()), len(shape))
        origin = np.zeros((1,) * (len(shape) + 1), np.int32)
        read = {a: shrink(c) if isinstance(c, np.ndarray) else c for a, c in read.items()}
        read = {axis + 1: origin for axis in coordinates} | read
        uncut = {0: 0} | {axis + 1: to + 1 for axis, to in kept.items()}
        if not isinstance(part, np.ndarray):
            return gather(part, read, uncut)
        for axis, to in uncut.items():
            read[axis] = np.moveaxis(np.arange(part.shape[axis]) + origin, -1, to)
        return part[tuple(read[axis] for axis in range(part.ndim))]

    for term in jacobian._terms:
        term, mask = _uniform(term, traced, directions), None
        if term.mask and any(term.mask.index.shape[axis + 1] > 1 for axis in traced):
            index, directions = aliased_index(term.mask, coordinates, kept, names or {}, directions)
            mask = Mask(shrink(index), directions.count)
        elif term.mask:
            mask = Mask(shrink(move(term.mask.index)), directions.count)
        terms.append(
            Term.of(mask, move(term.data), None if term.scale is None else move(term.scale))
        )
    taken = replace(jacobian, directions=directions)._with(terms, shape)
    return taken if where is None else select(taken, where)


def _uniform(term: Term, axes: list[int], directions: Directions) -> Term:
    """With the same slots all along `axes`, if that takes few slots or aliases are not allowed."""
    if not term.mask or all(term.mask.index.shape[axis + 1] == 1 for axis in axes):
        return term
    common = cover([term.mask], axes)
    if directions.ledger is None:
        return term.aligned(
            None if policy.too_wide(directions, common.width) else common, directions
        )
    narrow = common.width <= max(FEW, term.mask.width) and not policy.too_wide(
        directions, common.width
    )
    return term.aligned(common, directions) if narrow else term


@Operation
def scatter(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    independent: Mapping[int, int],
) -> Jacobian:
    """The transpose of `take` from an array of `shape`: add each element at its coordinates.

    Any element may land anywhere, so the result is sparse only along the `independent` axes, which
    map as `kept` ones do. Entries go straight to their place, so a sparse term is never dense
    before it lands.

    A vector with the index `[[5, 6]]` goes into an array with the index `[[5], [6]]`.
    """
    directions, rank = jacobian.directions, len(jacobian.shape)
    mixed = [axis for axis in range(rank) if axis not in independent.values()]
    grid = np.indices((1, *jacobian.shape), sparse=True)

    def landed(term: Term) -> Term:
        common = term.mask and cover([term.mask], mixed)
        mask, width = None, directions.slots
        if term.mask is None or common is None:
            slots = np.arange(width).reshape(-1, *(1,) * rank)
        elif policy.too_wide(directions, common.width):
            slots = directions.dense_slots(term.mask.index)
        else:
            slots, width = (
                Matches(common.index, term.mask.index, common.count).slots(),
                common.width,
            )
            order = sorted(independent, key=independent.__getitem__)
            index = place(common.index.squeeze(tuple(a + 1 for a in mixed)), order, len(shape))
            mask = Mask(index, common.count)
        uncut = {a + 1: to + 1 for a, to in kept.items() if slots.shape[to + 1] == 1}
        at: dict[int, Any] = {a + 1: grid[to + 1] for a, to in kept.items() if a + 1 not in uncut}
        at |= {a + 1: c[None] for a, c in coordinates.items()} | {0: slots.clip(0)}
        data = expand(keep(term.product(), slots >= 0), (len(slots), *jacobian.shape))
        return Term.of(mask, scatter_add(data, (width, *shape), at, uncut)).deduplicated(directions)

    return summed(Jacobian(directions, shape, jacobian.dtype), map(landed, jacobian._terms))
