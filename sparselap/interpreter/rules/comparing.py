"""This file guards the rules that find a maximum's winner by comparing it with the operands.

XLA may compute an operand once for each of its readers, and round the copies differently, as when
only one of them gets a fused multiply-add. No element would then equal the maximum. So these rules
take both sides of the comparison from one stored copy.
"""

from collections.abc import Sequence
from dataclasses import replace

from sparselap.interpreter.fences import settled
from sparselap.interpreter.graph import is_inexact
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.walk import Rule, Site


def on_one_copy(rule: Rule) -> Rule:
    """Return `rule`, with its operands stored first, so that all readers get the same bits."""

    def comparing(site: Site, *operands: Jet) -> Jet | Sequence[Result]:
        """Apply `rule` to stored copies of the operands that are not static."""
        if site.node.name in ("max", "min") and any(value.static for value in site.node.inputs):
            return rule(site, *operands)  # It compares its operand with the constant itself.
        arguments = [
            settled(x) if is_inexact(value.aval) and not value.static else x
            for x, value in zip(site.arguments, site.node.inputs, strict=True)
        ]
        jets = (
            jet if value.static else replace(jet, value=x)
            for jet, x, value in zip(operands, arguments, site.node.inputs, strict=True)
        )
        return rule(replace(site, arguments=arguments), *jets)

    return comparing
