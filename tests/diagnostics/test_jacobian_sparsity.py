"""`assert_exact_mask` and the random programs hold it against autodiff for each rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import forward_laplacian, jacobian_sparsity
from tests.oracle import normal

pytestmark = pytest.mark.core


def test_has_the_structure_and_the_shapes_of_the_jacobians():
    def f(p, x):
        return {"rows": jnp.sin(x["r"] @ p), "scalar": x["t"] ** 2, "sign": x["r"] > 0}, "aux"

    args, options = (normal(3, 4), {"r": normal(2, 3), "t": 1.0}), {"argnums": 1, "has_aux": True}
    masks = jacobian_sparsity(f, *args, **options)
    outputs, _ = forward_laplacian(f, **options)(*args)
    for name in ("rows", "scalar"):
        assert type(masks[name]) is np.ndarray and masks[name].dtype == bool
        np.testing.assert_array_equal(masks[name], outputs[name].jacobian.dense_array != 0)
    assert masks["sign"].shape == (7, 2, 3) and not masks["sign"].any()


def test_shrinks_after_an_element_that_depends_on_everything():
    def f(x):
        return jnp.sin(jnp.concatenate([x, x.sum(keepdims=True)]))[:4]

    np.testing.assert_array_equal(jacobian_sparsity(f, jnp.ones(4)), np.eye(4, dtype=bool))


def test_is_exact_where_any_threshold_would_give_up():
    def f(x):
        return jnp.stack([x[: i + 1].prod() for i in range(len(x))])

    np.testing.assert_array_equal(jacobian_sparsity(f, jnp.ones(6)), np.triu(np.ones((6, 6))))


@pytest.mark.parametrize("like", [np.zeros, np.ones, lambda n: jax.ShapeDtypeStruct((n,), float)])
def test_depends_on_no_value(like):
    mask = jacobian_sparsity(
        lambda x, c: jnp.where(c > 0, x, c * x[0]), like(2), like(2), argnums=0
    )
    assert mask.tolist() == [[True, True], [False, True]]


def test_a_run_time_index_covers_every_choice():
    mask = jacobian_sparsity(lambda x, i: x[i], jnp.ones((3, 2)), jnp.array(0), argnums=0)
    np.testing.assert_array_equal(mask, np.tile(np.eye(2, dtype=bool), (3, 1)))
