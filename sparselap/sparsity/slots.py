"""Moving the numbers in an array `(slots, *shape)` to where an index wants them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.hints import indices, stored
from sparselap.sparsity.masks import Mask, Matches, runs, shrink
from sparselap.sparsity.policy import FEW

# A gather pads each direction to the most repeated one. Past this blow-up, scatter-add wins.
MOST_PADDING = 4
# In entries. Larger masks, and larger tables of directions by elements, are made at run time.
_LARGEST_MASK, _LARGEST_TABLE = 2**15, 2**18

Part = Any  # A NumPy index or a JAX array, with a slot axis first.


def expand(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


def place(part: Part, axes: Sequence[int], rank: int) -> Part:
    """Send element axis `i` to `axes[i]`, among `rank` axes; the new ones have size 1.

    >>> place(np.zeros((5, 2, 3)), axes=[2, 0], rank=3).shape
    (5, 3, 1, 2)
    """
    sizes = dict(zip(axes, part.shape[1:], strict=True))
    long = [axis for axis in axes if sizes[axis] > 1]
    if long != sorted(long):
        part = part.transpose(0, *(1 + int(axis) for axis in np.argsort(axes)))
    return part.reshape(len(part), *(sizes.get(axis, 1) for axis in range(rank)))


def laid_along(vector: Any, axis: int, rank: int) -> Any:
    return vector.reshape([len(vector) if other == axis else 1 for other in range(rank)])


def keep(array: Array, where: Array | np.ndarray) -> Array:
    """Zero `array` outside `where`, by a select, so that no NaN gets through."""
    if isinstance(where, np.ndarray):
        if where.all():
            return array
        where = _computed(shrink(where, 0))
    return jnp.where(where, array, np.zeros((), array.dtype))


def _computed(where: np.ndarray) -> Array | np.ndarray:
    """A large mask as a comparison of positions, if it is one, so that it is no large constant."""
    for inside in (True, False) if where.size > _LARGEST_MASK else ():
        if found := runs(where == inside):
            axis, first, stop = found
            shape = [size if other == axis else 1 for other, size in enumerate(where.shape)]
            positions = lax.broadcasted_iota(np.int32, shape, axis)
            within = (positions >= first) & (positions < stop)
            return within if inside else ~within
    return where


def batched_like(array: Any, indices: Array) -> Any:
    """Over an Explicit axis, `vmap` cannot batch a gather's indices alone. XLA drops the select."""
    explicit = jax.typeof(indices).sharding.mesh.explicit_axes
    return jnp.where(indices.any(), array, array) if explicit else array


def gather(
    array: Array | np.ndarray,
    coordinates: Mapping[int, Any],
    kept: Mapping[int, int],
    narrow: Callable[[np.ndarray], Array] = indices,
) -> Array:
    """Index some axes of `array`, and send each other one to the output axis `kept[axis]`.

    The coordinates are in range, and have the output's rank with size 1 on the kept axes.
    `narrow` may pick some rows of static ones at run time.

    >>> gather(np.arange(6).reshape(3, 2), {0: np.array([[2], [0]])}, kept={1: 1}).tolist()
    [[4, 5], [0, 1]]
    """
    offsets = tuple(sorted(kept.values()))
    axes = tuple(sorted(coordinates))
    static = all(isinstance(at, np.ndarray) for at in coordinates.values())
    xp: Any = np if static else jnp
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
    data: Array, shape: tuple[int, ...], coordinates: Mapping[int, Any], kept: Mapping[int, int]
) -> Array:
    """The transpose of `gather` from an array of `shape`.

    >>> scatter_add(jnp.array([5, 7.0]), (3,), {0: np.array([2, 2])}, kept={}).tolist()
    [0.0, 0.0, 12.0]
    """
    zeros = jnp.zeros_like(data, shape=shape)
    return jax.linear_transpose(lambda out: gather(out, coordinates, kept), zeros)(data)[0]


def common_slots(slots: np.ndarray) -> np.ndarray | None:
    """The one choice of slots that serves every element, if there is one. -1 fits any.

    >>> common_slots(np.array([[1, -1], [0, 0]])).tolist()
    [1, 0]
    """
    flat = slots.reshape(len(slots), -1)
    rows = flat.max(1)
    return rows if ((flat == rows[:, None]) | (flat < 0)).all() else None


def take_rows(data: Array, rows: np.ndarray) -> Array:
    """`data[rows]`, with zeros for -1.

    >>> take_rows(jnp.array([5, 7]), np.array([1, -1, 0])).tolist()
    [7, 0, 5]
    """
    (present,) = np.nonzero(rows >= 0)
    size, column = len(present), (-1,) + (1,) * (data.ndim - 1)
    if not size:
        return jnp.zeros_like(data, shape=(len(rows), *data.shape[1:]))
    start, first = int(present[0]), int(rows[present[0]])
    if not np.array_equal(rows[start : start + size], np.arange(first, first + size)):
        kept = {axis: axis for axis in range(1, data.ndim)}
        taken = gather(data, {0: rows.clip(0).reshape(column)}, kept)
        return keep(taken, rows.reshape(column) >= 0)
    if size < len(data):
        data = lax.slice_in_dim(data, first, first + size)
    if size < len(rows):
        widths = [(start, len(rows) - start - size, 0)] + [(0, 0, 0)] * (data.ndim - 1)
        data = lax.pad(data, np.zeros((), data.dtype), widths)
    return data


