from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from sparselap.custom_hessian import softmax
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Value
from tests.cases import with_jvp
from tests.oracle import assert_agrees, largest_array, normal

X, N = normal(5, 3), 90
Q, K, V = (normal(3, 6, seed=seed) for seed in range(3))


def spelled(a, detach=lambda m: m):
    e = jnp.exp(a - detach(a.max(-1, keepdims=True)))
    return e / e.sum(-1, keepdims=True)


SPELLINGS = {
    "jax.nn": nn.softmax,
    "spelled": spelled,
    "spelled, detached": partial(spelled, detach=lax.stop_gradient),
    "exp twice": lambda a: jnp.exp(a) / jnp.exp(a).sum(1)[:, None],
    "reciprocal": lambda a: jnp.exp(a) * (1 / jnp.exp(a).sum(1, keepdims=True)),
    "logsumexp": lambda a: jnp.exp(a - nn.logsumexp(a, 1, keepdims=True)),
    "log_softmax": lambda a: jnp.exp(nn.log_softmax(a)),
    "columns": lambda a: nn.softmax(a.T, 0).T,
    "vmap": jax.vmap(nn.softmax),
    "vmap over columns": lambda a: jax.vmap(nn.softmax, 1)(a.T),
    "causal": lambda a: nn.softmax(jnp.where(jnp.tri(len(a)) > 0, a, -jnp.inf)),
    "where": lambda a: nn.softmax(a, where=a >= a.mean(1, keepdims=True)),
    "dropout": lambda a: jnp.where(
        jax.random.bernoulli(jax.random.key(0), 0.9, a.shape), nn.softmax(a), 0
    ),
}


def attention(normalise, x):
    q, k, v = (jnp.tanh(x @ w) for w in (Q, K, V))
    return jnp.tanh(normalise(q @ k.T / 2) @ v).sum()


@pytest.mark.parametrize("name", SPELLINGS)
def test_two_step_saving(name):
    f = partial(attention, SPELLINGS[name])
    assert_agrees(f, X, thresholds=(0, "auto"))
    for threshold in (6, "auto"):
        assert largest_array(f, normal(N, 3), threshold=threshold) < 3 * N * N * N / 8


@pytest.mark.core
def test_two_step_saving_in_dot_product_attention():
    def f(x):
        q, k, v = (jnp.tanh(x @ w).reshape(-1, 2, 3).astype(jnp.float32) for w in (Q, K, V))
        return nn.dot_product_attention(q, k, v).sum()

    assert largest_array(f, normal(N, 3)) < 3 * N * N * N / 8


def matches(pattern, f, x=X):
    jaxpr = jax.make_jaxpr(f)(x)
    return any(map(pattern, flatten(jaxpr, [Value(jaxpr.in_avals[0], tracked=True)]).nodes))


@pytest.mark.core
@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
def test_closed_forms_are_found(axis):
    for wrap, x in ((lambda f: f, X), (jax.vmap, normal(2, 5, 3))):
        assert matches(softmax.match_softmax, wrap(partial(nn.softmax, axis=axis)), x)
        assert matches(softmax.match_logsumexp, wrap(partial(nn.logsumexp, axis=axis)), x)
    assert_agrees(
        lambda x: (nn.softmax(x * x[0], axis), nn.logsumexp(x**2, axis, keepdims=True)), X
    )


@pytest.mark.core
def test_a_softmax_is_found_under_a_vmap_of_an_inner_axis():
    f, x = jax.vmap(nn.softmax, 1), normal(3, 3, 3)
    assert matches(softmax.match_softmax, f, x)
    assert_agrees(lambda x: f(jnp.sin(x) * x[0]), x)


@jax.custom_jvp
def softmax_plus_one(a):
    return jnp.exp(a) / (1 + jnp.exp(a).sum(1, keepdims=True))


softmax_plus_one.defjvp(
    lambda a, t: (p := softmax_plus_one(*a), p * (t[0] - (p * t[0]).sum(1, keepdims=True)))
)

LOOKALIKES = {
    "the same rule, another body": softmax_plus_one,
    "straight-through": with_jvp(lambda a: nn.softmax(a), lambda a, t: t),
    "rule over the other axis": with_jvp(
        lambda a: nn.softmax(a), lambda a, t: (p := nn.softmax(a, 0)) * (t - (p * t).sum(0))
    ),
    "detached weights": with_jvp(
        lambda a: nn.softmax(a),
        lambda a, t: (p := lax.stop_gradient(nn.softmax(a))) * (t - (p * t).sum(1, keepdims=True)),
    ),
    "sum broadcast the other way": lambda a: (e := jnp.exp(a)) / e.sum(1),
    "detached sum": lambda a: (e := jnp.exp(a)) / lax.stop_gradient(e.sum(1, keepdims=True)),
    "shift along the axis": lambda a: (e := jnp.exp(a - a.max(0))) / e.sum(1, keepdims=True),
    "log of a broadcast sum": lambda a: jnp.log(jnp.broadcast_to(jnp.exp(a).sum(1), a.shape)),
    "logsumexp with a scaled rule": with_jvp(
        partial(nn.logsumexp, axis=1), lambda a, t: (nn.softmax(2 * a) * t).sum(1)
    ),
    "complex": lambda a: (e := jnp.exp(1j * a + a)) / e.sum(1, keepdims=True),
}


@pytest.mark.core
@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_own_derivatives(name):
    assert_agrees(lambda x: LOOKALIKES[name](x @ jnp.sin(x).T), X, thresholds=["auto"])


def test_large_logits():
    shift = 1e4 * np.sign(normal(5, 5))
    assert_agrees(lambda x: (nn.softmax(x @ x.T + shift) @ x, nn.logsumexp(x @ x.T + shift, 1)), X)
