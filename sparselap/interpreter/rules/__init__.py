"""This package holds the rules, with one file for each family of primitives.

A rule turns the jets of a node's operands into those of its outputs. Each file lists its rules by
primitive name in a table `RULES`, and this one joins the tables. A matcher looks upstream of a node
for several steps that one rule can take together.
"""

from sparselap.interpreter.primitives import Trait, named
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
_TWICE = [name for name in BY_NAME if sum(name in family.RULES for family in _FAMILIES) > 1]
assert not _TWICE, f"These primitives have two rules: {_TWICE}"
BY_NAME |= {name: comparing.on_one_copy(BY_NAME[name]) for name in named(Trait.EXTREMUM)}
MATCHERS = (
    concatenated.through_slice,
    concatenated.through_dot,
    modulus.power,
    elementwise.chain,
    pairs.difference,
)
FALLBACK = derivatives.unknown
