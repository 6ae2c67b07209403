"""Aligning moves a term's data from the slots of one index to those of another.

Data `[5, 7]` with the index `[4, 2]`, aligned to the index `[2, 3, 4]`, is `[7, 0, 5]`. If both
indices are NumPy, the slots are matched at trace time. Otherwise they are compared at run time.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray, laid_along, shrink
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import gather, keep, scatter_add
from sparselap.sparsity.arrays.slots import (
    FEW,
    common_slots,
    gather_slots,
    scatter_slots,
    select_slots,
    take_slots,
)
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.patterns import MOST_IN_ORDER, Matches, Pattern

# A gather pads each direction to the most repeated one. Past this blow-up, scatter-add wins.
MOST_PADDING = 4
# A table of directions by elements with more entries than this is made at run time.
_LARGEST_TABLE = 2**18
# Up to this width, comparing all pairs of slots beats sorting them.
_MOST_COMPARED = 64
# Up to this share of the numbers, a scatter beats selects on all of them.
_MOST_EXCEPTIONS = 1 / 16
# From this many features on, gathering whole rows into a wide term beats a select for each slot.
_LONG_ROW = 16


def realign(
    data: Array, source: np.ndarray, pattern: Pattern | None, count: int, in_order: bool = False
) -> Array:
    """Move `data` from the index `source` to the slots of `pattern`, or to dense slots for None.

    Slots that hold the same direction add up. There are `count` directions. `in_order` says that
    `pattern` keeps its slots in order, so that most elements are likely to move alike.

    >>> realign(jnp.array([5, 7, 1]), np.array([4, 2, 4]), Pattern(np.array([2, 4]), 9), 9).tolist()
    [7, 6]
    """
    if pattern is None:
        large = count * source[0].size > max(_LARGEST_TABLE, MOST_PADDING * source.size)
        if (len(data) <= FEW or large) and source[0].size > 1:
            return to_dense(data, source, Directions(count))
        target = laid_along(np.arange(count, dtype=np.int32), 0, data.ndim)
    elif np.array_equal(source, target := pattern.filled):
        return data
    matches = Matches(source, target, count)
    most = int(matches.counts.max())
    if most <= 1:
        slots = shrink(matches.slots())
        rows = slots.shape[-1] == 1 and data.shape[-1] >= _LONG_ROW and len(target) > FEW
        if in_order and rows and common_slots(slots) is None:
            return keep(gather_slots(data, slots.clip(0)), slots >= 0)
        if in_order and len(target) <= MOST_IN_ORDER:
            return _take_slots_mostly_alike(data, slots, source == count)
        return take_slots(data, slots)
    if most * len(target) > MOST_PADDING * len(source):
        return scatter_slots(data, Matches(target, source, count).slots(), len(target))
    slots = matches.slots(laid_along(np.arange(most), 0, data.ndim + 1))
    taken = take_slots(data, slots.reshape(-1, *slots.shape[2:]))
    return taken.reshape(most, len(target), *taken.shape[1:]).sum(0)


def _take_slots_mostly_alike(data: Array, slots: np.ndarray, unused: np.ndarray) -> Array:
    """Do what `take_slots` does: move whole slots, and then the few exceptions one by one.

    Those are the elements at a stencil's boundary. Selects would make all others pay for them.
    `data` is zero where it is `unused`, so such a slot can move along without a mask.
    """
    usual = np.array([np.bincount(slot.ravel() + 1).argmax() - 1 for slot in slots])
    column = laid_along(usual, 0, slots.ndim)
    slots = shrink(np.where((slots < 0) & unused[usual], column, slots))
    odd = (slots >= 0) & (slots != column)
    if odd.mean() > _MOST_EXCEPTIONS or common_slots(slots) is not None:
        return take_slots(data, slots)
    whole = [axis for axis in range(1, data.ndim) if slots.shape[axis] == 1]
    kept = {axis: to for to, axis in enumerate(whole, 1)}
    found = {
        a: laid_along(at, 0, len(kept) + 1) for a, at in enumerate(np.nonzero(odd)) if a not in kept
    }
    read = {axis: at % data.shape[axis] for axis, at in found.items()}
    exceptions = gather(data, read | {0: slots[odd].reshape(found[0].shape)}, kept)
    shape = (len(slots), *np.broadcast_shapes(slots.shape[1:], data.shape[1:]))
    return take_slots(data, np.where(odd, -1, slots)) + scatter_add(exceptions, shape, found, kept)


def to_dense(data: Array, index: AnyArray, directions: Directions) -> Array:
    """Move `data` from `index` to dense slots. The index may be traced, and repeat directions.

    >>> to_dense(jnp.array([5, 7]), np.array([2, 0]), Directions(3)).tolist()
    [7, 0, 5]
    """
    if len(data) > FEW:
        return scatter_slots(data, directions.dense_slots(index), directions.slots)
    wanted = lax.broadcasted_iota(np.int32, (directions.slots,) + (1,) * (data.ndim - 1), 0)
    return select_slots(
        data, wanted + directions.window.start if directions.window else wanted, index
    )


def into_first_slots(data: Array, source: AnyArray, target: AnyArray) -> Array:
    """Add each slot of `data` to the first slot of the traced index `target` with its direction.

    >>> into_first_slots(jnp.array([5, 7]), jnp.array([4, 4]), jnp.array([2, 4, 4])).tolist()
    [0, 12, 0]
    """
    slots = _first_slots(target, source)
    if len(data) > FEW:
        return scatter_slots(data, slots, len(target))
    return select_slots(data, laid_along(np.arange(len(target)), 0, data.ndim), slots)


def into_every_slot(
    data: Array, source: AnyArray, target: AnyArray, count: int, distinct: bool
) -> Array:
    """Give each slot of `target` what `data` holds for its direction. The indices may be traced.

    `distinct` promises that `source` names none of the `count` directions twice for an element.

    >>> data, source = jnp.array([5, 7]), jnp.array([4, 4])
    >>> into_every_slot(data, source, jnp.array([2, 4, 4]), count=9, distinct=False).tolist()
    [0, 12, 12]
    """
    if len(data) <= FEW:
        return select_slots(data, target, source)
    if not distinct:
        data = into_first_slots(data, source, source)
    pairs = math.prod(np.broadcast_shapes(target.shape, (1, *source.shape[1:])))
    if (count + 1) * math.prod(source.shape[1:]) < pairs:  # Each element meets many others.
        every = lax.broadcasted_iota(np.int32, (count + 1,) + (1,) * (data.ndim - 1), 0)
        slots = gather_slots(cpu_barrier(_first_slots(source, every)), jnp.asarray(target))
    else:
        slots = _first_slots(source, target)
    return take_slots(data, slots)


def _first_slots(held: AnyArray, wanted: AnyArray) -> Array:
    """Return, for each slot of `wanted`, the first slot of `held` with the same direction, or -1.

    >>> _first_slots(jnp.array([4, 2, 4]), wanted=jnp.array([2, 4, 5])).tolist()
    [1, 0, -1]
    """
    width = len(held)
    order = lax.broadcasted_iota(np.int32, held.shape, 0)
    if min(width, len(wanted)) <= _MOST_COMPARED:
        first = jnp.where(held[:, None] == wanted, order[:, None], width).min(0)
        return jnp.where(first < width, first, -1)
    held, order = lax.sort((jnp.asarray(held), order), 0, num_keys=1)
    below = jnp.zeros_like(wanted, shape=np.broadcast_shapes(wanted.shape, held[:1].shape))
    for bit in reversed(range((width - 1).bit_length())):  # A binary search.
        probe = jnp.minimum(below + 2**bit, width - 1)
        below = jnp.where(gather_slots(held, probe - 1) < wanted, probe, below)
    return jnp.where(gather_slots(held, below) == wanted, gather_slots(order, below), -1)
