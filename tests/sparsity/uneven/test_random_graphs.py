"""Property tests: graphs, and any program after a run-time gather or a hub."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.interpreter.programs import STEPS, run
from tests.oracle import WHOLE, assert_agrees, normal, reference
from tests.sparsity.uneven.layers import EDGE_VALUES, REDUCTIONS, layer, ring_with_hubs

thresholds = st.sampled_from(["auto", "auto", 1.0, 0, 2, 6, 0.3])
chunk_sizes = st.sampled_from([WHOLE, WHOLE, 7])
fewer = settings(max_examples=settings().max_examples // 3)
examples = itertools.count(1)


def agrees(fn, x, indices, threshold, chunk_size):
    """`indices` reach `fn` as traced arrays."""
    if next(examples) % 50 == 0:
        jax.clear_caches()  # The long profile would run out of memory for compiled programs.

    def closed(x):
        return fn(x, *(i + jnp.isnan(x).any() for i in indices))

    try:
        expected = reference(closed, x)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # JAX refuses some empty arrays.
        expected = None
    assume(expected and all(np.isfinite(a).all() for a in jax.tree.leaves(expected)))
    assert_agrees(closed, x, expected=expected, thresholds=[threshold], chunk_size=chunk_size)


@fewer
@given(
    st.integers(0, 9999),
    st.lists(
        st.tuples(*map(st.sampled_from, map(list, (EDGE_VALUES, REDUCTIONS)))),
        min_size=1,
        max_size=2,
    ),
    st.booleans(),
    thresholds,
    chunk_sizes,
)
def test_message_passing(seed, layers, traced, threshold, chunk_size):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 5, 20, 20, 40]))
    edges = rng.integers(n, size=(2, rng.choice([0, n, n, 2 * n])))
    for degree in rng.choice([12, 30], rng.integers(3)):
        edges = np.concatenate(
            [edges, [rng.integers(n, size=degree), [rng.integers(n)] * degree]], 1
        )

    def fn(x, *given):
        for names in layers:
            x = layer(x, *(given or edges), *names)
        return x, jnp.sin(x.sum(0))

    agrees(fn, normal(n, 2), edges if traced else (), threshold, chunk_size)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(STEPS)),
            st.sampled_from([0, 0, 1]),
            st.integers(0, 3),
            st.integers(0, 9999),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["neighbours", "rounds", "hubs"]),
    thresholds,
    chunk_sizes,
)
def test_any_program_that_follows(program, start, threshold, chunk_size):
    n, rng = 16, np.random.default_rng(program[0][3])
    near = rng.integers(-1, 5, (n, 2))  # Many repeats and self-edges.

    def fn(x, near):
        h = jnp.tanh(x @ normal(2, 2))
        if start == "hubs":
            graphs = ring_with_hubs(n, (3, 12)), ring_with_hubs(n, (3, 20), (8, 20))
            return run(program, *(jax.ops.segment_sum(h[s] / 4, r, n) for s, r in graphs))
        edges = jnp.sin(h[near] - h[:, None] / 2)
        return run(program, edges, edges.sum(1)[near[:, 0]] if start == "rounds" else h[near])

    agrees(fn, normal(n, 2), [near], threshold, chunk_size)
