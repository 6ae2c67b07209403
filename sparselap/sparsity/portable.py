"""Jacobians as arrays that may hold any numbers, so that a region can be tried on random ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.hubs import densify
from sparselap.sparsity.jacobian import Jacobian, from_dense
from sparselap.sparsity.slots import keep
from sparselap.sparsity.terms import Term


def is_portable(jacobian: Jacobian) -> bool:
    return not (jacobian._hubs or jacobian._entries or jacobian.directions.aliases)


def portable(
    jacobians: Sequence[Jacobian],
) -> tuple[Directions, Any, Callable[[Any], list[Jacobian]]]:
    """Directions that hold no array, a pytree of arrays, and the way back from such a pytree.
    In a window, the directions are that window's alone."""
    old = jacobians[0].directions
    directions = Directions(old.slots, old.threshold, largest=old.largest)
    if old.window:
        jacobians = [j if j.is_zero else from_dense(directions, densify(j)) for j in jacobians]
    empty = [Jacobian(directions, j.shape, j.dtype) for j in jacobians]

    def valid(term: Term) -> Term:
        return replace(term, data=keep(term.data, term.mask.used)) if term.mask else term

    def rebuild(arrays: Any) -> list[Jacobian]:
        pairs = zip(empty, arrays, strict=True)
        return [replace(j, _terms=tuple(map(valid, terms))) for j, terms in pairs]

    return directions, [j._terms for j in jacobians], rebuild
