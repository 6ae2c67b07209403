import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import Triple, forward_laplacian
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.core
sine = forward_laplacian(jnp.sin)
XS = normal(5, 2, 3)


def test_flattens_to_three_plain_arrays():
    leaves, structure = jax.tree.flatten(sine(XS[0]))
    assert [leaf.shape for leaf in leaves] == [(2, 3), (6, 2, 3), (2, 3)]
    assert structure == jax.tree.structure(forward_laplacian(jnp.sum)(XS[0, 0]))


@pytest.mark.parametrize(
    ("axes", "shape"),
    [(0, (5, 6, 2, 3)), (1, (6, 5, 2, 3)), (-1, (6, 2, 3, 5)), (Triple(0, 1, 0), (6, 5, 2, 3))],
)
def test_vmap_with_any_out_axes(axes, shape):
    assert jax.vmap(sine, out_axes=axes)(XS).jacobian.dense_array.shape == shape


def test_passes_through_scan_and_cond():
    dense = forward_laplacian(lambda x: x * x.sum())
    _, out = jax.lax.scan(
        lambda c, x: (c, jax.lax.cond(c > 0, sine, dense, x)), 1, jax.numpy.array(XS)
    )
    assert_close(out.laplacian, -np.sin(XS))


def test_an_unread_jacobian_costs_nothing():
    compiled = jax.jit(lambda x: sine(x).laplacian).lower(jnp.ones(1000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


def test_prints_short():
    assert (
        repr(sine(XS[0]))
        == "Triple(x=float64[2,3], jacobian=float64[6,2,3], laplacian=float64[2,3])"
    )
    assert (
        repr(forward_laplacian(jnp.square)(3.0)) == "Triple(x=9, jacobian=float64[1], laplacian=2)"
    )


def test_unpacks_and_pickles():
    x, jacobian, laplacian = pickle.loads(pickle.dumps(forward_laplacian(jnp.square)(3.0)))
    assert (x, jacobian.dense_array[0], laplacian) == (9, 6, 2)
