"""More steps for random programs. Those of `programs.py` keep their operands moderate and apart.
These take them as they come, so they meet float32's limits, exact zeros and singular matrices."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from sparselap import custom_laplacian, forward_laplacian
from sparselap.interpreter.fences import settled
from tests.interpreter.programs import full, jitter, pick, with_axis


def powers(rng, a, b):
    """Logarithms, roots and powers, whose derivatives are as far out of range as the operand."""
    b = full(b, a.shape)
    u = pick(rng, jnp.abs(a), jnp.abs(a) + jnp.abs(b), a * a + b * b, jnp.abs(a).sum())
    return pick(
        rng,
        jnp.log,
        jnp.log1p,
        jnp.sqrt,
        jnp.cbrt,
        lax.rsqrt,
        jnp.arcsinh,
        jnp.arctan,
        lambda u: 1 / u,
        lambda u: u**-2,
        lambda u: u**0.3,
        lambda u: u**3,
        lambda u: u * jnp.log(u),
        lambda u: u / (1 + u),
        lambda u: jnp.exp(-u),
        lambda u: jnp.log(u[..., None] * np.array([1.0, 3.0])),
    )(u)


def ratios(rng, a, b):
    """Products and quotients, in which two sizes may cancel."""
    a, axis = with_axis(rng, a, nonempty=True)
    b = full(b, a.shape)
    return pick(
        rng,
        lambda: a * b,
        lambda: a / b,
        lambda: a / jnp.abs(b).sum(axis, keepdims=True),
        lambda: jnp.arctan2(a, b),
        lambda: jnp.hypot(a, b),
        lambda: jnp.linalg.norm(a, axis=axis),
        lambda: a / jnp.linalg.norm(b),
        lambda: jnp.log(jnp.abs(jnp.tensordot(a, b, (axis, axis)))),
        lambda: jnp.log(jnp.abs(a.prod(axis))),
        lambda: jnp.std(a),
        lambda: nn.logsumexp(a, axis, b=jnp.abs(b)),
        lambda: nn.softmax(a, axis) * b,
    )()


def moduli(rng, a, b):
    """Functions of a complex number that may be zero."""
    b = jitter(rng, full(b, a.shape))
    z = pick(rng, lax.complex(a, b), jnp.exp(1j * a) - jnp.exp(1j * b), (a + 2j * b) * b)
    return pick(
        rng,
        lambda: jnp.abs(z) ** 2,
        lambda: (2 * jnp.abs(z)) ** 2,
        lambda: jnp.abs(z) ** 3,
        lambda: jnp.cos(jnp.abs(z)),
        lambda: jnp.abs(z),
        lambda: jnp.linalg.norm(z) ** 2,
        lambda: jnp.log(z).real,
        lambda: jnp.angle(z),
        lambda: (z * z.conj()).real,
    )()


def _by_permutations(m):
    """A determinant as a polynomial, whose autodiff is right at singular matrices too."""
    orders = np.array(list(permutations(range(len(m)))))
    return m[np.arange(len(m)), orders].prod(1) @ np.linalg.det(np.eye(len(m))[orders])


def determinants(rng, a, b, guard=False):
    """Functions of a matrix that may be singular, and may have zeros."""
    n = int(rng.integers(1, 6))
    m = jnp.take(jnp.append(a, b), rng.permutation(n * n).reshape(n, n), mode="wrap")
    m = pick(rng, m, m, m * (rng.random((n, n)) < 0.6), m + jnp.abs(m).sum() * np.eye(n))

    def det(m):
        plain = jnp.linalg.det(m)
        return jnp.where(rng.jitter == 0, _by_permutations(m), plain) if guard else plain

    return pick(
        rng,
        lambda: det(m),
        lambda: det(m + 1j * m.T).imag,
        lambda: jnp.linalg.slogdet(m)[1],
        lambda: jnp.linalg.inv(m),
        lambda: jnp.linalg.solve(m, full(b, (n,))),
    )()


def extremes(rng, a, b, guard=False):
    """A maximum of an affine layer, whose copies XLA may round differently."""
    gain, bias = rng.standard_normal((2, 4))
    h = jnp.append(a, b)[:, None] * gain + bias
    if guard:  # Plain autodiff has that fault too, and keeps the NaN tangent of a clipped infinity.
        h = settled(jnp.where(jnp.isinf(h), lax.stop_gradient(h), h))
    return pick(
        rng,
        lambda: lax.reduce_window(h, -jnp.inf, lax.max, (2, 1), (2, 1), "SAME"),
        lambda: h.max(1),
        lambda: h.min(0),
        lambda: jnp.maximum(h, h[::-1]),
        lambda: jax.ops.segment_max(h, np.arange(len(h)) // 2, (len(h) + 1) // 2),
        lambda: lax.cummax(h),
        lambda: jnp.clip(h, h[0] - 1, h[-1] + 1),
    )()


def _by_jvp(body):
    layer = jax.custom_jvp(body)
    layer.defjvp(lambda xs, ts: jax.jvp(body, xs, ts))
    return layer


def _by_laplacian(body):
    layer = custom_laplacian(body)
    layer.deflaplacian(lambda x: forward_laplacian(body)(x))
    return layer


def local_constant(rng, a, b, guard=False):
    """A derivative rule that reads an array from around its call."""
    c = jnp.arange(1.0, 3.0).sum() / 4
    with_a_rule = (lambda body: body) if guard else pick(rng, _by_jvp, _by_laplacian)
    return with_a_rule(lambda a: jnp.sin(c * a))(a)


def loop_variable(rng, a, b, guard=False):
    """A derivative rule that reads a variable which changes later. It may be refused."""
    with_a_rule = (lambda body: body) if guard else pick(rng, _by_jvp, _by_laplacian)
    wrap = pick(rng, lambda f: f, jax.jit, jax.checkpoint)
    for k in (0.5, 2.0):
        a = wrap(with_a_rule(lambda a: jnp.sin(k * a)))(a)  # noqa: B023
    return a


HARD = {fn.__name__: fn for fn in (powers, ratios, moduli, determinants, extremes)}
WITH_RULES = {fn.__name__: fn for fn in (local_constant, loop_variable)}
# With `guard=True`, these suit plain autodiff.
WITH_A_GUARD = {*WITH_RULES, "determinants", "extremes"}
