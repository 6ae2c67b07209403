"""Which directions each element depends on. NumPy only, so all of it happens at trace time.

An *index* is an integer array `(slots, *shape)` that has size 1 along the axes on which it is
constant. The entry `count`, one past the last direction, marks an unused slot. A negative entry
is an alias, for a direction that is known only at run time.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

# Packing slots differently for each element costs a gather, so it has to save this much width.
_WORTH_PACKING = 0.75
# Up to this many slots, comparing with each beats sorting them.
_MOST_COMPARED = 16


@dataclass(frozen=True, eq=False)
class Mask:
    """An index in which no element names a direction twice."""

    index: np.ndarray
    count: int

    @property
    def width(self) -> int:
        return len(self.index)

    @cached_property
    def used(self) -> np.ndarray:
        return self.index < self.count

    @cached_property
    def has_aliases(self) -> bool:
        return bool((self.index < 0).any())

    @cached_property
    def filled(self) -> np.ndarray:
        """The smallest index that agrees with this one in every used slot.

        >>> Mask(np.array([[2, 9, 2]]), count=9).filled.tolist()
        [[2]]
        """
        return self.collapse(range(self.index.ndim - 1)).index

    @cached_property
    def axes(self) -> frozenset[int]:
        """The element axes along which the directions change, unused slots aside."""
        return frozenset(axis for axis, size in enumerate(self.filled.shape[1:]) if size > 1)

    def collapse(self, axes: Iterable[int]) -> "Mask":
        """Give size 1 to those of `axes` along which each slot holds one direction or none."""
        index = self.index
        for axis in axes:
            if index.shape[axis + 1] > 1:
                low = index.min(axis + 1, keepdims=True)
                if ((index == low) | (index == self.count)).all() and not repeats(low, self.count):
                    index = low
        return self if index is self.index else Mask(shrink(index), self.count)

    def without(self, dropped: np.ndarray) -> "Mask":
        return Mask(shrink(np.where(dropped, np.int32(self.count), self.index)), self.count)

    def padded(self, width: int) -> np.ndarray:
        """The index, with unused slots added up to `width`."""
        unused = np.full((width - self.width, *self.index.shape[1:]), self.count, self.index.dtype)
        return np.concatenate([self.index, unused])

    def same(self, other: "Mask") -> bool:
        return self is other or np.array_equal(self.index, other.index)

    def covers(self, other: "Mask") -> bool:
        return bool(((Matches(self.index, other.index, self.count).counts > 0) | ~other.used).all())

    def packed(self) -> "Mask":
        """The same dependencies in fewer slots, where that pays.

        >>> Mask(np.array([[0, 9], [9, 1]]), count=9).packed().index.tolist()
        [[0, 1]]
        """
        if self.used.all():
            return self
        needed = self.used.reshape(self.width, -1).any(1)
        if self.used.sum(0).max() <= _WORTH_PACKING * needed.sum():
            return Mask(union([self.index], self.count), self.count)
        return self if needed.all() else Mask(shrink(self.index[needed]), self.count)


def shrink(array: np.ndarray, start: int = 1) -> np.ndarray:
    """Give size 1 to each axis, from `start` on, along which `array` is constant.

    >>> shrink(np.array([[4, 4], [7, 7]])).tolist()
    [[4], [7]]
    """
    for axis in range(start, array.ndim):
        if array.shape[axis] > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if array.strides[axis] == 0 or (array == first).all():
                array = first
    return array


def projections(where: np.ndarray) -> list[np.ndarray]:
    """For each axis, the positions along it at which `where` holds for some element.

    >>> [x.tolist() for x in projections(np.array([[0, 0], [1, 0]], bool))]
    [[False, True], [True, False]]
    """
    rows = (np.moveaxis(where, axis, 0).reshape(n, -1) for axis, n in enumerate(where.shape))
    return [np.asarray(row.any(1)) for row in rows]


def repeats(index: np.ndarray, count: int) -> bool:
    """Whether some element has a direction in two slots."""
    ordered = np.sort(index, axis=0)
    return bool(((ordered[1:] == ordered[:-1]) & (ordered[1:] < count)).any())


def into_slots(index: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Move element axes into the slots, ahead of the old slot axis; they keep size 1.

    >>> into_slots(np.array([[[0, 1], [2, 3]]]), axes=[1]).tolist()
    [[[0], [2]], [[1], [3]]]
    """
    moved = [axis + 1 for axis in axes]
    shape = [1 if axis in moved else size for axis, size in enumerate(index.shape)]
    return np.moveaxis(index, moved, range(len(moved))).reshape(-1, *shape[1:])


def union(indices: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Each element's directions from all of `indices`, in order, with unused slots last.

    >>> union([np.array([[3, 1]]), np.array([[0, 1]])], count=9).tolist()
    [[0, 1], [3, 9]]
    """
    shape = np.broadcast_shapes(*(index.shape[1:] for index in indices))
    joined = np.concatenate([np.broadcast_to(i, (len(i), *shape)) for i in indices])
    joined.sort(axis=0)
    joined[1:][joined[1:] == joined[:-1]] = count
    joined.sort(axis=0)
    return shrink(joined[: (joined < count).sum(0).max()])


def cover(masks: Sequence[Mask], axes: Sequence[int] = ()) -> Mask:
    """The union of `masks` and of all elements along `axes`, as regular as its width allows.

    >>> cover([Mask(np.array([[3, 1, 3]]), count=9)], axes=[0]).index.tolist()
    [[1], [3]]
    """
    count = masks[0].count
    exact = union([into_slots(mask.index, axes) for mask in masks], count)
    if all(mask.filled is mask.index for mask in masks):
        return Mask(exact, count)
    regular = union([into_slots(mask.filled, axes) for mask in masks], count)
    if len(exact) <= _WORTH_PACKING * len(regular):
        return Mask(exact, count)
    return Mask(regular, count).without(Matches(exact, regular, count).counts == 0)


class Matches:
    """For each slot of `wanted`, the slots of `source` that hold the same direction there.

    >>> Matches(np.array([5, 2]), wanted=np.array([2, 3, 5]), count=9).slots().tolist()
    [1, -1, 0]
    """

    def __init__(self, source: np.ndarray, wanted: np.ndarray, count: int) -> None:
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
        """The `nth` matching slot, or -1 where there is none."""
        if self._order is not None:
            found = self._order.take(self._first + nth, mode="clip")
        else:  # It is the number of slots up to which there are at most `nth` matches.
            seen = accumulate((row == self._wanted).view(np.int8) for row in self._source)
            found = np.asarray(sum((matches <= nth).view(np.int8) for matches in seen))
        return np.where(nth < self.counts, found, -1)


def runs(where: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
    """An axis, `first` and `stop`, if `where` holds at the positions from `first` up to `stop`
    along that axis and nowhere else, as a diagonal and a triangle do."""
    for axis in np.argsort(where.shape)[::-1][:2].tolist():
        first = where.argmax(axis, keepdims=True).astype(np.int32)
        stop = first + where.sum(axis, np.int32, keepdims=True)
        positions: np.ndarray = np.indices(where.shape, np.int32, sparse=True)[axis]
        if np.array_equal(where, (first <= positions) & (positions < stop)):
            return axis, shrink(first, 0), shrink(stop, 0)
    return None
