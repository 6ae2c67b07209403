"""These selects, gathers and scatter-adds keep an array's axes of size 1."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray, ArrayT, Shape, laid_along, other_axes, shrink
from sparselap.sparsity.arrays.barriers import static_indices

Coordinates = Mapping[int, AnyArray]  # For each axis that is indexed, the positions along it.

# A boolean array with more entries than this is computed at run time, where that is possible.
_LARGEST_CONSTANT = 2**15
_SHORT = 16  # Along such an axis, two bounds take about as much room as the booleans.


def keep(array: AnyArray, where: AnyArray) -> Array:
    """Zero `array` outside `where`. This is a select, since a product would let a NaN through."""
    if isinstance(where, np.ndarray):
        if where.all():
            return cast(Array, array)
        where = _as_comparison(shrink(where, 0))
    return jnp.where(where, array, np.zeros((), array.dtype))


def _as_comparison(where: np.ndarray) -> AnyArray:
    """Compute a large diagonal, band or triangle from an iota, so that it is no large constant."""
    for inside in (True, False) if where.size > _LARGEST_CONSTANT else ():
        if found := _intervals(where == inside):
            axis, first, stop = found
            shape = [size if other == axis else 1 for other, size in enumerate(where.shape)]
            positions = lax.broadcasted_iota(np.int32, shape, axis)
            within = (positions >= first) & (positions < stop)
            return within if inside else ~within
    return where


def _intervals(where: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
    """Return `(axis, first, stop)` if `where` is `first <= position < stop` along an axis."""
    for axis in np.argsort(where.shape)[::-1][:2].tolist():
        if where.shape[axis] <= _SHORT:
            break
        first = where.argmax(axis, keepdims=True).astype(np.int32)
        stop = first + where.sum(axis, np.int32, keepdims=True)
        positions: np.ndarray = np.indices(where.shape, np.int32, sparse=True)[axis]
        if np.array_equal(where, (first <= positions) & (positions < stop)):
            return axis, shrink(first, 0), shrink(stop, 0)
    return None


def batched_like(array: ArrayT, indices: Array) -> ArrayT | Array:
    """Make `array` batched wherever `indices` are, by a select that XLA drops.

    Over an Explicit mesh axis, `vmap` cannot batch a gather's indices without its operand.
    """
    explicit = jax.typeof(indices).sharding.mesh.explicit_axes
    return jnp.where(indices.any(), array, array) if explicit else array


def gather(
    array: AnyArray,
    coordinates: Coordinates,
    kept: Mapping[int, int],
    narrow: Callable[[np.ndarray], Array] = static_indices,
) -> Array:
    """Index some axes of `array`, and send each other one to the output axis `kept[axis]`.

    The coordinates are in range, and have the output's rank with size 1 on the kept axes. NumPy
    coordinates pass through `narrow`, which may pick some of their rows at run time.

    >>> gather(np.arange(6).reshape(3, 2), {0: np.array([[2], [0]])}, kept={1: 1}).tolist()
    [[4, 5], [0, 1]]
    """
    offsets = tuple(sorted(kept.values()))
    axes = tuple(sorted(coordinates))
    static = all(isinstance(at, np.ndarray) for at in coordinates.values())
    xp: ModuleType = np if static else jnp
    parts = xp.broadcast_arrays(*(coordinates[axis].astype(np.int32) for axis in axes))
    starts = xp.concatenate([part[..., None] for part in parts], -1).squeeze(offsets)
    return lax.gather(
        array if static else batched_like(array, starts),
        narrow(starts) if static else starts,
        lax.GatherDimensionNumbers(offsets, axes, axes),
        [1 if axis in coordinates else size for axis, size in enumerate(array.shape)],
        mode="promise_in_bounds",
    )


def scatter_add(
    data: Array, shape: Shape, coordinates: Coordinates, kept: Mapping[int, int]
) -> Array:
    """Add `data` at `coordinates` into zeros of `shape`. This is the transpose of `gather`.

    >>> scatter_add(jnp.array([5, 7.0]), (3,), {0: np.array([2, 2])}, kept={}).tolist()
    [0.0, 0.0, 12.0]
    """
    zeros = jnp.zeros_like(data, shape=shape)
    return jax.linear_transpose(lambda out: gather(out, coordinates, kept), zeros)(data)[0]


def pick(array: ArrayT, axis: int, rows: AnyArray) -> ArrayT:
    """Take `rows` along `axis`, unless `array` only broadcasts along that axis.

    It does if it has size 1 there, or lacks the axis. The result is NumPy if both arguments are.
    """
    if not -array.ndim <= axis < array.ndim or array.shape[axis] == 1:
        return array
    if isinstance(array, np.ndarray) and isinstance(rows, np.ndarray):
        return cast(ArrayT, array.take(rows, axis))
    axis, rank = axis % array.ndim, array.ndim
    at = {axis: laid_along(rows, axis, rank)}
    return cast(ArrayT, gather(jnp.asarray(array), at, other_axes(axis, rank)))


def total(*parts: Array | None) -> Array | None:
    """Return the sum of `parts`, in which None stands for zero."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None
