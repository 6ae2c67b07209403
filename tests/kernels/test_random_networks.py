"""Regions in networks that nobody designed: any step may read any two earlier results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels import blocks
from tests.kernels.blocks import assert_near, fused, matrix, point


def dot(a, seed=0):
    return a @ matrix(a.shape[1], a.shape[1], seed=seed)


def halves(a):
    return a.reshape(len(a), 2, -1)


STEPS = {
    "dot": lambda a, b: dot(a),
    "layer": lambda a, b: jnp.tanh(dot(a, 1)),
    "residual": lambda a, b: b + jnp.sin(dot(a, 2)),
    "gate": lambda a, b: dot(a, 3) * dot(b, 4),
    "across rows": lambda a, b: jnp.tanh(dot(a.T).T),
    "difference": lambda a, b: a - 0.5 * b,
    "quotient": lambda a, b: a / (2 + b * b),
    "layer norm": lambda a, b: blocks.layer_norm(a),
    "group norm": lambda a, b: blocks.rms_norm(halves(a)).reshape(a.shape),
    "row sums": lambda a, b: jnp.sin((a * b).sum(1, keepdims=True)) + 0 * a,
    "projection": lambda a, b: b * (a @ matrix(a.shape[1]))[:, None],
    "column means": lambda a, b: a * b.mean(0),
    "shuffle": lambda a, b: halves(a).swapaxes(1, 2).reshape(a.shape),
    "reinterpret": lambda a, b: a.T.reshape(a.shape),
    "join rows": lambda a, b: jnp.concatenate([b[1:], a[:1]]),
    "join features": lambda a, b: jnp.concatenate([b[:, 1::2], a[:, ::2]], 1),
    "static mask": lambda a, b: jnp.where(matrix(*a.shape) > 0, a, b),
    "row mask": lambda a, b: jnp.where(np.arange(len(a))[:, None] % 2 == 0, a, 1.0),
    "run-time mask": lambda a, b: jnp.where(b > 0.123, a, b),
    "softmax": lambda a, b: jax.nn.softmax(dot(a)) * b,
    "attention": lambda a, b: blocks.ATTENTION["masked"](a, b, a, 2).reshape(a.shape),
    "biased": lambda a, b: blocks.ATTENTION["moving bias"](a, a, b, 2).reshape(a.shape),
}
steps = st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 2), st.integers(1, 5))


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 10, 6))
@given(
    st.lists(steps, min_size=3, max_size=7),
    st.sampled_from([(2, 2, 2), (4, 1, 4), (2, 3, 6), (3, 3, 18), (6, 3, 4)]),
    st.sampled_from([0, "auto"]),
    st.sampled_from([100, 100, 3]),
    st.integers(0, 7),
)
def test_random_networks(forced, program, sizes, threshold, chunk_size, tiling):
    rows, inputs, features = sizes

    def fn(x):
        made = [blocks.local(x, features), blocks.mixed(x, rows, features)]
        for name, *back in program:
            made.append(STEPS[name](*(made[-min(i, len(made))] for i in back)))
        return jnp.tanh(dot(made[-1] + made[1])) + made[-2]

    forced.tiling, forced.names = tiling, []
    x = point(rows, inputs)
    got = jax.jit(fused(fn, sparsity_threshold=threshold, chunk_size=chunk_size))(x)
    assert_near(got, blocks.exact(fn, x))
    assert forced.names
