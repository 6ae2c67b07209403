"""Which form `"auto"` chooses between narrow and dense, and that the numbers are right in each."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import models
from sparselap import sparsity
from tests.oracle import WHOLE, assert_agrees, jets, largest_array, normal

N = 24


def patches(x, size):
    return jnp.tanh(x[(np.arange(N)[:, None] + np.arange(size)) % N] @ normal(size, 4))


def spread(x, steps, channels=1):
    u = jnp.sin(x[:, None] * normal(channels))
    for _ in range(steps):
        u = jnp.sin(u + jnp.roll(u, 2, 0) + jnp.roll(u, 1, 0))
    return u


def pairs(x, size):
    return jnp.sin(patches(x, size)[:, None] - patches(x, size))


def logits(x, size):
    return patches(x, size) @ patches(x, size).T


# The function, and whether it ends dense.
FORMS = {
    "a wide term that stays in its slots": (partial(patches, size=20), False),
    "a narrow stencil": (partial(spread, steps=3), False),
    "a wide stencil on single numbers": (partial(spread, steps=6), True),
    "a wide stencil on rows of channels": (partial(spread, steps=6, channels=8), False),
    "single numbers ahead of a large array": (
        lambda x: jnp.sin(spread(x, 6) * normal(64)),
        False,
    ),
    "pairs, narrower together than D": (partial(pairs, size=10), False),
    "pairs, wider together than D": (partial(pairs, size=14), True),
    "logits of narrow terms": (partial(logits, size=8), False),
    "logits of wide terms": (partial(logits, size=9), True),
    "logits of one wide array with itself": (lambda x: (h := patches(x, 9)) @ h.T, True),
    "row-wise dots of wide terms": (lambda x: jax.vmap(jnp.dot)(*[patches(x, 14)] * 2), False),
}


def ends_dense(fn, threshold="auto", chunk_size=WHOLE):
    found = []
    jax.eval_shape(lambda x: found.extend(jets(fn, [x], threshold, chunk_size)), normal(N))
    return sparsity.is_dense(found[0].jacobian)


@pytest.mark.core
@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    fn, dense = FORMS[name]
    assert ends_dense(fn) == dense and not ends_dense(fn, threshold=1.0)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_numbers(name, chunk_size):
    assert_agrees(FORMS[name][0], normal(N), thresholds=["auto"], chunk_size=chunk_size)


def test_windows_still_save_memory_on_a_wide_term():
    fn, params, walkers = models.patch_mlp(60, 1, patch=50)
    largest = partial(largest_array, partial(fn, params), walkers[0])
    assert largest(chunk_size=6) <= largest() / 5
