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
        lambda r: jnp.log(jnp.exp(1j * r @ K)),
        lambda r: [jnp.sign(jnp.cos(r @ K)), jnp.log(jnp.abs(jnp.cos(r @ K)))],
    ],
    ids=["complex logarithm", "logarithm of a phase", "standing wave"],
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


@pytest.mark.parametrize("phase", [lambda angle: angle, lambda angle: jnp.exp(1j * angle)])
def test_a_wave_packet_as_phase_and_logarithm(phase):
    r = normal(3)
    energy = kinetic_energy(lambda r: (phase(r @ K[:, 0]), -r @ r / 2))(r)
    assert_close(energy, (3 - ((1j * K[:, 0] - r) ** 2).sum()) / 2)


@pytest.mark.core
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "log_psi",
    [
        lambda r: jax.nn.logsumexp(-(r**2), b=np.array([1, -2, 3]), return_sign=True),
        lambda r: jax.nn.logsumexp(-(r**2), b=jnp.sign(r), return_sign=True),
        lambda r: jax.nn.logsumexp(-(r**2), b=jnp.exp(1j * r), return_sign=True),
        lambda r: jnp.linalg.slogdet(jnp.outer(r, r) + np.eye(3))[::-1],
        lambda r: (r @ K, jnp.zeros(4)),
    ],
)
def test_a_pair_in_the_wrong_order_is_refused(log_psi, chunk_size):
    with pytest.raises(ValueError, match=r"test_kinetic.py:\d+: .*swap it.*pure phase"):
        jax.eval_shape(kinetic_energy(log_psi, chunk_size=chunk_size), normal(3))


@pytest.mark.core
def test_a_complex_sign_is_a_phase_under_a_gradient_too():
    def pair(k, r):
        return jax.nn.logsumexp(-(r**2), b=jnp.exp(1j * k * r), return_sign=True)[::-1]

    def whole(k, r):
        return jnp.log(jnp.exp(1j * k * r - r**2).sum())

    got, want = (
        jax.jit(
            lambda k, f=f: jax.jvp(lambda k: kinetic_energy(f, argnums=1)(k, normal(3)), [k], [k])
        )
        for f in (pair, whole)
    )
    assert_close(got(0.7), want(0.7))