def take_slots(data: Array, slots: np.ndarray) -> Array:
    """`out[k, s] = data[slots[k, s], s]`, with zeros for -1.

    >>> take_slots(jnp.array([[1, 2], [3, 4]]), np.array([[1, 0]])).tolist()
    [[3, 2]]
    """
    slots = shrink(slots)
    if (rows := common_slots(slots)) is not None:
        absent = (rows < 0).reshape((-1,) + (1,) * (slots.ndim - 1))
        return keep(take_rows(data, rows), (slots >= 0) | absent)
    if len(data) <= FEW:
        return select_slots(data, slots, np.arange(len(data)))
    taken = keep(gather_slots(data, slots.clip(0)), slots >= 0)
    # Under `vmap`, single numbers arrive with the batch axis last. XLA would transpose them again
    # for each consumer.
    single = slots[0].size > 1 and taken.size == slots.size
    return stored(taken) if single else taken


def realign(data: Array, source: np.ndarray, mask: Mask | None, count: int) -> Array:
    """Lay out `data`, indexed by `source`, as `mask` (None: dense) says; repeats add up.

    >>> realign(jnp.array([5, 7, 1]), np.array([4, 2, 4]), Mask(np.array([2, 4]), 9), 9).tolist()
    [7, 6]
    """
    if mask is None:
        large = count * source[0].size > max(_LARGEST_TABLE, MOST_PADDING * source.size)
        if (len(data) <= FEW or large) and source[0].size > 1:
            return to_dense(data, source, Directions(count))
        target = np.arange(count, dtype=np.int32).reshape((count,) + (1,) * (data.ndim - 1))
    elif np.array_equal(source, target := mask.filled):
        return data
    matches = Matches(source, target, count)
    most = int(matches.counts.max())
    if most <= 1:
        return take_slots(data, matches.slots())
    if most * len(target) > MOST_PADDING * len(source):
        return scatter_slots(data, Matches(target, source, count).slots(), len(target))
    slots = matches.slots(np.arange(most).reshape((-1,) + (1,) * data.ndim))
    taken = take_slots(data, slots.reshape(-1, *slots.shape[2:]))
    return taken.reshape(most, len(target), *taken.shape[1:]).sum(0)


def to_dense(data: Array, index: Array | np.ndarray, directions: Directions) -> Array:
    """The dense form of `data`. The index may be traced, or hold aliases or repeats.

    >>> to_dense(jnp.array([5, 7]), np.array([2, 0]), Directions(3)).tolist()
    [7, 0, 5]
    """
    if len(data) > FEW:
        return scatter_slots(data, directions.dense_slots(index), directions.slots)
    wanted = lax.broadcasted_iota(np.int32, (directions.slots,) + (1,) * (data.ndim - 1), 0)
    index = directions.resolved(index)
    return select_slots(
        data, wanted + directions.window.start if directions.window else wanted, index
    )


def select_slots(data: Array, wanted: Array | np.ndarray, held: Array | np.ndarray) -> Array:
    """Slot `k` is the sum of the slots of `data` in which `held` equals `wanted[k]`."""
    rows = jnp.split(data, len(data)) if len(data) > 1 else [data]
    parts = [keep(row, wanted == held[k : k + 1]) for k, row in enumerate(rows)]
    total = sum(parts[1:], parts[0])
    return expand(total, (len(wanted), *total.shape[1:]))


def gather_slots(data: Array, slots: Any) -> Array:
    """`take_slots` for slots that are all present, and may be traced."""
    varying = [axis for axis in range(1, data.ndim) if slots.shape[axis] > 1]
    others = [axis for axis in range(1, data.ndim) if axis not in varying]
    shared = [axis for axis in varying if data.shape[axis] > 1]
    static = isinstance(slots, np.ndarray)
    if (
        static
        and not shared
        and np.array_equal(np.moveaxis(slots, 0, -1).ravel(), np.arange(len(data)))
    ):
        # The elements take turns at the slots, as particles do at coordinates: a reshape.
        sizes = [slots.shape[axis] for axis in (*varying, 0)] + [data.shape[a] for a in others]
        # Squeezed first: on an explicit mesh, JAX 0.10 cannot split and squeeze in one step.
        return data.squeeze(varying).reshape(sizes).transpose(np.argsort([*varying, 0, *others]))
    grid = np.indices(slots.shape, sparse=True)
    coordinates = {0: slots} | {a: np.remainder(grid[a], data.shape[a]) for a in varying}
    return gather(data, coordinates, {axis: axis for axis in others})


def scatter_slots(data: Array, slots: Array | np.ndarray, width: int) -> Array:
    """Adds slot `k` of `data` to the slot `slots[k]` of `width`, or to none for -1."""
    shape = np.broadcast_shapes(data.shape, slots.shape)
    data = expand(keep(data, slots >= 0), shape)
    zeros = jnp.zeros_like(data, shape=(width, *shape[1:]))
    return jax.linear_transpose(lambda out: gather_slots(out, slots.clip(0)), zeros)(data)[0]
