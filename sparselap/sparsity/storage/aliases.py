"""An alias is a negative number that stands for a direction which is known only at run time.

After `x[i]` with a traced `i`, nobody knows at trace time which directions a row depends on. So the
gather writes aliases into the NumPy index, and makes a traced table of the directions that they
mean. Sparsity patterns are then moved and united at trace time as ever, and only a comparison of
directions looks the aliases up.

An alias is a position in the term's own tables, laid end to end and counted from the end, as a
negative index is in Python. Gathering two rows of the index `[[5, 6, 7]]` gives the index
`[[-2, -1]]`. If `i` turns out to be `[2, 0]`, the table is `[[7, 5]]`.

Each row of a table has a `Key` that says where it came from. When two terms meet, their aliases are
renumbered by those keys, so `q[i]` and `k[i]` share their slots though each made its own table.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray


class Key(NamedTuple):
    """A key identifies a row of a table while tracing: equal keys mean equal rows at run time."""

    names: Hashable  # Of the gather's indices.
    length: int  # How many positions the gather read.
    source: bytes = b""  # The int32 directions that it chose from.
    source_keys: tuple["Key", ...] = ()  # They number the aliases in `source`, if it has any.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class AliasTable:
    """An alias table holds the directions that one gather read, with a row for each key."""

    keys: tuple[Key, ...] = field(metadata={"static": True})
    directions: Array


Aliases = tuple[AliasTable, ...]


def keys_of(aliases: Aliases) -> tuple[Key, ...]:
    """Return the keys of all rows of all tables, in order."""
    return tuple(key for table in aliases for key in table.keys)


def first_aliases(keys: Sequence[Key]) -> np.ndarray:
    """Return the alias at which each key's row starts.

    >>> first_aliases([Key("i", 4), Key("j", 3)]).tolist()
    [-7, -3]
    """
    return -np.cumsum([key.length for key in keys][::-1], dtype=np.int32)[::-1]


def rows_of(index: np.ndarray, keys: Sequence[Key]) -> np.ndarray:
    """Return, for each alias in `index`, the position among `keys` of the row that holds it."""
    return np.searchsorted(first_aliases(keys), index, "right") - 1


def united(groups: Iterable[Aliases]) -> Aliases:
    """Return tables that have every key of `groups`.

    New tables go in front, so the aliases of the first group keep their numbers.
    """
    tables: Aliases = ()
    for group in groups:
        known = set(keys_of(tables))
        tables = (*(table for table in group if not known.issuperset(table.keys)), *tables)
    return tables


def renumbered(index: np.ndarray, old: Sequence[Key], new: Sequence[Key]) -> np.ndarray:
    """Translate the aliases in `index` from tables with the `old` keys to tables with the `new`.

    >>> i, j = Key("i", 2), Key("j", 3)
    >>> renumbered(np.array([-2, 8, -1]), old=[i], new=[i, j]).tolist()
    [-5, 8, -4]
    """
    if not old or old == new:
        return index
    starts = dict(zip(new, first_aliases(new), strict=True))
    shifts = np.array([starts.get(key, 0) for key in old], np.int32) - first_aliases(old)
    return np.where(index < 0, index + shifts[rows_of(index, old)], index)


def gather_key(names: Hashable, length: int, source: np.ndarray, keys: Sequence[Key]) -> Key:
    """Return the key for reading `length` of the directions `source` by indices called `names`.

    `source` may hold aliases, which `keys` number. The result does not depend on that numbering.
    """
    used = tuple(keys[row] for row in dict.fromkeys(rows_of(source[source < 0], keys).tolist()))
    return Key(names, length, renumbered(source, keys, used).astype(np.int32).tobytes(), used)


def gathered_from(
    slot: np.ndarray, aliases: Aliases, names: Hashable, size: int
) -> np.ndarray | None:
    """For aliases made by `x[i]`, return the direction of each row of `x`, or None.

    `slot` is one slot's index, flattened. It must be the gather's aliases in their first order, `i`
    must be called `names`, and `x` must have `size` rows. A later `segment_sum` by the same `i` can
    then stay an ordinary term, since every edge returns to the row that it read.
    """
    if slot[0] >= 0:
        return None
    keys = keys_of(aliases)
    row = int(rows_of(slot[0], keys))
    key, in_order = keys[row], first_aliases(keys)[row] + np.arange(len(slot))
    source = np.frombuffer(key.source, np.int32)
    if key.names != names or len(source) != size or not np.array_equal(slot, in_order):
        return None
    return renumbered(source, key.source_keys, keys)


def looked_up(index: np.ndarray, aliases: Aliases) -> AnyArray:
    """Replace each alias in `index` by its direction. An index without aliases stays NumPy.

    >>> table = AliasTable((Key("i", 2),), jnp.array([[7, 5]]))
    >>> looked_up(np.array([-1, 3, -2]), (table,)).tolist()
    [5, 3, 7]
    """
    if not (index < 0).any():
        return index
    directions = jnp.concatenate([table.directions.ravel() for table in aliases])
    assert index.min() >= -len(directions)
    at = np.where(index < 0, len(directions) + index, 0).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    found = lax.gather(directions, at[..., None], numbers, [1], mode="promise_in_bounds")
    return found if (index < 0).all() else jnp.where(index < 0, found, index)
