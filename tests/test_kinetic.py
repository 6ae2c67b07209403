import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import kinetic_energy
from tests.oracle import assert_close, normal, reference

norm = jnp.linalg.norm
K = normal(3, 4)


def test_hydrogen_ground_state():
    r = 3 * normal(20, 3)
    energy = jax.vmap(kinetic_energy(lambda r: -norm(r)))(r) - 1 / norm(r, axis=1)
    assert_close(energy, np.full(20, -0.5))


def test_hookes_atom():
    def log_psi(r):
        return jnp.log1p(norm(r[0] - r[1]) / 2) - (r**2).sum() / 4

    def energy(r):
        return kinetic_energy(log_psi)(r) + (r**2).sum() / 8 + 1 / norm(r[0] - r[1])

    assert_close(jax.jit(jax.vmap(energy))(normal(20, 2, 3)), np.full(20, 2.0))


@pytest.mark.parametrize(
    "log_psi",
    [
        lambda r: 1j * r @ K,
        lambda r: (jnp.exp(1j * r @ K), jnp.zeros(4)),
        lambda r: (r @ K, jnp.zeros(4)),
        lambda r: [jnp.sign(jnp.cos(r @ K)), jnp.log(jnp.abs(jnp.cos(r @ K)))],
    ],
    ids=["complex logarithm", "complex phase", "real angle", "standing wave"],
)
def test_plane_waves_as_four_states(log_psi):
    assert_close(kinetic_energy(log_psi)(normal(3)), (K**2).sum(0) / 2)


def test_phase_of_a_complex_determinant_counts():
    def matrix(r):
        return jnp.exp(1j * r @ K) * (2 + jnp.tanh(r @ K))

    r = normal(4, 3)
    ((psi, _, laplacian),) = reference(lambda r: jnp.linalg.det(matrix(r)), r)
    assert_close(
        jax.jit(kinetic_energy(lambda r: jnp.linalg.slogdet(matrix(r))))(r), -laplacian / psi / 2
    )


def test_real_sign_gives_a_real_energy():
    energy = kinetic_energy(lambda r: jnp.linalg.slogdet(jnp.sin(r @ K)))(normal(4, 3))
    assert energy.dtype == jnp.float64


@pytest.mark.parametrize(
    "masses",
    [2, np.float32(1836.15), np.array([[1.0], [4.0], [np.inf]]), np.arange(1, 10).reshape(3, 3)],
)
def test_masses(masses):
    r = normal(3, 3)
    expected = -((-np.sin(r) + np.cos(r) ** 2) / masses).sum() / 2
    assert_close(kinetic_energy(lambda r: jnp.sin(r).sum(), masses)(r), expected)


def test_masses_follow_a_pytree_and_have_gradients():
    def energy(heavy):
        x = {"electron": jnp.zeros(3), "proton": jnp.zeros(3)}
        return kinetic_energy(
            lambda x: -sum((r**2).sum() for r in x.values()), {"electron": 1, "proton": heavy}
        )(x)

    assert_close(jax.value_and_grad(energy)(2.0), (4.5, -0.75))


def test_constant_wave_function():
    assert kinetic_energy(lambda r: jnp.ones(2))(normal(3)).tolist() == [0, 0]
