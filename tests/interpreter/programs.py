"""Random programs. A step picks its own parameters, from a seed, to suit its operands' shapes."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from sparselap.sparsity import cpu_copy
from tests.cases import with_jvp

STEPS = {}
# The same functions in a form that plain autodiff can take, where it fails on a step's own.
GUARDED = {}


class Draws(np.random.Generator):
    """A step's random choices. A `jitter` of 0, which may be traced, leaves ties as they are."""

    def __init__(self, seed, jitter=1):
        super().__init__(np.random.PCG64(seed))
        self.jitter = jitter


def step(fn):
    STEPS[fn.__name__] = fn
    return fn


def pick(rng, *options):
    return options[rng.integers(len(options))]


def with_axis(rng, a, nonempty=False):
    a = jnp.atleast_1d(a)
    axis = int(rng.integers(a.ndim))
    return (a.sum(axis, keepdims=True) + 0.5 if nonempty and not a.shape[axis] else a), axis


def like(b, shape):
    """`b` as an array that broadcasts to `shape`."""
    if b.ndim <= len(shape) and all(
        n in (1, m) for n, m in zip(b.shape[::-1], shape[::-1], strict=False)
    ):
        return b
    return b.ravel()[np.arange(math.prod(shape)).reshape(shape) % b.size] if b.size else b.sum()


def full(b, shape):
    return jnp.broadcast_to(like(b, shape), shape)


def jitter(rng, a):
    """Without ties, at which rounding would decide the derivative."""
    return a + rng.jitter * rng.uniform(-0.1, 0.1, a.shape)


@step
def unary(rng, a, b):
    return pick(
        rng,
        jnp.sin,
        jnp.tanh,
        nn.silu,
        nn.gelu,
        nn.softplus,
        jnp.square,
        jnp.negative,
        lambda a: a / (2 + a * a),
    )(a)


@step
def kinked(rng, a, b):
    return pick(
        rng, nn.relu, nn.elu, jnp.abs, nn.hard_tanh, lambda a: a % 0.7, lambda a: a - jnp.round(a)
    )(jitter(rng, a))


@step
def binary(rng, a, b):
    options = jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp
    others = (
        lambda a, b: a / (2 + jnp.sin(b)),
        lambda a, b: (2 + jnp.sin(a)) ** jnp.sin(b),
        lambda a, b: jnp.arctan2(a, 1 + b * b),
    )
    return pick(rng, *options, *others)(jitter(rng, a), like(b, a.shape))


@step
def outer(rng, a, b):
    (a, axis), op = with_axis(rng, a), pick(rng, jnp.subtract, jnp.multiply)
    return op(jnp.expand_dims(a, axis), jnp.expand_dims(pick(rng, a, full(b, a.shape)), axis + 1))


@step
def where(rng, a, b):
    mask = pick(rng, jitter(rng, a) > 0, rng.random(a.shape) < 0.5, rng.random(a.shape[-1:]) < 0.5)
    return jnp.where(mask, a, pick(rng, like(b, a.shape), 0.3))


@step
def layout(rng, a, b):
    a, axis = with_axis(rng, a)
    return pick(
        rng,
        lambda: a.transpose(rng.permutation(a.ndim)),
        lambda: a.reshape(rng.permutation([*a.shape, 1])),
        lambda: jnp.ravel(a),
        lambda: jnp.flip(a, axis),
        lambda: jnp.roll(a, 1, axis),
        lambda: jnp.tile(a, rng.integers(1, 3, a.ndim)),
        lambda: jnp.repeat(jnp.expand_dims(a, axis), 3, axis),
        lambda: jnp.array_split(a, 2, axis)[1],
        lambda: lax.slice_in_dim(
            a, *sorted(rng.integers(0, a.shape[axis] + 1, 2)), pick(rng, 1, 2), axis
        ),
    )()


