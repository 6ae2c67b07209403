"""A COO index gives the row and the direction of each entry of a list, both as traced arrays.

With the rows `[0, 0, 2]` and the directions `[4, 5, 4]`, the three entries are `J[4, 0]`, `J[5, 0]`
and `J[4, 2]`. The list's length is fixed at trace time, so some entries may be unused.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray, laid_along, other_axes, resized
from sparselap.sparsity.arrays.gathers import gather, keep, scatter_add


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CooIndex:
    """In a COO index, no two entries in use have the same row and direction, except in a walk
    for a matrix.

    A slice or a permutation of the rows changes only the static `row_map`. Lists that come from one
    segment sum therefore keep its `token`, and add up entry by entry without being sorted again.
    So the halves of one list, as for two spins, join again without growing.
    """

    original_rows: Array  # As the segment sum left them. An unused entry has `len(row_map)`.
    directions: Array
    row_map: tuple[int, ...] = field(metadata={"static": True})  # Where each row is now, or -1.
    token: Hashable = field(metadata={"static": True})  # Equal only if both arrays are.

    @classmethod
    def of(cls, rows: Array, directions: Array, size: int) -> tuple["CooIndex", Array]:
        """Index the distinct pairs of `rows` and `directions`, and say where each pair went.

        A pair is unused if its row is `size`.

        >>> index, to = CooIndex.of(jnp.array([1, 0, 1]), jnp.array([5, 6, 5]), size=2)
        >>> index.original_rows.tolist(), index.directions.tolist(), to.tolist()
        ([0, 1, 2], [6, 5, 0], [1, 0, 1])
        """
        numbers = lax.broadcasted_iota(np.int32, rows.shape, 0)
        rows, directions, order = lax.sort((rows, directions, numbers), num_keys=2)
        new = (rows[1:] != rows[:-1]) | (directions[1:] != directions[:-1])
        rank = jnp.cumsum(jnp.pad(new, (1, 0)), dtype=np.int32)
        rows = jnp.full_like(rows, size).at[rank].min(rows)
        directions = jnp.zeros_like(directions).at[rank].max(directions)
        to = jnp.zeros_like(rank).at[order].add(rank)
        return cls(rows, directions, tuple(range(size)), object()), to

    def __len__(self) -> int:
        return len(self.directions)

    def _current_rows(self) -> Array:
        """Return each entry's row after all slices and permutations, or -1 if it is unused."""
        size = len(self.row_map)
        if self.row_map == tuple(range(size)):
            return jnp.where(self.original_rows < size, self.original_rows, -1)
        return gather(np.array([*self.row_map, -1], np.int32), {0: self.original_rows}, {})

    @property
    def rows(self) -> Array:
        """These are the entries' rows. An unused entry's is 0, so that all can be looked up."""
        return jnp.maximum(self._current_rows(), 0)

    def in_use(self, axis: int = 0, rank: int = 1) -> Array:
        """Say which entries are in use, by booleans that lie along `axis` of `rank` axes."""
        return laid_along(self._current_rows() >= 0, axis, rank)

    def moved(self, row_map: np.ndarray) -> "CooIndex":
        """Send row `i` to `row_map[i]`, or drop it for -1."""
        return replace(self, row_map=tuple(np.append(row_map, -1)[list(self.row_map)].tolist()))

    def joined(self, other: "CooIndex") -> "CooIndex | None":
        """Return an index that serves both lists entry by entry, or None.

        There is one if both come from one segment sum and agree on where its rows went.
        """
        if self.token is not other.token:
            return None
        first, second = np.array(self.row_map), np.array(other.row_map)
        row_map = np.maximum(first, second)
        taken = row_map[row_map >= 0]
        disagree = (first != second) & (first >= 0) & (second >= 0)
        if disagree.any() or len(set(taken)) < len(taken):
            return None
        return replace(self, row_map=tuple(row_map.tolist()))

    def sum_by_row(self, array: Array, axis: int, size: int) -> Array:
        """Add up the entries of `array`, which lie along `axis`, into each of `size` rows."""
        rank = array.ndim
        used, rows = keep(array, self.in_use(axis, rank)), laid_along(self.rows, axis, rank)
        return scatter_add(
            used, resized(array.shape, axis, size), {axis: rows}, other_axes(axis, rank)
        )

    def sum_by_slot_and_row(
        self, array: Array, axis: int, slots: AnyArray, width: int, size: int
    ) -> Array:
        """Add each entry of `array` to its row of `size`, and to its slot of a new first axis.

        That axis has `width` slots. An entry whose slot is -1 is dropped.
        """
        rank = array.ndim
        wanted = keep(array, laid_along(self.in_use() & (slots >= 0), axis, rank))
        rows = self.rows if size > 1 else jnp.zeros_like(slots)
        at = {0: laid_along(slots.clip(0), axis, rank), axis + 1: laid_along(rows, axis, rank)}
        kept = {other + 1: other for other in other_axes(axis, rank)}
        return scatter_add(wanted, (width, *resized(array.shape, axis, size)), at, kept)

    def table(self, count: int, size: int) -> Array:
        """Return the number of the entry for each of `count` directions and `size` rows, or -1."""
        numbers = jnp.arange(1, len(self) + 1, dtype=np.int32)
        at = jnp.where(self.in_use(), self.directions, count), self.rows
        return jnp.zeros((count, size), np.int32).at[at].add(numbers, mode="drop") - 1
