"""These operations gather and scatter a Jacobian's elements, at coordinates that may be traced."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import (
    AnyArray,
    ArrayT,
    Shape,
    expand,
    laid_along,
    place,
    shrink,
)
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import Coordinates, gather, keep, scatter_add
from sparselap.sparsity.arrays.slots import FEW
from sparselap.sparsity.operations.addition import add, sum_terms
from sparselap.sparsity.operations.forms import as_terms
from sparselap.sparsity.operations.pointwise import select
from sparselap.sparsity.operations.rearrange import moved
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.aliases import (
    AliasTable,
    first_aliases,
    gather_key,
    keys_of,
    renumbered,
    united,
)
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Gather, Jacobian
from sparselap.sparsity.storage.patterns import Matches, Pattern, cover
from sparselap.sparsity.storage.terms import Term


def take(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    where: AnyArray | None = None,
    names: Mapping[int, Hashable] | None = None,
) -> Jacobian:
    """Read the elements at `coordinates`, and send each other axis to `kept[axis]`, in order.

    The coordinates are in range, and have the output's rank with size 1 on the kept axes.
    Rows 2 and 0 of a 3 x 4 matrix are `take(jacobian, (2, 4), {0: [[2], [0]]}, {1: 1})`.
    The result is zero outside `where`. Coordinates with equal `names` are equal at run time.
    """
    if 0 in shape:
        return jacobian._with([], shape)
    if uneven := jacobian._uneven:
        if (to := kept.get(uneven.axis)) is None:
            return uneven.take(jacobian._even, Gather(shape, coordinates, kept, where, names))
        own = None if where is None else uneven.read(where, to - len(shape))
        data = take(uneven.data, uneven.data_shape(shape, to), coordinates, kept, own, names)
        terms = take(jacobian._even, shape, coordinates, kept, where, names)
        return uneven.holding(data, to).beside(terms)
    traced = [axis for axis, at in coordinates.items() if not isinstance(at, np.ndarray)]

    def move(part: ArrayT) -> ArrayT:
        """Gather from one of a term's arrays: its index, its data or its scale."""
        read = {a + 1: c[None] for a, c in coordinates.items() if part.shape[a + 1] > 1}
        if not read:
            squeezed = part.reshape(len(part), *(part.shape[axis + 1] for axis in kept))
            return cast(ArrayT, place(squeezed, list(kept.values()), len(shape)))
        zero = np.zeros((1,) * (len(shape) + 1), np.int32)
        read = {a: shrink(c) if isinstance(c, np.ndarray) else c for a, c in read.items()}
        read = {axis + 1: zero for axis in coordinates} | read
        uncut = {0: 0} | {axis + 1: to + 1 for axis, to in kept.items()}
        if not isinstance(part, np.ndarray):
            array = cpu_barrier(part) if jacobian.directions.for_matrix else part
            return cast(ArrayT, gather(array, read, uncut))
        for axis, to in uncut.items():
            read[axis] = np.moveaxis(np.arange(part.shape[axis]) + zero, -1, to)
        return cast(ArrayT, part[tuple(read[axis] for axis in range(part.ndim))])

    def take_term(term: Term) -> Term:
        """Gather from one term. Traced coordinates may make its sparsity pattern traced too."""
        term = _uniform_along(term, traced, jacobian.directions)
        if term.pattern and any(term.pattern.index.shape[axis + 1] > 1 for axis in traced):
            return term.mapped(
                _gathered_pattern(term.pattern, coordinates, kept, names or {}), move
            )
        return moved(term, move)

    taken = jacobian._with(map(take_term, jacobian._terms), shape)
    return taken if where is None else select(taken, where)


def _uniform_along(term: Term, axes: list[int], directions: Directions) -> Term:
    """Give `term` the same slots all along `axes`, so that a traced gather needs no aliases.

    It is left alone if that would take many more slots, unless the static pattern is asked for.
    """
    if not term.pattern or all(term.pattern.index.shape[axis + 1] == 1 for axis in axes):
        return term
    common = cover([term.pattern], axes)
    wanted = directions.threshold is None or common.width <= max(FEW, term.pattern.width)
    if wanted and not policy.too_wide(directions, common.width):
        return term.aligned(common, directions)
    return term


