"""Rules by primitive name, a file to a family."""

from sparselap.interpreter.rules import (
    arithmetic,
    branches,
    concatenated,
    derivatives,
    dot,
    dynamic,
    elementwise,
    gathers,
    generic,
    layout,
    loops,
    pairs,
    patches,
    reductions,
    scatters,
)

BY_NAME = (
    generic.RULES
    | derivatives.RULES
    | layout.RULES
    | gathers.RULES
    | scatters.RULES
    | dynamic.RULES
    | arithmetic.RULES
    | elementwise.RULES
    | dot.RULES
    | patches.RULES
    | reductions.RULES
    | branches.RULES
    | loops.RULES
)
PATTERNS = (
    concatenated.through_slice,
    concatenated.through_dot,
    elementwise.chain,
    pairs.difference,
)
FALLBACK = derivatives.unknown
