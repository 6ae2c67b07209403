"""This example compares the local energies of a Psiformer and a LapNet with plain autodiff.

The molecule is N2. The networks are untrained, so the energies lie far above the ground state's.
Everything runs in float64, where the two methods have to agree closely.
"""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

import sparselap
from benchmarks import models

CHARGES = np.array([7.0, 7.0])
NUCLEI = np.array([[0.0, 0.0, -1.037], [0.0, 0.0, 1.037]])  # In bohr.
ELECTRONS, WALKERS = 14, 16

LogPsi = Callable[[PyTree, Array], Array]


def coulomb_energy(x: Array) -> Array:
    positions = jnp.concatenate([x.reshape(-1, 3), NUCLEI])
    charges = np.concatenate([-np.ones(ELECTRONS), CHARGES])
    i, j = np.triu_indices(len(charges), 1)
    return (charges[i] * charges[j] / jnp.linalg.norm(positions[i] - positions[j], axis=-1)).sum()


def with_sparselap(log_psi: LogPsi, params: PyTree, x: Array) -> Array:
    return sparselap.kinetic_energy(log_psi, argnums=1)(params, x) + coulomb_energy(x)


def with_autodiff(log_psi: LogPsi, params: PyTree, x: Array) -> Array:
    laplacian, gradient = sparselap.LoopLaplacianOperator()(lambda x: log_psi(params, x))(x)
    return -(laplacian + gradient @ gradient) / 2 + coulomb_energy(x)


def timed(
    local_energy: Callable[..., Array], log_psi: LogPsi, params: PyTree, walkers: Array
) -> tuple[Array, float]:
    """Return the walkers' energies, and the best of three times after compiling."""
    batched = jax.jit(jax.vmap(lambda params, x: local_energy(log_psi, params, x), (None, 0)))
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        energies = batched(params, walkers).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return energies, min(seconds[1:])


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print(
        f"N2: {ELECTRONS} electrons, {WALKERS} walkers, untrained networks, jax {jax.__version__}"
    )
    for name, model in (("Psiformer", models.psiformer), ("LapNet", models.lapnet)):
        log_psi, params, noise = model(
            ELECTRONS, WALKERS, width=64, layers=2, dets=4, atoms=len(NUCLEI)
        )
        params["atoms"] = jnp.asarray(NUCLEI)
        walkers = noise / 2 + np.resize(NUCLEI, (ELECTRONS, 3)).ravel()
        energies, ours = timed(with_sparselap, log_psi, params, walkers)
        reference, theirs = timed(with_autodiff, log_psi, params, walkers)
        error = jnp.abs(energies / reference - 1).max()
        print(name)
        print(f"  local energies in hartree: {', '.join(f'{e:.4f}' for e in energies[:4])}, ...")
        print(f"  largest relative error against plain autodiff: {error:.1e}")
        print(f"  sparselap {ours * 1e3:.1f} ms, plain autodiff {theirs * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
