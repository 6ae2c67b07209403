"""A guard for primitives that XLA runs in place, such as that of `a.at[1:].set(a[:-1])`.

On a CPU, XLA may fuse the read of `a` into the update, which then reads what it has just
overwritten (openxla/xla issue 49176). That can hit the derivatives where it spares the function.
"""

from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Rule, Site


def guarded(rule: Rule, update: int) -> Rule:
    """`rule`, for a primitive that writes its operand at the position `update` into the first."""

    def on_a_copy(site: Site, *operands: Jet) -> Any:
        jets = list(operands)
        if jets[0].tracked and jets[update].tracked:
            position, hint = 0, sparsity.copied
            if _writes_in_turns(site, update):  # A copy in each step would take quadratic time.
                position, hint = (
                    update,
                    sparsity.stored if compat.HONOURS_BARRIERS else _fenced.bind,
                )
            jets[position] = jax.tree.map(hint, jets[position])
            site = replace(site, arguments=[jet.value for jet in jets])
        return rule(site, *jets)

    return on_a_copy


def _writes_in_turns(site: Site, update: int) -> bool:
    indices = (value for i, value in enumerate(site.node.inputs) if i not in (0, update))
    looping = any(eqn.primitive.name in ("scan", "while") for eqn in site.node.callers)
    return looping and not all(value.static for value in indices)


def _through_a_branch(array: Array) -> Array:
    """The array itself. No release of XLA fuses across a conditional that it cannot decide."""
    if not array.size:
        return array
    first = array.ravel()[0]
    return lax.cond(first == first, sparsity.copied, lambda x: lax.neg(lax.neg(x)), array)


_fenced = sparsity.identity("fenced", lambda aval: aval, dict)
mlir.register_lowering(_fenced, mlir.lower_fun(_through_a_branch, False), platform="cpu")
