"""Layers in the spellings that users write, on an input whose Jacobian is dense or row-local."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval

import sparselap
from sparselap import compat
from sparselap.kernels.regions import primitive
from tests.oracle import WHOLE, equations, normal, reference


def matrix(*shape, seed=0):
    return (normal(*shape, seed=seed) / shape[0] ** 0.5).astype(np.float32)


def point(*shape):
    return normal(*shape, seed=99).astype(np.float32)


def mixed(x, rows, features, seed=0):
    """Every element depends on every input."""
    return jnp.sin(x.ravel() @ matrix(x.size, rows * features, seed=seed)).reshape(rows, features)


def local(x, features, seed=0):
    """Row `i` depends on row `i` of the input."""
    return jnp.sin(x @ matrix(x.shape[1], features, seed=seed))


def dense(h, features, seed=1):
    return h @ matrix(h.shape[-1], features, seed=seed) + matrix(features, seed=seed)


def layer_norm(h):
    return (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 0.1)


def fast_layer_norm(h):
    """With Flax's variance, and a gain."""
    mean = h.mean(-1, keepdims=True)
    variance = jnp.maximum(0.0, (h * h).mean(-1, keepdims=True) - mean * mean)
    return (h - mean) * (jax.lax.rsqrt(variance + 0.1) * matrix(h.shape[-1]))


def rms_norm(h):
    return h * jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + 0.1)


def residual(h, f):
    return mixed(h[0], len(h), f, seed=5)


ROWS = {
    "tanh": lambda h, f: jnp.tanh(dense(h, f)),
    "gelu": lambda h, f: jax.nn.gelu(dense(h, f)),
    "gate": lambda h, f: jax.nn.silu(dense(h, f)) * dense(h, f, seed=2),
    "post-norm": lambda h, f: layer_norm(residual(h, f) + jnp.tanh(dense(h, f))),
    "fast norm": lambda h, f: fast_layer_norm(dense(h, f)),
    "rms norm": lambda h, f: rms_norm(dense(h, f) + residual(h, f)),
    "pre-norm": lambda h, f: jnp.tanh(dense(layer_norm(dense(h, 7)), f)),
    "transposed": lambda h, f: jnp.tanh(matrix(f, h.shape[1]) @ h.T),
    "heads": lambda h, f: jnp.tanh(jnp.einsum("nk,khe->hne", h, matrix(h.shape[1], 3, f))),
    "per row": lambda h, f: jnp.tanh(jnp.einsum("nk,nkf->nf", h, matrix(*h.shape, f))),
    "softmax": lambda h, f: jax.nn.softmax(dense(h, f)),
    "masked": lambda h, f: jnp.where(matrix(len(h), f) > 0, jnp.sin(dense(h, f)), 1.0),
    "stacked": lambda h, f: jnp.tanh(dense(jnp.concatenate([h, jnp.sin(h[:1])]), f)),
    "masked rows": lambda h, f: jnp.sin(dense(jnp.where(h[:, :1] > 0, h, 0), f)),
    "joined": lambda h, f: jnp.tanh(dense(jnp.concatenate([h, h[::-1] - h.mean(0)], 1), f)),
}


def _split(a, heads):
    return a.reshape(len(a), heads, -1)


def _attend(q, k, v, heads, edit=lambda logits: logits):
    q, k, v = (_split(a, heads) for a in (q, k, v))
    logits = edit(jnp.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5)
    return jnp.einsum("hij,jhd->ihd", jax.nn.softmax(logits), v)


def _pairs(q, k):
    return jnp.cos(q[:, :1] - k[:, 0])


def _open(q, k):
    return np.arange(len(q))[:, None] + 1 >= np.arange(len(k))


