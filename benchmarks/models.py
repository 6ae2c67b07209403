"""The models that tests, benchmarks and examples share, in plain JAX, as users write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Workload(NamedTuple):
    fn: Callable[[Any, jax.Array], jax.Array]  # (params, one walker) -> scalar
    params: Any
    walkers: jax.Array


class Init:
    """Seeded parameters, in JAX's default float type."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0) -> jax.Array:
        return jnp.asarray(scale * self.rng.standard_normal(shape))

    def matrix(self, rows: int, cols: int) -> jax.Array:
        return self.normal(rows, cols, scale=rows**-0.5)

    def dense(self, rows: int, cols: int) -> dict:
        return {"w": self.matrix(rows, cols), "b": self.normal(cols, scale=0.1)}

    def head(self, n: int, atoms: int, width: int, dets: int) -> dict:
        return {
            "atoms": self.normal(atoms, 3, scale=2.0),
            "orbitals": [self.matrix(width, dets * n) for _ in range(2)],
            "decay": [jnp.abs(self.normal(atoms, dets * n, scale=0.5)) + 0.2 for _ in range(2)],
            "weight": [self.normal(atoms, dets * n) for _ in range(2)],
            "cusp": jnp.ones(()),
        }


def dense(p: dict, h: jax.Array) -> jax.Array:
    return h @ p["w"] + p["b"]


def layer_norm(h: jax.Array) -> jax.Array:
    return (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, heads: int = 4) -> jax.Array:
    q, k, v = (a.reshape(len(a), heads, -1) for a in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5)
    return jnp.einsum("hij,jhd->ihd", weights, v).reshape(len(q), -1)


