import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from sparselap import Triple, forward_laplacian, kinetic_energy, laplacian, value_grad_and_laplacian
from tests.oracle import assert_close, normal, reference

pytestmark = pytest.mark.core
ALL = [forward_laplacian, laplacian, value_grad_and_laplacian, kinetic_energy]
X, W = normal(4, 3), normal(3, 2)


def model(w, x):
    return jnp.tanh(x @ w).prod(0).sum()


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(assert_close, a, b)


def test_exports():
    assert set(sparselap.__all__) == {
        "ForwardLaplacianOperator",
        "LoopLaplacianOperator",
        "Triple",
        "batched_vmap",
        "check",
        "custom_laplacian",
        "divergence",
        "explain",
        "kernel_trials",
        "make_laplacian_input",
        "jacobian_sparsity",
        "tune",
        "hessian",
        "hessian_diagonal",
        "jacobian",
        "second_order",
        "stochastic_laplacian",
        *(t.__name__ for t in ALL),
    }


@pytest.mark.parametrize("transform", ALL)
@pytest.mark.parametrize("argnums", [1, -1, np.int64(1)])
def test_argnums(transform, argnums):
    assert_same(transform(model, argnums=argnums)(W, X), transform(lambda x: model(W, x))(X))


@pytest.mark.parametrize("transform", ALL)
def test_other_arguments_reach_the_function_untouched(transform):
    token, steps = object(), 2

    def f(first, x, *, name, count):
        assert first is token and name == "sin" and count is steps
        return getattr(jnp, name)(x[:count]).sum()

    assert_same(
        transform(f, argnums=1)(token, X, name="sin", count=steps),
        transform(lambda x: jnp.sin(x[:2]).sum())(X),
    )


@pytest.mark.parametrize("transform", ALL)
def test_has_aux(transform):
    result, aux = transform(
        lambda x: (model(W, x), {"h": x * 2, "note": "text", "n": 3}), has_aux=True
    )(X)
    assert_same(result, transform(lambda x: model(W, x))(X))
    assert (aux["note"], aux["n"]) == ("text", 3)
    assert_close(aux["h"], X * 2)


def test_directions_follow_argnums_then_flattening_order():
    out = forward_laplacian(lambda a, b: a["y"] + 2 * a["x"] + 3 * b, argnums=(1, 0))(
        {"y": 0.0, "x": 0.0}, 0.0
    )
    assert out.jacobian.dense_array.tolist() == [3, 2, 1]


def test_gradient_has_the_structure_of_jax_grad():
    def f(p, t):
        return model(p["w"], p["x"][0]) * t

    p = {"w": W, "x": [X]}
    for argnums in (0, (0,), (1, 0)):
        value, grad, _ = value_grad_and_laplacian(f, argnums=argnums)(p, 0.5)
        assert_same((value, grad), jax.value_and_grad(f, argnums)(p, 0.5))


def test_complex_output_has_a_complex_gradient():
    assert_same(value_grad_and_laplacian(lambda t: jnp.exp(2j * t))(0.0), (1, 2j, -4))


def test_outputs_without_derivatives():
    def f(x):
        return x.argmax(), x > 0, jnp.linalg.slogdet(x[:3])[0], 2.5

    for got, zero, want in zip(forward_laplacian(f)(X), laplacian(f)(X), f(X), strict=True):
        assert isinstance(got, jax.Array)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(zero, np.zeros_like(want))


def test_each_call_sees_current_values():
    state = {"scale": 1.0}
    transformed = laplacian(lambda x: state["scale"] * x**2)
    assert transformed(1.0) == 2
    state["scale"] = 3.0
    assert transformed(1.0) == 6


@pytest.mark.parametrize("threshold", [0, "auto"])
@pytest.mark.parametrize(
    "weights", [2.0, normal(4, 1), normal(1, 3), normal(4, 3), [[1], [0], [2], [3]]]
)
def test_weights(weights, threshold):
    w = np.broadcast_to(weights, X.shape)
    out = forward_laplacian(lambda x: model(W, x), threshold, weights=weights)(X)
    assert_same(jax.tree.leaves(out), list(reference(lambda z: model(W, X + w * z), 0 * X)[0]))


def test_one_weight_serves_a_subtree():
    out = forward_laplacian(lambda a, b: a[0] * a[0] + a[1] ** 2 + b**2, weights=(2.0, 3.0))(
        [1.0, 1.0], 1.0
    )
    assert out.laplacian == 2 * (4 + 4 + 9)


def test_empty_input():
    out = forward_laplacian(lambda x: jnp.cos(x.sum()))(jnp.zeros((0, 3)))
    assert (out.x, out.jacobian.dense_array.shape, out.laplacian) == (1, (0,), 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_results_keep_the_function_s_dtype(dtype):
    def f(x):
        h = jnp.tanh(x @ W.astype(dtype))
        return jax.nn.softmax(h @ h.T) @ h / jnp.linalg.norm(x)

    x = jnp.asarray(X, dtype)
    out = jax.jit(forward_laplacian(f))(x)
    for got, want in zip(jax.tree.leaves(out), reference(f, x.astype(float))[0], strict=True):
        assert got.dtype == dtype
        assert (
            np.abs(got.astype(float) - want).max() < 8 * jnp.finfo(dtype).eps * np.abs(want).max()
        )


def test_mixed_float_types():
    def f(a, b):
        low = jnp.dot(
            a.astype(jnp.bfloat16), a.astype(jnp.bfloat16), preferred_element_type=jnp.float32
        )
        return low * b**2

    value, grad, lap = value_grad_and_laplacian(f, argnums=(0, 1))(
        jnp.array([1, 2], jnp.float32), np.float64(3)
    )
    assert (value, grad[0].tolist(), grad[1], lap) == (45, [18, 36], 30, 46)
    assert (grad[0].dtype, grad[1].dtype, lap.dtype) == (jnp.float32, jnp.float64, jnp.float64)


def test_a_dot_that_widens_to_float64_sums_in_float64():
    def f(x):
        return jnp.dot(x**2, np.float32([1, 1e-9]), preferred_element_type=jnp.float64) ** 2

    value, grad, lap = value_grad_and_laplacian(f)(jnp.ones(2, jnp.float32))
    assert (value.dtype, grad.dtype, lap.dtype) == (jnp.float64, jnp.float32, jnp.float64)
    assert_close(lap, 12 + 8e-9, rtol=1e-13)


def test_triples_chain():
    def first(x):
        return jnp.exp(1j * x @ W)

    def second(count, z, c):
        return (z**count).sum(0) * c

    chained = forward_laplacian(second)(2, forward_laplacian(first)(X), W[0])
    assert_same(chained, forward_laplacian(lambda x: second(2, first(x), W[0]))(X))


def test_triples_seed_their_own_directions():
    v = normal(2, 4, 3)
    hessian = jax.hessian(model, 1)(W, X)
    got = laplacian(model)(W, Triple(X, v, np.zeros_like(X)))
    assert_close(got, jnp.einsum("kab,abcd,kcd", v, hessian, v))
