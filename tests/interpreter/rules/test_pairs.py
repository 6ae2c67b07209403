"""Where an element is subtracted from itself, the derivatives are exactly zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from tests.oracle import assert_agrees, assert_close, normal, reference

X, ROWS = normal(4, 2), np.array([1, 1, 3, 0])
PAIRS = {
    "all pairs": lambda h: h[:, None] - h,
    "as a sum": lambda h: -h[1:, None] + h[::-1],
    "one minus all": lambda h: h[2] - h,
    "static rows": lambda h: h[ROWS] - h,
    "run-time rows": lambda h: h[jnp.argsort(h[:, 0])][:, None] - h[ROWS],
}


def mixed(x):
    return jnp.sin(x) * jnp.cos(x.sum()) + x**3


@pytest.mark.parametrize("name", PAIRS)
def test_equal_elements_leave_nothing(name):
    def f(x):
        return PAIRS[name](mixed(x))

    assert_agrees(f, X)
    out = jax.jit(sparselap.forward_laplacian(f))(X.astype(np.float32))
    same = f(X) == 0
    assert same.any() and not (out.laplacian[same].any() or out.dense_jacobian[:, same].any())


@pytest.mark.parametrize(
    "f",
    [
        lambda h: h[:, None] + h,
        lambda h: h[:, None] - (-h),
        lambda h: h.at[np.array([9, 0, 9, 9])].get(mode="fill", fill_value=1) - h[:1, 1:],
    ],
)
def test_sums_and_filled_elements_keep_their_derivatives(f):
    assert_agrees(lambda x: f(mixed(x)), X)


@pytest.mark.parametrize("eager", [False, True])
def test_a_clean_program_stays_clean_under_debug_nans(eager):
    def f(x):
        h = mixed(x)
        a, b = (h.at[np.array(i)].get(mode="fill", fill_value=0) for i in ([0, 1, 4], [1, 4, 4]))
        return jnp.cos(a - b).sum() + jnp.cos(h[:, None] - h).sum()

    with jax.debug_nans(True), jax.disable_jit(eager):
        assert_close(sparselap.laplacian(f)(X), reference(f, X)[0][2])
