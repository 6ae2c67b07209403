"""Hubs are a few rows, known at trace time, that depend on far more directions than the rest.

A term is as wide as its widest element, so one such node of a graph would make every node wide. If
node 7 of 1000 hears all the others, `rows` is `[7]`, `data` is that one wide row, and the terms
beside it stay narrow. Whatever reads a hub, such as an edge that leaves it, is a hub too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import (
    ArrayT,
    Shape,
    any_along_each_axis,
    inverse,
    laid_along,
    other_axes,
    reshape_groups,
    resized,
    unravel,
)
from sparselap.sparsity.arrays.einsum import Contraction
from sparselap.sparsity.arrays.gathers import keep, pick, total
from sparselap.sparsity.operations.addition import add
from sparselap.sparsity.operations.blocks import times_blocks
from sparselap.sparsity.operations.concatenation import concatenate
from sparselap.sparsity.operations.contraction import constant_for, contract
from sparselap.sparsity.operations.forms import as_terms, densify
from sparselap.sparsity.operations.indexing import take
from sparselap.sparsity.operations.inner import sum_of_products
from sparselap.sparsity.operations.matrix import entries
from sparselap.sparsity.operations.measures import dependencies, width
from sparselap.sparsity.operations.pointwise import select
from sparselap.sparsity.operations.rearrange import reshape
from sparselap.sparsity.storage.jacobian import Entries, Gather, Jacobian, UnevenRows
from sparselap.sparsity.uneven.coo import CooList


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Hubs(UnevenRows):
    """Hubs hold the sorted `rows` as a Jacobian of their own, which may have hubs again.

    The terms beside them are zero in those rows. `UnevenRows` says what each method does.
    """

    rows: np.ndarray
    rows_are_traced = False

    def tree_flatten(self) -> tuple[list[Jacobian], tuple[int, tuple[int, ...]]]:
        return [self.data], (self.axis, tuple(self.rows.tolist()))

    @classmethod
    def tree_unflatten(cls, static: tuple[int, tuple[int, ...]], data: list[Jacobian]) -> "Hubs":
        return cls(static[0], data[0], np.array(static[1]))

    def read(self, array: ArrayT, axis: int) -> ArrayT:
        """Take the hubs' rows of `array`, unless it broadcasts along `axis`."""
        return pick(array, axis, self.rows)

    def only(self, chosen: np.ndarray, size: int) -> "Hubs":
        """Keep the hubs that are among the rows `chosen`, and number them by their place there."""
        at = inverse(self.rows, size)[chosen]
        return Hubs(
            self.axis, take_rows(self.data, self.axis, at[at >= 0]), np.flatnonzero(at >= 0)
        )

    def beside(self, terms: Jacobian) -> Jacobian:
        """Attach the hubs to `terms`. If every row is a hub, their Jacobian is the whole one."""
        if self.data.is_zero:
            return terms
        return self.data if self.data.shape == terms.shape else replace(terms, _uneven=self)

    def merged(self, terms: Jacobian) -> Jacobian:
        """Add these wide rows to the Jacobian `terms`, which pads every row to the widest."""
        at = inverse(self.rows, terms.shape[self.axis])
        return add(terms, take_rows(as_terms(self.data), self.axis, at))

    def densify(self, terms: Jacobian) -> Array:
        """Make the terms and the hubs dense on their own, and add the two arrays."""
        size = terms.shape[self.axis]
        return densify(terms) + _put_rows(densify(self.data), self.axis + 1, self.rows, size)

    def entries(self, rows: np.ndarray) -> Iterator[Entries]:
        """List the entries of the hubs' own Jacobian."""
        return entries(self.data, self.read(rows, self.axis))

    def as_list(self, terms: Jacobian) -> Jacobian:
        """List the hubs' entries along the flattened array, and give that its shape again."""
        size, directions = math.prod(terms.shape), terms.directions
        parts = list(self.entries(np.arange(size).reshape(terms.shape)))
        rows = jnp.concatenate([part.rows for part in parts])
        columns = jnp.concatenate([part.columns for part in parts])
        numbers = jnp.concatenate([part.numbers[part.positions] for part in parts])
        flat = CooList.of(rows, columns, numbers, 0, size, directions).beside(
            terms._with([], (size,))
        )
        return add(terms, reshape(flat, terms.shape))

    def width(self, terms: Jacobian) -> int:
        """Return the width of the widest row."""
        return max(width(terms), width(self.data))

    def dependencies(self, terms: Jacobian) -> np.ndarray:
        """Say where the terms, or in their own rows the hubs, can be non-zero."""
        found = dependencies(terms)
        found[(slice(None),) * (self.axis + 1) + (self.rows,)] = dependencies(self.data)
        return found

    def reshape(self, terms: Jacobian, shape: Shape) -> Jacobian:
        """Split or merge the hubs' axis by a gather, and then reshape the other axes."""
        axis, before = self.axis, terms.shape
        old, new = next(pair for pair in reshape_groups(before, shape) if axis in pair[0])
        sizes, after = shape[new.start : new.stop], before[old.stop :]
        flat = np.arange(math.prod(sizes)).reshape(*(1,) * old.start, *sizes, *(1,) * len(after))
        at = dict(zip(old, unravel(flat, before[old.start : old.stop]), strict=True))
        kept = {
            a: a + (a > axis) * (len(new) - len(old)) for a in range(len(before)) if a not in old
        }
        hubs = self.take(terms._with([]), Gather((*before[: old.start], *sizes, *after), at, kept))
        return add(reshape(terms, shape), reshape(hubs, shape))

    def take(self, terms: Jacobian, gather: Gather) -> Jacobian:
        """Gather rows. Those that read a hub are the new hubs. Traced rows merge the hubs first."""
        shape, coordinates, kept, where, _ = gather
        if not isinstance(at := coordinates[self.axis], np.ndarray):
            return take(self.merged(terms), *gather)
        at = np.asarray(inverse(self.rows, terms.shape[self.axis])[at])
        terms, coordinates = take(terms, *gather), {**coordinates, self.axis: at.clip(0)}
        hits = (at >= 0) & (where if isinstance(where, np.ndarray) else True)
        if not hits.any():
            return terms
        if hits.size == 1:  # The whole result reads one hub.
            return take(self.data, shape, coordinates, kept, where)
        along = any_along_each_axis(hits)
        to = min(range(hits.ndim), key=lambda to: (len(along[to]) == 1, along[to].mean()))
        rows = np.flatnonzero(along[to])
        hits, own = pick(hits, to, rows), {a: pick(c, to, rows) for a, c in coordinates.items()}
        wide = take(self.data, resized(shape, to, len(rows)), own, kept, hits)
        hubs = Hubs(
            to, select(wide, pick(where, to, rows)) if isinstance(where, Array) else wide, rows
        )
        return hubs.beside(terms) if hits.all() else add(terms, hubs.beside(terms._with([])))

    def contract(self, terms: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
        """Sum over the ordinary rows and over the hubs on their own, and add the results."""
        own = constant_for(self, constant, spec)
        return add(contract(terms, constant, spec), contract(self.data, own, spec))

    def times_blocks(self, terms: Jacobian, columns: np.ndarray, weights: Array) -> Jacobian:
        """Multiply the terms and the hubs by a metric of blocks, each on their own."""
        terms, data = (times_blocks(part, columns, weights) for part in (terms, self.data))
        return self.holding(data).beside(terms)

    @classmethod
    def add(cls, jacobians: Sequence[Jacobian], cancelling: bool) -> Jacobian:
        """Add Jacobians. A row that is a hub in any of them is a hub in the sum."""
        axis = next(j._uneven.axis for j in jacobians if j._uneven)
        rows, *halves = _split(jacobians, [axis] * len(jacobians))
        terms, wide = (add(*half, cancelling=cancelling) for half in halves)
        return cls(axis, wide, rows).beside(terms)

    @classmethod
    def concatenate(cls, pieces: Sequence[Jacobian], axis: int) -> Jacobian:
        """Concatenate the pieces' terms, and their hubs likewise."""
        firsts = np.cumsum([0, *(piece.shape[axis] for piece in pieces)])
        found = {
            i: piece._uneven for i, piece in enumerate(pieces) if isinstance(piece._uneven, Hubs)
        }
        if across := next((hubs for hubs in found.values() if hubs.axis != axis), None):
            rows, *halves = _split(pieces, [across.axis] * len(pieces))
            terms, wide = (concatenate(half, axis) for half in halves)
            return cls(across.axis, wide, rows).beside(terms)
        rows = np.concatenate([hubs.rows + firsts[i] for i, hubs in found.items()])
        wide = concatenate([hubs.data for hubs in found.values()], axis)
        return cls(axis, wide, rows).beside(concatenate([piece._even for piece in pieces], axis))

    @classmethod
    def inner(cls, left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
        """Take the inner product in the ordinary rows and in the hubs on their own, and add."""
        sides = (left, spec.left), (right, spec.right)
        label = next(own[side._uneven.axis] for side, own in sides if side._uneven)
        axes = [own.index(label) if label in own else None for _, own in sides]
        rows, *halves = _split([left, right], axes)
        rest, wide = (sum_of_products(a, b, spec) for a, b in halves)
        if wide is not None and label in spec.out:
            size = next(side.shape[own.index(label)] for side, own in sides if label in own)
            wide = _put_rows(wide, spec.out.index(label), rows, size)
        return total(rest, wide)


def _hubs_along(jacobian: Jacobian, axis: int | None) -> Hubs | None:
    """Return the Jacobian's hubs if they lie along `axis`."""
    hubs = jacobian._uneven
    return hubs if isinstance(hubs, Hubs) and hubs.axis == axis else None


def _split(
    jacobians: Sequence[Jacobian], axes: Sequence[int | None]
) -> tuple[np.ndarray, list[Jacobian], list[Jacobian]]:
    """Split Jacobians at every row where one of them has a hub along its axis in `axes`.

    Return those rows, each Jacobian with them zeroed, and each Jacobian at just those rows. One
    whose axis is None is the same in both lists.
    """
    pairs = list(zip(jacobians, axes, strict=True))
    rows = np.unique(np.concatenate([hubs.rows for pair in pairs if (hubs := _hubs_along(*pair))]))
    halves = {pair: _split_one(*pair, rows) for pair in dict.fromkeys(pairs)}
    return rows, [halves[pair][0] for pair in pairs], [halves[pair][1] for pair in pairs]


def _split_one(jacobian: Jacobian, axis: int | None, rows: np.ndarray) -> tuple[Jacobian, Jacobian]:
    """Return the Jacobian with `rows` zeroed, and at just `rows`, which include its own hubs."""
    if axis is None:
        return jacobian, jacobian
    if (hubs := _hubs_along(jacobian, axis)) and len(hubs.rows) == len(rows):
        return jacobian._even, hubs.data
    if len(rows) == jacobian.shape[axis]:  # Or the same hubs would be split off again forever.
        if jacobian.directions.for_matrix and not (hubs and _hubs_along(hubs.data, axis)):
            at = inverse(hubs.rows, len(rows)) if hubs else rows  # Hubs along other axes can stay.
            wide = add(jacobian._even, take_rows(hubs.data, axis, at)) if hubs else jacobian
            return jacobian._with([]), wide
        return jacobian._with([]), as_terms(jacobian)
    jacobian = jacobian if hubs else as_terms(jacobian)
    outside = laid_along(inverse(rows, jacobian.shape[axis]) < 0, axis, len(jacobian.shape))
    return select(jacobian._even, outside), take_rows(jacobian, axis, rows)


def take_rows(jacobian: Jacobian, axis: int, rows: np.ndarray) -> Jacobian:
    """Return the Jacobian at the positions `rows` along `axis`, with zeros for -1."""
    shape, rank = resized(jacobian.shape, axis, len(rows)), len(jacobian.shape)
    at = laid_along(rows, axis, rank)
    return take(jacobian, shape, {axis: at.clip(0)}, other_axes(axis, rank), at >= 0)


def _put_rows(array: Array, axis: int, rows: np.ndarray, size: int) -> Array:
    """Put `array` at the positions `rows` of an `axis` of length `size`, with zeros elsewhere."""
    at = inverse(rows, size)
    return keep(pick(array, axis, at.clip(0)), laid_along(at >= 0, axis, array.ndim))
