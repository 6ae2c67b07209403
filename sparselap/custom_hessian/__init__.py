"""Closed forms for composite functions, which are recognised by what they compute."""

from sparselap.custom_hessian import slogdet, softmax

PATTERNS = (slogdet.match, softmax.match_softmax, softmax.match_logsumexp)
