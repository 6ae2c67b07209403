"""This is a segment sum by traced indices, as in message passing on a list of pairs.

Any edge may reach any node, so as a term the sum would give every row every direction. Instead,
each used slot of each edge becomes an entry of a COO list. A slot that was gathered by the sum's
own indices is an exception. In `segment_sum(f(x[i], x[j]), i)`, what came from `x[i]` returns to
the row that it was read from, so it stays an ordinary term, and only `x[j]` needs entries.
"""

from collections.abc import Hashable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import Shape, place, resized, shrink
from sparselap.sparsity.arrays.gathers import keep
from sparselap.sparsity.operations.forms import to_array
from sparselap.sparsity.operations.measures import is_dense
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.aliases import gathered_from
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import cover, repeats
from sparselap.sparsity.storage.terms import Term
from sparselap.sparsity.uneven.coo import CooList


def traced_segment_sum(
    jacobian: Jacobian,
    shape: Shape,
    axis: int,
    targets: Array,
    kept: Mapping[int, int],
    name: Hashable,
) -> Jacobian | None:
    """Add each edge to the row `targets` along `axis` of `shape`. Return None if no list would pay.

    The result's other axis `a` is the Jacobian's axis `kept[a]`, and the Jacobian's remaining axes
    count the edges. A target of `shape[axis]` is dropped. `name` identifies `targets`, as the
    `names` of `take` do.
    """
    directions, size, patterns = jacobian.directions, shape[axis], jacobian._patterns
    edges = [a for a in range(len(jacobian.shape)) if a not in kept.values()]
    if jacobian._uneven or not patterns or is_dense(jacobian):
        return None
    if not policy.too_wide(directions, cover(patterns, edges).width) and not jacobian._has_aliases:
        return None  # All edges together have few directions, so every row can hold them all.
    pattern = cover(patterns, list(kept.values()))
    grid = [1 if a in kept.values() else n for a, n in enumerate(jacobian.shape)]
    index = np.broadcast_to(pattern.index, (pattern.width, *grid)).reshape(pattern.width, -1)
    sources = [gathered_from(slot, pattern.aliases, (name,), size) for slot in index]
    returning = [k for k, source in enumerate(sources) if source is not None]
    own = np.array([sources[k] for k in returning], np.int32).reshape(len(returning), size)
    returning = [] if repeats(own, directions.count) else returning
    others = ~np.isin(np.arange(pattern.width), returning)
    entries = np.flatnonzero((index < directions.count) & others[:, None])
    if policy.too_many_entries(directions, len(entries), size):
        return None
    order = [*edges, *(kept[a] for a in sorted(kept))]
    data = to_array(jacobian, pattern).transpose(0, *(a + 1 for a in order))
    data = data.reshape(*index.shape, *data.shape[len(edges) + 1 :])
    targets = jnp.broadcast_to(targets, grid).ravel()
    terms = Jacobian(directions, shape, jacobian.dtype)
    if returning:
        rows = pattern.with_index(shrink(place(own, [axis], len(shape))))
        summed = keep(_sum_by_target(data[np.array(returning)], targets, axis, size), rows.used)
        terms = terms._with([Term.of(rows, summed).deduplicated(directions)])
    if not len(entries):
        return terms
    array = jnp.moveaxis(_take_sorted(data.reshape(-1, *data.shape[2:]), entries), 0, axis)
    targets = _take_sorted(jnp.tile(targets, pattern.width), entries)
    held = jnp.asarray(pattern.resolved(index.ravel()[entries]))
    return CooList.of(targets, held, array, axis, size, directions).plus(terms)


def _take_sorted(array: Array, chosen: np.ndarray) -> Array:
    """Return `array[chosen]` for increasing positions, by a slice if they have no gaps."""
    no_gaps = chosen[-1] - chosen[0] + 1 == len(chosen)
    return array[chosen[0] : chosen[-1] + 1] if no_gaps else array[chosen]


def _sum_by_target(data: Array, targets: Array, axis: int, size: int) -> Array:
    """Add up the edges of `data`, `(slots, edges, ...)`, into `size` rows along element `axis`."""
    zeros = jnp.zeros_like(data, shape=resized(data.shape, 1, size))
    return jnp.moveaxis(zeros.at[:, targets].add(data, mode="drop"), 1, axis + 1)
