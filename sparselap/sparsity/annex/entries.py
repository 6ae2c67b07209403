"""A list of a Jacobian's entries, for rows whose directions are known only at run time.

After a sum over a traced edge list, no row's width is known while tracing, but the total is. An
*entry* is one row's derivatives along one direction. With rows `[0, 0, 2]` and directions
`[4, 5, 4]`, the three entries of `data` are `J[4, 0]`, `J[5, 0]` and `J[4, 2]`.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.forms import as_terms
from sparselap.sparsity.jacobian import Annex, Jacobian
from sparselap.sparsity.slots import gather, keep, laid_along, scatter_add


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Entries(Annex):
    """No two entries in use have the same row and direction. An unused one may hold any numbers.

    Slices and permutations of the rows change only `places`, so Jacobians that come from one sum
    keep its `origin`, and add up entry by entry.
    """

    first_rows: Array  # When they were listed. An unused entry has `len(places)`.
    directions: Array
    data: Jacobian  # Along one direction, with the entries in place of the rows.
    axis: int = field(metadata={"static": True})
    places: tuple[int, ...] = field(metadata={"static": True})  # Of each first row; -1 if gone.
    origin: Hashable = field(metadata={"static": True})
    precedence = 1

    def __len__(self) -> int:
        return len(self.directions)

    def __bool__(self) -> bool:
        return not self.data.is_zero

    def beside(self, terms: Jacobian) -> Jacobian:
        if not self or max(self.places) < 0 or 0 in terms.shape:
            return terms
        return replace(as_terms(terms), _annex=self)

    def _placed(self) -> Array:
        size = len(self.places)
        if self.places == tuple(range(size)):
            return jnp.where(self.first_rows < size, self.first_rows, -1)
        return gather(np.array([*self.places, -1], np.int32), {0: self.first_rows}, {})

    @property
    def rows(self) -> Array:
        """An unused entry's is 0, so that all can be looked up."""
        return jnp.maximum(self._placed(), 0)

    def in_use(self, rank: int | None = None, axis: int | None = None) -> Array:
        used = self._placed() >= 0
        return used if rank is None else laid_along(used, self.axis if axis is None else axis, rank)

    def moved(self, places: np.ndarray) -> "Entries":
        """Row `i` goes to `places[i]`, or nowhere for -1."""
        return replace(self, places=tuple(np.append(places, -1)[list(self.places)].tolist()))

    def read(self, array: Any, axis: int) -> Any:
        """Each entry's row of `array`, unless that only broadcasts along `axis`."""
        rank = np.ndim(array)
        if not -rank <= axis < rank or array.shape[axis] == 1:
            return array
        return gather(jnp.asarray(array), *_addressed({axis % rank: self.rows}, axis % rank, rank))

    def summed(self, array: Array, axis: int, size: int) -> Array:
        """The transpose of `read`: the sum of each of `size` rows' entries."""
        shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
        used = keep(array, self.in_use(array.ndim, axis))
        return scatter_add(used, shape, *_addressed({axis: self.rows}, axis, array.ndim))

    def landed(self, array: Array, axis: int, slots: Array, width: int, size: int) -> Array:
        """As `summed`, into a new first axis of `width` slots. An entry with slot -1 is dropped."""
        shape = (width, *array.shape[:axis], size, *array.shape[axis + 1 :])
        wanted = keep(array, laid_along(self.in_use() & (slots >= 0), axis, array.ndim))
        rows = self.rows if size > 1 else jnp.zeros_like(slots)
        at = {0: slots.clip(0), axis + 1: rows}
        kept = {other + 1: other for other in range(array.ndim) if other != axis}
        return scatter_add(
            wanted, shape, {a: laid_along(x, axis, array.ndim) for a, x in at.items()}, kept
        )

    def table(self, count: int, size: int) -> Array:
        """For each of `count` directions and `size` rows, its entry's number, or -1."""
        numbers = jnp.arange(1, len(self) + 1, dtype=np.int32)
        at = jnp.where(self.in_use(), self.directions, count), self.rows
        return jnp.zeros((count, size), np.int32).at[at].add(numbers, mode="drop") - 1


def entries_of(jacobian: Jacobian) -> Entries | None:
    return jacobian._annex if isinstance(jacobian._annex, Entries) else None


def _addressed(
    at: dict[int, Array], axis: int, rank: int
) -> tuple[dict[int, Array], dict[int, int]]:
    kept = {other: other for other in range(rank) if other != axis}
    return {a: laid_along(x, axis, rank) for a, x in at.items()}, kept


def distinct(rows: Array, directions: Array, size: int) -> tuple[Array, Array, Array]:
    """The different pairs, in order and then unused ones, and where among them each pair went.

    >>> [x.tolist() for x in distinct(jnp.array([1, 0, 1]), jnp.array([5, 6, 5]), size=2)]
    [[0, 1, 2], [6, 5, 0], [1, 0, 1]]
    """
    numbers = lax.broadcasted_iota(np.int32, rows.shape, 0)
    rows, directions, order = lax.sort((rows, directions, numbers), num_keys=2)
    new = (rows[1:] != rows[:-1]) | (directions[1:] != directions[:-1])
    rank = jnp.cumsum(jnp.pad(new, (1, 0)), dtype=np.int32)
    return (
        jnp.full_like(rows, size).at[rank].min(rows),
        jnp.zeros_like(directions).at[rank].max(directions),
        jnp.zeros_like(rank).at[order].add(rank),
    )


def listed_axis(jacobian: Jacobian) -> int | None:
    """The axis of the rows, if the Jacobian holds a list of entries."""
    return entries.axis if (entries := entries_of(jacobian)) else None
