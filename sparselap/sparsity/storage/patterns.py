"""A sparsity pattern says which directions each element depends on.

It holds an *index*: NumPy integers `(slots, *shape)`, with size 1 along the axes on which they are
constant. So all of this happens at trace time, and costs O(particles) rather than O(elements). The
entry `count`, one past the last direction, marks an unused slot. A negative entry is an alias, for
a direction that is known only at run time (see `aliases.py`).

With 9 directions, the index `[[5, 6], [9, 2]]` says that element 0 depends on direction 5, and
element 1 on the directions 6 and 2.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from sparselap.sparsity.arrays.axes import AnyArray, shrink
from sparselap.sparsity.storage.aliases import Aliases, keys_of, looked_up, renumbered, united

# Compacting slots differently for each element costs a gather, so it has to save this much width.
_WORTH_COMPACTING = 0.75
# Up to this many slots, comparing with each beats sorting them.
_MOST_COMPARED = 16
# Keeping slots in order compares each with each, so it is done for at most this many.
MOST_IN_ORDER = 64
# A larger index would take tens of gigabytes to sort, and is more than a compiled program can hold.
MOST_ENTRIES = 2**28


def check_size(*shapes: Sequence[int]) -> None:
    """Raise a `MemoryError` if an index that `shapes` broadcast to would be too large to make."""
    if (size := math.prod(np.broadcast_shapes(*shapes))) > MOST_ENTRIES:
        raise MemoryError(f"a sparsity pattern would have {size:,} entries")


@dataclass(frozen=True, eq=False)
class Pattern:
    """A sparsity pattern is an index in which no element names a direction twice.

    `aliases` are the tables that its negative entries refer to. They are empty if it has none.
    """

    index: np.ndarray
    count: int
    aliases: Aliases = ()

    @property
    def width(self) -> int:
        """Return how many directions the pattern has room for at each element."""
        return len(self.index)

    @cached_property
    def used(self) -> np.ndarray:
        """These booleans say which slots of which elements hold a direction."""
        return self.index < self.count

    @cached_property
    def filled(self) -> np.ndarray:
        """This is the smallest index that agrees with `index` in every used slot.

        Data is zero in unused slots, so they may name any direction that makes the index constant.

        >>> Pattern(np.array([[2, 9, 2]]), count=9).filled.tolist()
        [[2]]
        """
        return self.collapse(range(self.index.ndim - 1)).index

    @cached_property
    def axes(self) -> frozenset[int]:
        """These are the element axes along which the directions change, unused slots aside."""
        return frozenset(axis for axis, size in enumerate(self.filled.shape[1:]) if size > 1)

    def with_index(self, index: np.ndarray) -> "Pattern":
        """Return the pattern of another index, whose aliases refer to the same tables."""
        return Pattern(
            index, self.count, self.aliases if self.aliases and index.min(initial=0) < 0 else ()
        )

    def resolved(self, index: np.ndarray) -> AnyArray:
        """Look up the aliases in `index`, which is this pattern's index in any arrangement."""
        return looked_up(index, self.aliases) if self.aliases else index

    def collapse(self, axes: Iterable[int]) -> "Pattern":
        """Shrink the index to size 1 along those of `axes` on which its used entries agree."""
        index = self.index
        for axis in axes:
            if index.shape[axis + 1] > 1:
                low = index.min(axis + 1, keepdims=True)
                if ((index == low) | (index == self.count)).all() and not repeats(low, self.count):
                    index = low
        return self if index is self.index else self.with_index(shrink(index))

    def without(self, dropped: np.ndarray) -> "Pattern":
        """Mark the slots as unused where the booleans `dropped` hold."""
        check_size(dropped.shape, self.index.shape)
        return self.with_index(shrink(np.where(dropped, np.int32(self.count), self.index)))

    def same(self, other: "Pattern") -> bool:
        """Say whether both patterns hold the same directions in the same order."""
        own, theirs = (pattern.index for pattern in sharing_aliases([self, other]))
        return own is theirs or np.array_equal(own, theirs)

    def covers(self, other: "Pattern") -> bool:
        """Say whether each element holds every direction here that it holds in `other`."""
        own, wanted = (pattern.index for pattern in sharing_aliases([self, other]))
        return bool(((Matches(own, wanted, self.count).counts > 0) | ~other.used).all())

    def compacted(self) -> "Pattern":
        """Return the same dependencies in a narrower index, where that pays.

        >>> Pattern(np.array([[0, 9], [9, 1]]), count=9).compacted().index.tolist()
        [[0, 1]]
        """
        if self.used.all():
            return self
        needed = self.used.reshape(self.width, -1).any(1)
        if self.used.sum(0).max() <= _WORTH_COMPACTING * needed.sum():
            return self.with_index(union([self.index], self.count))
        return self if needed.all() else self.with_index(shrink(self.index[needed]))


