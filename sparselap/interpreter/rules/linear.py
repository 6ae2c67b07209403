"""These functions help to write the rules of linear primitives.

A linear primitive acts on the value, on each direction of the Jacobian and on the Laplacian alike.
JAX's own primitive serves for the value and the Laplacian, so a rule only gives the Jacobian.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from jax import Array

from sparselap import sparsity
from sparselap.interpreter.graph import is_inexact
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Site, VariadicRule
from sparselap.sparsity import Directions, Jacobian

Moved = Jacobian | list[Jacobian]


def linear_jets(site: Site, operands: Sequence[Jet], *jacobians: Jacobian) -> list[Jet]:
    """Return the output jets of a linear primitive, given the outputs' `jacobians`."""
    laplacians: Sequence[Array | None] = [None] * len(jacobians)
    if site.interpreter.second_order and any(jet.laplacian is not None for jet in operands):
        pairs = zip(operands, site.node.inputs, strict=True)
        arguments = (jet.full_laplacian() if is_inexact(v.aval) else jet.value for jet, v in pairs)
        laplacians = site.node.bind(*arguments)
    return [Jet(*parts) for parts in zip(site.values, jacobians, laplacians, strict=True)]


class _VariadicMove(Protocol):
    """This is the type of a function that `linear` takes, for any number of operands."""

    def __call__(self, site: Site, /, *jacobians: Jacobian) -> Moved:
        """Return the Jacobian of the primitive's output, or a list for several outputs."""


def linear(
    move: Callable[[Site, Jacobian], Moved]
    | Callable[[Site, Jacobian, Jacobian], Moved]
    | _VariadicMove,
) -> VariadicRule:
    """Return the rule for a primitive that is linear in its floating operands.

    `move(site, *jacobians)` takes a Jacobian for each operand, and returns the output's, or a list
    of them if there are several outputs.
    """

    def rule(site: Site, *operands: Jet) -> list[Jet]:
        moved = move(site, *(jet.jacobian for jet in operands))
        return linear_jets(site, operands, *(moved if isinstance(moved, list) else [moved]))

    return rule


def on_array(move: Callable[[Jacobian], Jacobian], array: Array) -> Array:
    """Apply a linear operation on Jacobians to a plain array, as a Jacobian with one direction."""
    return sparsity.densify(move(sparsity.from_dense(Directions(1), array[None])))[0]


def identity(site: Site, *operands: Jet) -> list[Jet]:
    """Give each output the derivatives of the operand at the same position."""
    return [
        Jet(value, jet.jacobian, jet.laplacian, jet.tracked)
        for value, jet in zip(site.values, operands, strict=True)
    ]
