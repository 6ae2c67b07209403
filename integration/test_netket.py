import pickle
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from sparselap.netket import KineticEnergy
from tests.oracle import assert_close
from tests.snippets import run_examples

PARTICLES = nk.experimental.hilbert.Particle
FREE = PARTICLES(N=3, geometry=nk.experimental.geometry.FreeSpace(d=2))
BOX = PARTICLES(N=3, geometry=nk.experimental.geometry.Cell(d=2, L=4.0, pbc=True))
MASSES = np.array([1.0, 2.0, 7.0])


class Trapped(nn.Module):
    dtype: type

    @nn.compact
    def __call__(self, x):
        h = nn.Dense(5, param_dtype=self.dtype)(x.reshape(*x.shape[:-1], -1, 2))
        h = nk.nn.log_cosh(nn.Dense(4, param_dtype=self.dtype)(0.3 * h + h.mean(-2, keepdims=True)))
        return 0.1 * h.sum((-2, -1)) - self.param("width", lambda _: 3.0) * (x**2).sum(-1)


MODELS = {
    "gaussian": (FREE, nk.models.Gaussian(param_dtype=float)),
    "real": (FREE, Trapped(float)),
    "complex": (FREE, Trapped(complex)),
    "deep set": (BOX, nk.models.DeepSetRelDistance(BOX, 2, 2, (6, 6), (6, 1), cusp_exponent=2)),
}


def state(name, **options):
    hilbert, model = MODELS[name]
    sampler = nk.sampler.MetropolisGaussian(hilbert, sigma=0.3, n_chains=8, sweep_size=4)
    return nk.vqs.MCState(sampler, model, n_samples=32, seed=0, sampler_seed=1, **options)


def hamiltonian(kinetic):
    return kinetic + 0.5 * nk.operator.PotentialEnergy(kinetic.hilbert, lambda x: (x**2).sum())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mass", [2.0, MASSES.repeat(2)], ids=["equal", "unequal"])
def test_energy_and_gradient_agree_with_its_own(name, mass):
    psi = state(name)
    ours, theirs = (
        hamiltonian(kind(psi.hilbert, mass)) for kind in (KineticEnergy, nk.operator.KineticEnergy)
    )
    (got, gradient), (want, expected) = psi.expect_and_grad(ours), psi.expect_and_grad(theirs)
    assert_close(got.mean, want.mean)
    assert_close(got.variance, want.variance)
    assert_close(psi.expect(ours).mean, want.mean)
    jax.tree.map(assert_close, gradient, expected)


def test_one_mass_for_each_particle_with_chunks_and_options():
    psi = state("complex", chunk_size=8)
    ours = pickle.loads(pickle.dumps(KineticEnergy(FREE, list(MASSES), chunk_size=4)))
    theirs = nk.operator.KineticEnergy(FREE, MASSES.repeat(2))
    assert_close(psi.expect(ours).mean, psi.expect(theirs).mean)


def test_takes_no_hessian():
    psi, x = state("real"), jnp.ones((1, 60))
    kinetic = KineticEnergy(PARTICLES(N=30, geometry=FREE.geometry), 1.0)
    assert "60,60]" not in str(
        jax.make_jaxpr(lambda: kinetic._expect_kernel(psi._apply_fun, psi.variables, x))()
    )


def test_a_driver_lowers_the_energy():
    psi, energy = state("real"), hamiltonian(KineticEnergy(FREE, MASSES))
    psi.n_samples = 512
    before = psi.expect(energy).mean
    nk.driver.VMC(energy, nk.optimizer.Adam(0.05), variational_state=psi).run(
        40, show_progress=False
    )
    assert psi.expect(energy).mean < before - 0.1


@pytest.mark.parametrize(
    ("mass", "message"), [([1.0, 2.0], "3 particles"), (-1.0, "positive"), (1j, "complex")]
)
def test_bad_masses(mass, message):
    with pytest.raises(ValueError, match=rf"test_netket.py:\d+: .*{message}"):
        KineticEnergy(FREE, mass)


def test_only_its_own_module_imports_netket():
    script = "import sys, sparselap; assert 'netket' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_docs_example():
    scope = run_examples("docs/how-to/other-packages.md", "NetKet")
    assert np.isfinite(scope["energy"].mean)


def test_operators_are_equal_only_with_equal_options():
    options = [{}, {"chunk_size": 2}, {"sparsity_threshold": 1}, {"sparsity_threshold": 1.0}]
    first, second = ([KineticEnergy(FREE, 1.0, **given) for given in options] for _ in range(2))
    assert [[a == b for a in first] for b in second] == np.eye(4, dtype=bool).tolist()
    assert len({*first, *second}) == 4
