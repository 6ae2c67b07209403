"""DeepQMC's own wave functions, as its configuration files define them."""

from collections.abc import Sequence
from typing import Any

import hydra
import jax
import jax.numpy as jnp
import numpy as np
from deepqmc.app import instantiate_ansatz
from deepqmc.types import PhysicalConfiguration

from benchmarks.models import Init, Workload


def configured(overrides: Sequence[str]) -> tuple[Any, Any]:
    """The Hamiltonian and the ansatz that these command-line overrides choose."""
    with hydra.initialize_config_module("deepqmc.conf", version_base=None):
        config = hydra.compose("config", list(overrides))
    hamiltonian = hydra.utils.instantiate(config.hamil, _convert_="all")
    factory = hydra.utils.instantiate(config.ansatz, _convert_="all")
    return hamiltonian, instantiate_ansatz(hamiltonian, factory)


def workload(ansatz: str, molecule: str, batch: int, overrides: Sequence[str] = ()) -> Workload:
    """Untrained, with each electron near a nucleus."""
    hamiltonian, model = configured([f"ansatz={ansatz}", f"hamil/mol={molecule}", *overrides])
    nuclei = jnp.asarray(hamiltonian.mol.coords)
    homes = np.repeat(nuclei, np.asarray(hamiltonian.mol.charges, int), axis=0).ravel()
    walkers = homes + Init().normal(batch, homes.size)

    def electrons(x: jax.Array) -> Any:
        return PhysicalConfiguration(nuclei, x.reshape(-1, 3), jnp.array(0))

    params = jax.jit(model.init)(jax.random.key(0), electrons(walkers[0]))
    params = jax.tree.map(lambda p: p.astype(walkers.dtype), params)
    return Workload(lambda p, x: model.apply(p, electrons(x)).log, params, walkers)
