"""These turn Jacobians into plain arrays and back, to pass into a loop, a branch or a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from sparselap.sparsity.arrays.axes import stretch
from sparselap.sparsity.arrays.gathers import keep
from sparselap.sparsity.operations.forms import as_terms, densify, to_array
from sparselap.sparsity.operations.measures import is_dense, is_indexed_at_run_time
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.alignment import to_dense
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Jacobian, from_dense
from sparselap.sparsity.storage.patterns import Pattern, cover
from sparselap.sparsity.storage.terms import Term


@dataclass(frozen=True, eq=False)
class FixedSlots:
    """This is one sparse layout that fits each of several Jacobians, such as a loop's carries.

    A loop's carry must keep its shape. If it starts with the index `[[5]]`, and the body returns
    the index `[[6]]`, the slots are widened to `[[5], [6]]`, and both are packed into two rows.
    """

    _zero: Jacobian
    _pattern: Pattern | None = None
    _dense: bool = False

    @classmethod
    def of(cls, jacobian: Jacobian) -> "FixedSlots":
        """Return the narrowest layout that holds `jacobian`."""
        return cls(jacobian._with([])).widened(jacobian)

    def widened(self, jacobian: Jacobian) -> "FixedSlots":
        """Return a layout that holds `jacobian` too: this very object if it already does."""
        if self._dense or jacobian.is_zero:
            return self
        # An alias may mean another direction in each step.
        if is_indexed_at_run_time(jacobian) or is_dense(jacobian := as_terms(jacobian)):
            return self.dense()
        patterns = jacobian._patterns
        if self._pattern and all(map(self._pattern.covers, patterns)):
            return self
        pattern = cover([*patterns, self._pattern] if self._pattern else patterns)
        if policy.too_wide(jacobian.directions, pattern.width):
            return self.dense()
        return FixedSlots(self._zero, pattern)

    def dense(self) -> "FixedSlots":
        """Return the dense layout, which holds any Jacobian of this shape."""
        return FixedSlots(self._zero, _dense=True)

    def pack(self, jacobian: Jacobian) -> Array | None:
        """Return `jacobian` as one array in this layout, or None if the layout stores nothing."""
        return to_array(jacobian, self._pattern) if self._pattern or self._dense else None

    def unpack(self, array: Array | None) -> Jacobian:
        """Return the Jacobian that `pack` turned into `array`."""
        return self._zero._with([] if array is None else [Term.of(self._pattern, array)])

    def unpack_stacked(self, arrays: Array | None, length: int) -> Jacobian:
        """Return the Jacobian of `length` stacked values, from their stacked packed arrays."""
        pattern = self._pattern and self._pattern.with_index(self._pattern.index[:, None])
        terms = [] if arrays is None else [Term.of(pattern, arrays.swapaxes(0, 1))]
        return self._zero._with(terms, (length, *self._zero.shape))


def unstack(jacobian: Jacobian) -> tuple[list[Array], Callable[..., Jacobian]]:
    """Return arrays to scan over, and a function from one row of each to that row's Jacobian."""
    jacobian, directions = as_terms(jacobian), jacobian.directions
    row = jacobian._with([], jacobian.shape[1:])
    if jacobian.is_zero:
        return [], lambda: row
    if is_dense(jacobian):
        return [densify(jacobian).swapaxes(0, 1)], partial(from_dense, directions)
    own, common = cover(jacobian._patterns), cover(jacobian._patterns, [0])
    affordable = common.width <= 2 * own.width or directions.threshold is None
    if affordable and not policy.too_wide(directions, common.width):
        pattern, data = common.with_index(common.index[:, 0]), to_array(jacobian, common)
        return [data.swapaxes(0, 1)], lambda data: row._with([Term.of(pattern, data)])
    # The index travels with the data, so only one row at a time is ever dense.
    index = stretch(own.filled, {0: jacobian.shape[0]}).swapaxes(0, 1)
    arrays = [to_array(jacobian, own).swapaxes(0, 1), jnp.asarray(own.resolved(index))]
    return arrays, lambda data, index: from_dense(directions, to_dense(data, index, directions))


def can_flatten(jacobian: Jacobian) -> bool:
    """Say whether `flatten` applies: the Jacobian has no rows apart and no traced pattern."""
    return not (jacobian._uneven or jacobian._has_aliases)


_Terms = list[tuple[Term, ...]]


def flatten(
    jacobians: Sequence[Jacobian],
) -> tuple[Directions, _Terms, Callable[[_Terms], list[Jacobian]]]:
    """Take `jacobians` apart, for a function that may close over no tracer.

    Return directions that hold no array, a pytree of all the arrays, and a function that rebuilds
    the Jacobians from such a pytree. It accepts any numbers, so that a kernel can be tested on
    random ones. In a window, the new directions are that window's alone.
    """
    old = jacobians[0].directions
    directions = Directions(old.slots, old.threshold, largest=old.largest)
    if old.window:
        jacobians = [j if j.is_zero else from_dense(directions, densify(j)) for j in jacobians]
    empty = [Jacobian(directions, j.shape, j.dtype) for j in jacobians]

    def valid(term: Term) -> Term:
        """Zero the term's unused slots, which may have been given any numbers."""
        data = keep(term.data, term.pattern.used) if term.pattern else term.data
        return Term.of(term.pattern, data, term.scale)

    def rebuild(arrays: _Terms) -> list[Jacobian]:
        pairs = zip(empty, arrays, strict=True)
        return [replace(j, _terms=tuple(map(valid, terms))) for j, terms in pairs]

    return directions, [j._terms for j in jacobians], rebuild