ATTENTION = {
    "plain": _attend,
    "one head": lambda q, k, v, _: jax.nn.softmax(q @ k.T) @ v,
    "by columns": lambda q, k, v, _: v.T @ jax.nn.softmax(0.5 * (k @ q.T), axis=0),
    "masked": lambda q, k, v, n: _attend(q, k, v, n, lambda s: jnp.where(_open(q, k), s, -jnp.inf)),
    "run-time mask": lambda q, k, v, n: _attend(
        q, k, v, n, lambda s: jnp.where(_pairs(q, k) < 0.5, -1e9, s)
    ),
    "constant bias": lambda q, k, v, n: _attend(q, k, v, n, lambda s: s + matrix(len(q), len(k))),
    "moving bias": lambda q, k, v, n: _attend(q, k, v, n, lambda s: 0.7 * (_pairs(q, k) - s)),
    "gain by head": lambda q, k, v, n: _attend(q, k, v, n, lambda s: s * matrix(n, 1, 1)),
    "where": lambda q, k, v, _: jax.nn.softmax(q @ k.T, where=_open(q, k)[0] | (k[:, 0] > 0)) @ v,
    "static where": lambda q, k, v, _: jax.nn.softmax(q @ k.T, where=_open(q, k)) @ v,
    "constant values": lambda q, k, v, n: _attend(q, k, matrix(*v.shape), n),
    "grouped": lambda q, k, v, n: jax.nn.dot_product_attention(
        _split(jnp.tile(q, 2), 2 * n), _split(k, n), _split(k * v[:, :1], n), is_causal=True
    ),
    "shared keys": lambda q, k, v, n: jnp.einsum(
        "hij,jd->hid",
        jax.nn.softmax(jnp.einsum("ihd,jd->hij", _split(q, n), _split(k, n)[:, 0])),
        v,
    ),
}

DETERMINANTS = {
    "slogdet": lambda a: jnp.linalg.slogdet(a)[1],
    "det": jnp.linalg.det,
    "transposed": lambda a: jnp.linalg.slogdet(a.mT)[1],
}


def matrices(x, count, n):
    """Well conditioned, with an envelope for each row."""
    orbitals = mixed(x, n, count * n) * jnp.cos(x.ravel()[np.arange(n) % x.size, None])
    return orbitals.reshape(n, count, n).transpose(1, 0, 2) / (2 * n**0.5) + jnp.eye(n)


def block(x):
    """One of each kernel."""
    h = mixed(x, 4, 6)
    h = _attend(dense(h, 6), dense(h, 6, seed=2), h, 2).reshape(4, 6)
    return jnp.linalg.slogdet(jnp.tanh(dense(h, 4)) + 2 * jnp.eye(4))[1]


def exact(fn, x):
    with compat.x64(True):
        return reference(fn, np.float64(x))[0]


def fused(fn, **options):
    return sparselap.forward_laplacian(fn, **{"chunk_size": WHOLE, "kernels": True} | options)


def assert_near(got, want, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.shape == b.shape and np.isfinite(b).all()
        np.testing.assert_allclose(a, b, 0, tolerance * max(np.abs(b).max(), 1e-2))


def kernels_in(fn, *args):
    """The kernel of each region in the program, without the dead code that `jit` drops."""
    whole, _ = compat.opened(jax.make_jaxpr(fn)(*args))
    jaxpr, _ = partial_eval.dce_jaxpr(whole, [True] * len(whole.outvars))
    return [e.params["kernel"] for e in equations(jaxpr) if e.primitive.name == primitive.NAME]


def sources(fn, *args, **options):
    return list(dict.fromkeys(kernel.source for kernel in kernels_in(fused(fn, **options), *args)))


def waves(x, n, axis=0):
    """Complex orbitals of a real network, with an envelope and a phase that each follow one row of
    `x`. They lie along this axis of the matrices."""
    real, imaginary = (mixed(x, n, 2 * n, seed).reshape(n, 2, n) / (2 * n**0.5) for seed in (0, 1))
    own = (1 + 0.2 * local(x, n)) * jnp.exp(0.3j * local(x, n, seed=1))
    a = ((real + 1j * imaginary).transpose(1, 0, 2) + jnp.eye(n)) * own
    return a.mT if axis else a


def log_det(a):
    sign, size = jnp.linalg.slogdet(a)
    return size + jnp.log(sign)


def cases(names, *quick):
    """Parameters of which only these few are in the quick run."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (x not in quick)) for x in names]
