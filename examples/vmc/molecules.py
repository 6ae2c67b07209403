"""Neutral singlets and their Coulomb energy, in bohr and hartree."""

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
        """The first half of them have spin up, and the second half spin down."""
        return int(self.charges.sum())

    def coulomb_energy(self, r: Array) -> Array:
        """Σ qᵢ qⱼ / rᵢⱼ over all pairs of particles, for electrons at `r`: (electrons, 3)."""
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
