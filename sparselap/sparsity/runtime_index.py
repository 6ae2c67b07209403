"""Making aliases, and moving data between slots that hold them. `aliases.py` says what they are."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.aliases import Aliases, united
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.hints import stored
from sparselap.sparsity.masks import Mask
from sparselap.sparsity.policy import FEW
from sparselap.sparsity.slots import gather, gather_slots, keep, place, scatter_slots, select_slots

# Up to this width, comparing all pairs of slots beats sorting them.
_MOST_COMPARED = 64


def aliased_index(
    mask: Mask,
    coordinates: Mapping[int, Any],
    kept: Mapping[int, int],
    names: Mapping[int, Hashable],
    directions: Directions,
) -> tuple[np.ndarray, Directions]:
    """The gathered index, in aliases, and `directions` with their meaning.

    A *column* is what one slot holds along the gathered axes. Each gets an alias for each position.

    Gathering two rows of the index `[[5, 6, 7]]` gives `[[-2, -1]]`. If the rows turn out to be
    2 and 0, the table says that -2 means 7 and -1 means 5.
    """
    assert directions.ledger
    index, rank = mask.index.astype(np.int32), next(iter(coordinates.values())).ndim
    axes = [axis for axis in coordinates if index.shape[axis + 1] > 1]
    sizes = [index.shape[axis + 1] for axis in axes]
    flat = np.moveaxis(index, [axis + 1 for axis in axes], range(-len(axes), 0))
    found: dict[bytes, int] = {}
    rows = [found.setdefault(c.tobytes(), len(found)) for c in flat.reshape(-1, math.prod(sizes))]
    columns = np.stack([np.frombuffer(column, index.dtype) for column in found])

    position = sum(coordinates[axis] * math.prod(sizes[i + 1 :]) for i, axis in enumerate(axes))
    assert isinstance(position, Array)
    meaning = tuple(names.get(axis) or object() for axis in axes)
    starts = tuple(directions.ledger.start((meaning, column), position.size) for column in found)
    table = gather(directions.resolved(columns), {1: position.reshape(1, -1)}, {0: 0})

    def placed(per_column: np.ndarray) -> np.ndarray:
        parts = per_column[rows].reshape(mask.width, *(index.shape[axis + 1] for axis in kept))
        return place(parts, list(kept.values()), rank)

    aliases = placed(np.array(starts)) + np.arange(position.size).reshape(position.shape)
    index = np.where(placed(np.ptp(columns, 1) == 0), placed(columns[:, 0]), aliases)
    known = united([directions.aliases, [Aliases(starts, table)]])
    return index.astype(np.int32), replace(directions, aliases=known)


def collect(data: Array, source: np.ndarray, target: np.ndarray, directions: Directions) -> Array:
    """`realign` for indices with aliases. A direction lands in the first slot that means it."""
    slots = _first_slots(directions.resolved(target), directions.resolved(source))
    if len(data) > FEW:
        return scatter_slots(data, slots, len(target))
    return select_slots(data, np.arange(len(target)).reshape(-1, *(1,) * (data.ndim - 1)), slots)


def matched(
    data: Array, source: Array | np.ndarray, target: np.ndarray, directions: Directions
) -> Array:
    """As `collect`, but each slot gets its direction's entry, however many mean that direction."""
    held, wanted = directions.resolved(source), directions.resolved(target)
    if len(data) <= FEW:
        return select_slots(data, wanted, held)
    if isinstance(source, np.ndarray) and (source < 0).any():
        data = collect(data, source, source, directions)
    pairs = math.prod(np.broadcast_shapes(target.shape, source[:1].shape))
    if (directions.count + 1) * source[0].size < pairs:  # Each element meets many others.
        every = lax.broadcasted_iota(np.int32, (directions.count + 1,) + (1,) * (data.ndim - 1), 0)
        slots = gather_slots(stored(_first_slots(held, every)), jnp.asarray(wanted))
    else:
        slots = _first_slots(held, wanted)
    return keep(gather_slots(data, slots.clip(0)), slots >= 0)


def _first_slots(held: Array, wanted: Array) -> Array:
    """For each slot of `wanted`, the first slot of `held` with the same direction, or -1.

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
