import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import linalg

from sparselap import forward_laplacian, laplacian
from sparselap.custom_hessian import determinants
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Value
from tests.cases import with_jvp
from tests.oracle import (
    assert_agrees,
    assert_close,
    dot_flops,
    largest_array,
    normal,
    primitives,
    reference,
)

X = normal(5, 3)


def orbitals(x):
    return jnp.sin(x @ normal(3, len(x)) + 1)


MATRICES = {
    "row-local": orbitals,
    "column-local": lambda x: orbitals(x).T,
    "dense": lambda x: orbitals(x + jnp.tanh(x).mean(0)),
    "pairs": lambda x: jnp.exp(-((x[:, None] - x[::-1]) ** 2).sum(-1) / 4),
    "two rows for each particle": lambda x: orbitals(x[:2].repeat(2, 0) * np.arange(1, 5)[:, None]),
    "complex": lambda x: orbitals(x) * jnp.exp(1j * orbitals(x) ** 2),
    "complex and dense": lambda x: orbitals(x) + 1j * orbitals(x - x.mean(0)).T,
    "batched": lambda x: jnp.stack([orbitals(x), orbitals(2 * x[::-1])]),
}


@pytest.mark.parametrize("function", [linalg.slogdet, linalg.det, linalg.inv])
@pytest.mark.parametrize("matrix", MATRICES)
def test_agrees_and_factors_once(function, matrix):
    def f(x):
        return function(MATRICES[matrix](x))

    assert_agrees(f, X, thresholds=["auto"])
    assert primitives(f, X)["lu"] == 1


@pytest.mark.core
@pytest.mark.parametrize("function", [linalg.slogdet, linalg.det])
@pytest.mark.parametrize("matrix", ["row-local", "column-local", "complex", "batched"])
def test_local_determinants_need_only_the_inverse(function, matrix):
    def f(x):
        return function(MATRICES[matrix](x))

    x = normal(90, 3)
    assert largest_array(f, x, threshold=6) <= 2 * 3 * 90 * 90
    assert dot_flops(f, x) < 90**3


@pytest.mark.core
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (6, 6), (4, 6, 6)])
def test_this_jax_s_slogdet_is_recognised(shape, dtype):
    jaxpr = jax.make_jaxpr(linalg.slogdet)(np.ones(shape, dtype))
    assert any(
        map(
            determinants.match_slogdet,
            flatten(jaxpr, [Value(jaxpr.in_avals[0], tracked=True)]).nodes,
        )
    )


@pytest.mark.core
@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_along_any_axis_takes_the_closed_form(n, axis):
    def f(x):
        return jax.vmap(linalg.slogdet, axis)(
            jnp.moveaxis(jnp.sin(x @ normal(3, n * n)).reshape(-1, n, n), 0, axis)
        )

    assert_agrees(f, X[:3], thresholds=["auto"])
    assert primitives(f, X[:3])["custom_linear_solve"] == 0


def test_other_functions_with_the_same_body_keep_their_rules():
    doubled = functools.wraps(linalg.slogdet)(
        with_jvp(lambda a: linalg.slogdet(a)[1], lambda a, t: (a * t).sum())
    )
    assert_agrees(
        lambda x: (jax.jit(doubled)(orbitals(x)), linalg.slogdet(orbitals(x), method="qr")), X
    )


def leibniz(a):
    orders = np.array(list(itertools.permutations(range(len(a)))))
    return np.linalg.det(np.eye(len(a))[orders]).round() @ a[np.arange(len(a)), orders].prod(1)


@pytest.mark.parametrize(
    "point",
    [
        normal(4, 4)[[0, 0, 1, 2]],
        normal(4, 4) * [0, 1, 1, 1],
        np.diag([0.0, 2, 0, 3]),
        np.zeros((4, 4)),
        1e6 * normal(4, 4),
        np.eye(4, k=1),
        np.eye(4, k=1) + 1e-12 * normal(4, 4),
        1j * np.eye(4, k=2),
    ],
    ids=["equal rows", "zero column", "rank two", "zero", "large", "shift", "near", "complex"],
)
def test_det_is_right_at_singular_matrices(point):
    def of(det):
        return lambda v: det(point + jnp.sin(normal(4, 4, 3) @ v) + (v @ v))

    assert_agrees(of(linalg.det), np.zeros(3), expected=reference(of(leibniz), np.zeros(3)))


