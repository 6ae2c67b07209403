"""Rules by primitive name, a file to a family."""

from sparselap.interpreter.rules import (
    arithmetic,
    derivatives,
    dot,
    elementwise,
    generic,
    indexing,
    layout,
    reductions,
)

BY_NAME = (
    generic.RULES
    | derivatives.RULES
    | layout.RULES
    | indexing.RULES
    | arithmetic.RULES
    | elementwise.RULES
    | dot.RULES
    | reductions.RULES
)
PATTERNS = (dot.through_concatenation, elementwise.chain)
FALLBACK = derivatives.unknown
