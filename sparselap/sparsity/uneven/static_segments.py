"""This is a segment sum by NumPy indices, as in message passing on a fixed graph.

Each node gathers its sources, padded to the highest degree, and sums them. Nodes of far higher
degree than the mean are summed on their own, and become hubs. Where padding would still cost
several times the numbers in use, those are scatter-added to their slots instead.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import (
    Shape,
    any_along_each_axis,
    laid_along,
    resized,
    shrink,
    unravel,
)
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import Coordinates, gather, scatter_add
from sparselap.sparsity.arrays.slots import FEW
from sparselap.sparsity.operations.addition import add, made_dense, sum_terms
from sparselap.sparsity.operations.contraction import sum_over
from sparselap.sparsity.operations.forms import as_terms
from sparselap.sparsity.operations.indexing import take
from sparselap.sparsity.operations.measures import coo_axis, width
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.alignment import MOST_PADDING
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import Pattern
from sparselap.sparsity.storage.terms import DenseTerm, Term
from sparselap.sparsity.uneven.hubs import Hubs

# A row with this many times the mean number of sources is a hub.
_HUB = 4


@dataclass(frozen=True, eq=False)
class Edges:
    """Edges lead from `sources` in an array of the shape `operand` to `targets` in one of `shape`.

    The result's axis `a` is the operand's axis `kept[a]`. Sources and targets are flat positions
    along the other axes.
    """

    operand: Shape
    shape: Shape
    sources: np.ndarray
    targets: np.ndarray
    kept: Mapping[int, int]

    @property
    def grid(self) -> Shape:
        """This is the shape that the targets are flat positions in."""
        return tuple(1 if axis in self.kept else size for axis, size in enumerate(self.shape))

    @property
    def degrees(self) -> np.ndarray:
        """These count the edges that end at each position of the grid."""
        return np.bincount(self.targets, minlength=math.prod(self.grid)).reshape(self.grid)

    def only(self, chosen: np.ndarray) -> "Edges":
        """Keep the edges that `chosen` picks, by booleans or by their numbers."""
        return replace(self, sources=self.sources[chosen], targets=self.targets[chosen])

    def unravelled(self, sources: np.ndarray) -> dict[int, np.ndarray]:
        """Turn flat positions in the operand into coordinates along its axes that are not kept."""
        axes = [axis for axis in range(len(self.operand)) if axis not in self.kept.values()]
        at = unravel(sources, [self.operand[axis] for axis in axes]) if axes else ()
        return dict(zip(axes, at, strict=True))


def static_segment_sum(jacobian: Jacobian, edges: Edges) -> Jacobian:
    """Add up, at each target of `edges`, the elements at their sources.

    With the targets `[0, 0, 1]` and 9 directions, the index `[[5, 6, 7]]` gives `[[5, 7], [6, 9]]`.
    """
    jacobian = jacobian if coo_axis(jacobian) is None else as_terms(jacobian)
    grid, degrees, directions = edges.grid, edges.degrees, jacobian.directions
    crowded = degrees > max(FEW, _HUB * degrees.mean())
    slots = width(jacobian._even)
    if directions.for_matrix and policy.stands_out(slots, slots * (degrees > 0).mean()):
        crowded = degrees > 0  # As in `x.at[0].set(x.sum())`.
    along = any_along_each_axis(crowded)
    axis = min(range(len(grid)), key=lambda axis: along[axis].mean(), default=None)
    if axis is None or along[axis].all() or not along[axis].any():
        return _sum_evenly(jacobian, edges)
    rows, at = np.flatnonzero(along[axis]), unravel(edges.targets, grid)
    to_hub = along[axis][at[axis]]
    at[axis] = np.searchsorted(rows, at[axis])
    own = np.ravel_multi_index([a[to_hub] for a in at], resized(grid, axis, len(rows)))
    shape = resized(edges.shape, axis, len(rows))
    wide = static_segment_sum(jacobian, replace(edges.only(to_hub), shape=shape, targets=own))
    if policy.dense_beats_a_hub(directions, width(wide)) and not wide._uneven:
        wide = made_dense(wide)
    hubs = Hubs(axis, wide, rows).beside(jacobian._with([], edges.shape))
    return add(_sum_evenly(jacobian, edges.only(~to_hub)), hubs)


def _sum_evenly(jacobian: Jacobian, edges: Edges) -> Jacobian:
    """Sum by targets of similar degree: each term by a scatter if that pays, or else by padding."""
    scattered = {
        term: _sum_by_scatter(term, edges, jacobian.directions) for term in jacobian._terms
    }
    others = replace(jacobian, _terms=tuple(term for term in scattered if not scattered[term]))
    like = jacobian._with([], edges.shape)
    return add(_sum_by_padding(others, edges), sum_terms(like, filter(None, scattered.values())))


def _sum_by_padding(jacobian: Jacobian, edges: Edges) -> Jacobian:
    """Gather each target's sources, padded to the most that any target has, and sum them."""
    order = np.argsort(edges.targets, kind="stable")
    targets = edges.targets[order]
    rank = _ranks(targets)
    table = np.full((rank.max(initial=0) + 1, math.prod(edges.grid)), -1)
    table[rank, targets] = edges.sources[order]
    table = table.reshape(-1, *edges.grid)
    onto = {source: axis + 1 for axis, source in edges.kept.items()}
    shape, at = (len(table), *edges.shape), edges.unravelled(table.clip(0))
    return sum_over(take(jacobian, shape, at, onto, table >= 0), [0])


