import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import batched_vmap, forward_laplacian
from tests.oracle import assert_close, equations, normal

pytestmark = pytest.mark.core


@pytest.mark.parametrize(("count", "most"), [(7, 1), (7, 3), (6, 3), (7, 7), (7, 100), (0, 2)])
def test_is_vmap_and_traces_once(count, most):
    calls = []

    def f(w, pair):
        calls.append(1)
        return {"y": forward_laplacian(lambda x: jnp.sin(w @ x))(pair[0]), "w": w}, pair[1] * w

    axes = {"in_axes": [None, (-1, 0)], "out_axes": ({"y": 1, "w": None}, -1)}
    args = normal(2, 3), (normal(3, count), np.arange(count))
    got = batched_vmap(f, most, **axes)(*args)
    assert len(calls) == 1
    jax.tree.map(assert_close, got, jax.vmap(f, **axes)(*args))


def test_out_axes_of_a_list():
    got = batched_vmap(lambda x: [x, x], np.uint8(2), out_axes=[1, 0])(normal(5, 3))
    jax.tree.map(assert_close, got, [normal(5, 3).T, normal(5, 3)])


def test_gradients_over_uneven_chunks():
    def gradients(mapper):
        return jax.grad(
            lambda w, x: mapper(lambda x: jnp.sqrt(w * x) + w * jnp.log(x))(x).sum(), (0, 1)
        )(2.0, jnp.arange(1.0, 8))

    jax.tree.map(assert_close, gradients(lambda f: batched_vmap(f, 3)), gradients(jax.vmap))


def test_each_example_calls_back_once():
    calls = []
    batched_vmap(lambda x: jax.debug.callback(calls.append, x), 3)(jnp.arange(7))
    jax.effects_barrier()
    assert sorted(map(int, calls)) == list(range(7))


def test_no_chunk_is_larger_than_asked():
    jaxpr = jax.make_jaxpr(batched_vmap(lambda x: jnp.outer(x, x).sum(), 4))(normal(11, 50))
    assert max(v.aval.size for eqn in equations(jaxpr) for v in eqn.outvars) == 4 * 50 * 50


def test_keys_are_mapped_and_keywords_are_not():
    keys = jax.random.split(jax.random.key(0), 5)
    got = batched_vmap(jax.random.normal, 2)(keys, shape=(3,))
    assert_close(got, jax.vmap(lambda key: jax.random.normal(key, (3,)))(keys))


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(5), {"a": np.ones(7)}), r"argument 0 has 5 .* argument 1\['a'\] has 7"),
        ({}, (np.ones(5), 1.0), "argument 1 has shape"),
        ({"in_axes": 0.0}, (np.ones(5), np.ones(5)), "no axis 0.0"),
        ({"in_axes": None}, (1.0, 1.0), "nothing is mapped"),
        ({"in_axes": (0,)}, (np.ones(5), np.ones(5)), "does not fit"),
        ({"max_batch_size": 0}, (), "max_batch_size=0"),
        ({"max_batch_size": 2.5}, (), "whole number"),
    ],
)
def test_errors(options, args, message):
    with pytest.raises(ValueError, match=rf"test_batching.py:\d+: .*{message}"):
        batched_vmap(lambda a, b: a, **{"max_batch_size": 2} | options)(*args)
