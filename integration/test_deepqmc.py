import copy
import os
import pickle
import subprocess
import sys
from functools import partial

import h5py
import jax
import numpy as np
import pytest
from deepqmc.hamil import MolecularHamiltonian
from deepqmc.molecule import Molecule
from deepqmc.types import PhysicalConfiguration

import sparselap
from benchmarks.deepqmc import configured, workload
from tests.oracle import assert_close, dot_flops, equations, normal, traced
from tests.snippets import run_examples

ANSATZES = ["default", "deeperwin", "ferminet", "lapnet", "psiformer", "transpsiformer"]
OURS = [
    "hamil.laplacian_factory._target_=sparselap.ForwardLaplacianOperator",
    "hamil.laplacian_factory.sparsity_threshold=auto",
]


def assert_same_local_energy(ansatz, ours, theirs):
    electrons = normal(2, theirs.n_up + theirs.n_down, 3)
    at = partial(PhysicalConfiguration, theirs.mol.coords, mol_idx=np.array(0))
    params = jax.jit(ansatz.init)(jax.random.key(0), at(electrons[0]))
    params = jax.tree.map(lambda p: p + 0.02 * normal(*p.shape), params)  # Many start as 0 or 1.

    def energies(hamiltonian):
        energy = hamiltonian.local_energy(ansatz.apply)
        batched = jax.vmap(lambda p, r: energy(jax.random.key(0), p, at(r)), (None, 0))
        return jax.jit(batched)(params, electrons)

    jax.tree.map(assert_close, energies(ours), energies(theirs))


@pytest.mark.parametrize("name", ANSATZES)
def test_local_energy_agrees_with_its_own(name):
    theirs, ansatz = configured([f"ansatz={name}", "hamil=qc", "hamil/mol=B"])
    operator = sparselap.ForwardLaplacianOperator()
    ours = MolecularHamiltonian(mol=Molecule.from_name("B"), laplacian_factory=operator)
    assert_same_local_energy(ansatz, ours, theirs)


def test_hydra_builds_the_operator():
    theirs, ansatz = configured(["hamil=qc"])
    ours, _ = configured([*OURS, "+hamil.laplacian_factory.chunk_size=5"])
    assert ours.lap_factory == sparselap.ForwardLaplacianOperator(chunk_size=5)
    assert_same_local_energy(ansatz, pickle.loads(pickle.dumps(copy.deepcopy(ours))), theirs)


def test_trains_with_kfac_from_its_command_line(tmp_path):
    options = ["ansatz=lapnet", "ansatz.omni_factory.embedding_dim=16", "ansatz.n_determinants=2"]
    options += ["ansatz.omni_factory.gnn_factory.n_interactions=2", "task.pretrain_steps=0"]
    options += ["task.steps=30", "task.electron_batch_size=128", "+task.max_eq_steps=20"]
    options += ["hydra/job_logging=default"]  # Hydra 1.3.8 rejects DeepQMC's log format.
    command = [sys.executable, "-m", "deepqmc", f"hydra.run.dir={tmp_path}", *OURS, *options]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.getcwd()})
    with h5py.File(tmp_path / "training" / "result.h5", swmr=True) as results:
        energies = results["local_energy/samples"][:].reshape(30, -1)
    assert np.isfinite(energies).all()
    assert energies[-5:].mean() < energies[:5].mean() - 0.5


def one_walker(name):
    fn, params, walkers = workload(name, "cyclobutadiene_square", 1)
    return partial(fn, params), walkers[0]


def test_lapnet_keeps_its_individual_stream_sparse():
    """It travels in one array with the dense stream."""
    f, x = one_walker("lapnet")
    shapes = {v.aval.shape for eqn in equations(traced(f, x)) for v in eqn.outvars}
    assert not [shape for shape in shapes if sorted(shape) in ([4, 28, 28, 84], [28, 84, 512])]
    assert dot_flops(f, x) < 0.6 * dot_flops(f, x, threshold=0)


def test_the_docs_example():
    scope = run_examples("docs/how-to/other-packages.md", "DeepQMC")
    assert isinstance(scope["hamiltonian"].lap_factory, sparselap.ForwardLaplacianOperator)