def electron_features(r: jax.Array, atoms: jax.Array) -> jax.Array:
    offset = r[:, None] - atoms
    distance = jnp.linalg.norm(offset, axis=-1, keepdims=True)
    squashed = jnp.log1p(distance)
    features = jnp.concatenate([squashed, offset * squashed / distance], -1).reshape(len(r), -1)
    spin = jnp.where(jnp.arange(len(r)) < len(r) // 2, 1.0, -1.0)
    return jnp.concatenate([features, spin[:, None]], -1)


def pair_distances(r: jax.Array) -> jax.Array:
    eye = jnp.eye(len(r))
    return jnp.linalg.norm(r[:, None] - r[None] + eye[..., None], axis=-1) * (1 - eye)


def envelope(p: dict, spin: int, r: jax.Array) -> jax.Array:
    distance = jnp.linalg.norm(r[:, None] - p["atoms"], axis=-1, keepdims=True)
    return (p["weight"][spin] * jnp.exp(-distance * p["decay"][spin])).sum(1)


def log_psi(p: dict, r: jax.Array, h: jax.Array) -> jax.Array:
    """Envelopes, a sum of full determinants and a cusp factor on top of embeddings `h`."""
    n = len(r)
    blocks = [
        (hs @ p["orbitals"][spin]) * envelope(p, spin, rs)
        for spin, (hs, rs) in enumerate(zip(jnp.split(h, 2), jnp.split(r, 2), strict=True))
    ]
    sign, logdet = jnp.linalg.slogdet(jnp.concatenate(blocks).reshape(n, -1, n).transpose(1, 0, 2))
    top = logdet.max()
    cusp = -0.25 * p["cusp"] ** 2 / (p["cusp"] + pair_distances(r)[np.triu_indices(n, 1)])
    return jnp.log(jnp.abs((sign * jnp.exp(logdet - top)).sum())) + top + cusp.sum()


def psiformer(
    n: int, batch: int, width: int = 256, layers: int = 4, dets: int = 16, atoms: int | None = None
) -> Workload:
    init, atoms = Init(), atoms or max(2, n // 4)
    params = init.head(n, atoms, width, dets)
    params["embed"] = init.matrix(4 * atoms + 1, width)
    params["layers"] = [
        {name: init.matrix(width, width) for name in "qkvo"}
        | {"mlp": [init.dense(width, width) for _ in range(2)]}
        for _ in range(layers)
    ]

    def fn(p: dict, x: jax.Array) -> jax.Array:
        r = x.reshape(n, 3)
        h = electron_features(r, p["atoms"]) @ p["embed"]
        for w in p["layers"]:
            h = layer_norm(h + attend(h @ w["q"], h @ w["k"], h @ w["v"]) @ w["o"])
            h = layer_norm(h + jnp.tanh(dense(w["mlp"][1], jnp.tanh(dense(w["mlp"][0], h)))))
        return log_psi(p, r, h)

    return Workload(fn, params, init.normal(batch, 3 * n, scale=2.0))


def lapnet(
    n: int, batch: int, width: int = 256, layers: int = 4, dets: int = 16, atoms: int | None = None
) -> Workload:
    """Queries and keys come from a stream that never mixes electrons."""
    init, atoms = Init(), atoms or max(2, n // 4)
    params = init.head(n, atoms, width, dets)
    params["embed"] = init.dense(4 * atoms + 1, width)
    names = ("q", "k", "v", "o", "mlp", "own1", "own2")
    params["layers"] = [{name: init.dense(width, width) for name in names} for _ in range(layers)]

    def fn(p: dict, x: jax.Array) -> jax.Array:
        r = x.reshape(n, 3)
        own = h = dense(p["embed"], electron_features(r, p["atoms"]))
        for w in p["layers"]:
            h = h + dense(w["o"], attend(dense(w["q"], own), dense(w["k"], own), dense(w["v"], h)))
            h = h + jnp.tanh(dense(w["mlp"], h))
            own = own + jnp.tanh(dense(w["own1"], own))
            own = own + jnp.tanh(dense(w["own2"], own))
        return log_psi(p, r, h)

    return Workload(fn, params, init.normal(batch, 3 * n, scale=2.0))


def ferminet(n: int, batch: int, width: int = 256, layers: int = 4, dets: int = 16) -> Workload:
    init, atoms, pair_width = Init(), max(2, n // 4), 32
    params = init.head(n, atoms, width, dets)
    sizes = [(4 * atoms + 1, 4)] + [(width, pair_width)] * (layers - 1)
    params["one"] = [init.dense(3 * one + 2 * two, width) for one, two in sizes]
    params["two"] = [init.dense(two, pair_width) for _, two in sizes[:-1]]

    def residual(old: jax.Array, new: jax.Array) -> jax.Array:
        return (old + new) / 2**0.5 if old.shape == new.shape else new

    def fn(p: dict, x: jax.Array) -> jax.Array:
        r = x.reshape(n, 3)
        one = electron_features(r, p["atoms"])
        two = jnp.concatenate([pair_distances(r)[..., None], r[:, None] - r[None]], -1)
        for i, w in enumerate(p["one"]):
            means = [jnp.tile(a.mean(0, keepdims=True), (n, 1)) for a in jnp.split(one, 2)]
            messages = [a.mean(0) for a in jnp.split(two, 2)]
            one = residual(one, jnp.tanh(dense(w, jnp.concatenate([one, *means, *messages], -1))))
            if i < len(p["two"]):
                two = residual(two, jnp.tanh(dense(p["two"][i], two)))
        return log_psi(p, r, one)

    return Workload(fn, params, init.normal(batch, 3 * n, scale=2.0))


def solid(n: int, batch: int, width: int = 256, layers: int = 2, dets: int = 16) -> Workload:
    """A periodic Psiformer. A real network lies under complex orbitals that carry plane waves, and
    log ψ is complex."""
    init = Init()
    params = {
        "embed": init.matrix(6, width),
        "k": init.normal(3, dets * n),
        "orbitals": [init.matrix(width, dets * n) for _ in ("real", "imaginary")],
        "layers": [{name: init.dense(width, width) for name in "qkvom"} for _ in range(layers)],
    }

    def fn(p: dict, r: jax.Array) -> jax.Array:
        h = jnp.concatenate([jnp.sin(r), jnp.cos(r)], -1) @ p["embed"]
        for w in p["layers"]:
            h = h + dense(w["o"], attend(dense(w["q"], h), dense(w["k"], h), dense(w["v"], h)))
            h = h + jnp.tanh(dense(w["m"], h))
        real, imaginary = (h @ w for w in p["orbitals"])
        orbitals = (real + 1j * imaginary) * jnp.exp(1j * r @ p["k"])
        phase, logdet = jnp.linalg.slogdet(orbitals.reshape(n, dets, n).swapaxes(0, 1))
        return jnp.log((phase * jnp.exp(logdet - logdet.max())).sum()) + logdet.max()

    return Workload(fn, params, init.normal(batch, n, 3, scale=2.0))


def slater_jastrow(n: int, batch: int, width: int = 64, dets: int = 4) -> Workload:
    """Each row of each determinant depends on one electron: O(n^3) is possible."""
    init, atoms = Init(), 8
    params = init.head(n, atoms, n, dets)
    params["mlp"] = [init.dense(4 * atoms + 1, width), init.dense(width, n)]

    def fn(p: dict, x: jax.Array) -> jax.Array:
        r = x.reshape(n, 3)
        h = jnp.tanh(dense(p["mlp"][0], electron_features(r, p["atoms"])))
        return log_psi(p, r, jnp.sin(3 * dense(p["mlp"][1], h)))

    return Workload(fn, params, init.normal(batch, 3 * n, scale=2.0))


def tied_attention(n: int, batch: int, width: int = 128, dets: int = 16) -> Workload:
    """Two attention layers, 24 envelopes and determinants. Sensitive to changes in XLA."""
    init = Init()
    params = {
        "layers": [init.matrix(3, width), init.matrix(width, width)],
        "orbitals": init.matrix(width, dets * n),
        "atoms": init.normal(24, 3),
        "decay": -jnp.abs(init.normal(24, dets * n)),
    }

    def fn(p: dict, r: jax.Array) -> jax.Array:
        h = r
        for w in p["layers"]:
            h = jnp.tanh(h @ (3 * w))
            h = jax.nn.softmax(h @ h.T) @ h
        distance = jnp.linalg.norm(r[:, None] - p["atoms"], axis=-1)
        orbitals = (h @ p["orbitals"]) * jnp.exp(distance[..., None] * p["decay"]).sum(1)
        return jax.nn.logsumexp(
            jnp.linalg.slogdet(orbitals.reshape(n, -1, n).transpose(1, 0, 2))[1]
        )

    return Workload(fn, params, init.normal(batch, n, 3))


def sparse_attention(n: int, batch: int, width: int = 64, features: int = 4) -> Workload:
    """One attention block on independent rows, written with an ordinary softmax."""
    init = Init()

    def fn(p: list, x: jax.Array) -> jax.Array:
        q, k, v = (jnp.tanh(x @ w) for w in p)
        return jnp.tanh(jax.nn.softmax(q @ k.T / width**0.5) @ v).sum()

    params = [init.matrix(features, width) for _ in range(3)]
    return Workload(fn, params, init.normal(batch, n, features))


def node_mlp(n: int, batch: int, features: int = 4) -> Workload:
    """Ten layers applied to each of `n` rows on its own."""
    init = Init()
    sizes = [features] + [100] * 10 + [1]

    def fn(p: list, h: jax.Array) -> jax.Array:
        for w in p[:-1]:
            h = jax.nn.silu(dense(w, h))
        return dense(p[-1], h).sum()

    params = list(map(init.dense, sizes[:-1], sizes[1:]))
    return Workload(fn, params, init.normal(batch, n, features))


def mixed_mlp(n: int, batch: int, width: int = 100, features: int = 4) -> Workload:
    """Layers that alternate between rows and columns: dense after the first pair."""
    init = Init()
    params = [
        (init.dense(width if i else n, width), init.dense(width if i else features, width))
        for i in range(5)
    ]

    def fn(p: list, h: jax.Array) -> jax.Array:
        for across, along in p:
            h = jnp.tanh(dense(along, jax.nn.silu(dense(across, h.T).T)))
        return h.sum()

    return Workload(fn, params, init.normal(batch, n, features))


def pinn(n: int, batch: int, hidden: tuple[int, ...] = (768, 768, 512, 512)) -> Workload:
    """A plain tanh network on `n` coordinates: no sparsity at all."""
    init = Init()
    sizes = [n, *hidden, 1]

    def fn(p: list, h: jax.Array) -> jax.Array:
        for w in p[:-1]:
            h = jnp.tanh(dense(w, h))
        return dense(p[-1], h)[0]

    return Workload(fn, list(map(init.dense, sizes[:-1], sizes[1:])), init.normal(batch, n))


def neighbour_net(n: int, batch: int, width: int = 64, neighbours: int = 8) -> Workload:
    """Message passing over each particle's nearest neighbours, found at run time."""
    init = Init()
    params = [init.dense(4, width), init.dense(width, width), init.dense(width, width)]

    def fn(p: list, r: jax.Array) -> jax.Array:
        squared = ((r[:, None] - r[None]) ** 2).sum(-1) + 1e9 * jnp.eye(n)
        offset = r[jax.lax.top_k(-squared, neighbours)[1]] - r[:, None]
        edges = jnp.concatenate([offset, jnp.linalg.norm(offset, axis=-1, keepdims=True)], -1)
        h = jnp.tanh(dense(p[0], edges)).mean(1)
        return jnp.tanh(dense(p[2], jnp.tanh(dense(p[1], h)))).sum()

    return Workload(fn, params, init.normal(batch, n, 3))


def patch_mlp(n: int, batch: int, patch: int, width: int = 128) -> Workload:
    """One network on each run of `patch` neighbouring inputs: a width anywhere up to `n`."""
    init = Init()
    sizes = [patch, width, width, width, 1]

    def fn(p: list, x: jax.Array) -> jax.Array:
        h = x[(np.arange(n)[:, None] + np.arange(patch)) % n]
        for w in p[:-1]:
            h = jnp.tanh(dense(w, h))
        return dense(p[-1], h).sum()

    return Workload(fn, list(map(init.dense, sizes[:-1], sizes[1:])), init.normal(batch, n))


def stencil(n: int, batch: int, steps: int, channels: int = 1) -> Workload:
    """Nonlinear diffusion on a periodic `n` by `n` grid. Each step widens every Jacobian."""
    init = Init()

    def fn(p: list, x: jax.Array) -> jax.Array:
        u = x[..., None] * p[0]
        for w in p[1:]:
            around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            u = jnp.tanh((u + around / 4) @ w)
        return u.sum()

    params = [init.normal(channels), *(init.matrix(channels, channels) for _ in range(steps))]
    return Workload(fn, params, init.normal(batch, n, n))


def graph_net(
    n: int, batch: int, layers: int = 4, width: int = 32, attention: bool = False
) -> Workload:
    """Message passing on a fixed random graph, in which each node hears three others."""
    init = Init()
    heard = init.rng.integers(n, size=(n, 3))

    def fn(p: list, h: jax.Array) -> jax.Array:
        for w in p:
            h = jnp.tanh(dense(w, h + h[heard].mean(1)))
        return jnp.tanh(attend(h, h, h)).sum() if attention else h.sum()

    params = [init.dense(width if i else 3, width) for i in range(layers)]
    return Workload(fn, params, init.normal(batch, n, 3))


def edge_softmax(logits: jax.Array, receivers: Any, nodes: int) -> jax.Array:
    """A softmax over each node's incoming edges."""
    top = jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, nodes)
    weights = jnp.exp(logits - top[receivers])
    return weights / jax.ops.segment_sum(weights, receivers, nodes)[receivers]


def graph_attention(
    n: int, batch: int, layers: int = 2, width: int = 32, heads: int = 4
) -> Workload:
    """A graph attention network on a fixed list of edges. Each node hears
    itself and one to four random others."""
    init = Init()
    others = np.repeat(np.arange(n), init.rng.integers(1, 5, n))
    senders = np.concatenate([np.arange(n), init.rng.integers(n, size=len(others))])
    receivers = np.concatenate([np.arange(n), others])

    def fn(p: list, h: jax.Array) -> jax.Array:
        for w, (left, right) in p:
            z = dense(w, h).reshape(n, heads, -1)
            logits = (z * left).sum(-1)[senders] + (z * right).sum(-1)[receivers]
            weights = edge_softmax(jax.nn.leaky_relu(logits), receivers, n)
            h = jax.ops.segment_sum(weights[..., None] * z[senders], receivers, n)
            h = jnp.tanh(h.reshape(n, width))
        return h.sum()

    params = [
        (init.dense(width if i else 3, width), init.normal(2, heads, width // heads, scale=0.3))
        for i in range(layers)
    ]
    return Workload(fn, params, init.normal(batch, n, 3))


def hub_net(
    n: int, batch: int, width: int = 32, degrees: tuple[int, ...] = (96, 48, 24)
) -> Workload:
    """Two rounds of messages on a fixed ring, plus a few hubs: nodes that are linked to `degrees`
    random others. Links run both ways, so the second round sends each hub's wide row back out."""
    init = Init()
    hubs = np.repeat(np.arange(len(degrees)) * (n // len(degrees)), degrees)
    spokes = np.concatenate([init.rng.choice(n, degree, replace=False) for degree in degrees])
    links = np.concatenate([[np.arange(n), np.roll(np.arange(n), 1)], [hubs, spokes]], 1)
    senders, receivers = np.concatenate([links, links[::-1]], 1)
    counts = np.bincount(receivers).astype(np.float32)[:, None]

    def fn(p: list, h: jax.Array) -> jax.Array:
        for send, receive, update in p:
            messages = jax.nn.silu(dense(send, h)[senders] + dense(receive, h)[receivers])
            h = jnp.tanh(dense(update, jax.ops.segment_sum(messages, receivers, n) / counts))
        return h.sum()

    params = [[init.dense(rows, width) for rows in (first, first, width)] for first in (3, width)]
    return Workload(fn, params, init.normal(batch, n, 3))


def pair_list(n: int, batch: int, width: int = 256, dets: int = 4) -> Workload:
    """Finite-range embeddings on a chain. The pairs within a cutoff are one padded list, which is
    found at run time."""
    init, cutoff = Init(), 3.0
    params = {
        "own": init.dense(3, width),
        "filter": init.dense(4, width),
        "messages": [init.matrix(width, width) for _ in range(2)],
        "mlp": [init.dense(width, width) for _ in range(3)],
        "orbitals": init.matrix(width, dets * n),
    }
    sites = np.arange(n)[:, None] * np.array([1.0, 0, 0])

    def fn(p: dict, r: jax.Array) -> jax.Array:
        near = ((r[:, None] - r) ** 2).sum(-1) + 1e9 * jnp.eye(n) < cutoff**2
        i, j = jnp.nonzero(near, size=6 * n, fill_value=n)
        offset = r.at[i].get(mode="fill", fill_value=cutoff) - r.at[j].get(
            mode="fill", fill_value=0
        )
        distance = jnp.linalg.norm(offset, axis=-1, keepdims=True)
        weight = (
            jnp.tanh(dense(p["filter"], jnp.concatenate([offset, distance], -1)))
            * (1 - distance / cutoff) ** 3
        )
        h = jnp.tanh(dense(p["own"], r - sites))
        centre, neighbour = (h @ w for w in p["messages"])
        h = h.at[i].add(weight * jax.nn.silu(centre[i] + neighbour[j]), mode="drop")
        for w in p["mlp"]:
            h = h + jax.nn.silu(dense(w, h))
        envelopes = jnp.exp(-jnp.linalg.norm(r[:, None] - sites, axis=-1))
        orbitals = (h @ p["orbitals"]).reshape(n, dets, n).swapaxes(0, 1) * envelopes
        return jax.nn.logsumexp(jnp.linalg.slogdet(orbitals)[1])

    return Workload(fn, params, sites + init.normal(batch, n, 3, scale=0.5))
