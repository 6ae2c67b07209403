"""Rows that are far wider than the rest.

A term is as wide as its widest element, so a graph's hub would make every node wide. Such rows are
a Jacobian of their own, which may have hubs again. The terms beside them are zero in those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.forms import as_terms
from sparselap.sparsity.indexing import take
from sparselap.sparsity.jacobian import Annex, Jacobian
from sparselap.sparsity.pointwise import select
from sparselap.sparsity.rearrange import inverse, resized
from sparselap.sparsity.slots import gather, keep, laid_along


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Hubs(Annex):
    axis: int
    rows: np.ndarray  # Sorted.
    data: Jacobian
    precedence = 0

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, array: Any, axis: int) -> Any:
        return pick(array, axis, self.rows)

    def beside(self, terms: Jacobian) -> Jacobian:
        if self.data.is_zero:
            return terms
        return self.data if len(self) == terms.shape[self.axis] else replace(terms, _annex=self)

    def tree_flatten(self) -> tuple[Any, Any]:
        return [self.data], (self.axis, tuple(self.rows.tolist()))

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Hubs":
        return cls(static[0], np.array(static[1]), *arrays)


def hubs_of(jacobian: Jacobian) -> Hubs | None:
    return jacobian._annex if isinstance(jacobian._annex, Hubs) else None


def split(
    jacobians: Sequence[Jacobian], axes: Sequence[int | None]
) -> tuple[np.ndarray, list[Jacobian], list[Jacobian]]:
    """The rows at which any has a hub along its axis; each without those rows; and each at them.
    One without an axis is the same in both."""
    pairs = list(zip(jacobians, axes, strict=True))
    found = [hubs.rows for j, axis in pairs if (hubs := hubs_of(j)) and hubs.axis == axis]
    rows = np.unique(np.concatenate(found))
    halves = {(j, axis): _halves(j, axis, rows) for j, axis in dict.fromkeys(pairs)}
    return rows, [halves[pair][0] for pair in pairs], [halves[pair][1] for pair in pairs]


def _halves(jacobian: Jacobian, axis: int | None, rows: np.ndarray) -> tuple[Jacobian, Jacobian]:
    if axis is None:
        return jacobian, jacobian
    if (hubs := hubs_of(jacobian)) and hubs.axis == axis and len(hubs) == len(rows):
        return jacobian._without_annex, hubs.data
    if len(rows) == jacobian.shape[axis]:  # Kept apart again, the same hubs would meet forever.
        return jacobian._without_annex._with([]), as_terms(jacobian)
    jacobian = jacobian if hubs and hubs.axis == axis else as_terms(jacobian)
    outside = laid_along(inverse(rows, jacobian.shape[axis]) < 0, axis, len(jacobian.shape))
    return select(jacobian._without_annex, outside), only_rows(jacobian, axis, rows)


def only_rows(jacobian: Jacobian, axis: int, rows: np.ndarray) -> Jacobian:
    """The positions `rows` along `axis`, with zeros for -1."""
    at, shape = (
        laid_along(rows, axis, len(jacobian.shape)),
        resized(jacobian.shape, axis, len(rows)),
    )
    kept = {other: other for other in range(len(shape)) if other != axis}
    return take(jacobian, shape, {axis: at.clip(0)}, kept, at >= 0)


def pick(array: Any, axis: int, rows: np.ndarray) -> Any:
    """The `rows` of an array, unless it only broadcasts along `axis`."""
    if not -np.ndim(array) <= axis < np.ndim(array) or array.shape[axis] == 1:
        return array
    if isinstance(array, np.ndarray):
        return array.take(rows, axis)
    axis %= array.ndim
    kept = {other: other for other in range(array.ndim) if other != axis}
    return gather(jnp.asarray(array), {axis: laid_along(rows, axis, array.ndim)}, kept)


def at_rows(array: Array, axis: int, rows: np.ndarray, size: int) -> Array:
    """`array` at `rows` of `size` positions, and zero elsewhere."""
    at = inverse(rows, size)
    return keep(pick(array, axis, at.clip(0)), laid_along(at >= 0, axis, array.ndim))
