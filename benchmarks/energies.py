"""These are energies whose Hessians are sparse."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.models import Init


class Energy(NamedTuple):
    fn: Callable[..., Array]
    args: tuple[Array, ...]  # The first is differentiated.


def lattice(side: int, reach: int) -> tuple[Array, np.ndarray, np.ndarray, np.ndarray]:
    """Return a shaken periodic cubic lattice, the two ends of its pairs within a squared distance
    of `reach`, and the shifts of their periodic images."""
    sites = np.indices((side,) * 3).reshape(3, -1).T
    steps = np.indices((3,) * 3).reshape(3, -1).T - 1
    steps = steps[np.isin((steps**2).sum(1), range(1, reach + 1))]
    far = (sites[:, None] + steps).reshape(-1, 3)
    i = np.arange(len(sites)).repeat(len(steps))
    j = np.ravel_multi_index(tuple(far.T), (side,) * 3, "wrap")
    return Init().normal(len(sites), 3, scale=0.05) + sites, i, j, far - sites[j]


def pair_list(side: int) -> Energy:
    """Lennard-Jones atoms, whose list of pairs is an argument."""

    def energy(r: Array, i: Array, j: Array, shift: Array) -> Array:
        s = ((r[j] + shift - r[i]) ** 2).sum(-1) ** -3
        return (s * s - s).sum()

    return Energy(energy, tuple(map(jnp.asarray, lattice(side, 3))))


def lennard_jones(side: int) -> Energy:
    """The same, with a list that is known while tracing."""
    r, *pairs = lattice(side, 3)
    energy = pair_list(side).fn
    return Energy(lambda r: energy(r, *pairs), (r,))


def neural_potential(side: int, width: int = 32) -> Energy:
    """One round of messages, and a network on each atom."""
    r, i, j, shift = lattice(side, 2)
    init = Init()
    w = [init.matrix(3, width), init.matrix(width, width), init.matrix(width, width)]

    def energy(r: Array) -> Array:
        messages = jax.nn.silu(jax.nn.silu((r[j] + shift - r[i]) @ w[0]) @ w[1])
        return jnp.tanh(jax.ops.segment_sum(messages, i, len(r)) / 18 @ w[2]).sum()

    return Energy(energy, (r,))


def phase_field(side: int) -> Energy:
    """A double well and a surface tension, on a periodic square grid."""

    def energy(u: Array) -> Array:
        slope = (jnp.roll(u, 1, 0) - u) ** 2 + (jnp.roll(u, 1, 1) - u) ** 2
        return (jnp.sqrt(1 + slope) + (u**2 - 1) ** 2).sum()

    return Energy(energy, (Init().normal(side, side),))


def nearest_neighbours(side: int, count: int = 12) -> Energy:
    """Morse bonds to neighbours that are found at run time."""

    def energy(r: Array) -> Array:
        squared = ((r[:, None] - r) ** 2).sum(-1) + 1e9 * jnp.eye(len(r))
        offset = r[jax.lax.top_k(-squared, count)[1]] - r[:, None]
        return ((1 - jnp.exp(1 - jnp.linalg.norm(offset, axis=-1))) ** 2).sum()

    return Energy(energy, lattice(side, 1)[:1])


def cloth(side: int) -> Energy:
    """A sheet of triangles, whose edges stretch and whose corners resist a change of angle."""
    n = np.arange(side**2).reshape(side, side)
    a, b, c, d = (x.ravel() for x in (n[:-1, :-1], n[1:, :-1], n[:-1, 1:], n[1:, 1:]))
    triangles = np.concatenate([np.stack([a, b, c], 1), np.stack([d, c, b], 1)])

    def energy(r: Array) -> Array:
        corners = r[triangles]
        edges = jnp.roll(corners, 1, 1) - corners
        lengths = jnp.linalg.norm(edges, axis=-1)
        along = edges / lengths[..., None]
        angles = jnp.arccos(-(along * jnp.roll(along, 1, 1)).sum(-1))
        return ((lengths - 1) ** 2).sum() + ((angles - 1) ** 2).sum() + r[:, 2].sum()

    flat = np.indices((side, side, 1)).reshape(3, -1).T
    return Energy(energy, (Init().normal(side**2, 3, scale=0.05) + flat,))


def constrained_field(side: int) -> Energy:
    """A field in a cube with walls. The last unknown is a Lagrange multiplier for its norm."""

    def energy(z: Array) -> Array:
        u = jnp.pad(z[:-1].reshape(side, side, side), 1)
        slope = sum((jnp.diff(u, axis=axis) ** 2).sum() for axis in range(3))
        return slope + (u**4).sum() + z[-1] * ((u**2).sum() - 1)

    return Energy(energy, (Init().normal(side**3 + 1),))


# Each has its side for the benchmark, and one for a check of the set-up.
ENERGIES: dict[str, tuple[Callable[[int], Energy], int, int]] = {
    "lennard-jones-1000": (lennard_jones, 10, 4),
    "neural-potential-512": (neural_potential, 8, 3),
    "phase-field-200": (phase_field, 200, 6),
    "cloth-100": (cloth, 100, 5),
    "constrained-field-32": (constrained_field, 32, 5),
    "pair-list-1000": (pair_list, 10, 4),
    "nearest-neighbours-1000": (nearest_neighbours, 10, 4),
}
