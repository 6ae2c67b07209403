"""Names for directions that are known only at run time.

A gather by traced indices gives each slot that it fills an *alias*: a negative number, which stands
in a NumPy index as any direction does. So masks move, shrink and unite at trace time as before.
Only a comparison of directions has to look the aliases up, since two may mean the same direction.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Aliases:
    """The alias `starts[row] + i` means the direction `table[row, i]`."""

    starts: tuple[int, ...] = field(metadata={"static": True})
    table: Array


class Ledger:
    """Hands out aliases. Two gathers of the same directions by the same indices get the same."""

    def __init__(self) -> None:
        self._starts: dict[tuple[Hashable, bytes], int] = {}
        self._lowest = 0

    def start(self, meaning: tuple[Hashable, bytes], length: int) -> int:
        """`meaning` is the coordinates' names, and the directions that they choose from."""
        if meaning not in self._starts:
            self._starts[meaning] = self._lowest = self._lowest - length
        return self._starts[meaning]

    def column(self, names: Hashable, aliases: np.ndarray, size: int) -> np.ndarray | None:
        """If these are all the aliases of one gather by coordinates called `names`, in order: the
        direction that each of the `size` positions that it read from holds."""
        start = int(aliases[0])
        found = (key for key, own in self._starts.items() if own == start and key[0] == names)
        if not (key := next(found, None)) or (aliases != start + np.arange(len(aliases))).any():
            return None
        column = np.frombuffer(key[1], np.int32)
        return column if len(column) == size else None


def united(groups: Iterable[Sequence[Aliases]]) -> tuple[Aliases, ...]:
    return tuple({aliases.starts: aliases for group in groups for aliases in group}.values())


def looked_up(index: np.ndarray, known: Sequence[Aliases]) -> Array:
    """`index`, with each alias replaced by its direction.

    >>> looked_up(np.array([-1, 3, -2]), [Aliases((-2,), jnp.array([[7, 5]]))]).tolist()
    [5, 3, 7]
    """
    starts = np.array([start for aliases in known for start in aliases.starts])
    lengths = np.array([aliases.table.shape[1] for aliases in known for _ in aliases.starts])
    order = np.argsort(starts)
    rows = order[np.searchsorted(starts[order], index, "right") - 1]
    assert ((index >= 0) | (index < starts[rows] + lengths[rows]) & (index >= starts[rows])).all()
    at = np.where(index < 0, (lengths.cumsum() - lengths - starts)[rows] + index, 0)
    table = jnp.concatenate([aliases.table.ravel() for aliases in known])
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    found = lax.gather(
        table, at[..., None].astype(np.int32), numbers, [1], mode="promise_in_bounds"
    )
    return found if (index < 0).all() else jnp.where(index < 0, found, index)
