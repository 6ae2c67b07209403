"""Second derivatives are right over float32's range, though their factors are not within it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import sparselap
from tests.oracle import assert_close, normal, primitives, reference

X = normal(4, 3).astype(np.float32)
CENTRES = np.float32([[0, 0, 0.7], [0, 0, -0.7]])


def assert_right(f, x, rtol=1e-3, **options):
    (_, _, want), x = reference(f, np.asarray(x, float))[0], np.asarray(x, np.float32)
    got = jax.jit(sparselap.laplacian(f, **options))(x)
    assert jnp.finfo(got.dtype).bits == 32
    np.testing.assert_allclose(got, want, rtol)


def assert_jacobian_is_right(f, x, **options):
    (_, want, _), x = reference(f, np.asarray(x, float))[0], np.asarray(x, np.float32)
    _, got, _ = jax.tree.leaves(jax.jit(sparselap.forward_laplacian(f, **options))(x))
    np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max())


PROGRAMS = {
    "log of a product of orbitals": (
        lambda r: jnp.log(jnp.exp(-jnp.linalg.norm(r, axis=1)).prod()),
        np.tile([3.24, 4.32, 0.0], (14, 1)),
    ),
    "root of a density": (
        lambda r: jnp.sqrt((jnp.exp(-((r - CENTRES) ** 2).sum(-1)) ** 2).sum()),
        [3.6, 3.6, 0.6],
    ),
    "Coulomb potential in SI units": (
        lambda r: 1.44e-9 / jnp.sqrt((r * r * np.float32([1, 1, 2])).sum()),
        [6e-11, 7e-11, 1e-11],
    ),
    "tail of an orbital": (lambda r: jnp.exp(-jnp.linalg.norm(r)), [48, 64, 0]),
    "envelopes in SI units": (
        lambda r: jnp.exp(-jnp.linalg.norm(r) * np.float32([1e10, 3e10])),
        [6e-11, 7e-11, 1e-11],
    ),
    "parabola through a huge sum": (lambda x: jnp.log(jnp.exp(50 * x).sum() * 2) ** 2 / 50, [1]),
    "cube of a small modulus": (lambda x: abs(x * 2.0**60 * (1 + 2j)) ** 3, [2.0**-80]),
    "powers of a tiny operand": (lambda x: x ** np.float32([0.9, 1.5, 2, 2.5]), [1e-23]),
    "a tiny operand with a huge slope": (lambda x: jnp.log1p(1e9 * x), [1e-37]),
    "an operand that is tiny by chance": (lambda x: jnp.exp(x) + (1 + x) ** -1, [1e-35, 0]),
}


@pytest.mark.core
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    assert_right(*PROGRAMS[name])


def positive(x):
    return (jnp.sin(x + x.mean(0)) ** 2).sum(0) + 0.5


# Each has the largest exponent of two at which its value and its slope are normal floats.
FUNCTIONS = {
    "log": (jnp.log, 120),
    "log1p": (jnp.log1p, 110),
    "sqrt": (jnp.sqrt, 120),
    "cbrt": (jnp.cbrt, 120),
    "rsqrt": (lax.rsqrt, 78),
    "reciprocal": (lambda u: u**-1, 58),
    "power": (lambda u: u**0.3, 120),
    "fifth power": (lambda u: u**5, 22),
    "entropy": (lambda u: u * jnp.log(u), 110),
    "quotient in a chain": (lambda u: jnp.log(u) / jnp.sqrt(u), 72),
    "angle": (lambda u: jnp.arctan2(u[:1], u[1:].sum()).repeat(3), 120),
    "complex log": (lambda u: jnp.log(u + 2j * u[::-1]), 120),
}


@pytest.mark.parametrize("options", [{"sparsity_threshold": 1.0}, {"chunk_size": 5}])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operand_of_any_size(name, options):
    fn, most = FUNCTIONS[name]

    def f(x, scale):
        return fn((positive(x) * scale)[::-1])

    scales = 2.0 ** np.linspace(-most, most, 9).round()
    plain = jax.vmap(
        lambda s: jnp.trace(
            jax.jacfwd(jax.jacfwd(f))(X.astype(float), s).reshape(3, 12, 12), 0, 1, 2
        )
    )
    ours = jax.vmap(sparselap.laplacian(f, argnums=0, **options), (None, 0))
    np.testing.assert_allclose(jax.jit(ours)(X, np.float32(scales)), jax.jit(plain)(scales), 1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_gradients_by_parameters(scale):
    def energy(w):
        def f(x):
            return jnp.log((positive(x * w) * scale).sum())

        return sparselap.laplacian(f)(X.astype(w.dtype))

    grad = jax.jit(jax.grad(energy))
    np.testing.assert_allclose(grad(np.float32(0.7)), grad(np.float64(0.7)), 1e-3)


def test_a_curvature_of_zero_has_its_gradient():
    def energy(w):
        return sparselap.laplacian(lambda x: jnp.sinh(2 * x + w).sum())(np.zeros(1))

    assert_close(jax.grad(energy)(0.0), 4.0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(dtype):
    got = sparselap.laplacian(lambda x: jnp.exp(16 * x))(jnp.array([2.0**-16], dtype))
    assert got.dtype == dtype and abs(float(got[0]) - 256) <= 2


@pytest.mark.core
@pytest.mark.parametrize("activation", [jnp.tanh, jnp.sin, jnp.square, nn.silu, nn.gelu])
def test_activations_need_no_scaling(activation):
    assert "bitcast_convert_type" not in primitives(lambda x: activation(x @ X.T + 1), X)


def density(x):
    return (jnp.exp(-x * x) * np.float32(2.0**84)).sum()


# A slope times a constant, or times an earlier slope, is out of range, though no derivative is.
SLOPES = {
    "chemical potential in SI units": lambda x: 4e-21 * jnp.log(density(x)),
    "inside a chain": lambda x: (lambda n: n * (4e-21 * jnp.log(n)))(density(x)),
    "after a broadcast": lambda x: 4e-21 * jnp.log(density(x) * np.float32([1, 3])),
    "tiny array": lambda x: np.float32([4e-21, 1e-21]) * jnp.log(density(x) * np.float32([1, 3])),
    "tiny density": lambda x: 2.0**-100 * jnp.log(density(x) * 2.0**-126 * np.float32([1, 3])),
    "tiny quotient": lambda x: jnp.outer((u := x * 2.0**-91 / jnp.linalg.norm(x)) * 2.0**91, u),
    "tiny numerator": lambda x: 2.0**-60 / (density(x) * 2.0**-44)[None].sum(),
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_product_of_slopes_that_is_out_of_range(name):
    assert_right(SLOPES[name], [0.3, -0.2, 0.1])
    assert_jacobian_is_right(SLOPES[name], [0.3, -0.2, 0.1])


@pytest.mark.parametrize("threshold", [0, 1.0])
def test_a_saturated_softmax_hides_no_later_derivative(threshold):
    assert_jacobian_is_right(lambda x: nn.softmax(2.0**47 * x) * x, X, sparsity_threshold=threshold)
