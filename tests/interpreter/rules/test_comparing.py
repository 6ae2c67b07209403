"""A maximum finds its winner although XLA may round two copies of an operand differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import laplacian
from tests.oracle import assert_close, normal, primitives, reference

X = normal(64).astype(np.float32)
GAIN, BIAS = normal(2, 4).astype(np.float32)
GROUPS = np.arange(64) // 2
EXTREMES = {
    "max pool": lambda h: lax.reduce_window(h, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID"),
    "padded min pool": lambda h: lax.reduce_window(h, jnp.inf, lax.min, (3, 1), (2, 1), "SAME"),
    "max": lambda h: h.max(1),
    "min of pairs": lambda h: h.reshape(32, 2, 4).min(1),
    "maximum": lambda h: jnp.maximum(h, h[::-1]),
    "minimum with a constant": lambda h: jnp.minimum(h, 0.5),
    "segment max": lambda h: jax.ops.segment_max(h, GROUPS, 32),
    "cummax": lax.cummax,
}


@pytest.mark.core
@pytest.mark.parametrize("name", EXTREMES)
def test_the_extreme_of_an_affine_layer(name):
    def f(x):
        return jnp.sin(EXTREMES[name](x[:, None] * GAIN + BIAS)).sum()

    assert_close(jax.jit(laplacian(f))(X), reference(f, X.astype(float))[0][2], 1e-4)


def test_a_maximum_with_a_constant_stores_nothing():
    assert "settled" not in primitives(lambda x: jnp.maximum(jnp.sin(x), 0), X)
