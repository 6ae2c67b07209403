"""This file turns Jacobians into the entries of one matrix, of elements by directions.

Each used slot of each element is an entry. Where rows and columns are known at trace time, NumPy
sorts them, and the compiled program only gathers the numbers in that order. A vector with the
index `[[6, 5], [2, 9]]`, for 9 directions, has the entries (0, 2), (0, 6) and (1, 5).
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import laid_along
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import gather, keep, scatter_add
from sparselap.sparsity.storage.jacobian import Entries, Jacobian
from sparselap.sparsity.storage.patterns import Pattern, check_size


def entry_count(jacobian: Jacobian) -> int:
    """Return how many entries the Jacobian would take in a matrix."""
    size = math.prod(jacobian.shape)
    count = entry_count(jacobian._uneven.data) if jacobian._uneven else 0
    for term in jacobian._terms:
        used = term.pattern.used if term.pattern else np.ones(len(term.data), bool)
        count += int(np.count_nonzero(used)) * size // used[0].size
    return count


def as_matrix(
    jacobians: Sequence[Jacobian], count: int, dtype: np.dtype
) -> tuple[Array, Array, bool]:
    """Stack the flattened Jacobians, along `count` directions, as the rows of one matrix.

    Return its numbers, their rows and columns as an array `(entries, 2)`, and whether those are
    known at trace time. Then they are sorted and unique. Otherwise, entries at one position add up,
    and an unused entry is a zero inside the matrix.
    """
    check_size([sum(map(entry_count, jacobians))])
    firsts = accumulate((math.prod(j.shape) for j in jacobians), initial=0)
    parts = [
        part._replace(numbers=part.numbers.astype(dtype))
        for j, first in zip(jacobians, firsts, strict=False)
        for part in entries(j, first + np.arange(math.prod(j.shape)).reshape(j.shape))
    ]
    static = [part for part in parts if isinstance(part.columns, np.ndarray)]
    traced = [part for part in parts if not isinstance(part.columns, np.ndarray)]
    numbers, indices = _in_order(static, count, dtype)
    for rows, columns, own, positions in traced:
        if not np.array_equal(positions, np.arange(len(own))):
            own = gather(own, {0: positions}, {})
        numbers = jnp.concatenate([numbers, keep(own, columns < count)])
        pairs = jnp.stack([rows.astype(np.int32), jnp.minimum(columns, count - 1)], 1)
        indices = jnp.concatenate([indices, pairs.astype(np.int32)])
    return numbers, indices, not traced


def entries(jacobian: Jacobian, rows: np.ndarray) -> Iterator[Entries]:
    """List the Jacobian's entries, in parts. `rows` gives each element's row in the matrix."""
    count = jacobian.directions.count
    for term in jacobian._terms:
        every = laid_along(np.arange(len(term.data), dtype=np.int32), 0, term.data.ndim)
        # XLA would otherwise compute each number inside the gather, without vectorising.
        pattern, numbers = term.pattern or Pattern(every, count), cpu_barrier(term.product())
        positions = np.arange(numbers.size, dtype=np.int32).reshape(numbers.shape)
        # With the slots last, the entries are sorted by row.
        grids = np.broadcast_arrays(rows[None], pattern.index, positions)
        own, index, positions = (np.moveaxis(grid, 0, -1) for grid in grids)
        used = index < count
        yield Entries(own[used], pattern.resolved(index[used]), numbers.ravel(), positions[used])
    if jacobian._uneven:
        yield from jacobian._uneven.entries(rows)


def _in_order(parts: Sequence[Entries], count: int, dtype: np.dtype) -> tuple[Array, Array]:
    """Return the numbers and the indices of static entries, sorted, with repeats added up."""
    if not parts:
        return jnp.zeros(0, dtype), jnp.zeros((0, 2), np.int32)
    starts = accumulate((part.numbers.size for part in parts), initial=0)
    positions = np.concatenate([p.positions + at for p, at in zip(parts, starts, strict=False)])
    keys = np.concatenate([part.rows.astype(np.int64) * count + part.columns for part in parts])
    order = np.argsort(keys, kind="stable")
    keys, positions = keys[order], positions[order]
    new = np.diff(keys, prepend=-1) > 0
    joined = jnp.concatenate([part.numbers for part in parts])
    numbers = gather(joined, {0: positions[new]}, {})
    if not new.all():
        repeats = gather(joined, {0: positions[~new]}, {})
        numbers += scatter_add(repeats, numbers.shape, {0: np.cumsum(new)[~new] - 1}, {})
    return numbers, jnp.asarray(np.stack(np.divmod(keys[new], count), 1, dtype=np.int32))
