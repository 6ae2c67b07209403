"""A matrix for each particle, coefficients beside the gradient, and the divergence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag
from jax.sharding import PartitionSpec

import sparselap
from benchmarks import models
from sparselap.diagnostics import attribution
from tests.interpreter.execution.meshes import cube, mesh
from tests.interpreter.programs import STEPS, run
from tests.oracle import WHOLE, assert_close, normal
from tests.sparsity.uneven import test_pair_lists as pairs
from tests.sparsity.uneven.layers import nearest, ring_with_hubs

N = 12
X, A = normal(N, 2), normal(N, 2, 2)  # Indefinite, and not symmetric.


def derivatives(fn, *args):
    """The gradient and the Hessian, with the flat inputs last."""
    flat, unravel = ravel_pytree(args)

    def of_flat(z):
        return fn(*unravel(z))

    return jax.jit(lambda z: (jax.jacfwd(of_flat)(z), jax.jacfwd(jax.jacfwd(of_flat))(z)))(flat)


def contracted(fn, x, a):
    return (derivatives(fn, x)[1] * block_diag(*a)).sum((-2, -1))


MODELS = {
    "rows": lambda x: jnp.sin(x) * x[::-1],
    "attention": lambda x: jnp.tanh(jax.nn.softmax(x @ x.T) @ x),
    "determinant": lambda x: jnp.linalg.slogdet(jnp.cos(x @ normal(2, N)) + 3 * jnp.eye(N))[1],
    "neighbours": lambda x: jnp.tanh((x[nearest(x, 2)] * x[:, None, ::-1]).sum(1)),
    "pair list": pairs.traced(pairs.network([], "slogdet"), pairs.edge_list(N, N)),
    "hubs": lambda x: jnp.sin(
        jax.ops.segment_sum(x[ring_with_hubs(N, (3, 20))[0]], ring_with_hubs(N, (3, 20))[1], N)
    ),
    "no sparse rule": lambda x: jnp.cumprod(jnp.sin(x), 1),
    "custom rule": lambda x: jax.vmap(cube)(x * x[0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_matrix_for_each_particle(name):
    expected = contracted(MODELS[name], X, A)
    for options in ({}, {"sparsity_threshold": 0, "chunk_size": 5}):
        assert_close(jax.jit(sparselap.second_order(MODELS[name], A, **options))(X), expected)


@settings(max_examples=settings().max_examples // 4)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(STEPS)), st.just(0), st.integers(0, 3), st.integers(0, 9999)
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["auto", 0, 4]),
    st.sampled_from([WHOLE, 1, 4]),
)
def test_every_coefficient_in_random_programs(program, threshold, chunk_size):
    args, a = (np.float64(0.3), normal(3, 3), normal(2)), (0.5, normal(3, 3, 3), normal(2, 2))
    b = (1j, normal(3, 3, seed=1), 2 - 1j)

    def fn(t, x, y):
        return sum(
            jnp.sin(z).real.sum() for z in jax.tree.leaves(run(program, x * t, x[:, :2] * y))
        )

    try:
        gradient, hessian = derivatives(fn, *args)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # JAX refuses some empty arrays.
        hessian = np.nan
    assume(np.isfinite(hessian).all())
    hessian = (hessian + hessian.T) / 2  # Some steps have rules that are no true derivatives.
    drift = np.concatenate([[b[0]], b[1].ravel(), [b[2]] * 2])
    expected = (hessian * block_diag(a[0], *a[1], a[2])).sum() + gradient @ drift
    out = jax.jit(sparselap.forward_laplacian(fn, threshold, a=a, b=b, chunk_size=chunk_size))(
        *args
    )
    assume(isinstance(out, sparselap.Triple))
    assert_close(out.dense_jacobian, gradient)
    assert_close(out.laplacian, expected)


def test_blocks_across_devices():
    fn, spec = MODELS["attention"], PartitionSpec()
    operator = sparselap.second_order(fn, A[:1], axis_name="directions")
    split = jax.shard_map(operator, mesh=mesh(directions=4), in_specs=spec, out_specs=spec)
    assert_close(jax.jit(split)(X), contracted(fn, X, np.repeat(A[:1], N, 0)))


@pytest.mark.core
def test_the_gradient_in_the_matrices_is_the_hessians_blocks():
    def fn(x):
        return MODELS["attention"](x).sum()

    got = jax.jit(jax.grad(lambda a: sparselap.second_order(fn, a)(X)))(np.zeros_like(A))
    assert_close(got, np.einsum("iaib->iab", derivatives(fn, X)[1].reshape(N, 2, N, 2)))


def test_mass_matrices():
    fn, masses = MODELS["determinant"], A @ A.mT + np.eye(2)
    gradient, hessian = derivatives(fn, X)
    inverse = block_diag(*np.linalg.inv(masses))
    expected = -((hessian + np.outer(gradient, gradient)) * inverse).sum() / 2
    assert_close(jax.jit(sparselap.kinetic_energy(fn, masses))(X), expected)


def total_flops(fn, *args):
    return sum(count for _, count in attribution.costs(jax.make_jaxpr(fn)(*args)))


def test_mass_matrices_cost_little():
    fn, params, walkers = models.lapnet(32, 1)

    def cost(masses):
        energy = sparselap.kinetic_energy(fn, masses, argnums=1, chunk_size=WHOLE)
        return total_flops(energy, params, walkers[0].reshape(32, 3))

    assert cost(np.ones((32, 3, 3)) + np.eye(3)) <= 1.3 * cost(1.0)


@pytest.mark.core
def test_time_keeps_its_gradient_without_a_coefficient():
    def u(t, x):
        return jnp.sin(x * t) * x[0]

    gradient, hessian = derivatives(u, 0.3, X[0])
    out = sparselap.forward_laplacian(u, a=(0, 1))(0.3, X[0])
    assert_close(out.dense_jacobian, gradient.T)
    assert_close(out.laplacian, np.trace(hessian[:, 1:, 1:], 0, 1, 2))
    only_b = sparselap.forward_laplacian(u, b=(2, 0))(0.3, X[0])
    assert_close(only_b.laplacian, np.trace(hessian, 0, 1, 2) + 2 * gradient[:, 0])


@pytest.mark.parametrize("second", [{"a": 0}, {"a": normal(4, 4)}, {"sigma": normal(4, 2)}])
def test_a_complex_drift(second):
    def fn(x):
        return jnp.exp(1j * x.sum()) * x

    x, b = normal(4), normal(4) + 1j * normal(4, seed=1)
    expected = sparselap.second_order(fn, **second)(x) + jax.jacfwd(fn)(x) @ b
    assert_close(sparselap.second_order(fn, b=b, **second)(x), expected)


def test_diagnostics_take_the_coefficients():
    options, fn = {"a": (0, A[:3]), "b": (1j, 2)}, lambda t, x: jnp.sin(t * x).prod(1)
    sparselap.check(fn, 0.3, X[:3], **options)
    assert sparselap.explain(fn, 0.3, X[:3], **options).rows
    best = sparselap.tune(fn, 0.3, X[:3], sparsity_threshold=0, chunk_size=None, **options).best
    assert best["a"] is options["a"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(sparselap.second_order, a=normal(N, 2, 3)), r"\(12, 2, 2\) for a matrix"),
        (partial(sparselap.forward_laplacian, a=1, weights=2), "Drop `weights`"),
        (lambda f: sparselap.divergence(lambda x: x[0]), "like the input"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=rf"test_coefficients.py:\d+: .*{message}"):
        call(jnp.sin)(X)


def pair_field(x):
    offsets = x[:, None] - x
    h = jnp.tanh(jnp.tanh(offsets @ normal(x.shape[1], 32)) @ normal(32, 32) / 6)
    return (offsets * (h @ normal(32, 1))).sum(1)


@pytest.mark.parametrize(
    "fn",
    [
        pair_field,
        *map(MODELS.get, ("attention", "neighbours", "hubs", "custom rule")),
        jnp.ones_like,
    ],
)
def test_divergence(fn):
    expected = np.trace(jax.jit(jax.jacfwd(fn))(X).reshape(2 * N, -1))
    for options in ({}, {"sparsity_threshold": 0, "chunk_size": 5}):
        assert_close(jax.jit(sparselap.divergence(fn, **options))(X), expected)


def test_divergence_of_a_pytree_has_gradients():
    def field(w, z):
        return {"p": jnp.sin(w * z["q"] * z["p"]), "q": 1j * z["q"] ** 2}

    z = {"p": normal(3), "q": normal(3, seed=1)}
    got = jax.grad(lambda w: sparselap.divergence(field, argnums=1)(w, z).real)(0.5)
    assert_close(got, jax.grad(lambda w: (w * z["q"] * jnp.cos(w * z["q"] * z["p"])).sum())(0.5))


def test_the_divergence_of_a_pair_field_is_cheap():
    x = normal(64, 3)
    ours = total_flops(sparselap.divergence(pair_field, chunk_size=WHOLE), x)
    assert 10 * ours <= total_flops(jax.jacfwd(pair_field), x)


@pytest.mark.parametrize("determinant", [jnp.linalg.det, lambda a: jnp.linalg.slogdet(a)[1]])
def test_a_block_that_couples_the_rows_of_a_determinant(determinant):
    def fn(x):
        return determinant(jnp.sin(x.reshape(4, 1) * np.arange(1.0, 5) + 1))

    assert_close(jax.jit(sparselap.second_order(fn, A[:2]))(X[:2]), contracted(fn, X[:2], A[:2]))


@pytest.mark.parametrize("space", [1, np.eye(2)])
def test_a_zero_coefficient_hides_an_infinite_curvature(space):
    out = sparselap.forward_laplacian(lambda t, x: t**1.5 + (x**3).sum(), a=(0, space))
    assert_close(out(0.0, np.ones(2)).laplacian, 12.0)


def test_a_divergence_ignores_what_is_off_the_diagonal():
    def field(x):
        return jnp.stack([x[0] + jnp.sqrt(x[1]), x[1]])

    assert [sparselap.divergence(field, t)(np.array([1.0, 0])) for t in ("auto", 1.0)] == [2, 2]


def test_traced_masses_in_a_list():
    energy = jax.jit(lambda m: sparselap.kinetic_energy(lambda x: x.sum(), [m, 2 * m])(X[0]))
    assert_close(energy(1.0), -0.75)


@pytest.mark.parametrize("shape", [(3, 3), (2, 2), (2, 3, 3)])
@pytest.mark.parametrize("diagonal", [False, True])
def test_one_matrix_is_not_taken_for_a_number_for_each_coordinate(shape, diagonal):
    def f(r):
        return jnp.sin(r @ normal(side, 2)).prod()

    side, r = shape[-1], normal(*shape)
    matrix = np.diag(np.arange(1.0, side + 1)) + (0 if diagonal else 0.25)
    given = matrix.reshape((1,) * (r.ndim - 2) + matrix.shape)
    for operator in (
        sparselap.second_order(f, given),
        lambda r: sparselap.second_order(lambda p: f(p[1]), (0, given))((0.5, r)),
        sparselap.forward_laplacian(f, a=given),
        sparselap.kinetic_energy(f, masses=given),
    ):
        with pytest.raises(ValueError, match=r"test_coefficients.py:\d+.*None.*matrix.*np.eye"):
            operator(r)
    hessian = jax.hessian(lambda z: f(z.reshape(shape)))(r.ravel())
    as_matrix = np.kron(np.eye(r.size // side), matrix)
    as_numbers = np.diag(np.broadcast_to(given, shape).ravel())
    for a, full in ((given[None], as_matrix), (given[..., None] * np.eye(side), as_numbers)):
        assert_close(jax.jit(sparselap.second_order(f, a))(r), (full * hessian).sum())


@pytest.mark.parametrize("a", [np.full((3, 3), 2.0), 1 + normal(3, 3) ** 2])
def test_numbers_that_are_uniform_or_not_symmetric_need_no_other_spelling(a):
    r = normal(3, 3)
    assert_close(sparselap.second_order(lambda r: (r**2).sum(), a)(r), 2 * a.sum())
    energy = sparselap.kinetic_energy(lambda r: r.sum(), masses=a)(r)
    assert_close(energy, -(1 / a).sum() / 2)


def test_particles_on_a_line_may_share_one_matrix():
    def f(x):
        return -(x**2).sum() / 2

    x, matrix = jnp.zeros((4, 1)), np.full((1, 1, 1), 2.0)
    assert sparselap.second_order(f, a=matrix)(x) == -8
    assert sparselap.kinetic_energy(f, matrix)(x) == 1
    assert sparselap.kinetic_energy(f, matrix[0])(x[0]) == 0.25
