import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import poisson

pytestmark = pytest.mark.slow


def test_exact_solution_solves_the_equation():
    points = poisson.sample(np.random.default_rng(0), 50)
    laplacian = jax.jit(jax.vmap(lambda x: jnp.trace(jax.hessian(poisson.exact)(x))))
    source = jax.jit(jax.vmap(poisson.source))
    np.testing.assert_allclose(-laplacian(points), source(points), rtol=1e-10)


def test_solution_and_network_vanish_on_the_boundary():
    rng = np.random.default_rng(0)
    params, x = poisson.initial_params(rng), rng.normal(size=poisson.DIMENSIONS)
    both = jax.jit(lambda x: (poisson.exact(x), poisson.network(params, x)))
    np.testing.assert_allclose(both(x / np.linalg.norm(x)), 0, atol=1e-13)


def test_points_fill_the_ball_uniformly():
    radii = np.linalg.norm(poisson.sample(np.random.default_rng(0), 10_000), axis=1)
    volumes = np.sort(radii) ** poisson.DIMENSIONS
    np.testing.assert_allclose(volumes, np.linspace(0, 1, len(radii)), atol=0.02)


def test_command_lowers_the_error_and_plots_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(poisson, "HIDDEN", (16, 16))
    monkeypatch.setattr(poisson, "TEST_POINTS", 500)
    plot = tmp_path / "poisson.png"
    poisson.main(["--steps=1000", f"--plot={plot}"])
    percent = float(re.search(r"Error +(\S+)%", capsys.readouterr().out).group(1))
    assert percent < 15  # An untrained network is about 100% off.
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("option", ["--steps=0", "--seed=-1", "--plot=a.txt", "--plot=no/a.png"])
def test_command_refuses_a_bad_option(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        poisson.main([option])
    assert f"argument {option.split('=')[0]}:" in capsys.readouterr().err