def sharing_aliases(patterns: Sequence[Pattern]) -> Sequence[Pattern]:
    """Give all `patterns` the same alias tables, so that their indices can be compared or joined.

    The first one's index does not change. Make a term's pattern from the results by `with_index`.
    """
    if all(pattern.aliases == patterns[0].aliases for pattern in patterns):
        return patterns
    aliases = united(pattern.aliases for pattern in patterns)
    keys = keys_of(aliases)
    return [
        Pattern(renumbered(p.index, keys_of(p.aliases), keys), p.count, aliases) for p in patterns
    ]


def repeats(index: np.ndarray, count: int) -> bool:
    """Say whether the index lists some direction twice for one element."""
    ordered = np.sort(index, axis=0)
    return bool(((ordered[1:] == ordered[:-1]) & (ordered[1:] < count)).any())


def into_slots(index: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Merge element axes into the slot axis, as its slower part. They are left with size 1.

    >>> into_slots(np.array([[[0, 1], [2, 3]]]), axes=[1]).tolist()
    [[[0], [2]], [[1], [3]]]
    """
    moved = [axis + 1 for axis in axes]
    shape = [1 if axis in moved else size for axis, size in enumerate(index.shape)]
    return np.moveaxis(index, moved, range(len(moved))).reshape(-1, *shape[1:])


def union(indices: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Return each element's directions from all of `indices`, in order, with unused slots last.

    >>> union([np.array([[3, 1]]), np.array([[0, 1]])], count=9).tolist()
    [[0, 1], [3, 9]]
    """
    shape = np.broadcast_shapes(*(index.shape[1:] for index in indices))
    check_size((sum(map(len, indices)), *shape))
    joined = np.concatenate([np.broadcast_to(i, (len(i), *shape)) for i in indices])
    joined.sort(axis=0)
    joined[1:][joined[1:] == joined[:-1]] = count
    joined.sort(axis=0)
    return shrink(joined[: (joined < count).sum(0).max()])


def _union_in_order(indices: Sequence[np.ndarray], count: int) -> np.ndarray | None:
    """Return the union of `indices` with the slots in the order in which they come, widest first.

    A stencil then keeps a slot for each offset, and a mesh one for each corner of a cell, although
    the order of their directions differs from element to element. So data moves by whole slots.
    Return None if that would take far more slots than `union` does.

    >>> _union_in_order([np.array([[0, 1, 2]]), np.array([[1, 2, 0], [9, 1, 2]])], 9).tolist()
    [[1, 2, 0], [0, 1, 2]]
    """
    shape = np.broadcast_shapes(*(index.shape[1:] for index in indices))
    check_size((sum(map(len, indices)), *shape))
    slots: list[np.ndarray] = []
    for slot in (slot for index in sorted(indices, key=len, reverse=True) for slot in index):
        same = [(slot == other) & (slot < count) for other in slots]
        new = reduce(np.greater, same, slot < count)
        if not new.any():
            continue
        if free := [k for k, other in enumerate(slots) if not (new & (other < count)).any()]:
            k = max(free, key=lambda k: np.count_nonzero(same[k]))
            slots[k] = np.where(new, slot, slots[k])
        else:
            slots.append(np.where(new, slot, np.int32(count)))
    index = np.stack(np.broadcast_arrays(*slots)) if slots else indices[0][:0]
    return shrink(index) if (index < count).sum(0).max() > _WORTH_COMPACTING * len(index) else None


def cover(patterns: Sequence[Pattern], axes: Sequence[int] = (), in_order: bool = False) -> Pattern:
    """Return a pattern that holds the directions of all `patterns` and all positions along `axes`.

    It takes a few more slots than the exact union if that keeps each direction in the same slot
    for all elements, since data then moves into it without a gather. With `in_order`, a few slots
    keep their order if they can, and are not sorted.

    >>> cover([Pattern(np.array([[3, 1, 3]]), count=9)], axes=[0]).index.tolist()
    [[1], [3]]
    """
    patterns, count = sharing_aliases(patterns), patterns[0].count
    indices = [into_slots(pattern.index, axes) for pattern in patterns]
    few = in_order and sum(map(len, indices)) <= MOST_IN_ORDER
    if few and (ordered := _union_in_order(indices, count)) is not None:
        return patterns[0].with_index(ordered)
    exact = patterns[0].with_index(union(indices, count))
    if all(pattern.filled is pattern.index for pattern in patterns):
        return exact
    regular = union([into_slots(pattern.filled, axes) for pattern in patterns], count)
    if exact.width <= _WORTH_COMPACTING * len(regular):
        return exact
    return exact.with_index(regular).without(Matches(exact.index, regular, count).counts == 0)


class Matches:
    """This finds, for each slot of `wanted`, the slots of `source` that hold the same direction.

    Both are indices, and each element is searched on its own. `counts` says how many slots match.

    >>> Matches(np.array([5, 2]), wanted=np.array([2, 3, 5]), count=9).slots().tolist()
    [1, -1, 0]
    """

    def __init__(self, source: np.ndarray, wanted: np.ndarray, count: int) -> None:
        check_size(wanted.shape, source[:1].shape)
        self._source, self._wanted = source, wanted
        self._order: np.ndarray | None = None
        if 0 < len(source) <= _MOST_COMPARED:
            self.counts = sum((row == wanted).view(np.int8) for row in source) * (wanted < count)
            return
        # One sorted list of (element, direction) keys keeps this linear in both widths.
        span = count + 1 - int(min(source.min(initial=0), wanted.min(initial=0)))
        offset = np.arange(source[0].size).reshape(source.shape[1:]) * span
        keys = np.moveaxis(source + offset, 0, -1).ravel()
        order = np.argsort(keys, kind="stable")
        # An element's queries stay together, so that each search starts where the last one ended.
        keys, queries = keys[order], np.ascontiguousarray(np.moveaxis(wanted + offset, 0, -1))
        self._order = (order % len(source)).astype(np.int32)
        first, last = (np.searchsorted(keys, queries, side) for side in ("left", "right"))
        self._first = np.moveaxis(first, -1, 0)
        self.counts = np.where(wanted < count, np.moveaxis(last, -1, 0) - self._first, 0)

    def slots(self, nth: int | np.ndarray = 0) -> np.ndarray:
        """Return the `nth` matching slot of `source`, or -1 where there is none."""
        if self._order is not None:
            found = self._order.take(self._first + nth, mode="clip")
        else:  # It is the number of slots up to which there are at most `nth` matches.
            seen = accumulate((row == self._wanted).view(np.int8) for row in self._source)
            found = np.asarray(sum((matches <= nth).view(np.int8) for matches in seen))
        return np.where(nth < self.counts, found, -1)
