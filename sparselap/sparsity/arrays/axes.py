"""These functions handle the shapes and axes of arrays that have size 1 where they are constant.

Many of these arrays have a leading axis of *slots*. Their other axes are the *element axes*, which
are numbered from 0 without counting the slots.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]
AnyArray = Array | np.ndarray  # NumPy if it is known at trace time.
ArrayT = TypeVar("ArrayT", bound=AnyArray)  # For a function that keeps NumPy as NumPy.


def expand(array: Array, shape: Shape) -> Array:
    """Broadcast `array` to `shape`, without an equation if it has that shape already."""
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


def stretch(array: ArrayT, sizes: Mapping[int, int]) -> ArrayT:
    """Broadcast each element axis in `sizes` to the size that is given for it."""
    shape = (len(array), *(sizes.get(axis, size) for axis, size in enumerate(array.shape[1:])))
    if shape == array.shape:
        return array
    return cast(ArrayT, (np if isinstance(array, np.ndarray) else jnp).broadcast_to(array, shape))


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


def place(array: ArrayT, axes: Sequence[int], rank: int) -> ArrayT:
    """Send element axis `i` to `axes[i]`, among `rank` element axes. The new ones have size 1.

    >>> place(np.zeros((5, 2, 3)), axes=[2, 0], rank=3).shape
    (5, 3, 1, 2)
    """
    sizes = dict(zip(axes, array.shape[1:], strict=True))
    long = [axis for axis in axes if sizes[axis] > 1]
    moved = array if long == sorted(long) else array.transpose(0, *(1 + np.argsort(axes)).tolist())
    return cast(ArrayT, moved.reshape(len(array), *(sizes.get(axis, 1) for axis in range(rank))))


def laid_along(vector: ArrayT, axis: int, rank: int) -> ArrayT:
    """Reshape `vector` to `rank` axes, all of size 1 but for `axis`."""
    return cast(ArrayT, vector.reshape([len(vector) if a == axis else 1 for a in range(rank)]))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with `size` at `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def other_axes(axis: int, rank: int) -> dict[int, int]:
    """Map each of `rank` axes but `axis` to itself, as a gather along `axis` alone leaves them."""
    return {other: other for other in range(rank) if other != axis}


def inverse(rows: np.ndarray, size: int) -> np.ndarray:
    """Return where each of `size` positions stands among `rows`, or -1 if it is absent.

    >>> inverse(np.array([2, 0]), size=3).tolist()
    [1, -1, 0]
    """
    positions = np.full(size, -1)
    positions[rows] = np.arange(len(rows))
    return positions


def unravel(flat: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """Do what `np.unravel_index` does.

    NumPy 2.4 gives wrong coordinates for over 8192 positions whose last axis has size 1.

    >>> [at.tolist() for at in unravel(np.array([[1], [5]]), (2, 3))]
    [[[0], [1]], [[1], [2]]]
    """
    return [at.reshape(flat.shape) for at in np.unravel_index(flat.ravel(), shape)]


def any_along_each_axis(where: np.ndarray) -> list[np.ndarray]:
    """Say, for each axis and each position along it, whether `where` holds for some element.

    >>> [x.tolist() for x in any_along_each_axis(np.array([[0, 0], [1, 0]], bool))]
    [[False, True], [True, False]]
    """
    return [np.asarray(where.any(tuple(other_axes(a, where.ndim)))) for a in range(where.ndim)]


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """Pair the shortest runs of axes that a reshape turns into each other.

    >>> list(reshape_groups((6, 5), (2, 3, 5)))
    [(range(0, 1), range(0, 2)), (range(1, 2), range(2, 3))]
    """
    i = j = 0
    while i < len(old) and j < len(new):
        stop_i, stop_j = i + 1, j + 1
        while (a := math.prod(old[i:stop_i])) != (b := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (a < b), stop_j + (b < a)
        yield range(i, stop_i), range(j, stop_j)
        i, j = stop_i, stop_j


def surviving_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """Return where `axis` lies after a reshape, or None if it is split or merged.

    >>> surviving_axis((6, 5), (1, 6, 5), axis=0), surviving_axis((6, 5), (2, 3, 5), axis=0)
    (1, None)
    """
    group = next((after for before, after in reshape_groups(old, new) if axis in before), ())
    long = [to for to in group if new[to] > 1]
    return long[0] if [new[to] for to in long] == [old[axis]] else None
