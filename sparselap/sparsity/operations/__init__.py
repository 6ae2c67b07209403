"""These are the operations that a rule may apply to a Jacobian.

Each is written for a sum of terms. If a Jacobian has uneven rows too, an operation that leaves the
rows where they are applies to both parts, and any other calls a method of `UnevenRows`. The
simplest way to serve them in a new operation is to start with `as_terms(jacobian)`. A new operation
also gets a step in `tests/sparsity/test_sequences.py`, which tries it on every form of Jacobian.
"""
