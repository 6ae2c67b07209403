"""This module samples and trains any wave function, by stochastic reconfiguration."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree
from tqdm import trange

import sparselap

from .molecules import Molecule

WaveFunction = Callable[[PyTree, Array], tuple[Array, ...]]  # (params, r) -> (sign, log|ψ|)

MOVES = 10  # Metropolis moves between two measurements.
BURN_IN = 100  # Rounds of that many moves before the first measurement.
RATE, DECAY_STEPS = 0.2, 200  # The learning rate is RATE / (1 + step / DECAY_STEPS).
MOMENTUM, DAMPING = 0.9, 1e-3
MAX_CHANGE = 0.1  # Of the parameters in one step, as a Euclidean norm.


class Walkers(NamedTuple):
    """The walkers are independent Markov chains."""

    positions: Array  # (walkers, electrons, 3)
    step_size: Array
    key: Array


def initial_walkers(molecule: Molecule, count: int, seed: int) -> Walkers:
    """Place Z electrons around each nucleus of charge Z, with alternating spins."""
    key, noise_key = jax.random.split(jax.random.key(seed))
    centres = np.repeat(molecule.nuclei, molecule.charges, axis=0)
    centres = np.concatenate([centres[::2], centres[1::2]])
    noise = jax.random.normal(noise_key, (count, *centres.shape))
    return Walkers(centres + noise / 2, jnp.full((), 0.5, noise.dtype), key)


def sample(
    psi: WaveFunction, molecule: Molecule, params: PyTree, walkers: Walkers, adapt: bool
) -> Walkers:
    """Sample |ψ|² by Metropolis-Hastings. `adapt` tunes the step to accept half of the moves."""

    def move(r: Array, log_psi: Array, key: Array) -> tuple[Array, Array, Array]:
        noise_key, accept_key = jax.random.split(key)
        proposal = r + spread(r) * jax.random.normal(noise_key, r.shape)
        _, proposed = psi(params, proposal)
        log_ratio = 2 * (proposed - log_psi) + log_jump(proposal, r) - log_jump(r, proposal)
        accept = jnp.log(jax.random.uniform(accept_key)) < log_ratio
        return jnp.where(accept, proposal, r), jnp.where(accept, proposed, log_psi), accept

    def spread(r: Array) -> Array:
        """Core electrons take short steps, and outer ones long steps."""
        distances = jnp.linalg.norm(r[:, None] - molecule.nuclei, axis=-1)
        return walkers.step_size * (distances + 1 / molecule.charges).min(axis=1, keepdims=True)

    def log_jump(start: Array, end: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(end, start, spread(start)).sum()

    def move_all(state: tuple[Array, Array], keys: Array) -> tuple[tuple[Array, Array], Array]:
        positions, log_psi, accepted = jax.vmap(move)(*state, keys)
        return (positions, log_psi), accepted

    key, moves_key = jax.random.split(walkers.key)
    _, log_psi = jax.vmap(psi, (None, 0))(params, walkers.positions)
    keys = jax.random.split(moves_key, (MOVES, len(log_psi)))
    (positions, _), accepted = jax.lax.scan(move_all, (walkers.positions, log_psi), keys)
    return Walkers(positions, walkers.step_size * jnp.exp(adapt * (accepted.mean() - 0.5)), key)


def local_energies(
    psi: WaveFunction, molecule: Molecule, params: PyTree, positions: Array
) -> Array:
    """Return Hψ / ψ for each walker."""
    kinetic_energy = sparselap.kinetic_energy(psi, argnums=1)
    return jax.vmap(lambda r: kinetic_energy(params, r) + molecule.coulomb_energy(r))(positions)


def reconfigure(
    psi: WaveFunction,
    params: PyTree,
    velocity: Array,
    positions: Array,
    energies: Array,
    rate: float,
) -> tuple[PyTree, Array]:
    """Take a step of stochastic reconfiguration with momentum (SPRING), in the sample space.

    With O the centred ∂ log|ψ| / ∂θ and ε the centred energies, one row per walker, the new
    velocity v minimises |O v - ε|² + DAMPING |v - MOMENTUM velocity|².
    """
    flat, unravel = ravel_pytree(params)
    gradient = jax.grad(lambda flat, r: psi(unravel(flat), r)[1])
    scores = jax.vmap(gradient, (None, 0))(flat, positions)
    deviations = energies - jnp.median(energies)
    limit = 5 * jnp.abs(deviations).mean()
    clipped = jnp.clip(deviations, -limit, limit)
    scores, clipped = ((x - x.mean(axis=0)) / len(x) ** 0.5 for x in (scores, clipped))

    velocity = MOMENTUM * velocity
    overlap = scores @ scores.T + DAMPING * jnp.eye(len(scores))
    velocity += jnp.linalg.solve(overlap, clipped - scores @ velocity) @ scores
    capped = jnp.minimum(rate, MAX_CHANGE / jnp.linalg.norm(velocity))
    return unravel(flat - capped * velocity), velocity


class Simulation:
    """A `Simulation` holds the parameters and the walkers, which `train` and `evaluate` advance."""

    def __init__(
        self, psi: WaveFunction, molecule: Molecule, params: PyTree, walkers: Walkers
    ) -> None:
        self.params, self.walkers = params, walkers
        self.sample = jax.jit(partial(sample, psi, molecule))
        self.local_energies = jax.jit(partial(local_energies, psi, molecule))
        self.reconfigure = jax.jit(partial(reconfigure, psi))

    def equilibrate(self) -> None:
        for _ in range(BURN_IN):
            self.walkers = self.sample(self.params, self.walkers, adapt=True)

    def measure(self, adapt: bool) -> np.ndarray:
        """Move the walkers and return their local energies."""
        self.walkers = self.sample(self.params, self.walkers, adapt=adapt)
        energies = np.asarray(self.local_energies(self.params, self.walkers.positions), float)
        if bad := np.count_nonzero(~np.isfinite(energies)):
            raise FloatingPointError(
                f"the local energy of {bad} of {len(energies)} walkers is not finite. "
                "Try more walkers, another seed or JAX_ENABLE_X64=1."
            )
        return energies

    def train(self, steps: int) -> list[float]:
        """Lower the energy, and return its mean over the walkers at each step."""
        self.equilibrate()
        velocity, history = jnp.zeros_like(ravel_pytree(self.params)[0]), []
        for step in (bar := trange(steps, desc="Training")):
            energies = self.measure(adapt=True)
            rate = RATE / (1 + step / DECAY_STEPS)
            self.params, velocity = self.reconfigure(
                self.params, velocity, self.walkers.positions, energies, rate
            )
            history.append(energies.mean())
            bar.set_postfix_str(f"{np.mean(history[-50:]):.5f} Ha", refresh=False)
        return history

    def evaluate(self, measurements: int) -> tuple[float, float]:
        """Return the unclipped energy and its standard error, at fixed parameters and step size.

        Successive energies of one walker are correlated, but the walkers are independent. The
        spread of their time averages therefore gives an error that includes the autocorrelation.
        """
        self.equilibrate()
        bar = trange(measurements, desc="Evaluating")
        averages = np.mean([self.measure(adapt=False) for _ in bar], axis=0)
        return averages.mean(), averages.std(ddof=1) / len(averages) ** 0.5
