"""What all linear rules share: the same operation acts on value, Jacobian and Laplacian."""

from collections.abc import Callable, Sequence
from typing import Any

from sparselap.interpreter.graph import is_inexact
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Jacobian


def linear_jets(site: Site, operands: Sequence[Jet], *jacobians: Jacobian) -> list[Jet]:
    """The outputs of a primitive that is linear in its floating operands, given their Jacobians."""
    laplacians: Sequence[Any] = [None] * len(jacobians)
    if site.interpreter.second_order and any(jet.laplacian is not None for jet in operands):
        pairs = zip(operands, site.node.inputs, strict=True)
        arguments = (jet.full_laplacian() if is_inexact(v.aval) else jet.value for jet, v in pairs)
        laplacians = site.node.bind(*arguments)
    return [Jet(*parts) for parts in zip(site.values, jacobians, laplacians, strict=True)]


def linear(move: Callable[..., Jacobian | list[Jacobian]]) -> Rule:
    """The rule whose Jacobians are `move(site, *the operands' Jacobians)`."""

    def rule(site: Site, *operands: Jet) -> list[Jet]:
        moved = move(site, *(jet.jacobian for jet in operands))
        return linear_jets(site, operands, *(moved if isinstance(moved, list) else [moved]))

    return rule


def identity(site: Site, *operands: Jet) -> list[Jet]:
    """Each output has the derivatives of its operand."""
    return [
        Jet(value, jet.jacobian, jet.laplacian, jet.tracked)
        for value, jet in zip(site.values, operands, strict=True)
    ]