def _gathered_pattern(
    pattern: Pattern,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    names: Mapping[int, Hashable],
) -> Pattern:
    """Return the sparsity pattern after a gather by traced `coordinates`, in terms of aliases.

    A *column* is what one slot holds along the gathered axes. Each distinct column gets a row in a
    new alias table, and so an alias for each position that is read. A constant one needs none.
    """
    index, rank = pattern.index.astype(np.int32), next(iter(coordinates.values())).ndim
    axes = [axis for axis in coordinates if index.shape[axis + 1] > 1]
    sizes = [index.shape[axis + 1] for axis in axes]
    flat = np.moveaxis(index, [axis + 1 for axis in axes], range(-len(axes), 0))
    found: dict[bytes, int] = {}
    rows = [found.setdefault(c.tobytes(), len(found)) for c in flat.reshape(-1, math.prod(sizes))]
    columns = np.stack([np.frombuffer(column, index.dtype) for column in found])

    position = sum(coordinates[axis] * math.prod(sizes[i + 1 :]) for i, axis in enumerate(axes))
    assert isinstance(position, Array)
    name, known = tuple(names.get(axis) or object() for axis in axes), keys_of(pattern.aliases)
    keys = tuple(gather_key(name, position.size, column, known) for column in columns)
    table = gather(pattern.resolved(columns), {1: position.reshape(1, -1)}, {0: 0})
    aliases = united([pattern.aliases, (AliasTable(keys, table),)])

    def placed(per_column: np.ndarray) -> np.ndarray:
        """Give each slot and kept position the number that belongs to its column."""
        parts = per_column[rows].reshape(pattern.width, *(index.shape[axis + 1] for axis in kept))
        return place(parts, list(kept.values()), rank)

    starts = renumbered(first_aliases(keys), keys, keys_of(aliases))
    fresh = placed(starts) + np.arange(position.size).reshape(position.shape)
    index = np.where(placed(np.ptp(columns, 1) == 0), placed(columns[:, 0]), fresh)
    return replace(pattern, aliases=aliases).with_index(shrink(index.astype(np.int32)))


def scatter(
    jacobian: Jacobian,
    shape: Shape,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    independent: Mapping[int, int],
) -> Jacobian:
    """Add each element at its `coordinates` into zeros of `shape`. This is the transpose of `take`.

    Any element may land anywhere, so the result is sparse only along the `independent` axes, which
    map as `kept` ones do. Each slot goes straight to its place, so a sparse term is never dense
    before it lands.

    A vector with the index `[[5, 6]]` goes into an array with the index `[[5], [6]]`.
    """
    if (hubs := jacobian._hubs) and hubs.axis not in independent.values():
        own = {axis: hubs.read(at, hubs.axis) for axis, at in coordinates.items()}
        parts = (jacobian._even, coordinates), (hubs.data, own)
        return add(*(scatter(part, shape, at, kept, independent) for part, at in parts))
    jacobian = as_terms(jacobian)
    directions, rank = jacobian.directions, len(jacobian.shape)
    mixed = [axis for axis in range(rank) if axis not in independent.values()]
    grid = np.indices((1, *jacobian.shape), sparse=True)

    def scatter_term(term: Term) -> Term:
        """Scatter one term, into a sparsity pattern that covers all that may land together."""
        common = term.pattern and cover([term.pattern], mixed)
        pattern, width = None, directions.slots
        if term.pattern is None or common is None:
            slots: AnyArray = laid_along(np.arange(width), 0, rank + 1)
        elif policy.too_wide(directions, common.width):
            slots = directions.dense_slots(term.pattern.resolved(term.pattern.index))
        else:
            slots = Matches(common.index, term.pattern.index, common.count).slots()
            order = sorted(independent, key=independent.__getitem__)
            index = place(common.index.squeeze(tuple(a + 1 for a in mixed)), order, len(shape))
            pattern, width = common.with_index(index), common.width
        uncut = {a + 1: to + 1 for a, to in kept.items() if slots.shape[to + 1] == 1}
        at: dict[int, AnyArray] = {
            a + 1: grid[to + 1] for a, to in kept.items() if a + 1 not in uncut
        }
        at |= {a + 1: c[None] for a, c in coordinates.items()} | {0: slots.clip(0)}
        data = expand(keep(term.product(), slots >= 0), (len(slots), *jacobian.shape))
        landed = scatter_add(data, (width, *shape), at, uncut)
        return Term.of(pattern, landed).deduplicated(directions)

    return sum_terms(jacobian._with([], shape), map(scatter_term, jacobian._terms))
