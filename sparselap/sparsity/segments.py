"""Sums of a Jacobian's elements by static destinations, as in message passing on a fixed graph."""

import math
from collections.abc import Mapping

import numpy as np

from sparselap.sparsity import hubs
from sparselap.sparsity.addition import made_dense
from sparselap.sparsity.directions import FEW
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import projections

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
        return _padded_sum(jacobian, shape, grid, sources, targets, kept)
    rows, at = np.flatnonzero(along[axis]), list(np.unravel_index(targets, grid))
    apart = along[axis][at[axis]]
    rest = _padded_sum(jacobian, shape, grid, sources[~apart], targets[~apart], kept)
    at[axis] = np.searchsorted(rows, at[axis])
    own = np.ravel_multi_index([a[apart] for a in at], hubs.resized(grid, axis, len(rows)))
    wide = sum_into(jacobian, hubs.resized(shape, axis, len(rows)), sources[apart], own, kept)
    directions = jacobian.directions
    if directions.threshold == "auto" and hubs.width(wide) > _DENSE_SHARE * directions.count:
        wide = made_dense(wide) if wide._hubs is None else wide
    return hubs.add(
        rest, hubs.joined(Jacobian(directions, shape, jacobian.dtype), axis, rows, wide)
    )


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
