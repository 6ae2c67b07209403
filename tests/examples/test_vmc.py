import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.vmc import __main__ as command
from examples.vmc import monte_carlo, network
from examples.vmc.molecules import MOLECULES

pytestmark = pytest.mark.slow

HE, LIH = MOLECULES["He"], MOLECULES["LiH"]
POSITIONS = np.random.default_rng(0).normal(size=(4, 3))


@pytest.fixture(autouse=True)
def _small_network(monkeypatch):
    monkeypatch.setattr(network, "LAYERS", 1)
    monkeypatch.setattr(network, "WIDTH", 4)


def screened(zeta, r):
    """Helium in a product of two 1s orbitals, whose energy is ζ² - 27ζ/8, lowest at 27/16."""
    return jnp.ones(()), -zeta * jnp.linalg.norm(r, axis=1).sum()


def screened_helium(zeta, walkers):
    walkers = monte_carlo.initial_walkers(HE, walkers, seed=0)
    return monte_carlo.Simulation(screened, HE, jnp.float64(zeta), walkers)


@pytest.mark.parametrize("name", network.NETWORKS)
def test_antisymmetric_in_electrons_of_equal_spin(name):
    psi = jax.jit(partial(network.wave_function, LIH, name, network.initial_params(LIH, name, 0)))
    sign, log_psi = psi(POSITIONS)
    for order in ([1, 0, 2, 3], [0, 1, 3, 2]):
        np.testing.assert_allclose(psi(POSITIONS[order]), (-sign, log_psi), rtol=1e-10)
    assert not np.isclose(psi(POSITIONS[[2, 1, 0, 3]])[1], log_psi)


def test_cusps_cancel_the_coulomb_singularities():
    psi = partial(network.wave_function, LIH, "lapnet")
    params = network.initial_params(LIH, "lapnet", 0)
    walkers = [
        [partner + distance * np.array([0.6, 0.0, 0.8]), *POSITIONS[1:]]
        for distance in (1e-4, 1e-5)
        for partner in (*LIH.nuclei, POSITIONS[1], POSITIONS[2])
    ]
    energies = jax.jit(partial(monte_carlo.local_energies, psi, LIH))(params, np.array(walkers))
    np.testing.assert_allclose(energies[:4], energies[4:], atol=0.1)


def test_error_bar_matches_the_scatter_about_a_known_energy(monkeypatch):
    monkeypatch.setattr(monte_carlo, "MOVES", 1)  # Successive measurements are then correlated.
    simulation = screened_helium(2.0, walkers=64)
    energies, errors = np.transpose([simulation.evaluate(100) for _ in range(30)])
    scores = (energies - (2.0**2 - 27 * 2.0 / 8)) / errors
    assert errors.mean() < 0.05
    assert abs(scores.mean()) < 4 / np.sqrt(len(scores))
    assert 0.6 < scores.std() < 1.5


def test_training_finds_the_best_screening():
    simulation = screened_helium(1.2, walkers=128)
    simulation.train(60)
    assert simulation.params == pytest.approx(27 / 16, abs=0.15)


def test_command_lowers_the_energy_and_plots_it(tmp_path, capsys):
    plot = tmp_path / "He.png"
    command.main(["He", "--steps=40", "--measurements=20", "--walkers=64", f"--plot={plot}"])
    energy, error = map(
        float, re.search(r"Energy +(\S+) ± (\S+)", capsys.readouterr().out).groups()
    )
    hartree_fock = -2.8617
    assert HE.exact_energy - 4 * error < energy < hartree_fock
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_command_stops_at_a_non_finite_energy(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "wave_function", lambda _, __, params, r: screened(jnp.nan, r))
    with pytest.raises(SystemExit, match="4 of 4 walkers is not finite"):
        command.main(["He", "--walkers=4", f"--plot={tmp_path / 'He.png'}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "option",
    ["--steps=0", "--walkers=1", "--seed=-1", "--network=mlp", "--plot=a.txt", "--plot=no/a.png"],
)
def test_command_refuses_a_bad_option(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(["He", option])
    assert f"argument {option.split('=')[0]}:" in capsys.readouterr().err
