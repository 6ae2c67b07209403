"""`custom_laplacian`. The rules here differ from the body's derivatives, to show which one ran."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import Triple, custom_laplacian, forward_laplacian, laplacian
from tests.oracle import assert_agrees, assert_close, largest_array, normal, reference

pytestmark = pytest.mark.core
X, W = normal(4, 3), normal(3, 3)


def truth(a, b):
    return jnp.sin(a @ W) * jnp.exp(b / 4).sum()


@custom_laplacian
def opaque(a, b):
    return lax.stop_gradient(truth(a, b))


@opaque.deflaplacian
def _(a, b):
    assert jnp.shape(getattr(a, "x", a)) == (3,)
    return forward_laplacian(truth)(a, b)


USES = {
    "direct": lambda f, x: f(x[0], x[1] ** 2),
    "a constant argument": lambda f, x: f(jnp.asarray(W[0]), x[1]) * f(x[0], 2.0),
    "keywords": lambda f, x: f(b=x[0], a=x[1]),
    "jit": lambda f, x: jax.jit(f)(x[0], x[1]),
    "vmap": lambda f, x: jax.vmap(f)(x, jnp.cos(x)),
    "vmap over one argument": lambda f, x: jax.vmap(f, (1, None), 1)(x.T, x[0]),
    "vmap over a constant": lambda f, x: jax.vmap(f, (None, 0))(x[0], W),
    "nested vmaps of jit": lambda f, x: jax.vmap(jax.vmap(jax.jit(f), (None, 0)), (0, None))(
        x, x[:2]
    ),
    "scan": lambda f, x: lax.scan(lambda c, r: (f(c, r), c), x[0], x),
    "map": lambda f, x: lax.map(lambda r: f(r, r), x),
    "cond": lambda f, x: lax.cond(x[0, 0] < 9, f, jnp.add, x[0], x[1]),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x[0], x[1]),
}


@pytest.mark.parametrize("use", USES)
def test_rule_survives(use):
    expected = reference(lambda x: USES[use](truth, x), X)
    assert_agrees(lambda x: USES[use](opaque, x), X, expected=expected, thresholds=(0, "auto"))


def test_rule_survives_a_jit_that_was_traced_outside():
    jitted = jax.jit(lambda a: opaque(a, a))
    jitted(X[0])
    assert_close(laplacian(jitted)(X[0]), laplacian(lambda a: truth(a, a))(X[0]))


def test_transforms_around_the_rule():
    def results(f):
        inner = laplacian(lambda x: f(x, x).sum())
        return jax.jit(jax.vmap(lambda x: (jax.grad(inner)(x), laplacian(inner)(x))))(X)

    jax.tree.map(assert_close, results(opaque), results(truth))


def test_mapped_rows_share_slots():
    x = normal(300, 3)
    assert largest_array(lambda x: jax.vmap(opaque)(x, x), x) <= 9 * x.size


def test_outside_and_under_an_inner_grad_it_is_the_body():
    @custom_laplacian
    def cube(a):
        return a**3

    cube.deflaplacian(lambda a: pytest.fail("the rule ran"))
    assert (cube(2.0), jax.jit(cube)(2.0), jax.grad(cube)(2.0)) == (8, 8, 12)
    assert laplacian(jax.grad(cube))(2.0) == laplacian(jax.grad(jax.jit(cube)))(2.0) == 6
    assert "custom" not in jax.jit(cube).lower(2.0).as_text()


def test_body_may_branch_on_values_under_an_eager_grad():
    assert jax.grad(custom_laplacian(lambda a: a**2 if a > 0 else a))(3.0) == 6


def test_linear_body_transposes():
    assert jax.linear_transpose(custom_laplacian(lambda a: 2 * a), 1.0)(3.0) == (6,)


def test_rule_belongs_to_the_object_and_not_the_name():
    namesake = jax.jit(lambda a: a**3)
    namesake.__name__ = "opaque"
    assert laplacian(namesake)(1.0) == 6


def test_pytrees_static_arguments_and_integer_outputs():
    @custom_laplacian
    def f(p, mode):
        return {"y": 0 * p["a"], "n": p["a"].argmax()}

    @f.deflaplacian
    def _(p, mode):
        assert mode == "copy" and not isinstance(p["c"], Triple)
        return {"y": p["a"], "n": p["a"].x.argmax()}

    out = forward_laplacian(lambda x: f({"a": x**2, "c": jnp.ones(2)}, "copy"))(
        jnp.array([1.0, 2.0])
    )
    assert (out["y"].laplacian.tolist(), out["n"]) == ([2, 2], 1)


def test_body_may_be_a_callback_and_close_over_parameters():
    @jax.jit
    def run(w, x):
        @custom_laplacian
        def f(a):
            return w * jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), a.dtype), a)

        @f.deflaplacian
        def _(a):
            y, j = f(a.x), a.jacobian.dense_array
            return Triple(y, y * j, y * (a.laplacian + j @ j))

        return laplacian(f)(x)

    assert run(3.0, 0.0) == 3


def test_closing_over_the_input_is_refused():
    def f(x):
        scaled = custom_laplacian(lambda a: a * x)
        scaled.deflaplacian(lambda a: a)
        return scaled(x)

    with pytest.raises(NotImplementedError, match=r"test_custom.py.*closes over.*as an argument"):
        laplacian(f)(1.0)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda a: (a, a), TypeError, "same structure"),
        (lambda a: a.x, TypeError, "plain array"),
        (
            lambda a: Triple(a.x[0], a.jacobian, a.laplacian),
            ValueError,
            r"value that must have shape \(3,\)",
        ),
        (
            lambda a: Triple(a.x, a.x, a.laplacian),
            ValueError,
            r"Jacobian that must have shape \(3, 3\)",
        ),
        (lambda a: Triple(a.x, a.jacobian, None), ValueError, "None for a Laplacian"),
        (lambda a: Triple(a.x, a.jacobian, 1j * a.x), TypeError, "complex Laplacian"),
        (None, NotImplementedError, "deflaplacian"),
    ],
)
def test_bad_rule_is_named(rule, error, message):
    @custom_laplacian
    def my_layer(a):
        return a + 1

    if rule:
        my_layer.deflaplacian(rule)
    with pytest.raises(error, match=message) as caught:
        laplacian(my_layer)(X[0])
    assert "my_layer" in str(caught.value) and "test_custom.py" in str(caught.value)
