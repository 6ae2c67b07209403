"""Rules by primitive name, a file to a family."""

from sparselap.interpreter.rules import (
    arithmetic,
    branches,
    comparing,
    concatenated,
    derivatives,
    dot,
    dynamic,
    elementwise,
    gathers,
    generic,
    layout,
    loops,
    modulus,
    pairs,
    patches,
    reductions,
    scatters,
)

_FAMILIES = (
    arithmetic,
    branches,
    derivatives,
    dot,
    dynamic,
    elementwise,
    gathers,
    generic,
    layout,
    loops,
    patches,
    reductions,
    scatters,
)
BY_NAME = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
assert len(BY_NAME) == sum(len(family.RULES) for family in _FAMILIES), "A name has two rules."
BY_NAME |= {name: comparing.on_one_copy(BY_NAME[name]) for name in comparing.COMPARING}
PATTERNS = (
    concatenated.through_slice,
    concatenated.through_dot,
    modulus.power,
    elementwise.chain,
    pairs.difference,
)
FALLBACK = derivatives.unknown
