"""This package holds closed forms for softmax, determinants and solves, and users' own rules.

A name alone never selects a closed form: the body and the derivative rule both have to match. A
function that is missed still comes out right, since its rule is then walked as any other.
"""

from sparselap.custom_hessian import determinants, softmax, solve, user_rules

MATCHERS = (
    user_rules.match,
    determinants.match_slogdet,
    determinants.match_det,
    softmax.match_softmax,
    softmax.match_logsumexp,
)
BY_NAME = solve.RULES
