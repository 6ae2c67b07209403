"""Closed forms for composite functions, which are recognised by what they compute."""

from sparselap.custom_hessian import determinants, softmax, solve, user_rules

PATTERNS = (
    user_rules.match,
    determinants.match_slogdet,
    determinants.match_det,
    softmax.match_softmax,
    softmax.match_logsumexp,
)
BY_NAME = solve.RULES
