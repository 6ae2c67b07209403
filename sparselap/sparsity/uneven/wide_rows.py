"""These operations keep one wide row of a sparse matrix from making every row wide.

In `concatenate([residuals, x.sum()[None]])` the last element depends on all inputs, and a term is
as wide as its widest element. So where a few wide rows are put among many others, they become hubs.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparselap.sparsity.arrays.axes import AnyArray, any_along_each_axis
from sparselap.sparsity.arrays.gathers import pick
from sparselap.sparsity.operations import concatenation, pointwise
from sparselap.sparsity.operations.measures import width
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.uneven.hubs import Hubs, take_rows


def concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    """Join Jacobians along `axis`. For a matrix, a short piece that is far wider becomes hubs."""
    if not pieces[0].directions.for_matrix:
        return concatenation.concatenate(pieces, axis)
    lengths, widths = [j.shape[axis] for j in pieces], [width(j._even) for j in pieces]
    mean = np.dot(lengths, widths) / max(sum(lengths), 1)
    pieces = [
        replace(j._with([]), _uneven=Hubs(axis, j, np.arange(n)))
        if policy.stands_out(w, mean)
        else j
        for j, n, w in zip(pieces, lengths, widths, strict=True)
    ]
    return concatenation.concatenate(pieces, axis)


def select(jacobian: Jacobian, where: AnyArray, /) -> Jacobian:
    """Zero the Jacobian outside `where`, even if it is NaN there.

    A NumPy `where` narrows the sparsity pattern too. For a matrix, a few wide rows that it leaves
    become hubs.
    """
    if jacobian.directions.for_matrix and isinstance(where, np.ndarray) and where.any():
        where = where.reshape((1,) * (len(jacobian.shape) - where.ndim) + where.shape)
        along, slots = any_along_each_axis(where), width(jacobian._even)
        axis = min(range(where.ndim), key=lambda axis: along[axis].mean(), default=None)
        if axis is not None and policy.stands_out(slots, slots * along[axis].mean()):
            rows = np.flatnonzero(along[axis])
            wide = select(take_rows(jacobian, axis, rows), pick(where, axis, rows))
            return Hubs(axis, wide, rows).beside(jacobian._with([]))
    return pointwise.select(jacobian, where)
