import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import laplacian
from tests.oracle import assert_agrees, assert_exact_mask, largest_array, normal, primitives

X, W, WIDE = normal(5, 3), normal(4, 3, 3) / 2, normal(3, 32)


def net(r):
    return jnp.tanh(r @ WIDE) @ WIDE.T / 9


SPARSE = {
    "scan over layers": lambda x: lax.scan(lambda h, w: (jnp.tanh(net(h) @ w), h @ w), x, W),
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, h: net(h) * (i + 1), x),
    "while_loop": lambda x: lax.while_loop(
        lambda c: c[1] < 3 + c[0][0, 0], lambda c: (net(c[0]), c[1] + 1), (x, 0)
    )[0],
    "while_loop under vmap": jax.vmap(
        lambda r: lax.while_loop(lambda h: h @ h < 99, lambda h: 2 * h + net(h), net(r))
    ),
    "map over rows": lambda x: lax.map(net, x),
    "map in batches": lambda x: lax.map(net, x, batch_size=2),
    "map that reads one row": lambda x: lax.map(lambda r: net(r) * x[0, 1], x),
    "map of a scan": lambda x: lax.map(
        lambda r: lax.scan(lambda h, w: (net(h @ w), None), r, W)[0], x
    ),
    "map of a cond": lambda x: lax.map(
        lambda r: lax.cond(r[0] > 0, net, lambda r: net(r) ** 2, r), x
    ),
    "sum over rows": lambda x: lax.scan(
        lambda c, r: (c + net(r).sum(), net(r)), 0.0, x, reverse=True
    ),
    "cond": lambda x: lax.cond(x[0, 0] > 0, net, lambda x: -net(x), x),
    "switch with a static index": lambda x: lax.switch(jnp.arange(3)[1], [jnp.flip, net], x),
    "checkpoint": jax.checkpoint(net),
    "static indices in a loop": lambda x: (
        lambda i: lax.fori_loop(0, 2, lambda _, h: net(h[i]), x)
    )(jnp.arange(len(x))),
}


@pytest.mark.core
@pytest.mark.parametrize("name", SPARSE)
def test_keeps_its_sparsity(name):
    assert_exact_mask(SPARSE[name], X)
    x = normal(200, 3)
    assert largest_array(SPARSE[name], x) <= 3 * 200 * 32 * 2


def recurrence(x):
    return lax.scan(lambda c, r: (jnp.tanh(c @ W[0] + net(r)), c.sum()), jnp.zeros(3), x)


OTHERS = {
    "recurrence": recurrence,
    "dense rows": lambda x: recurrence(x * x.sum()),
    "wide rows": lambda x: lax.scan(
        lambda c, r: (jnp.sin(c * r), c), 1.0, (x @ x.T).reshape(5, 5)[:, :2].prod(1)
    ),
    "no steps": lambda x: recurrence(x[:0]),
    "stencil": lambda x: lax.fori_loop(0, 7, lambda _, v: jnp.sin(v + jnp.roll(v, 1)), x.ravel()),
    "carries that swap": lambda x: lax.fori_loop(
        0, 3, lambda _, c: (c[1], c[2], jnp.sin(c[0])), (x, x * 0 + 1, jnp.ones((5, 3)))
    ),
    "carry that turns constant": lambda x: lax.scan(lambda c, w: (w[0], jnp.sin(c)), x[0], W),
    "complex carry": lambda x: lax.scan(
        lambda c, r: (c * jnp.exp(1j * r), c.real), jnp.ones(3, complex), x
    ),
    "nested": lambda x: lax.scan(
        lambda c, r: lax.scan(lambda d, t: (jnp.sin(d * t + 1), d), c, r), x[0, 0], x
    ),
    "keys in the carry": lambda x: lax.scan(
        lambda k, r: (jax.random.split(k)[0], r**2 * jax.random.normal(k, (3,))),
        jax.random.key(0),
        x,
    )[1],
    "grad of a scan inside": jax.grad(lambda x: recurrence(x)[1].sum()),
    "grad of a checkpointed scan": jax.grad(
        lambda x: lax.scan(jax.checkpoint(lambda h, w: (jnp.sin(h @ w), None)), x, W)[0].sum()
    ),
    "platform_dependent": lambda x: lax.platform_dependent(
        x, cpu=net, tpu=jnp.sin, default=jnp.cos
    ),
    "a guarded loop for each row": lambda x: lax.map(
        lambda y: lax.cond(
            y > 0, lambda: lax.while_loop(lambda c: c < 5, lambda c: 2 * c, y), lambda: y * y
        ),
        x.ravel(),
    ),
    "keys that vmap would change": lambda x: lax.map(
        lambda a: jnp.sin(a[0]) * jax.random.normal(a[1]),
        (x, jax.random.split(jax.random.key(0, impl="rbg"), 5)),
    ),
    "associative_scan": lambda x: lax.associative_scan(lambda a, b: a * jnp.cos(b), x),
}


@pytest.mark.parametrize("name", OTHERS)
def test_agrees(name):
    assert_agrees(OTHERS[name], X, thresholds=(0, "auto"))


def test_wide_rows_travel_with_their_index():
    assert_agrees(
        lambda x: lax.scan(lambda c, r: (jnp.sin(c + r), None), 0.0, x.prod(1))[0], normal(4, 10)
    )


@pytest.mark.parametrize("f", [recurrence, lambda x: lax.map(net, x)])
def test_program_size_ignores_the_trip_count(f):
    assert primitives(f, normal(20, 3)) == primitives(f, normal(80, 3))


def test_checkpoint_survives_for_an_outer_grad():
    assert primitives(jax.checkpoint(net), X)["remat2"] == 1


@pytest.mark.core
@pytest.mark.parametrize(
    ("wrap", "calls"),
    [
        (lambda f: f, 1),
        (jax.jit, 1),
        (jax.checkpoint, 1),
        (lambda f: lambda x: lax.map(f, x), 5),
        (lambda f: lambda x: lax.cond(x.sum() < 99, f, jnp.cos, x), 1),
        (
            lambda f: (
                lambda x: lax.while_loop(lambda c: c[1] < 2, lambda c: (f(c[0]), c[1] + 1), (x, 0))
            ),
            2,
        ),
    ],
)
def test_effects_run_once_with_the_value(wrap, calls):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, jnp.sin(x))
        return jnp.sin(x)

    jax.block_until_ready(jax.jit(laplacian(wrap(f)))(X))
    jax.effects_barrier()
    assert len(seen) == calls
    assert np.isclose(np.ravel(seen[0])[0], np.sin(X[0, 0]))


def test_hubs_leave_a_branch_and_a_loop():
    receivers = np.r_[np.zeros(30, int), np.arange(30)]

    def heard(x):
        return jax.ops.segment_sum(jnp.tile(jnp.sin(x), 2), receivers, 30)

    def f(x):
        return lax.cond(x[0] > 9, jnp.cos, heard, x), lax.fori_loop(0, 1, lambda _, h: heard(h), x)

    assert_agrees(f, normal(30), thresholds=["auto"])
