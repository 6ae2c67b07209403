"""Jacobians as plain arrays of fixed shape, to cross the boundary of a loop or a branch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.hubs import parts
from sparselap.sparsity.jacobian import Jacobian, from_dense, pack
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.operations import whole
from sparselap.sparsity.slots import spread
from sparselap.sparsity.terms import Term


@dataclass(frozen=True, eq=False)
class Layout:
    """The slots of a single term that can hold each Jacobian it was widened by."""

    _zero: Jacobian
    _mask: Mask | None = None
    _dense: bool = False

    @classmethod
    def of(cls, jacobian: Jacobian) -> "Layout":
        return cls(Jacobian(jacobian.directions, jacobian.shape, jacobian.dtype)._with([])).widened(
            jacobian
        )

    def widened(self, jacobian: Jacobian) -> "Layout":
        """A layout that holds `jacobian` too; this very one if it already does."""
        if self._dense or jacobian.is_zero:
            return self
        if jacobian._entries:
            return self.dense()
        jacobian = whole(jacobian)
        masks = [term.mask for term in jacobian._terms if term.mask and not term.has_aliases]
        if len(masks) < len(jacobian._terms):  # An alias may mean another direction in each step.
            return self.dense()
        if self._mask and all(self._mask.covers(mask) for mask in masks):
            return self
        mask = cover([*masks, self._mask] if self._mask else masks)
        return (
            self.dense() if jacobian.directions.too_wide(mask.width) else Layout(self._zero, mask)
        )

    def dense(self) -> "Layout":
        return Layout(self._zero, _dense=True)

    def pack(self, jacobian: Jacobian) -> Array | None:
        return pack(whole(jacobian), self._mask) if self._mask or self._dense else None

    def unpack(self, array: Array | None) -> Jacobian:
        return self._zero._with([] if array is None else [Term(self._mask, array)])

    def unpack_stacked(self, arrays: Array | None, length: int) -> Jacobian:
        """The Jacobian of `length` stacked values, from their stacked arrays."""
        mask = self._mask and Mask(self._mask.index[:, None], self._mask.count)
        terms = [] if arrays is None else [Term(mask, arrays.swapaxes(0, 1))]
        return self._zero._with(terms, (length, *self._zero.shape))


def is_dense(jacobian: Jacobian) -> bool:
    return any(term.mask is None for part in parts(jacobian) for term in part._terms)


def is_indexed_at_run_time(jacobian: Jacobian) -> bool:
    """Whether it is sparse in a way that no layout can hold."""
    aliased = any(term.has_aliases for part in parts(jacobian) for term in part._terms)
    return aliased or bool(jacobian._entries)


def changes_along_rows(jacobian: Jacobian) -> bool:
    """Whether the Jacobian is sparse, with other directions in different rows (first axis)."""
    masks = [term.mask for term in jacobian._terms if term.mask]
    return not (is_dense(jacobian) or jacobian._entries) and any(
        mask.collapse([0]).index.shape[1] > 1 for mask in masks
    )


def unstack(jacobian: Jacobian) -> tuple[list[Array], Callable[..., Jacobian]]:
    """Arrays to scan over, and the function from one row of each to that row's Jacobian."""
    jacobian = whole(jacobian)
    row = replace(jacobian, shape=jacobian.shape[1:], _terms=())
    if jacobian.is_zero:
        return [], lambda: row
    if is_dense(jacobian):
        return [pack(jacobian, None).swapaxes(0, 1)], lambda data: from_dense(row.directions, data)
    masks = [term.mask for term in jacobian._terms if term.mask]
    own, common = cover(masks), cover(masks, [0])
    affordable = common.width <= 2 * own.width or row.directions.threshold is None
    if affordable and not row.directions.too_wide(common.width):
        mask = Mask(common.index[:, 0], common.count)
        return [pack(jacobian, common).swapaxes(0, 1)], lambda data: row._with([Term(mask, data)])
    # The index travels with the data, so only one row at a time is ever dense.
    index = np.broadcast_to(own.outline, (own.width, jacobian.shape[0], *own.outline.shape[2:]))
    arrays = [
        pack(jacobian, own).swapaxes(0, 1),
        jnp.asarray(row.directions.resolved(index.swapaxes(0, 1))),
    ]
    return arrays, lambda data, index: from_dense(
        row.directions, spread(data, index, row.directions)
    )
