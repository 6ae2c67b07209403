"""A small Psiformer or LapNet gives ψ = cusp factor × Σₖ det(up orbitals) det(down orbitals).

The orbitals have no kink where two particles meet, so the cusp factor alone sets the slope there
and cancels the Coulomb singularities exactly. That keeps the variance of the local energy low.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .molecules import Molecule

Params = dict[str, PyTree]
LAYERS, WIDTH, HEADS, DETERMINANTS = 2, 16, 2, 4


def attention(layer: Params, selector: Array, h: Array) -> Array:
    """Mix the electrons' rows of `h`, with queries and keys taken from `selector`."""
    query, key, value = (
        (x @ layer[name]).reshape(len(h), HEADS, -1)
        for x, name in ((selector, "query"), (selector, "key"), (h, "value"))
    )
    weights = jax.nn.softmax(jnp.einsum("ihc,jhc->hij", query, key) / key.shape[-1] ** 0.5)
    return jnp.einsum("hij,jhc->ihc", weights, value).reshape(h.shape)


def dense(layer: Params, h: Array) -> Array:
    return jnp.tanh(h @ layer["weight"] + layer["bias"])


def psiformer(layers: list[Params], h: Array) -> Array:
    for layer in layers:
        h += attention(layer, h, h)
        h += dense(layer["mixed"], h)
    return h


def lapnet(layers: list[Params], h: Array) -> Array:
    """Apply LapNet's layers, whose queries and keys never mix electrons and so stay sparse."""
    single = h
    for layer in layers:
        single += dense(layer["single"], single)
        h += attention(layer, single, h)
        h += dense(layer["mixed"], h)
    return h


NETWORKS = {"psiformer": psiformer, "lapnet": lapnet}


def initial_params(molecule: Molecule, network: str, seed: int) -> Params:
    """Return small random weights on top of a rough guess, with orbital n mostly on atom n."""
    rng = np.random.default_rng(seed)
    streams = ["mixed", "single"] if network == "lapnet" else ["mixed"]

    def matrix(*shape: int) -> np.ndarray:
        return rng.normal(size=shape) / np.sqrt(shape[0])

    def affine(inputs: int) -> Params:
        return {"weight": matrix(inputs, WIDTH), "bias": matrix(1, WIDTH)}

    orbitals, atoms = molecule.electrons // 2, len(molecule.charges)
    decay = np.maximum(molecule.charges / np.arange(1, orbitals + 1)[:, None] ** 2, 1)
    params = {
        "embedding": affine(4 * atoms + 1),
        "layers": [
            {name: matrix(WIDTH, WIDTH) for name in ("query", "key", "value")}
            | {name: affine(WIDTH) for name in streams}
            for _ in range(LAYERS)
        ],
        "orbitals": 0.1 * matrix(WIDTH, 2, DETERMINANTS, orbitals),
        "log_decay": np.stack([np.log(decay)] * DETERMINANTS),
        "amplitude": np.stack([np.eye(orbitals, atoms) + 0.1] * DETERMINANTS),
        "log_range": np.zeros(2),
    }
    return jax.tree.map(jnp.asarray, params)


def wave_function(molecule: Molecule, network: str, params: Params, r: Array) -> tuple[Array, ...]:
    """Return the sign of ψ and log|ψ|, for electrons at `r`: (electrons, 3)."""
    spins = np.repeat([1.0, -1.0], len(r) // 2)
    offsets = r[:, None] - molecule.nuclei  # (electrons, atoms, 3)
    distances = jnp.linalg.norm(offsets, axis=-1)
    smooth = distances**2 / (distances + 1 / molecule.charges)  # Flat at the nucleus.

    directions = (offsets / jnp.sqrt(1 + smooth)[..., None]).reshape(len(r), -1)
    features = jnp.concatenate([directions, jnp.log1p(smooth), spins[:, None]], axis=1)
    h = NETWORKS[network](params["layers"], dense(params["embedding"], features))

    # Axes: s is the spin, k the determinant, i the electron, o the orbital and a the atom.
    h, by_spin = (x.reshape(2, len(r) // 2, -1) for x in (h, smooth))
    decays = jnp.exp(-jnp.einsum("sia,koa->skioa", by_spin, jnp.exp(params["log_decay"])))
    envelopes = jnp.einsum("skioa,koa->skio", decays, params["amplitude"])
    orbitals = envelopes * (1 + jnp.einsum("sic,csko->skio", h, params["orbitals"]))
    total = jnp.linalg.det(orbitals).prod(axis=0).sum()

    # The slope of log|ψ| is -Z at a nucleus, ½ between opposite spins and ¼ between equal ones.
    i, j = np.triu_indices(len(r), 1)
    equal = (spins[i] == spins[j]).astype(int)
    pairs = jnp.linalg.norm(r[i] - r[j], axis=-1)
    cusps = jnp.sum(pairs / (1 + pairs / jnp.exp(params["log_range"][equal])) / (2 + 2 * equal))
    cusps -= jnp.sum(molecule.charges * (distances - smooth))
    return jnp.sign(total), jnp.log(jnp.abs(total)) + cusps
