"""Masks and indices from float constants, which XLA may round otherwise than the tracing did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import compat, forward_laplacian
from tests.oracle import assert_exact_mask, normal, traced

X = np.ones(10, np.float32)


def masked(x):
    keep = jnp.arange(10) / 10 <= 0.9
    return jnp.where(keep, x, 0).sum() ** 2, keep.astype(x.dtype)


def indexed(x):
    index = jnp.floor(jnp.arange(10) / 10 * 10 - 1e-7 * jnp.arange(10) / 7).astype(int)
    return x[index].sum() ** 2, jnp.zeros(10).at[index].add(1)


def interpolated(x):
    """Continuous in the position, if the cell and the offset agree."""
    position = jnp.arange(10) / 10 * 10 / 3
    cell, offset = jnp.floor(position).astype(int), (jnp.arange(10) / 10 * 10 / 3) % 1
    weights = jnp.zeros(10).at[cell].add(1 - offset).at[cell + 1].add(offset)
    return (x[cell] * (1 - offset) + x[cell + 1] * offset).sum() ** 2, weights


AROUND = {
    "alone": lambda f: f,
    "in a checkpoint": jax.checkpoint,
    "in a branch": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: (x[0], x), x),
}


@pytest.mark.core
@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize(
    ("f", "around"), [(indexed, "alone"), (interpolated, "alone"), *((masked, a) for a in AROUND)]
)
def test_value_and_derivatives_use_the_same(f, around, chunk_size):
    """Each is (w · x)², and returns the `w` that it used."""
    transformed = forward_laplacian(AROUND[around](f), has_aux=True, chunk_size=chunk_size)
    with compat.x64(False):
        out, w = jax.device_get(jax.jit(transformed)(X))
    np.testing.assert_allclose(out.x, w.sum() ** 2, 1e-5)
    np.testing.assert_allclose(out.jacobian.dense_array, 2 * w.sum() * w, 1e-5, 1e-5)
    np.testing.assert_allclose(out.laplacian, 2 * w @ w, 1e-5)


def test_such_a_mask_still_narrows_the_jacobian():
    assert_exact_mask(lambda x: jnp.where(jnp.sin(jnp.arange(6.0)) > 0.5, x, x[::-1]), normal(6))


def test_exact_arithmetic_makes_no_constants():
    def f(x):
        return jnp.sin(x.var() * jnp.cos(jnp.arange(100.0)))

    assert all(np.size(constant) < 100 for constant in traced(f, normal(3)).consts)
