"""This file works out which element a gather reads, or a scatter writes, at each position.

For `x[i]`, with `x` of shape (5, 3) and `i = [4, 0]`, the output has the shape (2, 3). Axis 1 of
`x` is taken whole, so it is *uncut*. Along axis 0, the coordinates are `[[4], [0]]`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]
Indices = Array | np.ndarray  # In NumPy if they are static.


class Addressing(NamedTuple):
    """An addressing maps a gather's output, or a scatter's updates, of `shape` into the operand.

    The fields after the two shapes are JAX's dimension numbers, in their order.
    """

    operand: Shape
    shape: Shape
    offsets: Sequence[int]
    collapsed: Sequence[int]
    indexed: Sequence[int]
    operand_batch: Sequence[int]
    index_batch: Sequence[int]

    @property
    def spans(self) -> dict[int, int]:
        """Map each operand axis that a slice extends along to its axis in `shape`."""
        gone = (*self.collapsed, *self.operand_batch)
        axes = [axis for axis in range(len(self.operand)) if axis not in gone]
        return dict(zip(axes, map(int, self.offsets), strict=True))

    @property
    def uncut(self) -> dict[int, int]:
        """Map each operand axis that is taken whole to its axis in `shape`."""
        return {a: to for a, to in self.spans.items() if self.shape[to] == self.operand[a]}

    @property
    def batch(self) -> list[int]:
        """Return the axes in `shape` that the indices run along."""
        return [axis for axis in range(len(self.shape)) if axis not in self.offsets]

    @property
    def independent(self) -> dict[int, int]:
        """Map each operand axis along which no element moves to its axis in `shape`."""
        batch = (self.batch[axis] for axis in self.index_batch)
        return self.uncut | dict(zip(map(int, self.operand_batch), batch, strict=True))

    def axis_key(self, axis: int) -> Hashable:
        """Return a key that is equal for axes to which equal indices give equal coordinates."""
        if axis in self.indexed and axis in self.collapsed:
            return self.indexed.index(axis), self.operand[axis]
        return axis, repr(self)

    def locate(self, indices: Indices) -> tuple[dict[int, Indices], Indices]:
        """Return the clamped coordinates along each operand axis that is not `uncut`, and where the
        slice was in range. All broadcast to `shape`, and are static where the indices allow it."""
        grid = np.indices(self.shape, sparse=True)
        starts: Any
        if isinstance(indices, np.ndarray):
            starts = np.expand_dims(indices.astype(np.int64), tuple(self.offsets))
        else:  # A narrow type could not hold the bounds.
            wide = indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)
            starts = jnp.expand_dims(wide, tuple(self.offsets))
        inside = np.ones((1,) * len(self.shape), bool)
        coordinates = {}
        for axis, size in enumerate(self.operand):
            start = np.zeros(inside.ndim * (1,), np.int64)
            if axis in self.indexed:
                start = starts[..., self.indexed.index(axis)]
            last = size - (self.shape[self.spans[axis]] if axis in self.spans else 1)
            inside = inside & (start >= 0) & (start <= last)
            if axis not in self.uncut:
                along = (self.independent | self.spans).get(axis)
                coordinates[axis] = start.clip(0, last).astype(np.int32) + (
                    0 if along is None else grid[along].astype(np.int32)
                )
        return {axis: _as_array(at) for axis, at in coordinates.items()}, _as_array(inside)


def _as_array(x: Indices | np.generic) -> Indices:
    """Return `x` as an array. NumPy makes scalars of rank 0, which would not count as static."""
    return np.asarray(x) if isinstance(x, np.generic) else x