@step
def join(rng, a, b):
    a, axis = with_axis(rng, a)
    pieces = [
        pick(rng, a, a, full(b, a.shape), jnp.ones(a.shape)) for _ in range(rng.integers(1, 4))
    ]
    joined = pick(rng, jnp.concatenate, jnp.stack)(pieces, axis)
    length = joined.shape[axis]
    return pick(
        rng,
        lambda: joined,
        lambda: joined,
        lambda: jnp.array_split(jnp.concatenate([joined, 2 * joined], axis), 3, axis)[1],
        lambda: lax.slice_in_dim(joined, length // 3, length, pick(rng, 1, 2), axis),
        lambda: lax.dynamic_slice_in_dim(joined, np.int32(1), length // 2, axis),
        lambda: jnp.unstack(joined, axis=axis)[-1] if length else joined,
    )()


@step
def pad(rng, a, b):
    widths = [
        (int(rng.integers(-min(n, 1), 2)), pick(rng, 0, 1), pick(rng, 0, 0, 1)) for n in a.shape
    ]
    return lax.pad(a, pick(rng, 0.0, b.sum()), widths)


@step
def reduce(rng, a, b):
    axes = tuple(axis for axis in range(a.ndim) if rng.random() < 0.5)
    options = [jnp.sum, jnp.sum, jnp.prod] + [jnp.max, jnp.min, jnp.var, nn.logsumexp] * bool(
        a.size
    )
    return pick(rng, *options)(jitter(rng, jnp.tanh(a)), axes, keepdims=pick(rng, True, False))


@step
def softmax(rng, a, b):
    a, axis = with_axis(rng, a, nonempty=True)
    return pick(
        rng, nn.softmax, nn.log_softmax, lambda a, axis: a / (1 + (a * a).sum(axis, keepdims=True))
    )(a, axis)


@step
def dot(rng, a, b):
    a, axis = with_axis(rng, a)
    if rng.random() < 0.5:
        weights = rng.standard_normal((a.shape[axis], rng.integers(1, 5))) / 2
        return pick(rng, jnp.tensordot(a, weights, (axis, 0)), jnp.tensordot(weights, a, (0, axis)))
    matches = [other for other, size in enumerate(b.shape) if size == a.shape[axis]]
    if matches and rng.random() < 0.7:
        return jnp.tensordot(a, b, (axis, pick(rng, *matches)))
    roles = rng.integers(0, 3, a.ndim)
    inner, batch = (tuple(np.flatnonzero(roles == role).tolist()) for role in (0, 1))
    return lax.dot_general(a, full(b, a.shape), ((inner, inner), (batch, batch)))


def indices(rng, b, size, shape):
    """Static or run-time, with duplicates and entries out of range."""
    static = rng.integers(-size - 1, size + 2, shape)
    return static + jitter(rng, jnp.append(b, 0)).argmax() % 2 if rng.random() < 0.3 else static


@step
def gather(rng, a, b):
    a, axis = with_axis(rng, a, nonempty=True)
    if rng.random() < 0.3:
        at = indices(rng, b, a.shape[axis], (*a.shape[:axis], 2, *a.shape[axis + 1 :]))
        return jnp.take_along_axis(a, at, axis, mode="clip")
    at = indices(rng, b, a.shape[axis], pick(rng, (), (0,), (3,), (2, 2)))
    return a.at[(slice(None),) * axis + (at,)].get(mode=pick(rng, "clip", "fill"), fill_value=0.5)


@step
def scatter(rng, a, b):
    a, axis = with_axis(rng, a, nonempty=True)
    method = pick(rng, "set", "add", "subtract", "max", "min")
    at = indices(rng, b, a.shape[axis], pick(rng, (), (1,), (3,)))
    updates = jitter(rng, full(b, (*a.shape[:axis], *at.shape, *a.shape[axis + 1 :])))
    return getattr(a.at[(slice(None),) * axis + (at,)], method)(
        updates, mode=pick(rng, "clip", "drop")
    )


@step
def dynamic(rng, a, b):
    starts, sizes = (
        [indices(rng, b, n, ()) for n in a.shape],
        [int(rng.integers(n + 1)) for n in a.shape],
    )
    return pick(
        rng,
        lax.dynamic_slice(a, starts, sizes),
        lax.dynamic_update_slice(a, full(b, sizes), starts),
    )


@step
def along_an_axis(rng, a, b):
    a, axis = with_axis(rng, a, nonempty=True)
    options = jnp.cumsum, jnp.cumprod, jnp.sort, lax.cummax, lax.cumlogsumexp
    others = (
        lambda a, _: lax.top_k(a, min(a.shape[-1], 2))[0],
        lambda a, axis: jnp.fft.fft(a, axis=axis).real if a.size else a,
    )
    return pick(rng, *options, *others)(jitter(rng, jnp.tanh(a)), axis)


@step
def matrix(rng, a, b):
    n = int(rng.integers(1, 5))
    m = jnp.tanh(full(a, pick(rng, (n, n), (2, n, n)))) + (n + 1) * np.eye(n)[rng.permutation(n)]
    return pick(
        rng,
        lambda: jnp.linalg.slogdet(m)[1],
        lambda: jnp.linalg.slogdet(m + 0.5j * m.mT**2)[0].imag,
        lambda: jnp.linalg.det(m / (n + 1)),
        lambda: jnp.linalg.inv(m),
        lambda: jnp.linalg.solve(m, full(b, m.shape)),
        lambda: jnp.linalg.cholesky(m @ m.mT),
        lambda: jnp.diagonal(m, 0, -2, -1),
    )()


@step
def complex_values(rng, a, b):
    z = lax.complex(2 + jnp.sin(a), jnp.sin(full(b, a.shape)))
    z = pick(
        rng, jnp.log, jnp.conj, lambda z: z * z.conj() ** 2, lambda z: z / (z.sum() + 1), jnp.sqrt
    )(z)
    return pick(rng, jnp.real, jnp.imag, jnp.abs, jnp.angle)(z)


@step
def custom(rng, a, b):
    return with_jvp(jnp.multiply, lambda a, b, s, t: jnp.cos(a) * t + s * b)(a, full(b, a.shape))


@step
def control(rng, a, b):
    a, c = jnp.atleast_1d(a), b.sum()
    shift, count = pick(rng, 0, 1), int(rng.integers(4))

    def body(h):
        return jnp.sin(jnp.roll(h, shift, 0) + pick(np.random.default_rng(count), h, c, 0.5))

    return pick(
        rng,
        lambda: lax.fori_loop(0, count, lambda _, h: body(h), a),
        lambda: lax.while_loop(
            lambda s: s[1] < count + jnp.cos(c + 1), lambda s: (body(s[0]), s[1] + 1), (a, 0)
        )[0],
        lambda: lax.cond(c > 0.1, body, pick(rng, jnp.ones_like, jnp.square), a),
        lambda: lax.map(
            lambda row: jnp.cos(row) * pick(np.random.default_rng(count), c, row.sum()), a
        ),
        lambda: lax.scan(
            lambda h, row: (jnp.tanh(h + row**2), h * row),
            jnp.ones(a.shape[1:]),
            a,
            reverse=bool(shift),
        )[count % 2],
        lambda: jax.checkpoint(body)(a),
        lambda: jax.grad(lambda h: (body(h) * h).sum())(a),
    )()


@step
def scalar(rng, a, b):
    """One element or order statistic, alone or times `b`."""
    flat = jitter(rng, jnp.append(jnp.tanh(a), 0.5))
    at = int(rng.integers(-flat.size, flat.size))
    result = pick(
        rng,
        lambda: jnp.take(flat, at),
        lambda: jnp.take(flat, flat.argmax()),
        lambda: flat.at[np.array(at + flat.size)].get(mode="fill", fill_value=0.5),
        lambda: jnp.median(flat),
        lambda: jnp.quantile(flat, 0.3),
    )()
    return pick(rng, result, result * b)


@step
def pairs(rng, a, b):
    """Softened distances or unit vectors between points, which may each depend on everything."""
    r = jnp.tanh(full(a, (int(rng.integers(2, 6)), 3))) / 4
    x = pick(
        rng, r, r * jnp.cos(b.sum()), r + jnp.sin(r @ r.T) @ r / 4, r + jnp.sin(r * a.sum()) / 4
    )
    x = x + rng.permutation(len(x))[:, None]
    d = pick(rng, lambda: x[:, None] - x, lambda: x[1:, None] - x, lambda: -x[:, None] + x[::-1])()
    distance = jnp.sqrt((d**2).sum(-1) + 1e-12)
    return pick(rng, 1 / (1 + distance), (d / distance[..., None]).sum(1))


@step
def masked(rng, a, b, guard=False):
    """A function that is singular at 0, after a mask that makes elements 0."""
    a = jnp.atleast_2d(jitter(rng, jnp.sin(a)))
    positive = 0.5 + a * a
    y = pick(
        rng,
        lambda: jnp.where(rng.random(a.shape) < 0.5, positive, 0),
        lambda: jnp.where(a > 0, positive, 0),
        lambda: jnp.triu(positive, 1),
        lambda: nn.relu(jnp.sign(a) * positive),
        lambda: jnp.maximum(jnp.sign(a) * positive, 0),
        lambda: positive * (a > 0),
        lambda: jnp.pad(positive, 1),
    )()
    y = pick(rng, y, y.T, y.sum(0), y * y)
    singular = pick(rng, jnp.sqrt, jnp.cbrt, lambda y: y**1.5, lambda y: jnp.sin(jnp.sqrt(y)))
    return jnp.where(y != 0, singular(jnp.where(y != 0, y, 1)), 0) if guard else singular(y)


GUARDED["masked"] = partial(masked, guard=True)
# XLA can miscompile plain autodiff of an update that overlaps its source.
GUARDED["scatter"] = lambda rng, a, b: scatter(rng, cpu_copy(a), b)
GUARDED["dynamic"] = lambda rng, a, b: dynamic(rng, cpu_copy(a), b)


def small(array):
    while array.size > 200 or array.ndim > 4:
        array = jnp.sin(array).sum(int(np.argmax(array.shape)))
    return array


def run(program, *inputs, guarded=False):
    """Each step reads two earlier values, counted from the latest. The last two are the outputs."""
    values = list(inputs)
    for name, first, second, seed in program:
        a, b = (values[-1 - back % len(values)] for back in (first, second))
        step = (STEPS | GUARDED if guarded else STEPS)[name]
        values.append(small(step(Draws(seed), a, b)))
    return jnp.sin(values[-1]), values[-2]
