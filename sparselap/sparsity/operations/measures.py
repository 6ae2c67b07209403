"""These functions say what a Jacobian's form shows at trace time. None reads its numbers."""

import math

import numpy as np

from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import cover, into_slots, repeats, union
from sparselap.sparsity.storage.terms import Term


def all_terms(jacobian: Jacobian) -> tuple[Term, ...]:
    """Return the Jacobian's terms, with those of any wide rows (hubs) that it stores apart."""
    return jacobian._terms + (all_terms(jacobian._hubs.data) if jacobian._hubs else ())


def width(jacobian: Jacobian) -> int:
    """Return how many derivatives the Jacobian stores for an element."""
    if uneven := jacobian._uneven:
        return uneven.width(jacobian._even)
    count = jacobian.directions.count
    return min(sum(t.pattern.width if t.pattern else count for t in jacobian._terms), count)


def dense_bytes(jacobian: Jacobian) -> int:
    """Return the size of the dense terms' `data`."""
    return jacobian.dtype.itemsize * sum(t.data.size for t in all_terms(jacobian) if not t.pattern)


def stored_bytes(jacobian: Jacobian) -> int:
    """Return the size of all the Jacobian's data and scales."""
    parts = (part for t in jacobian._terms for part in (t.data, t.scale) if part is not None)
    uneven = stored_bytes(jacobian._uneven.data) if jacobian._uneven else 0
    return jacobian.dtype.itemsize * sum(part.size for part in parts) + uneven


def is_dense(jacobian: Jacobian) -> bool:
    """Say whether some term is dense."""
    return not all(term.pattern for term in all_terms(jacobian))


def is_indexed_at_run_time(jacobian: Jacobian) -> bool:
    """Say whether the Jacobian is sparse in a way that only traced indices describe."""
    aliased = any(term.pattern and term.pattern.aliases for term in all_terms(jacobian))
    return aliased or coo_axis(jacobian) is not None


def coo_axis(jacobian: Jacobian) -> int | None:
    """Return the axis of the rows if the Jacobian holds a COO list, and None otherwise."""
    uneven = jacobian._uneven
    return uneven.axis if uneven and uneven.rows_are_traced else None


def has_only_static_patterns(jacobian: Jacobian) -> bool:
    """Say whether the Jacobian has only sparse terms, whose patterns are known while tracing."""
    return not (jacobian._uneven or is_dense(jacobian) or jacobian._has_aliases)


def dependencies(jacobian: Jacobian) -> np.ndarray:
    """Return booleans `(directions, *shape)` that say where the Jacobian can be non-zero."""
    if uneven := jacobian._uneven:
        return uneven.dependencies(jacobian._even)
    count, size = jacobian.directions.count, math.prod(jacobian.shape)
    if not has_only_static_patterns(jacobian):
        return np.ones((count, *jacobian.shape), bool)
    found = np.zeros((count + 1, size), bool)
    for pattern in jacobian._patterns:
        index = np.broadcast_to(pattern.index, (pattern.width, *jacobian.shape))
        found[index.reshape(-1, size), np.arange(size)] = True
    return found[:count].reshape(count, *jacobian.shape)


def reached(jacobian: Jacobian, across: int) -> np.ndarray:
    """Return `dependencies(jacobian).any(across + 1)`, with size 1 wherever that is constant.

    The Jacobian must be made of sparse terms alone.
    """
    index = cover(jacobian._patterns, [across]).index.squeeze(across + 1)
    return np.equal.outer(np.arange(jacobian.directions.count), index).any(1)


def is_local(jacobian: Jacobian, axis: int, across: int) -> bool:
    """Say whether no direction reaches two positions along `axis`, at any positions along `across`.

    For a matrix, `is_local(jacobian, 0, 1)` says that each direction moves one row at most.
    """
    if not has_only_static_patterns(jacobian):
        return False
    if jacobian.is_zero:
        return True
    index = cover(jacobian._patterns, [across]).index
    count, metric = jacobian.directions.count, jacobian.directions.metric
    if metric and metric.columns is not None:  # The directions of one block count as one.
        index = union([np.append(metric.columns.min(0), count)[index]], count)
    varies = index.shape[axis + 1] == jacobian.shape[axis]
    return varies and not repeats(into_slots(index, [axis]), count)


def changes_along_rows(jacobian: Jacobian) -> bool:
    """Say whether the Jacobian's terms are sparse, with other directions along its first axis."""
    if is_dense(jacobian) or coo_axis(jacobian) is not None:
        return False
    return any(pattern.collapse([0]).index.shape[1] > 1 for pattern in jacobian._patterns)
