"""The manual's way to give a Pfaffian or a determinant routine the derivatives of `slogdet`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from tests.cases import pfaffian
from tests.oracle import assert_agrees, assert_close, normal, reference
from tests.snippets import run_examples


@pytest.fixture(scope="module")
def page():
    return run_examples("docs/how-to/custom-rules.md", "Pfaffians and determinants")


def skew(r, weight):
    orbitals = jnp.sin(r @ normal(3, 8)) + weight * jnp.cos(r @ normal(3, 8, seed=1))
    pairs = orbitals @ normal(8, 8) @ orbitals.T
    return pairs - pairs.T


@pytest.mark.parametrize("weight", [0.5, 0.5j])
def test_a_pfaffian_has_the_derivatives_of_its_routine(page, weight):
    def plain(r, weight=weight):
        return page["slog_pfaffian"](skew(r, weight))

    def borrowing(r, weight=weight):
        return page["as_a_power_of_det"](page["slog_pfaffian"], skew(r, weight), 1 / 2)

    def by_value(r):  # Some releases of JAX give the complex `sign` no derivative.
        value = pfaffian(skew(r, weight))
        return value / abs(value), jnp.log(abs(value))

    def energy(fn, size):
        sign, log = sparselap.laplacian(lambda r: fn(r, size * weight))(r)
        return sign.real + log

    r = normal(4, 3)
    assert_agrees(borrowing, r, expected=reference(by_value, r), thresholds=(0, "auto"))
    got, want = (jax.jit(jax.grad(energy, 1), static_argnums=0)(f, 1.0) for f in (borrowing, plain))
    assert_close(got, want)


def test_a_determinant_may_come_from_a_callback(page):
    def on_the_host(a):
        number = jax.ShapeDtypeStruct((), a.dtype)
        return jax.pure_callback(lambda a: tuple(np.linalg.slogdet(a)), (number, number), a)

    def borrowing(r):
        return page["as_a_power_of_det"](on_the_host, jnp.sin(r @ normal(3, 5)), 1)[1]

    r = normal(5, 3)
    expected = reference(lambda r: jnp.linalg.slogdet(jnp.sin(r @ normal(3, 5)))[1], r)
    assert_agrees(borrowing, r, expected=expected, thresholds=["auto"])


def test_it_costs_what_slogdet_does_and_nothing_in_sampling(page):
    def borrowing(r):
        return page["as_a_power_of_det"](lambda a: (a[0, 1], a[1, 0]), skew(r, 1.0), 1 / 2)

    def flops(fn):
        return jax.jit(sparselap.laplacian(fn)).lower(r).compile().cost_analysis()["flops"]

    r = normal(8, 3)
    assert flops(borrowing) < 1.01 * flops(lambda r: jnp.linalg.slogdet(skew(r, 1.0)))
    assert "getrf" not in jax.jit(borrowing).lower(r).compile().as_text()
