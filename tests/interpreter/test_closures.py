"""Rules that read the variables around their call, for each kind of rule and each wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import custom_laplacian, forward_laplacian, laplacian
from tests.oracle import assert_close, normal, reference

X = normal(3)
MOVED_ON = r"test_closures.py:\d+.*loop variable.*inside a helper"


def by_jvp(body, symbolic_zeros=False):
    layer = jax.custom_jvp(lambda a, unused: body(a))
    layer.defjvp(lambda p, t: jax.jvp(body, p[:1], t[:1]), symbolic_zeros)
    return lambda a: layer(a, jnp.ones(2))


def by_vjp(body):
    layer = jax.custom_vjp(lambda a, unused: body(a))
    layer.defvjp(lambda a, unused: jax.jvp(body, [a], [a * 0 + 1]), lambda s, g: (s * g, None))
    return lambda a: layer(a, jnp.ones(2))


def by_laplacian(body):
    layer = custom_laplacian(lambda a, one: one * body(a))
    layer.deflaplacian(lambda a, one: forward_laplacian(lambda a: one * body(a))(a))
    return lambda a: layer(a, jnp.ones_like(a))


KINDS = {
    "jvp": by_jvp,
    "symbolic jvp": lambda body: by_jvp(body, True),
    "vjp": by_vjp,
    "laplacian": by_laplacian,
}
WRAPPERS = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x[0] < 99, f, jnp.cos, x),
    "map": lambda f: lambda x: lax.map(f, x[None])[0],
    "vmap of jit": lambda f: lambda x: jax.vmap(jax.jit(f))(x[None])[0],
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def sine(k):
    return lambda a: jnp.sin(k * a)


@each_kind
@each_wrapper
@pytest.mark.core
def test_a_loop_variable_is_refused(kind, wrap):
    def around(x):
        for k in (1.0, 2.0):
            x = wrap(kind(lambda a: jnp.sin(k * a)))(x)  # noqa: B023
        return x

    def inside(ks, x):
        for k in ks:
            x = kind(lambda a: jnp.sin(k * a))(x)  # noqa: B023
        return x

    with pytest.raises(ValueError, match=MOVED_ON):
        jax.eval_shape(laplacian(around), X)
    for ks in ((1.0, 2.0), list(normal(2, 3))):
        with pytest.raises(ValueError, match=MOVED_ON):
            jax.eval_shape(laplacian(wrap(lambda x: inside(ks, x))), X)  # noqa: B023


@each_kind
@each_wrapper
def test_a_helpers_argument_a_parameter_and_local_constants_are_read(kind, wrap):
    def f(w, x, kind=kind):
        def layers(x):
            for k in (2.0, 3.0, w, outside, jnp.arange(3.0)):
                x = kind(sine(k))(x)
            return x

        outside = jnp.arange(1.0, 4.0) / 4
        return wrap(layers)(x)

    ((_, _, want),) = reference(lambda x: f(0.7, x, lambda body: body), X)
    assert_close(jax.jit(laplacian(f, argnums=1))(0.7, X), want)


@each_kind
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["bare", "checkpoint"])
@pytest.mark.core
def test_a_traced_local_is_refused(kind, wrap):
    f = laplacian(lambda w, x: wrap(kind(sine(jnp.sqrt(w))))(x), argnums=1)
    with pytest.raises(NotImplementedError, match=r"test_closures.py.*closes over.*as an argument"):
        jax.jit(f)(2.0, X)


def test_a_local_constant_that_jax_cannot_compute_in_a_shard_map_is_named():
    def f(x):
        return by_jvp(sine(jnp.arange(3.0).sum()))(x).mean()

    mesh, on = jax.sharding.Mesh(jax.devices()[:3], "i"), jax.sharding.PartitionSpec("i")
    sharded = jax.shard_map(jax.vmap(laplacian(f)), mesh=mesh, in_specs=on, out_specs=on)
    with pytest.raises(NotImplementedError, match=r"test_closures.py.*closes over.*as an argument"):
        jax.eval_shape(sharded, np.ones((3, 2)))


def test_a_loop_variable_around_a_shard_map_is_refused():
    def f(x, bind=lambda body, k: body):
        for k in (1.0, 2.0):
            layer = by_jvp(bind(lambda a: jnp.sin(k * a), k))  # noqa: B023
            x = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec)(x)
        return x

    mesh, spec = jax.sharding.Mesh(jax.devices()[:3], "i"), jax.sharding.PartitionSpec("i")
    with pytest.raises(ValueError, match=MOVED_ON):
        jax.eval_shape(laplacian(f), X)
    got = jax.jit(laplacian(lambda x: f(x, lambda _, k: sine(k))))(X)
    assert_close(got, reference(lambda x: jnp.sin(2 * jnp.sin(x)), X)[0][2])


@pytest.mark.core
def test_a_variable_that_changes_after_one_shard_map_is_refused():
    def f(x):
        k = 1.0
        x = jax.shard_map(by_jvp(lambda a: jnp.sin(k * a)), mesh=mesh, in_specs=on, out_specs=on)(x)
        k = 2.0
        return k * x

    mesh, on = jax.sharding.Mesh(jax.devices()[:3], "i"), jax.sharding.PartitionSpec("i")
    with pytest.raises(ValueError, match=MOVED_ON):
        jax.eval_shape(laplacian(f), X)


@each_wrapper
def test_a_variable_that_changes_after_one_laplacian_rule_is_refused(wrap):
    def f(x):
        k = 1.0
        x = by_laplacian(lambda a: jnp.sin(k * a))(x)
        k = 2.0
        return k * x

    with pytest.raises(ValueError, match=MOVED_ON):
        jax.eval_shape(laplacian(wrap(f)), X)
    unused = jax.grad(lambda x: wrap(f)(x).sum())
    assert_close(jax.jit(laplacian(unused))(X), -2 * np.cos(X))


def test_a_rule_that_is_not_needed_may_read_a_traced_local():
    f = jax.jit(lambda w, x: by_jvp(sine(jnp.sqrt(w)))(w) * x**2)
    assert_close(jax.jit(laplacian(f, argnums=1))(4.0, X), np.full(3, 2 * np.sin(8)))


@pytest.mark.core
def test_a_rule_may_read_a_parameter_that_its_body_does_not():
    def f(slope, x):
        step = jax.custom_jvp(jnp.sign)
        step.defjvp(lambda p, t: (step(*p), slope * p[0] * t[0]))
        return jax.checkpoint(step)(x)

    assert_close(jax.jit(laplacian(f, argnums=1))(3.0, X), np.full(3, 3))


def test_one_rule_may_serve_different_constant_arguments():
    def layers(x):
        for k in normal(2, 3):
            x = jnp.logaddexp(k, x)
        return x

    assert_close(laplacian(jax.jit(layers))(X), reference(layers, X)[0][2])


def test_a_setting_around_the_call_is_no_change():
    def f(x, kind=by_jvp):
        with jax.default_matmul_precision("highest"):
            return jnp.linalg.slogdet(jnp.eye(3) + jnp.diag(kind(lambda a: a * (a @ a))(x)))[1]

    ((_, _, want),) = reference(lambda x: f(x, lambda body: body), X)
    assert_close(jax.jit(laplacian(f))(X), want)


def test_a_jitted_rule_still_serves_a_pending_pullback():
    layer = jax.jit(by_vjp(jnp.sin))
    _, pullback = jax.vjp(layer, X)
    assert_close(laplacian(layer)(X), -np.sin(X))
    assert_close(pullback(np.ones(3))[0], np.cos(X))
