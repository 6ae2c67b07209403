"""In float32 the error stays within 10 times that of float32 autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import sparselap
from benchmarks import models
from tests.effort import sparsest
from tests.oracle import normal

W = normal(3, 6).astype(np.float32)


def unit_vectors(x):
    d = x[:, None] - x[None]
    return jnp.tanh((d / jnp.sqrt((d**2).sum(-1, keepdims=True) + 1e-8)).sum(1) @ W).sum()


def spelled_softmax(a):
    e = jnp.exp(a - a.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attention(softmax, sharpness, mix=False):
    def f(x):
        h = jnp.tanh((x + mix * x.mean(0)) @ W)
        return jnp.sin(softmax(sharpness * h @ h[::-1].T) @ x).sum()

    return f


def nearly_singular(x, mix=False):
    h = jnp.sin((x + mix * x.mean(0) ** 2) @ W + 1)
    return jnp.concatenate([h[:-1], h[:1] + 1e-3 * h[-1:]])


def with_one_small_singular_value(x):
    """Nearly singular at the point itself, and not so for nearby inputs."""
    h = jnp.sin((x + x.mean(0) ** 2) @ W + 1)
    fixed = jax.lax.stop_gradient(h)
    return h - fixed + jnp.concatenate([fixed[:-1], fixed[:1] + 1e-4 * fixed[-1:]])


def backflow(r):
    h = jnp.tanh(r @ W[:, :3] / 2)
    return r + 0.3 * nn.softmax(h @ h.T) @ h


def jastrow(offsets, coordinates=backflow):
    def f(r):
        d = offsets(coordinates(r))
        return (-0.5 / (1 + jnp.sqrt(jnp.einsum("ijk,ijk->ij", d, d) + 1e-12))).sum()

    return f


FUNCTIONS = {
    "pairs after a backflow": jastrow(lambda x: x[:, None] - x),
    "pairs as a sum, some rows only": jastrow(lambda x: x[1:4, None] + (-x)),
    "one point minus all": jastrow(lambda x: x[:1, None] - x, lambda r: r * jnp.cos(r).sum()),
    "pairs by gathers": lambda r: jastrow(lambda x: x[np.array([[0], [3]])] - x[np.arange(6)])(r),
    "pairs in a periodic box": jastrow(lambda x: jnp.sin(x[:, None] - x)),
    "pairs of phases": jastrow(lambda x: jnp.exp(x)[:, None] * jnp.exp(-x) - 1),
    "pairs after a scaling by all": jastrow(
        lambda x: x[:, None] - x, lambda r: r * jnp.cos(r).sum()
    ),
    "unit vectors after a backflow": lambda r: unit_vectors(backflow(r)),
    "unit vectors with an epsilon": unit_vectors,
    "saturated softmax": attention(nn.softmax, 30),
    "saturated dense softmax": attention(nn.softmax, 30, mix=True),
    "saturated spelled softmax": attention(spelled_softmax, 30),
    "logsumexp at large logits": lambda x: nn.logsumexp(100 * jnp.tanh(x @ W), axis=0).sum(),
    "tiny denominator": lambda x: (1e-12 * jnp.sin(x) / (1e-12 * (x**2).sum(0))).sum(),
    "tiny value, huge scale": lambda x: jnp.sin((1e-25 * x.sum(0)) * (1e25 * x)).sum(),
    "layer norm with an offset": lambda x: jnp.sin(models.layer_norm((x @ W).T + 100)).sum(),
    "singular slogdet": lambda x: jnp.linalg.slogdet(nearly_singular(x))[1],
    "singular dense slogdet": lambda x: jnp.linalg.slogdet(nearly_singular(x, True))[1],
    "singular det": lambda x: jnp.linalg.det(with_one_small_singular_value(x)),
    "singular inv": lambda x: jnp.linalg.inv(nearly_singular(x, True)).sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_near_that_of_autodiff(name):
    f, xs = FUNCTIONS[name], normal(32, 6, 3).astype(np.float32)
    plain = jax.jit(jax.vmap(lambda x: jnp.trace(jax.hessian(f)(x).reshape(18, 18))))
    exact = plain(xs.astype(float))

    def error(got):
        assert got.dtype == jnp.float32
        return np.quantile(np.abs(got / exact - 1), [0.5, 0.9])

    allowed = 10 * np.maximum(error(plain(xs)), np.finfo(np.float32).eps)
    for threshold in sparsest([0, "auto"]):
        assert (error(jax.jit(jax.vmap(sparselap.laplacian(f, threshold)))(xs)) <= allowed).all()
