"""Jacobians as plain arrays of fixed shape, to cross the border of a loop, a branch or a region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.forms import as_terms, densify, pack
from sparselap.sparsity.jacobian import Jacobian, from_dense
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.measures import is_dense, is_indexed_at_run_time
from sparselap.sparsity.slots import keep, to_dense
from sparselap.sparsity.terms import Term


@dataclass(frozen=True, eq=False)
class Packing:
    """The slots of a single term that can hold each Jacobian it was widened by."""

    _zero: Jacobian
    _mask: Mask | None = None
    _dense: bool = False

    @classmethod
    def of(cls, jacobian: Jacobian) -> "Packing":
        return cls(Jacobian(jacobian.directions, jacobian.shape, jacobian.dtype)._with([])).widened(
            jacobian
        )

    def widened(self, jacobian: Jacobian) -> "Packing":
        """A packing that holds `jacobian` too; this very one if it already does."""
        if self._dense or jacobian.is_zero:
            return self
        # An alias may mean another direction in each step.
        if is_indexed_at_run_time(jacobian) or is_dense(jacobian := as_terms(jacobian)):
            return self.dense()
        masks = jacobian._masks
        if self._mask and all(self._mask.covers(mask) for mask in masks):
            return self
        mask = cover([*masks, self._mask] if self._mask else masks)
        return (
            self.dense()
            if policy.too_wide(jacobian.directions, mask.width)
            else Packing(self._zero, mask)
        )

    def dense(self) -> "Packing":
        return Packing(self._zero, _dense=True)

    def pack(self, jacobian: Jacobian) -> Array | None:
        return pack(as_terms(jacobian), self._mask) if self._mask or self._dense else None

    def unpack(self, array: Array | None) -> Jacobian:
        return self._zero._with([] if array is None else [Term.of(self._mask, array)])

    def unpack_stacked(self, arrays: Array | None, length: int) -> Jacobian:
        """The Jacobian of `length` stacked values, from their stacked arrays."""
        mask = self._mask and Mask(self._mask.index[:, None], self._mask.count)
        terms = [] if arrays is None else [Term.of(mask, arrays.swapaxes(0, 1))]
        return self._zero._with(terms, (length, *self._zero.shape))


def unstack(jacobian: Jacobian) -> tuple[list[Array], Callable[..., Jacobian]]:
    """Arrays to scan over, and the function from one row of each to that row's Jacobian."""
    jacobian = as_terms(jacobian)
    row = replace(jacobian, shape=jacobian.shape[1:], _terms=())
    if jacobian.is_zero:
        return [], lambda: row
    if is_dense(jacobian):
        return [pack(jacobian, None).swapaxes(0, 1)], lambda data: from_dense(row.directions, data)
    masks = jacobian._masks
    own, common = cover(masks), cover(masks, [0])
    affordable = common.width <= 2 * own.width or row.directions.threshold is None
    if affordable and not policy.too_wide(row.directions, common.width):
        mask = Mask(common.index[:, 0], common.count)
        return [pack(jacobian, common).swapaxes(0, 1)], lambda data: row._with(
            [Term.of(mask, data)]
        )
    # The index travels with the data, so only one row at a time is ever dense.
    index = np.broadcast_to(own.filled, (own.width, jacobian.shape[0], *own.filled.shape[2:]))
    arrays = [
        pack(jacobian, own).swapaxes(0, 1),
        jnp.asarray(row.directions.resolved(index.swapaxes(0, 1))),
    ]
    return arrays, lambda data, index: from_dense(
        row.directions, to_dense(data, index, row.directions)
    )


def is_portable(jacobian: Jacobian) -> bool:
    return not (jacobian._annex or jacobian.directions.aliases)


def portable(
    jacobians: Sequence[Jacobian],
) -> tuple[Directions, Any, Callable[[Any], list[Jacobian]]]:
    """Directions that hold no array, a pytree of arrays, and the way back from such a pytree.

    It may hold any numbers, so that a region can be tried on random ones. In a window, the
    directions are that window's alone.
    """
    old = jacobians[0].directions
    directions = Directions(old.slots, old.threshold, largest=old.largest)
    if old.window:
        jacobians = [j if j.is_zero else from_dense(directions, densify(j)) for j in jacobians]
    empty = [Jacobian(directions, j.shape, j.dtype) for j in jacobians]

    def valid(term: Term) -> Term:
        return (
            Term.of(term.mask, keep(term.data, term.mask.used), term.scale) if term.mask else term
        )

    def rebuild(arrays: Any) -> list[Jacobian]:
        pairs = zip(empty, arrays, strict=True)
        return [replace(j, _terms=tuple(map(valid, terms))) for j, terms in pairs]

    return directions, [j._terms for j in jacobians], rebuild
