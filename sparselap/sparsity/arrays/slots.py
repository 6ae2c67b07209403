"""These functions move the numbers of an array `(slots, *shape)` along its first axis.

A *slot* is a position on that axis. It holds one stored derivative of each element.

Each element may want another choice of slots. They pick the cheapest way that serves the choice: a
slice, a pad or a reshape, then a few selects, then a gather, and a scatter-add as the last resort.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray, expand, laid_along, other_axes, shrink
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import gather, keep

# Up to this many slots, a select or an add for each beats a gather or a reduction, since it fuses.
FEW = 8


def common_slots(slots: np.ndarray) -> np.ndarray | None:
    """Return the one choice of slots that serves every element, or None. A -1 fits any choice.

    >>> common_slots(np.array([[1, -1], [0, 0]])).tolist()
    [1, 0]
    """
    flat = slots.reshape(len(slots), -1)
    rows = flat.max(1)
    return rows if ((flat == rows[:, None]) | (flat < 0)).all() else None


def take_common_slots(data: Array, slots: np.ndarray) -> Array:
    """Return `data[slots]` for a vector of slots, with zeros for -1.

    >>> take_common_slots(jnp.array([5, 7]), np.array([1, -1, 0])).tolist()
    [7, 0, 5]
    """
    (present,) = np.nonzero(slots >= 0)
    size, column = len(present), laid_along(slots, 0, data.ndim)
    if not size:
        return jnp.zeros_like(data, shape=(len(slots), *data.shape[1:]))
    start, first = int(present[0]), int(slots[present[0]])
    if not np.array_equal(slots[start : start + size], np.arange(first, first + size)):
        return keep(gather(data, {0: column.clip(0)}, other_axes(0, data.ndim)), column >= 0)
    if size < len(data):
        data = lax.slice_in_dim(data, first, first + size)
    if size < len(slots):
        widths = [(start, len(slots) - start - size, 0)] + [(0, 0, 0)] * (data.ndim - 1)
        data = lax.pad(data, np.zeros((), data.dtype), widths)
    return data


def take_slots(data: Array, slots: AnyArray) -> Array:
    """Return `out[k, s] = data[slots[k, s], s]`, with zeros for -1. The slots may be traced.

    >>> take_slots(jnp.array([[1, 2], [3, 4]]), np.array([[1, 0]])).tolist()
    [[3, 2]]
    """
    if not isinstance(slots, np.ndarray):
        return _gather_slots_or_zero(data, slots)
    slots = shrink(slots)
    if (common := common_slots(slots)) is not None:
        absent = laid_along(common < 0, 0, slots.ndim)
        return keep(take_common_slots(data, common), (slots >= 0) | absent)
    if len(data) <= FEW:
        return select_slots(data, slots, np.arange(len(data)))
    taken = _gather_slots_or_zero(data, slots)
    # Under `vmap`, single numbers arrive with the batch axis last. XLA would transpose them again
    # for each consumer.
    single = slots[0].size > 1 and taken.size == slots.size
    return cpu_barrier(taken) if single else taken


def select_slots(data: Array, wanted: AnyArray, held: AnyArray) -> Array:
    """Add into slot `k` every slot of `data` in which `held` equals `wanted[k]`, by selects.

    A narrow term turns dense this way, since the selects fuse with their consumer and no large
    constant is stored (profiled on a CPU, with JAX 0.12.1).

    >>> select_slots(jnp.array([5, 7, 1]), np.array([2, 4]), held=np.array([4, 2, 4])).tolist()
    [7, 6]
    """
    rows = jnp.split(data, len(data)) if len(data) > 1 else [data]
    parts = [keep(row, wanted == held[k : k + 1]) for k, row in enumerate(rows)]
    selected = sum(parts[1:], parts[0])
    return expand(selected, (len(wanted), *selected.shape[1:]))


def gather_slots(data: Array, slots: AnyArray) -> Array:
    """Return `out[k, s] = data[slots[k, s], s]`, for slots that are in range and may be traced."""
    varying = [axis for axis in range(1, data.ndim) if slots.shape[axis] > 1]
    others = [axis for axis in range(1, data.ndim) if axis not in varying]
    shared = [axis for axis in varying if data.shape[axis] > 1]
    if (
        isinstance(slots, np.ndarray)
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


def _gather_slots_or_zero(data: Array, slots: AnyArray) -> Array:
    """Return `gather_slots(data, slots)`, with zeros where a slot is -1."""
    return keep(gather_slots(data, slots.clip(0)), slots >= 0)


def scatter_slots(data: Array, slots: AnyArray, width: int) -> Array:
    """Add slot `k` of `data` to the slot `slots[k]` of `width` new ones, or to none for -1."""
    shape = np.broadcast_shapes(data.shape, slots.shape)
    data = expand(keep(data, slots >= 0), shape)
    zeros = jnp.zeros_like(data, shape=(width, *shape[1:]))
    return jax.linear_transpose(lambda out: gather_slots(out, slots.clip(0)), zeros)(data)[0]
