"""This file guards primitives that XLA runs in place, such as that of `a.at[1:].set(a[:-1])`.

On a CPU, XLA may fuse the read of `a` into the update, which then reads what it has just
overwritten (openxla/xla issue 49176). That can hit the derivatives where it spares the function.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax

from sparselap import sparsity
from sparselap.interpreter.fences import fenced
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.walk import Rule, Site


def guarded(rule: Rule, update: int) -> Rule:
    """Return `rule`, made to work on a copy so that it cannot read what it has overwritten.

    Its primitive writes the operand at the position `update` into the first operand.
    """

    def on_a_copy(site: Site, *operands: Jet) -> Jet | Sequence[Result]:
        """Apply `rule`, after copying the operand or the update if both have derivatives."""
        jets = list(operands)
        if jets[0].tracked and jets[update].tracked:
            position, hint = 0, sparsity.cpu_copy
            if _writes_in_turns(site, update):  # A copy in each step would take quadratic time.
                position, hint = update, fenced
            jets[position] = jax.tree.map(hint, jets[position])
            site = replace(site, arguments=[jet.value for jet in jets])
        return rule(site, *jets)

    return on_a_copy


def _writes_in_turns(site: Site, update: int) -> bool:
    """Return whether the update lies in a loop, at a position that may change with each step."""
    indices = (value for i, value in enumerate(site.node.inputs) if i not in (0, update))
    looping = any(eqn.primitive.name in ("scan", "while") for eqn in site.node.callers)
    return looping and not all(value.static for value in indices)
