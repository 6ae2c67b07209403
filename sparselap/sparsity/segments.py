"""Sums of a Jacobian's elements by static destinations, as in message passing on a fixed graph."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparselap.sparsity import hubs
from sparselap.sparsity.addition import made_dense, summed
from sparselap.sparsity.directions import FEW
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import Mask, projections, shrink
from sparselap.sparsity.slots import MOST_PADDING, gather, scatter_add
from sparselap.sparsity.terms import Term

# A row with this many times the mean number of sources is a hub.
_HUB = 4
# A dense hub keeps its small `data` when it is sent along its edges, as a softmax's sum is.
_DENSE_SHARE = 1 / 8


def sum_into(
    jacobian: Jacobian,
    shape: Shape,
    sources: np.ndarray,
    targets: np.ndarray,
    kept: Mapping[int, int],
) -> Jacobian:
    """Add the elements at `sources` to those at `targets`, in an array of `shape`.

    The result's axis `a` is the operand's `kept[a]`. Along the others, positions are flat.
    """
    grid = tuple(1 if axis in kept else size for axis, size in enumerate(shape))
    degrees = np.bincount(targets, minlength=math.prod(grid)).reshape(grid)
    along = projections(degrees > max(FEW, _HUB * degrees.mean()))
    axis = min(range(len(grid)), key=lambda axis: along[axis].mean(), default=None)
    if axis is None or along[axis].all() or not along[axis].any():
        return _sum(jacobian, shape, grid, sources, targets, kept)
    rows, at = np.flatnonzero(along[axis]), list(np.unravel_index(targets, grid))
    apart = along[axis][at[axis]]
    rest = _sum(jacobian, shape, grid, sources[~apart], targets[~apart], kept)
    at[axis] = np.searchsorted(rows, at[axis])
    own = np.ravel_multi_index([a[apart] for a in at], hubs.resized(grid, axis, len(rows)))
    wide = sum_into(jacobian, hubs.resized(shape, axis, len(rows)), sources[apart], own, kept)
    directions = jacobian.directions
    if directions.threshold == "auto" and hubs.width(wide) > _DENSE_SHARE * directions.count:
        wide = made_dense(wide) if wide._hubs is None else wide
    return hubs.add(
        rest, hubs.joined(Jacobian(directions, shape, jacobian.dtype), axis, rows, wide)
    )


def _sum(
    jacobian: Jacobian,
    shape: Shape,
    grid: Shape,
    sources: np.ndarray,
    targets: np.ndarray,
    kept: Mapping[int, int],
) -> Jacobian:
    routes = shape, grid, sources, targets, kept
    landed = {term: _scattered(term, jacobian, *routes) for term in jacobian._terms}
    others = replace(jacobian, _terms=tuple(term for term in landed if not landed[term]))
    like = Jacobian(jacobian.directions, shape, jacobian.dtype)
    return hubs.add(_padded_sum(others, *routes), summed(like, filter(None, landed.values())))


def _scattered(
    term: Term,
    jacobian: Jacobian,
    shape: Shape,
    grid: Shape,
    sources: np.ndarray,
    targets: np.ndarray,
    kept: Mapping[int, int],
) -> Term | None:
    """Each entry in use goes straight to its slot. None unless padding would cost far more, as it
    does where the nodes differ in both degree and width."""
    mask, directions = term.mask, jacobian.directions
    if not (mask and mask.axes and mask.width > FEW) or mask.has_aliases:
        return None
    if any(mask.index.shape[axis + 1] > 1 for axis in kept.values()):
        return None
    axes = [axis for axis in range(len(jacobian.shape)) if axis not in kept.values()]
    at = dict(zip(axes, np.unravel_index(sources, [jacobian.shape[a] for a in axes]), strict=True))
    index = mask.index[:, *(at.get(a, 0) % n for a, n in enumerate(mask.index.shape[1:]))]
    read, slots = np.nonzero(mask.count > index.T)
    if not len(read):
        return None
    keys = targets[read] * mask.count + index[slots, read]
    pairs, pair_of, repeats = np.unique(keys, return_inverse=True, return_counts=True)
    homes, held = np.divmod(pairs, mask.count)
    rank = np.arange(len(homes)) - np.searchsorted(homes, homes)
    width, size = int(rank.max()) + 1, math.prod(grid)
    if dense := directions.too_wide(width):
        rank, width = held, mask.count
    padded = max(np.bincount(targets).max() * mask.width, repeats.max() * width) * size
    if padded <= MOST_PADDING * max(len(keys), width * size) or (dense and directions.window):
        return None

    def moved(slots: np.ndarray, at: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        every = {0: slots} | {axis + 1: positions for axis, positions in at.items()}
        return {axis: x.reshape(-1, *(1,) * len(kept)) for axis, x in every.items()}

    data, result_axes = term.product(), sorted(kept)
    origins = moved(slots, {axis: x[read] % data.shape[axis + 1] for axis, x in at.items()})
    entries = gather(data, origins, {kept[a] + 1: i + 1 for i, a in enumerate(result_axes)})
    ends = dict(enumerate(np.unravel_index(targets[read], grid)))
    data = scatter_add(
        entries,
        (width, *(data.shape[kept[a] + 1] if a in kept else n for a, n in enumerate(shape))),
        moved(rank[pair_of], {axis: x for axis, x in ends.items() if axis not in kept}),
        {axis + 1: i + 1 for i, axis in enumerate(result_axes)},
    )
    if dense:
        return Term(None, data)
    index = np.full((width, size), mask.count, np.int32)
    index[rank, homes] = held
    return Term(Mask(shrink(index.reshape(width, *grid)), mask.count), data)


def _padded_sum(
    jacobian: Jacobian,
    shape: Shape,
    grid: Shape,
    sources: np.ndarray,
    targets: np.ndarray,
    kept: Mapping[int, int],
) -> Jacobian:
    """Each target reads its sources, padded to the most that any has."""
    order = np.argsort(targets, kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    table = np.full((rank.max(initial=0) + 1, math.prod(grid)), -1)
    table[rank, targets[order]] = sources[order]
    table = table.reshape(-1, *grid)
    axes = [axis for axis in range(len(jacobian.shape)) if axis not in kept.values()]
    at = np.unravel_index(table.clip(0), [jacobian.shape[axis] for axis in axes]) if axes else ()
    onto = {source: axis + 1 for axis, source in kept.items()}
    coordinates = dict(zip(axes, at, strict=True))
    return hubs.sum_over(
        hubs.take(jacobian, (len(table), *shape), coordinates, onto, table >= 0), [0]
    )
