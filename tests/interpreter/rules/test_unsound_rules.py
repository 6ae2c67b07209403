"""Derivative rules that would mean something else to us than to `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import ad, batching

from sparselap import Triple, custom_laplacian, laplacian
from tests.cases import with_jvp, with_vjp
from tests.interpreter.rules.test_derivatives import primitive
from tests.oracle import assert_agrees, assert_close, normal, reference

pytestmark = pytest.mark.core
X = normal(3)
HERE = r"test_unsound_rules.py:\d+"


def solved(g):
    return lax.while_loop(lambda y: jnp.abs(y - g).max() > 1e-12, lambda y: (y + g) / 2, 0 * g)


NONLINEAR = {
    "clip": lambda a, g: jnp.clip(g, -0.5, 0.5),
    "clip by norm": lambda a, g: g / jnp.maximum(1, jnp.linalg.norm(g)),
    "sign": lambda a, g: jnp.sign(g),
    "positive part": lambda a, g: jax.nn.relu(g),
    "square": lambda a, g: g * g,
    "weight decay": lambda a, g: g + 0.1 * a,
    "in a loop": lambda a, g: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h), g),
    "before a solver": lambda a, g: solved(jnp.clip(g, -0.5, 0.5)),
    "after a solver": lambda a, g: jnp.clip(solved(g), -0.5, 0.5),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_backward_rule_that_is_not_linear_is_refused(name):
    identity = with_vjp(lambda a: a, lambda a, g: (NONLINEAR[name](a, g),))
    with pytest.raises(NotImplementedError, match=rf"{HERE}.*not linear.*without that rule"):
        laplacian(lambda x: (identity(jnp.sin(x)) ** 2).sum())(X)


def test_a_forward_rule_that_is_not_linear_is_refused():
    identity = with_jvp(lambda a: a, NONLINEAR["clip"])
    with pytest.raises(NotImplementedError, match=rf"{HERE}.*not linear"):
        laplacian(lambda x: identity(jnp.sin(x)))(X)


def test_a_backward_rule_may_clip_its_residuals():
    def f(x, root=jnp.sqrt):
        return root(1 + x**2 * x[0] ** 2)

    root = with_vjp(jnp.sqrt, lambda a, g: (jnp.zeros_like(g) + g / 2 / jnp.sqrt(a.clip(1e-9)),))
    assert_agrees(lambda x: f(x, root), X, expected=reference(f, X), thresholds=["auto"])


def late_body_and_rule(x):
    for k in (1.0, 2.0):
        x = with_jvp(lambda a: jnp.sin(k * a), lambda a, t: k * jnp.cos(k * a) * t)(x)  # noqa: B023
    return x


def late_rule(x):
    for k in normal(2, 3):
        x = with_jvp(jnp.sin, lambda a, t: k * t)(x)  # noqa: B023
    return x


def late_backward_rule(x):
    factor = {"k": 1.0}
    x = with_vjp(jnp.sin, lambda a, g: (factor["k"] * g,))(x)
    factor["k"] = 2.0
    return x


@pytest.mark.parametrize("f", [late_body_and_rule, late_rule, late_backward_rule])
def test_a_rule_whose_variable_moves_on_is_refused(f):
    with pytest.raises(ValueError, match=rf"{HERE}.*loop variable.*inside a helper"):
        laplacian(f)(X)


def sine(k):
    return with_jvp(lambda a: jnp.sin(k * a), lambda a, t: k * jnp.cos(k * a) * t)


def test_a_rule_may_read_a_helpers_argument_a_local_constant_and_a_parameter():
    def f(w, x, sine=sine):
        for k in (2.0, jnp.sqrt(2.0), w):
            x = sine(k)(x)
        return x

    ((_, _, want),) = reference(lambda x: f(0.7, x, lambda k: lambda a: jnp.sin(k * a)), X)
    assert_close(jax.jit(laplacian(f, argnums=1))(0.7, X), want)


def test_a_laplacian_rule_keeps_its_loop_variable():
    def f(x):
        for k in (2.0, 3.0):
            times = custom_laplacian(lambda a: k * a)  # noqa: B023
            times.deflaplacian(lambda a: jax.tree.map(lambda part: k * part, a))  # noqa: B023
            x = times(x)
        return x

    assert_close(laplacian(lambda x: f(x**2))(X), np.full(3, 12))


def test_a_laplacian_rule_on_a_method():
    class Layer:
        factor = 3.0

        @custom_laplacian
        def apply(self, a):
            return self.factor * a

        @apply.deflaplacian
        def _(self, a):
            return Triple(self.apply(a.x), self.factor * a.jacobian.dense_array, 7 * a.laplacian)

    assert_close(laplacian(lambda x: Layer().apply(x**2))(X), np.full(3, 14))


@pytest.mark.parametrize(
    "name", ["round", "stop_gradient", "copy", "exp", "stack", "jit", "cpu_barrier"]
)
def test_a_primitive_is_not_known_by_its_name(name):
    cube = primitive(name, lambda x: x**3)
    ad.defjvp(cube, lambda t, x: 3 * x**2 * t)
    batching.defvectorized(cube)
    assert_close(jax.jit(laplacian(lambda x: cube.bind(x**2)))(X), 30 * X**4)


def test_watching_the_rules_leaks_no_tracer():
    with jax.checking_leaks():
        got = jax.jit(laplacian(lambda x: sine(2.0)(jax.nn.relu(x))))(X)
    assert_close(got, -4 * np.sin(2 * X) * (X > 0))
