"""What a Jacobian's form says about it. None of these reads its numbers."""

import math

import jax
import numpy as np

from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import cover, into_slots, repeats, union
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.terms import AliasedTerm, DenseTerm


@Operation
def width(jacobian: Jacobian) -> int:
    """How many directions each element has slots for."""
    count = jacobian.directions.count
    return min(sum(t.mask.width if t.mask else count for t in jacobian._terms), count)


@Operation
def dense_bytes(jacobian: Jacobian) -> int:
    """The size of the dense terms' `data`."""
    return jacobian.dtype.itemsize * sum(t.data.size for t in jacobian._terms if t.mask is None)


@Operation
def stored_bytes(jacobian: Jacobian) -> int:
    """The size of all terms' `data` and scales."""
    return jacobian.dtype.itemsize * sum(part.size for part in jax.tree.leaves(jacobian._terms))


@Operation
def dependencies(jacobian: Jacobian) -> np.ndarray:
    """Booleans `(directions, *shape)`: where the Jacobian can be non-zero."""
    count, size = jacobian.directions.count, math.prod(jacobian.shape)
    found = np.zeros((count + 1, size), bool)
    for term in jacobian._terms:
        if term.mask is None or isinstance(term, AliasedTerm):
            found[:] = True
        else:
            index = np.broadcast_to(term.mask.index, (term.mask.width, *jacobian.shape))
            found[index.reshape(-1, size), np.arange(size)] = True
    return found[:count].reshape(count, *jacobian.shape)


def reached(jacobian: Jacobian, across: int) -> np.ndarray:
    """For a Jacobian of indexed terms alone, whether each direction reaches any position along the
    axis `across`. The result has the directions in front, and size 1 wherever it is constant."""
    index = cover(jacobian._masks, [across]).index.squeeze(across + 1)
    return np.equal.outer(np.arange(jacobian.directions.count), index).any(1)


@Operation
def is_local(jacobian: Jacobian, axis: int, across: int) -> bool:
    """Whether no direction reaches two positions along `axis`, at any positions along `across`.

    For a matrix, `is_local(jacobian, 0, 1)` says that each direction moves one row at most.
    """
    if is_dense(jacobian) or is_indexed_at_run_time(jacobian):
        return False
    if not (masks := jacobian._masks):
        return True
    index = cover(masks, [across]).index
    if index.shape[axis + 1] < jacobian.shape[axis]:
        return False
    count, metric = jacobian.directions.count, jacobian.directions.metric
    if metric and metric.partners is not None:  # The directions of one block count as one.
        index = union([np.append(metric.partners.min(0), count)[index]], count)
        if index.shape[axis + 1] < jacobian.shape[axis]:
            return False
    return not repeats(into_slots(index, [axis]), count)


@Operation
def is_dense(jacobian: Jacobian) -> bool:
    return any(isinstance(term, DenseTerm) for term in jacobian._terms)


@Operation
def is_indexed_at_run_time(jacobian: Jacobian) -> bool:
    """Whether it is sparse in a way that no packing can hold."""
    return any(isinstance(term, AliasedTerm) for term in jacobian._terms)


@Operation
def changes_along_rows(jacobian: Jacobian) -> bool:
    """Whether the Jacobian is sparse, with other directions in different rows (first axis)."""
    masks = jacobian._masks
    return not is_dense(jacobian) and any(mask.collapse([0]).index.shape[1] > 1 for mask in masks)
