"""The modulus of a complex number, at a zero and near one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import laplacian
from tests.oracle import assert_agrees, assert_close, assert_exact_mask, normal, reference

AT_ZERO = np.array([0.3, 0.3])
SQUARES = {
    "power": lambda z: abs(z) ** 2,
    "float power": lambda z: abs(z) ** 2.0,
    "square": lambda z: jnp.square(abs(z)),
    "product": lambda z: abs(z) * abs(z),
    "scaled and moved": lambda z: ((4 * abs(z)).reshape(1) / 2)[0] ** 2 / 4,
    "under jit": lambda z: jax.jit(abs)(z) ** 2,
}


def structure_factor(r):
    return jnp.exp(1j * r) @ np.array([1.0, -1.0])


@pytest.mark.core
@pytest.mark.parametrize("name", SQUARES)
def test_the_square_at_a_zero(name):
    """It is 2 - 2 cos(r₀ - r₁)."""
    assert_close(laplacian(lambda r: SQUARES[name](structure_factor(r)))(AT_ZERO), 4.0)
    expected = reference(lambda r: jnp.sin(jnp.exp(2 * jnp.cos(r[0] - r[1]) - 2)), AT_ZERO)
    assert_agrees(
        lambda r: jnp.sin(jnp.exp(-SQUARES[name](structure_factor(r)))), AT_ZERO, expected=expected
    )


def test_the_square_has_a_gradient_at_a_zero():
    def energy(w):
        return laplacian(lambda r: abs(structure_factor(w * r)) ** 2)(AT_ZERO)

    assert_close(jax.grad(energy)(1.5), 12.0)


@pytest.mark.parametrize("exponent", [2.5, 3, 4])
def test_higher_powers(exponent):
    def f(r):
        return abs(structure_factor(r)) ** exponent

    assert jax.jit(laplacian(f))(AT_ZERO) == 0
    assert_agrees(f, normal(2))


@pytest.mark.parametrize(
    "f",
    [
        lambda r: abs(structure_factor(r)),
        lambda r: abs(structure_factor(r)) ** 1.5,
        lambda r: abs(r[0] - r[1] + 0j),
        lambda r: abs(1j * jnp.cbrt((r[0] - r[1]) ** 2)) ** 3,
        lambda r: abs(1j * (r[0] - r[1]) ** 2),
    ],
)
def test_a_kink_gives_no_number(f):
    assert np.isnan(jax.jit(laplacian(f))(AT_ZERO))


def test_a_zero_that_stays_zero_is_clean():
    def pairs(r, where):
        z = jnp.exp(1j * r) * r
        return abs((z[:, None] - z)[where]).sum()

    r, off = normal(3), ~np.eye(3, dtype=bool)
    with jax.debug_nans(True):
        got = laplacian(lambda r: pairs(r, ...))(r)
    assert_close(got, reference(lambda r: pairs(r, off), r)[0][2])


def test_the_mask_is_kept():
    assert_exact_mask(lambda x: abs(jnp.sin(x @ (normal(3, 2) + 1j))), normal(4, 3))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_logarithm_of_a_tiny_or_huge_modulus(scale):
    def f(r):
        return jnp.log(abs(scale * (jnp.exp(1j * r).sum() + r @ r)))

    assert_close(jax.jit(laplacian(f))(np.float32(normal(3))), reference(f, normal(3))[0][2], 1e-4)
