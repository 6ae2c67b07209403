"""Message passing as graph libraries write it, and graphs to run it on."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.oracle import normal

EDGE_VALUES = {
    "copy": lambda u, v: u,
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": lambda u, v: u / (2 + v),
    "dot": lambda u, v: jnp.einsum("ef,ef->e", u, v)[:, None] * jnp.ones(u.shape[1]),
}


def _mean(values, receivers, n):
    counts = jax.ops.segment_sum(jnp.ones(len(values)), receivers, n)
    return jax.ops.segment_sum(values, receivers, n) / jnp.maximum(counts, 1)[:, None]


def _extreme(reduce):
    def reduced(values, receivers, n):
        # Without ties, at which rounding would decide the derivative.
        found = reduce(values + normal(*values.shape) / 10, receivers, n)
        return jnp.where(jnp.isfinite(found), found, 0)

    return reduced


def _attention(values, receivers, n):
    logits = values[:, :1] + normal(len(values), 1) / 10
    weights = jnp.exp(logits - jax.ops.segment_max(logits, receivers, n)[receivers])
    weights = weights / jax.ops.segment_sum(weights, receivers, n)[receivers]
    return jax.ops.segment_sum(weights * values, receivers, n)


REDUCTIONS = {
    "sum": jax.ops.segment_sum,
    "mean": _mean,
    "max": _extreme(jax.ops.segment_max),
    "min": _extreme(jax.ops.segment_min),
    "softmax": _attention,
}


def layer(x, senders, receivers, edge="multiply", reduction="sum", width=3):
    h = jnp.tanh(x @ normal(x.shape[1], width))
    messages = jnp.sin(EDGE_VALUES[edge](h[senders], h[receivers]))
    return jnp.tanh(
        REDUCTIONS[reduction](messages, receivers, len(x)) @ normal(width, width, seed=1)
    )


def ring_with_hubs(n, *hubs):
    """Each node hears the next, and `(node, degree)` hears that many more."""
    senders = [(np.arange(n) + 1) % n, *(np.arange(degree) % n for _, degree in hubs)]
    receivers = [np.arange(n), *(np.full(degree, node) for node, degree in hubs)]
    return np.concatenate(senders), np.concatenate(receivers)


def nearest(r, k):
    squared = ((r[:, None] - r[None]) ** 2).sum(-1) + 1e9 * jnp.eye(len(r))
    return jax.lax.top_k(-squared, k)[1]
