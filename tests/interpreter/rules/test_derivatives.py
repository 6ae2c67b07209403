"""Custom derivatives, unknown primitives, and what is refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparselap import laplacian
from tests.cases import with_jvp, with_vjp
from tests.oracle import assert_agrees, assert_close, assert_exact_mask, masks, normal, reference

pytestmark = pytest.mark.core
X, W = normal(5, 3), normal(3, 3)


def primitive(name, fn):
    p = Primitive(name)
    p.def_impl(fn)
    p.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(p, mlir.lower_fun(fn, multiple_results=False))
    return p


def test_custom_jvp_stays_sparse():
    assert_exact_mask(
        lambda x: with_jvp(jnp.tanh, lambda a, t: jnp.cos(a) * t / (2 + a**2))(x @ W), X
    )


def test_custom_jvp_with_symbolic_zeros_and_an_integer_output():
    @jax.custom_jvp
    def f(a, b):
        return a * jnp.sin(b), a.argmax()

    @partial(f.defjvp, symbolic_zeros=True)
    def _(primals, tangents):
        (a, b), (s, t) = primals, tangents
        assert isinstance(t, jax.custom_derivatives.SymbolicZero)
        return f(a, b), (s * jnp.sin(b), np.zeros((), jax.dtypes.float0))

    assert_agrees(lambda x: f(x**2, W[0]), X)


def test_rule_that_calls_its_function_on_the_tangents():
    @jax.custom_jvp
    def matmul(a, b):
        return a @ b

    matmul.defjvp(lambda xs, ts: (matmul(*xs), matmul(ts[0], xs[1]) + matmul(xs[0], ts[1])))
    assert_agrees(lambda x: matmul(jnp.sin(x), x.T), X)


def test_rule_with_a_loop_over_primal_and_tangent():
    def body(a):
        return lax.fori_loop(0, 3, lambda _, h: jax.nn.softplus(h @ W), a)

    assert_exact_mask(with_jvp(body, lambda a, t: jax.jvp(body, (a,), (t,))[1]), X)


def test_custom_vjp_stays_sparse_also_in_a_loop():
    sine = with_vjp(jnp.sin, lambda a, g: (g * jnp.cos(a),))

    def f(sine, x):
        return lax.fori_loop(0, 2, lambda _, h: sine(h @ W), x)

    assert_agrees(partial(f, sine), X, expected=reference(partial(f, jnp.sin), X))
    assert masks(partial(f, sine), X)[0].sum(0).max() == 3


def test_complex_custom_vjp():
    exp = with_vjp(jnp.exp, lambda a, g: (g * jnp.exp(a),))
    assert_agrees(
        lambda x: exp(1j * x + x**2), X, expected=reference(lambda x: jnp.exp(1j * x + x**2), X)
    )


def until_converged(a, t):
    """t / (2 + a²), by an iteration that watches its own progress."""

    def step(state):
        return (t - a**2 * state[0] / 9) / (2 + 8 * a**2 / 9), state[0]

    return lax.while_loop(lambda s: jnp.abs(s[0] - s[1]).max() > 1e-15, step, (t, 0 * t))[0]


@pytest.mark.parametrize(
    "rule",
    [
        lambda a, t: jnp.where(t == 0, 0, t / (2 + a**2)),
        lambda a, t: jnp.nan_to_num(t / (2 + a**2)),
        until_converged,
    ],
)
def test_a_rule_that_looks_at_its_tangent(rule):
    def truth(a):
        return jnp.arctan(a / 2**0.5) / 2**0.5

    expected = reference(lambda v: truth(jnp.sin(v) * v.sum()), X[0])
    for f in (with_jvp(truth, rule), with_vjp(truth, lambda a, g: (rule(a, g),))):
        assert_agrees(
            lambda v, f=f: f(jnp.sin(v) * v.sum()), X[0], expected=expected, thresholds=["auto"]
        )


def fixed_point(step, start):
    def going(state):
        return jnp.abs(state[0] - state[1]).max() > 1e-14

    return lax.while_loop(going, lambda state: (step(state[0]), state[0]), (step(start), start))[0]


@pytest.mark.parametrize("calls_itself", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_an_implicit_layer_whose_backward_rule_iterates(calls_itself, mapped):
    def step(w, x, z):
        return jnp.tanh(z @ w / 6 + x)

    def solve(w, x):
        return fixed_point(partial(step, w, x), 0 * x)

    def forward(w, x):
        z = (layer if calls_itself else solve)(w, x)
        return z, (w, x, z)

    def backward(residuals, g):
        pullback = jax.vjp(step, *residuals)[1]
        return pullback(fixed_point(lambda u: g + pullback(u)[2], g))[:2]

    def unrolled(w, x):
        return lax.fori_loop(0, 60, lambda _, z: step(w, x, z), 0 * x)

    def f(layer, x):
        return (jax.vmap(layer, (None, 0)) if mapped else layer)(W, jnp.sin(x)) ** 2

    layer = jax.custom_vjp(solve)
    layer.defvjp(forward, backward)
    expected = reference(partial(f, unrolled), X[:2])
    assert_agrees(partial(f, layer), X[:2], expected=expected, thresholds=["auto"])
    batched = jax.jit(jax.vmap(laplacian(partial(f, layer))))(np.stack([X[:2], X[2:4]]))
    assert_close(batched[0], expected[0][2])


@pytest.mark.parametrize("unit", [1, 1j])
def test_a_backward_rule_that_calls_its_function(unit):
    @jax.custom_vjp
    def matmul(a, b):
        return a @ b

    matmul.defvjp(
        lambda a, b: (matmul(a, b), (a, b)), lambda r, g: (matmul(g, r[1].T), matmul(r[0].T, g))
    )

    def f(matmul, v):
        return jnp.sin(matmul(unit * W * v, unit * W + v))

    assert_agrees(
        partial(f, matmul),
        X[0],
        expected=reference(partial(f, jnp.matmul), X[0]),
        thresholds=["auto"],
    )


def test_odeint():
    def decay(v):
        return odeint(
            lambda y, t, k: -k * y, v[0], jnp.array([0.0, 1.0]), v[1], rtol=1e-11, atol=1e-11
        )[1]

    v = np.array([0.7, 0.4])
    assert_close(jax.jit(laplacian(decay))(v), v[0] * np.exp(-v[1]))


def test_custom_root():
    def cube_root(a):
        def newton(f, y):
            return lax.fori_loop(0, 40, lambda _, y: y - f(y) / (3 * y**2), y)

        return lax.custom_root(lambda y: y**3 - a, 1.0, newton, lambda g, y: y / g(1.0))

    assert_agrees(
        lambda v: cube_root(1 + v @ v),
        X[0],
        expected=reference(lambda v: jnp.cbrt(1 + v @ v), X[0]),
    )


def test_random_keys_are_constants():
    key = jax.random.key(1)
    assert_exact_mask(
        lambda x: jnp.sin(x * jax.random.normal(jax.random.fold_in(key, 2), x.shape)), X
    )


def test_unknown_elementwise_primitive_stays_sparse():
    cube = primitive("my_cube", lambda x: x**3)
    ad.defjvp(cube, lambda t, x: 3 * x**2 * t)
    assert_exact_mask(lambda x: cube.bind(x @ W), X)


def test_unknown_linear_primitive():
    running = primitive("my_running_sum", lambda x: jnp.cumsum(x, -1))
    ad.defjvp(running, lambda t, x: running.bind(t))
    batching.primitive_batchers[running] = lambda xs, axes: (
        running.bind(jnp.moveaxis(xs[0], axes[0], 0)),
        0,
    )
    assert_agrees(lambda x: jnp.sin(running.bind(x**2)), X)


def test_a_tag_keeps_its_operand_s_sparsity_and_is_bound_once():
    bound = []
    tag = primitive("my_layer_tag", lambda y, x, w: bound.append(y.shape) or y)
    ad.primitive_jvps[tag] = lambda xs, ts: (
        tag.bind(*xs),
        tag.bind(*map(ad.instantiate_zeros, ts)),
    )
    ad.primitive_transposes[tag] = lambda g, *_: (g, None, None)

    def f(x):
        return jnp.sin(tag.bind(jnp.tanh(x @ W), x.sum(0), W))

    assert_agrees(
        f, X, expected=reference(lambda x: jnp.sin(jnp.tanh(x @ W)), X), thresholds=["auto"]
    )
    assert bound == [X.shape]
    assert masks(f, X)[0].sum(0).max() == 3


def callback(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: partial(lax.map, f)])
def test_a_callback_is_refused_with_its_line(wrap):
    line = callback.__code__.co_firstlineno + 1
    with pytest.raises(
        NotImplementedError, match=rf"(?s)test_derivatives.py:{line}:.*`pure_callback`.*custom_jvp"
    ):
        laplacian(wrap(callback))(X)


def test_a_callback_that_no_derivative_passes_through_is_fine():
    assert laplacian(lambda x: x**2 * callback(lax.stop_gradient(x)))(1.0) == 2 * np.sin(1.0)


def test_a_rule_with_only_a_first_derivative_is_refused():
    with pytest.raises(NotImplementedError, match="`pure_callback`"):
        laplacian(with_jvp(jnp.cos, lambda a, t: -callback(a) * t))(X)


def test_custom_jvp_that_closes_over_the_input_is_refused():
    with pytest.raises(
        NotImplementedError, match=r"test_derivatives.py.*closes over.*as an argument"
    ):
        laplacian(lambda x: with_jvp(lambda a: a * x, lambda a, t: t * x)(x))(X)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_writing_the_input_to_a_mutable_array_is_refused():
    def f(x):
        ref = jax.new_ref(jnp.zeros_like(x))
        ref[...] = x
        return ref[...] ** 2

    with pytest.raises(NotImplementedError, match=r"test_derivatives.py.*mutable"):
        laplacian(f)(X)
