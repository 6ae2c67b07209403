"""The molecules are neutral singlets. Units are bohr and hartree."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Molecule(NamedTuple):
    charges: np.ndarray  # (atoms,)
    nuclei: np.ndarray  # (atoms, 3)
    exact_energy: float  # Non-relativistic, with fixed nuclei.

    @property
    def electrons(self) -> int:
        """Return the number of electrons. The first half have spin up, and the rest down."""
        return int(self.charges.sum())

    def coulomb_energy(self, r: Array) -> Array:
        """Return Σ qᵢ qⱼ / rᵢⱼ over all pairs, for electrons at `r`: (electrons, 3)."""
        positions = jnp.concatenate([r, self.nuclei])
        charges = np.concatenate([-np.ones(len(r)), self.charges])
        i, j = np.triu_indices(len(charges), 1)
        distances = jnp.linalg.norm(positions[i] - positions[j], axis=1)
        return jnp.sum(charges[i] * charges[j] / distances)


MOLECULES = {
    "He": Molecule(np.array([2]), np.zeros((1, 3)), -2.903724),
    "H2": Molecule(np.array([1, 1]), np.array([[0, 0, 0], [0, 0, 1.4]]), -1.174476),
    "LiH": Molecule(np.array([3, 1]), np.array([[0, 0, 0], [0, 0, 3.015]]), -8.070548),
}
