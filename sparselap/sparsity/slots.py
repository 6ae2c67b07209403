"""Moving the numbers in an array `(slots, *shape)` to where an index wants them."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.directions import FEW, Directions
from sparselap.sparsity.hints import stored
from sparselap.sparsity.masks import Mask, Matches, shrink

# A gather pads each direction to the most repeated one. Past this blow-up, scatter-add wins.
_MOST_PADDING = 4


def expand(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


def keep(array: Array, where: Array | np.ndarray) -> Array:
    """Zero `array` outside `where`, by a select, so that no NaN gets through."""
    if isinstance(where, np.ndarray):
        if where.all():
            return array
        where = shrink(where, 0)
    return jnp.where(where, array, np.zeros((), array.dtype))


def gather(
    array: Array,
    coordinates: Mapping[int, np.ndarray],
    kept: Mapping[int, int],
    narrow: Callable[[np.ndarray], Array] = lax.optimization_barrier,
) -> Array:
    """Index some axes of `array`, and send each other one to the output axis `kept[axis]`.

    The coordinates are in range, and have the output's rank with size 1 on the kept axes.
    `narrow` may pick some of their rows at run time. Its default only stops XLA from folding a
    gather of constants, which JAX 0.7 gets wrong.
    """
    offsets = tuple(sorted(kept.values()))
    axes = tuple(sorted(coordinates))
    starts = np.stack(np.broadcast_arrays(*(coordinates[axis] for axis in axes)), -1)
    return lax.gather(
        array,
        narrow(starts.squeeze(offsets).astype(np.int32)),
        lax.GatherDimensionNumbers(offsets, axes, axes),
        [1 if axis in coordinates else size for axis, size in enumerate(array.shape)],
        mode="promise_in_bounds",
    )


def common_slots(slots: np.ndarray) -> np.ndarray | None:
    """The one choice of slots that serves every element, if there is one. -1 fits any."""
    flat = slots.reshape(len(slots), -1)
    rows = flat.max(1)
    return rows if ((flat == rows[:, None]) | (flat < 0)).all() else None


def take_rows(data: Array, rows: np.ndarray) -> Array:
    """`data[rows]`, with zeros for -1."""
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
    """`out[k, s] = data[slots[k, s], s]`, with zeros for -1."""
    slots = shrink(slots)
    if (rows := common_slots(slots)) is not None:
        absent = (rows < 0).reshape((-1,) + (1,) * (slots.ndim - 1))
        return keep(take_rows(data, rows), (slots >= 0) | absent)
    if len(data) <= FEW:
        return _select_slots(data, slots, np.arange(len(data)))
    taken = keep(_gather_slots(data, slots.clip(0)), slots >= 0)
    # Under `vmap`, single numbers arrive with the batch axis last. XLA would transpose them again
    # for each consumer.
    single = slots[0].size > 1 and taken.size == slots.size
    return stored(taken) if single else taken


def realign(data: Array, source: np.ndarray, mask: Mask | None, count: int) -> Array:
    """Lay out `data`, indexed by `source`, as `mask` (None: dense) says; repeats add up."""
    if mask is None:
        if len(data) <= FEW and source[0].size > 1:
            return spread(data, source, Directions(count))
        target = np.arange(count, dtype=np.int32).reshape((count,) + (1,) * (data.ndim - 1))
    elif np.array_equal(source, target := mask.outline):
        return data
    matches = Matches(source, target, count)
    most = int(matches.counts.max())
    if most <= 1:
        return take_slots(data, matches.slots())
    if most * len(target) > _MOST_PADDING * len(source):
        return _scatter_slots(data, Matches(target, source, count).slots(), len(target))
    slots = matches.slots(np.arange(most).reshape((-1,) + (1,) * data.ndim))
    taken = take_slots(data, slots.reshape(-1, *slots.shape[2:]))
    return taken.reshape(most, len(target), *taken.shape[1:]).sum(0)


def spread(data: Array, index: Array | np.ndarray, directions: Directions) -> Array:
    """The dense form of `data`. This alone also takes an index that is known only at run time."""
    count, start = directions.slots, directions.window.start if directions.window else None
    if len(data) <= FEW:
        wanted = lax.broadcasted_iota(np.int32, (count,) + (1,) * (data.ndim - 1), 0)
        return _select_slots(data, wanted if start is None else wanted + start, index)
    if start is not None:
        index = jnp.where(index < start, count, index - start)
    positions = np.indices(data.shape, sparse=True)[1:]
    zeros = jnp.zeros_like(data, shape=(count, *data.shape[1:]))
    return zeros.at[index, *positions].add(data, mode="drop")


def _select_slots(data: Array, wanted: Array | np.ndarray, held: Array | np.ndarray) -> Array:
    rows = jnp.split(data, len(data)) if len(data) > 1 else [data]
    parts = [keep(row, wanted == held[k : k + 1]) for k, row in enumerate(rows)]
    total = sum(parts[1:], parts[0])
    return expand(total, (len(wanted), *total.shape[1:]))


def _gather_slots(data: Array, slots: np.ndarray) -> Array:
    varying = [axis for axis in range(1, data.ndim) if slots.shape[axis] > 1]
    others = [axis for axis in range(1, data.ndim) if axis not in varying]
    shared = [axis for axis in varying if data.shape[axis] > 1]
    if not shared and np.array_equal(np.moveaxis(slots, 0, -1).ravel(), np.arange(len(data))):
        # The elements take turns at the slots, as particles do at coordinates: a reshape.
        sizes = [slots.shape[axis] for axis in (*varying, 0)] + [data.shape[a] for a in others]
        # Squeezed first: on an explicit mesh, JAX 0.10 cannot split and squeeze in one step.
        return data.squeeze(varying).reshape(sizes).transpose(np.argsort([*varying, 0, *others]))
    grid = np.indices(slots.shape, sparse=True)
    coordinates = {0: slots} | {a: np.remainder(grid[a], data.shape[a]) for a in varying}
    return gather(data, coordinates, {axis: axis for axis in others})


def _scatter_slots(data: Array, slots: np.ndarray, width: int) -> Array:
    shape = np.broadcast_shapes(data.shape, slots.shape)
    data = expand(keep(data, slots >= 0), shape)
    zeros = jnp.zeros_like(data, shape=(width, *shape[1:]))
    return jax.linear_transpose(lambda out: _gather_slots(out, slots.clip(0)), zeros)(data)[0]
