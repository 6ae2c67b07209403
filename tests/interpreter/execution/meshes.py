"""Meshes of the four CPU devices that the tests run with, and functions to shard."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh

import sparselap
from tests.oracle import normal

set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # The name in JAX 0.7.0.
batches_psum = pytest.mark.skipif(
    jax.__version_info__[:2] == (0, 8), reason="this JAX cannot `vmap` a `psum` with check_vma=True"
)


def mesh(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices("cpu")[: np.prod([*sizes.values()])]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def collectives(compiled):
    pattern = r"\b(all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return re.findall(pattern, compiled.as_text())


@sparselap.custom_laplacian
def cube(a):
    return a**3


@cube.deflaplacian
def _(a):
    x, j = a.x, a.jacobian.dense_array
    return sparselap.Triple(x**3, 3 * x**2 * j, 3 * x**2 * a.laplacian + 6 * x * (j**2).sum(0))


def attention(h):
    return jax.nn.softmax(h @ h.T) @ h


def with_everything(w, r):
    """Static indices, a scan, a branch and both kinds of custom rule."""
    h = jnp.tanh(r @ w)
    h = lax.cond(r.sum() > 0, attention, lambda h: jnp.sin(h[::-1]), h)
    h = lax.scan(lambda h, _: (jax.nn.softplus(h) - h.mean(), None), h, length=2)[0]
    return cube(h[jnp.triu_indices(3, 1)]).sum() + jnp.linalg.slogdet(h[:4] + jnp.eye(4))[1]


W, WALKERS = normal(3, 4), normal(20, 5, 3)