def _sum_by_scatter(term: Term, edges: Edges, directions: Directions) -> Term | None:
    """Send each used slot of each edge straight to its slot in the result.

    Return None unless padding would cost far more, as it does where the nodes differ in both degree
    and width. For a matrix it always does, unless each target has a single source.
    """
    pattern, size, count = term.pattern, math.prod(edges.grid), directions.count
    always = directions.for_matrix and edges.degrees.max() > 1
    if not (pattern and pattern.axes and (always or pattern.width > FEW)) or pattern.aliases:
        return None
    if any(pattern.index.shape[axis + 1] > 1 for axis in edges.kept.values()):
        return None
    at = edges.unravelled(edges.sources)
    index = pattern.index[:, *(at.get(a, 0) % n for a, n in enumerate(pattern.index.shape[1:]))]
    used, slots = np.nonzero(index.transpose() < count)
    if not len(used):
        return None
    keys = edges.targets[used] * count + index[slots, used]
    pairs, pair_of, arrivals = np.unique(keys, return_inverse=True, return_counts=True)
    targets, held = np.divmod(pairs, count)
    rank = _ranks(targets)
    if dense := policy.too_wide(directions, width := int(rank.max()) + 1):
        rank, width = held, count
    padded = max(edges.degrees.max() * pattern.width, arrivals.max() * width) * size
    cheap = padded <= MOST_PADDING * max(len(keys), width * size)
    if (cheap and not always) or (dense and directions.window):
        return None
    data = cpu_barrier(term.product()) if directions.for_matrix else term.product()
    data = _send(data, edges.only(used), slots, rank[pair_of], width)
    if dense:
        return DenseTerm(data)
    index = np.full((width, size), count, np.int32)
    index[rank, targets] = held
    return Term.of(Pattern(shrink(index.reshape(width, *edges.grid)), count), data)


def _send(data: Array, edges: Edges, old: np.ndarray, new: np.ndarray, width: int) -> Array:
    """Read each edge's `old` slot at its source, and add that to its `new` slot at its target.

    The result has `width` slots.
    """
    kept, axes = edges.kept, sorted(edges.kept)

    def coordinates(slots: np.ndarray, at: Mapping[int, np.ndarray]) -> Coordinates:
        every = {0: slots} | {axis + 1: positions for axis, positions in at.items()}
        return {axis: laid_along(x, 0, len(kept) + 1) for axis, x in every.items()}

    starts = {a: x % data.shape[a + 1] for a, x in edges.unravelled(edges.sources).items()}
    ends = {a: x for a, x in enumerate(unravel(edges.targets, edges.grid)) if a not in kept}
    shape = [data.shape[kept[a] + 1] if a in kept else n for a, n in enumerate(edges.shape)]
    read = gather(data, coordinates(old, starts), {kept[a] + 1: i for i, a in enumerate(axes, 1)})
    uncut = {axis + 1: i for i, axis in enumerate(axes, 1)}
    return scatter_add(read, (width, *shape), coordinates(new, ends), uncut)


def _ranks(ordered: np.ndarray) -> np.ndarray:
    """Count, for each number of a sorted vector, how many equal ones come before it.

    >>> _ranks(np.array([3, 3, 3, 8])).tolist()
    [0, 1, 2, 0]
    """
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
