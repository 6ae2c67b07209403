"""The calls that FermiNet makes on the module `folx`, on a network with real K-FAC tags."""

from functools import partial

import jax
import jax.numpy as jnp
import kfac_jax
import numpy as np
import pytest

import sparselap as folx
from tests.oracle import assert_close, assert_exact_mask, largest_array, normal, reference
from tests.snippets import run_examples

N = 4
PARAMS = {"w": normal(3, 8), "b": normal(8), "out": normal(8, 2 * N), "decay": normal(N) ** 2}


def dense(h, w, b=None):
    return kfac_jax.register_dense(h @ w if b is None else h @ w + b, h, w, b)


def rows(p, r):
    distance = jnp.linalg.norm(r, axis=-1, keepdims=True)
    exponent = kfac_jax.register_scale_and_shift(distance * p["decay"], distance, p["decay"])
    return jnp.tanh(dense(r, p["w"], p["b"])), jnp.exp(-exponent)


def network(p, x, complex_output=False):
    h, envelope = rows(p, x.reshape(-1, 3))
    real, imaginary = jnp.split(dense(jnp.sin(h + h.mean(0)), p["out"]), 2, -1)
    sign, log = jnp.linalg.slogdet((real + 1j * imaginary if complex_output else real) * envelope)
    return jnp.angle(sign) if complex_output else sign, log


@pytest.mark.parametrize("complex_output", [False, True])
def test_ground_state_call(complex_output):
    f, x = partial(network, complex_output=complex_output), normal(3 * N)
    first, log = jax.jit(
        lambda p, x: folx.forward_laplacian(partial(f, p), sparsity_threshold=6)(x)
    )(PARAMS, x)
    assert "layer_tag" in str(jax.make_jaxpr(f)(PARAMS, x))
    assert isinstance(first, folx.Triple if complex_output else jax.Array)
    for got, want in zip((first, log), reference(partial(f, PARAMS), x), strict=True):
        for a, b in zip(jax.tree.leaves(got), want, strict=False):
            assert_close(a, b)


def test_excited_states_call():
    def states(x):
        return jax.vmap(network, (None, 0))(PARAMS, jnp.stack([x, 2 * x]))

    xs = normal(3, 3 * N)
    sign, log = folx.batched_vmap(folx.forward_laplacian(states, sparsity_threshold=6), 1)(xs)
    assert set(np.abs(sign).ravel()) == {1}
    for i, x in enumerate(xs):
        for got, want in zip(jax.tree.leaves(log), reference(states, x)[1], strict=True):
            assert_close(got[i], want)


def test_tags_keep_sparsity():
    assert_exact_mask(partial(rows, PARAMS), normal(5, 3))
    assert largest_array(partial(rows, PARAMS), normal(200, 3), threshold=6) <= 3 * 200 * 8


def test_the_docs_example():
    scope = run_examples("docs/how-to/other-packages.md", "FermiNet")
    assert np.isfinite(scope["kinetic"])