@pytest.mark.parametrize("n", [4, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-10)])
def test_det_is_right_at_sparse_matrices(n, dtype, tolerance):
    """Most are singular, and many have more zero pivots than null vectors."""
    points = normal(200, 2, n, n).round() * (normal(200, 2, n, n, seed=1) > 0.2)

    def of(det, dtype):
        def f(v, point):
            return det(point + jnp.sin(normal(n, n, 3).astype(dtype) @ v))

        return lambda point: (functools.partial(f, point=point), np.zeros(3, dtype))

    def ours(point):
        f, v = of(linalg.det, dtype)(point)
        y = forward_laplacian(f)(v)
        return y.x, y.dense_jacobian.T, y.laplacian

    def exact(point):
        f, v = of(jax.vmap(leibniz), float)(point)
        return f(v), jax.jacfwd(f)(v), jnp.trace(jax.hessian(f)(v), 0, 1, 2)

    got, want = jax.jit(jax.vmap(ours))(points.astype(dtype)), jax.jit(jax.vmap(exact))(points)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def test_the_laplacian_of_det_has_derivatives():
    def energy(det, w):
        return laplacian(lambda v: det(normal(4, 4) + w + jnp.sin(normal(4, 4, 3) @ v)))(
            np.zeros(3)
        )

    for outer in (jax.grad, laplacian):
        got, want = (outer(functools.partial(energy, det))(0.1) for det in (linalg.det, leibniz))
        assert_close(got, want)


def test_singular_slogdet_has_jax_s_value():
    sign, logarithm = forward_laplacian(linalg.slogdet)(jnp.ones((3, 3)))
    assert (sign, logarithm.x) == (0, -np.inf)


def test_solve_with_each_side_constant_and_an_iterative_solver():
    def spd(x):
        return orbitals(x) @ orbitals(x).T + jnp.eye(5)

    def f(solve, x):
        return solve(spd(x), X[:, 0]), solve(spd(X), x[:, 0] ** 2), solve(spd(x), x[:, 1])

    def cg(a, b):
        return jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, tol=1e-14)[0]

    expected = reference(functools.partial(f, linalg.solve), X)
    for solve in (linalg.solve, cg):
        assert_agrees(functools.partial(f, solve), X, expected=expected, thresholds=["auto"])


def test_the_value_of_a_singular_det_has_a_gradient():
    a = normal(4, 4) * [[1], [1], [1], [0]]
    assert_close(
        jax.jit(jax.grad(lambda a: forward_laplacian(linalg.det)(a).x))(a), jax.grad(leibniz)(a)
    )


def test_slogdet_by_qr_takes_the_closed_form():
    assert (
        largest_array(lambda x: linalg.slogdet(orbitals(x), method="qr"), normal(90, 3))
        <= 3 * 90 * 90
    )


def beside_a_rule_with_a_local_constant(y):
    c = jnp.arange(3.0).sum()
    return with_jvp(lambda y: jnp.sin(c * y), lambda y, t: c * jnp.cos(c * y) * t)(y)


@pytest.mark.core
@pytest.mark.parametrize(
    "after", [lambda y: jnp.sqrt(1 + y + y * y), jax.jit(beside_a_rule_with_a_local_constant)]
)
def test_a_singular_det_keeps_its_derivatives_whatever_follows(after):
    """The first two columns are equal, which gives JAX's rule a zero pivot that is not the last."""
    m = np.triu(np.ones((4, 4)))
    m[1, 1] = 0
    got = jax.jit(laplacian(lambda t: after(jnp.linalg.det(m + t * np.diag([1.0, 1, 0, 0])))))(0.0)
    assert_close(got, jax.jit(laplacian(lambda t: after((1 + t) * t)))(0.0))
    assert abs(got) > 1
