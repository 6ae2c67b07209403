"""Sums of a Jacobian's elements by static destinations, as in message passing on a fixed graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.addition import add, made_dense, summed
from sparselap.sparsity.annex.hubs import Hubs
from sparselap.sparsity.annex.listing import unlisted
from sparselap.sparsity.contraction import sum_over
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.indexing import take
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import Mask, projections, shrink
from sparselap.sparsity.measures import width
from sparselap.sparsity.policy import FEW
from sparselap.sparsity.rearrange import resized
from sparselap.sparsity.slots import MOST_PADDING, gather, scatter_add
from sparselap.sparsity.terms import DenseTerm, Term

# A row with this many times the mean number of sources is a hub.
_HUB = 4


@dataclass(frozen=True, eq=False)
class Routes:
    """From the elements at `sources`, in an array of the shape `operand`, to those at `targets`.

    The result's axis `a` is the operand's `kept[a]`. Along the others, positions are flat.
    """

    operand: Shape
    shape: Shape
    sources: np.ndarray
    targets: np.ndarray
    kept: Mapping[int, int]

    @property
    def grid(self) -> Shape:
        """The shape that the targets are flat positions in."""
        return tuple(1 if axis in self.kept else size for axis, size in enumerate(self.shape))

    @property
    def degrees(self) -> np.ndarray:
        """How many routes end at each position of the grid."""
        return np.bincount(self.targets, minlength=math.prod(self.grid)).reshape(self.grid)

    def only(self, chosen: np.ndarray) -> "Routes":
        return replace(self, sources=self.sources[chosen], targets=self.targets[chosen])

    def located(self, sources: np.ndarray) -> dict[int, np.ndarray]:
        """The coordinates of flat positions in the operand."""
        axes = [axis for axis in range(len(self.operand)) if axis not in self.kept.values()]
        at = np.unravel_index(sources, [self.operand[axis] for axis in axes]) if axes else ()
        return dict(zip(axes, at, strict=True))


def sum_into(jacobian: Jacobian, routes: Routes) -> Jacobian:
    """Add up what arrives at each target.

    With the targets `[0, 0, 1]` and 9 directions, the index `[[5, 6, 7]]` gives `[[5, 7], [6, 9]]`.
    """
    jacobian = unlisted(jacobian)
    grid, degrees, directions = routes.grid, routes.degrees, jacobian.directions
    along = projections(degrees > max(FEW, _HUB * degrees.mean()))
    axis = min(range(len(grid)), key=lambda axis: along[axis].mean(), default=None)
    if axis is None or along[axis].all() or not along[axis].any():
        return _sum(jacobian, routes)
    rows, at = np.flatnonzero(along[axis]), list(np.unravel_index(routes.targets, grid))
    apart = along[axis][at[axis]]
    at[axis] = np.searchsorted(rows, at[axis])
    own = np.ravel_multi_index([a[apart] for a in at], resized(grid, axis, len(rows)))
    shape = resized(routes.shape, axis, len(rows))
    wide = sum_into(jacobian, replace(routes.only(apart), shape=shape, targets=own))
    if policy.dense_beats_a_hub(directions, width(wide)):
        wide = made_dense(wide) if wide._annex is None else wide
    zero = Jacobian(directions, routes.shape, jacobian.dtype)
    return add(_sum(jacobian, routes.only(~apart)), Hubs(axis, rows, wide).beside(zero))


def _sum(jacobian: Jacobian, routes: Routes) -> Jacobian:
    landed = {term: _scattered(term, routes, jacobian.directions) for term in jacobian._terms}
    others = replace(jacobian, _terms=tuple(term for term in landed if not landed[term]))
    like = Jacobian(jacobian.directions, routes.shape, jacobian.dtype)
    return add(_padded(others, routes), summed(like, filter(None, landed.values())))


def _padded(jacobian: Jacobian, routes: Routes) -> Jacobian:
    """Each target reads its sources, padded to the most that any has."""
    order = np.argsort(routes.targets, kind="stable")
    targets = routes.targets[order]
    rank = _ranks(targets)
    table = np.full((rank.max(initial=0) + 1, math.prod(routes.grid)), -1)
    table[rank, targets] = routes.sources[order]
    table = table.reshape(-1, *routes.grid)
    onto = {source: axis + 1 for axis, source in routes.kept.items()}
    shape, at = (len(table), *routes.shape), routes.located(table.clip(0))
    return sum_over(take(jacobian, shape, at, onto, table >= 0), [0])


def _scattered(term: Term, routes: Routes, directions: Directions) -> Term | None:
    """Each entry in use goes straight to its slot. None unless padding would cost far more, as it
    does where the nodes differ in both degree and width."""
    mask, size = term.mask, math.prod(routes.grid)
    if not (mask and mask.axes and mask.width > FEW) or mask.has_aliases:
        return None
    if any(mask.index.shape[axis + 1] > 1 for axis in routes.kept.values()):
        return None
    at = routes.located(routes.sources)
    index = mask.index[:, *(at.get(a, 0) % n for a, n in enumerate(mask.index.shape[1:]))]
    edges, slots = np.nonzero(index.transpose() < mask.count)
    if not len(edges):
        return None
    keys = routes.targets[edges] * mask.count + index[slots, edges]
    pairs, pair_of, repeats = np.unique(keys, return_inverse=True, return_counts=True)
    homes, held = np.divmod(pairs, mask.count)
    rank = _ranks(homes)
    if dense := policy.too_wide(directions, width := int(rank.max()) + 1):
        rank, width = held, mask.count
    padded = max(routes.degrees.max() * mask.width, repeats.max() * width) * size
    if padded <= MOST_PADDING * max(len(keys), width * size) or (dense and directions.window):
        return None
    data = _moved(term.product(), routes.only(edges), slots, rank[pair_of], width)
    if dense:
        return DenseTerm(data)
    index = np.full((width, size), mask.count, np.int32)
    index[rank, homes] = held
    return Term.of(Mask(shrink(index.reshape(width, *routes.grid)), mask.count), data)


def _moved(data: Array, routes: Routes, old: np.ndarray, new: np.ndarray, width: int) -> Array:
    """Each route takes one entry from its `old` slot, and adds it to its `new` one."""
    kept, axes = routes.kept, sorted(routes.kept)

    def coordinates(slots: np.ndarray, at: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        every = {0: slots} | {axis + 1: positions for axis, positions in at.items()}
        return {axis: x.reshape(-1, *(1,) * len(kept)) for axis, x in every.items()}

    starts = {a: x % data.shape[a + 1] for a, x in routes.located(routes.sources).items()}
    ends = {
        a: x for a, x in enumerate(np.unravel_index(routes.targets, routes.grid)) if a not in kept
    }
    shape = [data.shape[kept[a] + 1] if a in kept else n for a, n in enumerate(routes.shape)]
    entries = gather(
        data, coordinates(old, starts), {kept[a] + 1: i for i, a in enumerate(axes, 1)}
    )
    uncut = {axis + 1: i for i, axis in enumerate(axes, 1)}
    return scatter_add(entries, (width, *shape), coordinates(new, ends), uncut)


def _ranks(ordered: np.ndarray) -> np.ndarray:
    """How many equal entries come before each.

    >>> _ranks(np.array([3, 3, 3, 8])).tolist()
    [0, 1, 2, 0]
    """
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
