"""Closed forms for composite functions, which are recognised by what they compute."""

from sparselap.custom_hessian import det, slogdet, softmax, solve, user_rules

PATTERNS = (
    user_rules.match,
    slogdet.match,
    det.match,
    softmax.match_softmax,
    softmax.match_logsumexp,
)
BY_NAME = solve.RULES
