from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sparselap
from tests.oracle import computed, equations, normal, reference, traced

X = normal(7, 3).astype(np.float32)
W1, W2, OUT = (normal(*shape).astype(np.float32) / 3 for shape in ((3, 8), (16, 9), (9,)))


def network(x, w2=W2):
    h = jnp.tanh(x @ W1)
    h = jnp.concatenate([jax.nn.softmax(h @ h.T) @ h, h], -1)
    return jnp.tanh(jnp.tanh(h @ w2) @ W2[:9]) @ OUT


def changed_dots(precision, fn=network):
    def dots(**options):
        jaxpr = traced(fn, X, **options)
        return [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]

    pairs = zip(dots(jacobian_precision=precision), dots(), strict=True)
    return [a for a, b in pairs if a.params["precision"] != b.params["precision"]]


@pytest.mark.parametrize(
    ("precision", "dtype", "level"),
    [
        ("bfloat16", jnp.bfloat16, lax.Precision.DEFAULT),
        ("tensorfloat32", np.float32, lax.Precision.HIGH),
    ],
)
def test_only_jacobians_times_weights_change(precision, dtype, level):
    dots = changed_dots(precision)
    assert sorted(e.outvars[0].aval.size for e in dots) == [3 * 7 * 9, 21 * 7 * 9, 21 * 7 * 9]
    for eqn in dots:
        assert {v.aval.dtype for v in eqn.invars} == {np.dtype(dtype)}
        assert eqn.outvars[0].aval.dtype == np.float32
        assert eqn.params["precision"] == (level, level)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 5}])
def test_bfloat16_rounds_derivatives_and_not_values(options):
    (got,), (plain,) = (
        computed(network, X, jacobian_precision=p, **options) for p in ("bfloat16", None)
    )
    np.testing.assert_array_equal(got[0], plain[0])
    for a, b in zip(got[1:], reference(network, X)[0][1:], strict=True):
        assert a.dtype == np.float32
        assert 1e-5 < np.abs(a - b).max() / np.abs(b).max() < 2e-2


def test_complex_products_keep_their_imaginary_part():
    fn = partial(network, w2=W2 * np.complex64(1 + 0.2j))
    got = sparselap.laplacian(fn, jacobian_precision="bfloat16")(X)
    np.testing.assert_allclose(got, reference(fn, X)[0][2], rtol=2e-2, atol=1e-4)


def test_bad_name():
    with pytest.raises(ValueError, match=r"precision.py:\d+: .*'tensorfloat32' or 'bfloat16'"):
        sparselap.laplacian(network, jacobian_precision="float16")


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"threshold": 0}, {"threshold": 0, "chunk_size": 4}])
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("side", [0, 1])
def test_a_pair_of_precisions_turns_with_its_operands(side, rows, options):
    w, pair = normal(rows, 7), (lax.Precision.HIGHEST, lax.Precision.DEFAULT)

    def f(x):
        h = jnp.tanh(x * x.sum())
        return jnp.tanh(lax.dot(*[(w, h), (h.T, w.T)][side], precision=pair)).sum()

    given = [
        precision
        for eqn in equations(traced(f, X, **options))
        if eqn.primitive.name == "dot_general"
        for var, precision in zip(eqn.invars, eqn.params["precision"], strict=True)
        if sorted(var.aval.shape) == sorted(w.shape)
    ]
    assert len(given) >= 3 and set(given) == {pair[side]}
