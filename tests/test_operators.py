import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from sparselap import ForwardLaplacianOperator, LoopLaplacianOperator
from tests.oracle import assert_close, normal, reference

X = normal(4, 3)
OPERATORS = [
    ForwardLaplacianOperator(),
    ForwardLaplacianOperator(0.6),
    ForwardLaplacianOperator(sparsity_threshold=0),
    LoopLaplacianOperator(),
]
FUNCTIONS = {
    "real": lambda x: jnp.sin(x @ x.T).sum(),
    "complex": lambda x: jnp.exp(1j * x[0] * x[1]).sum(),
    "vector": lambda x: jnp.tanh(x).prod(1),
    "constant": lambda x: jnp.ones(2),
}


@pytest.mark.parametrize("operator", OPERATORS, ids=repr)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_laplacian_then_flat_gradient(operator, name):
    ((_, gradient, laplacian),) = reference(FUNCTIONS[name], X)
    jax.tree.map(assert_close, jax.jit(operator(FUNCTIONS[name]))(X), (laplacian, gradient))


@pytest.mark.parametrize("operator", OPERATORS[::3], ids=repr)
def test_no_inputs(operator):
    laplacian, gradient = operator(lambda x: jnp.sin(x).sum())(np.zeros((0, 3)))
    assert laplacian == 0 and gradient.shape == (0,)


@pytest.mark.parametrize("operator", [*OPERATORS, ForwardLaplacianOperator(weights=jnp.array(X))])
def test_copies_are_equal_and_serve_as_static_arguments(operator):
    run = jax.jit(lambda operator, x: operator(FUNCTIONS["real"])(x), static_argnums=0)
    for other in (copy.deepcopy(operator), pickle.loads(pickle.dumps(operator))):
        assert other == operator and hash(other) == hash(operator)
        jax.tree.map(assert_close, run(other, X), operator(FUNCTIONS["real"])(X))


def test_other_options_are_another_operator():
    options = [{}, {"weights": 2.0}, {"weights": X}, {"weights": 2 * X}, {"argnums": 0}]
    operators = [ForwardLaplacianOperator(t, **o) for t in ("auto", 1, 1.0) for o in options]
    assert len(set(operators)) == len(operators)


def test_options():
    operator = ForwardLaplacianOperator(argnums=1, has_aux=True, weights=2.0)
    (laplacian, gradient), aux = operator(lambda w, x: (w * (x**2).sum(), "aux"))(3.0, np.ones(2))
    assert (laplacian, list(gradient), aux) == (48, [12, 12], "aux")


def test_bad_options_fail_when_it_is_built():
    with pytest.raises(ValueError, match=r"test_operators.py:\d+: sparsity_threshold"):
        ForwardLaplacianOperator(-1)
    with pytest.raises(TypeError, match="treshold"):
        ForwardLaplacianOperator(treshold=6)


@pytest.mark.parametrize(("f", "x"), [(jnp.linalg.slogdet, X[:3]), (lambda d: d["x"], {"x": X})])
def test_the_loop_refuses_pytrees(f, x):
    with pytest.raises(TypeError, match=r"test_operators.py:\d+: .*one array"):
        LoopLaplacianOperator()(f)(x)


def test_two_arguments_need_argnums():
    with pytest.raises(TypeError, match="argnums"):
        ForwardLaplacianOperator()(jnp.vdot)(X, X)


def test_attributes_of_folx_point_to_their_replacements():
    with pytest.raises(AttributeError, match=r"test_operators.py:\d+: .*custom_laplacian"):
        sparselap.register_function("f", None)
    with pytest.raises(AttributeError, match="Triple"):
        _ = sparselap.api.FwdLaplArray
    out = sparselap.forward_laplacian(jnp.sin)(X)
    with pytest.raises(AttributeError, match="dense_array"):
        _ = out.jacobian.data
    assert not hasattr(sparselap, "register_function") and not hasattr(sparselap, "misspelt")


@pytest.mark.parametrize("f", [lambda x: x, lambda x, **kwargs: x])
def test_weights_in_the_call_point_to_the_option(f):
    with pytest.raises(TypeError, match=r"test_operators.py:\d+: .*\(f, weights=w\)"):
        sparselap.forward_laplacian(f)(X, weights=2.0)
    assert sparselap.laplacian(lambda x, weights: weights * x**2)(1.0, weights=3.0) == 6
