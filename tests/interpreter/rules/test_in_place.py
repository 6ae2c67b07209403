"""Updates that overlap their source, which XLA can miscompile on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import laplacian
from sparselap.interpreter.fences import fenced
from tests.oracle import assert_agrees, assert_close, equations, normal, reference, traced

BACKWARDS, FIRST = np.arange(10)[::-1], np.arange(40).reshape(10, 2, 2)
# Each gives the ten rows that are written from row 6 on, and a way to write them.
UPDATES = {
    "gathered": (lambda a: a[BACKWARDS], lambda a, b, i: lax.dynamic_update_slice(a, b, (i, 0, 0))),
    "sliced": (lambda a: a[:10], lambda a, b, _: lax.dynamic_update_slice(a, b, (6, 0, 0))),
    "scattered": (lambda a: a.ravel()[FIRST], lambda a, b, _: a.at[6:].set(b)),
}


@pytest.mark.core
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_does_not_read_what_it_has_written(name):
    read, write = UPDATES[name]

    def fn(x, write=write):
        zero = 1 * jnp.isnan(x).any()
        a = jnp.tanh(x @ normal(2, 2))[np.arange(32).reshape(16, 2) % 5 + zero]
        return write(a, read(a), 6 + zero)

    x = normal(16, 2)
    expected = reference(lambda x: fn(x, lambda a, b, _: jnp.concatenate([a[:6], b])), x)
    assert_agrees(fn, x, expected=expected, thresholds=[0, "auto"])


def test_a_loop_that_fills_rows_copies_nothing():
    def fn(x):
        return lax.fori_loop(1, 6, lambda i, a: a.at[i].set(jnp.sin(a[i - 1] * x)), jnp.outer(x, x))

    assert_agrees(fn, normal(6), thresholds=["auto"])
    assert "cpu_copy" not in {eqn.primitive.name for eqn in equations(traced(fn, normal(6)))}


def test_a_complex_update_nests_and_has_a_gradient():
    def fn(x):  # e^(i x₁) + e^(i x₀), which the Laplacian turns into its negative.
        a = jnp.exp(1j * x)
        return a.at[1:].add(a[:-1])[1].real

    x = normal(2)
    assert_close(jax.jit(jax.grad(laplacian(laplacian(fn))))(x), -np.sin(x))


@pytest.mark.core
def test_nor_does_one_at_a_run_time_index_in_a_loop():
    def fn(x, write):
        def step(_, c):
            zero = 1 * jnp.isnan(c).any()
            a = jnp.tanh(c @ normal(2, 2))[np.arange(32).reshape(16, 2) % 5 + zero]
            return jnp.sin(write(a, 6 + zero)).sum(-1) + x

        return lax.fori_loop(0, 2, step, x).sum()

    def in_place(x):
        return fn(x, lambda a, i: lax.dynamic_update_slice(a, a[:10], (i, 0, 0)))

    x = normal(16, 2)
    expected = reference(lambda x: fn(x, lambda a, _: jnp.concatenate([a[:6], a[:10]])), x)
    assert_agrees(in_place, x, expected=expected, thresholds=["auto"])


def test_a_fence_takes_booleans_such_as_an_activity_mask():
    mask = np.array([True, False])
    np.testing.assert_array_equal(jax.jit(fenced)(mask), mask)
