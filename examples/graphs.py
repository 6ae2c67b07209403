"""This example runs and explains two models whose Jacobians stay sparse through a graph.

A Jastrow factor finds each electron's neighbours at run time. A graph attention network passes
messages along a fixed list of edges.
"""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

import sparselap
from benchmarks import models

ELECTRONS, NEIGHBOURS, NODES = 200, 8, 300


def jastrow(w: list[Array], r: Array) -> Array:
    """Return a Jastrow factor over each electron's nearest neighbours, found at run time."""
    squared = ((r[:, None] - r) ** 2).sum(-1) + 1e9 * jnp.eye(len(r))
    offsets = r[jax.lax.top_k(-squared, NEIGHBOURS)[1]] - r[:, None]
    distances = (offsets**2).sum(-1, keepdims=True)
    # The weight falls to zero at the last neighbour. Without that, the wave function would jump
    # wherever another electron takes its place.
    h = ((1 - distances / distances[:, -1:]) ** 3 * jnp.tanh(offsets @ w[0])).sum(1)
    return jnp.tanh(jnp.tanh(h @ w[1]) @ w[2]).sum()


def show(f: Callable[[PyTree, Array], Array], params: PyTree, x: Array) -> None:
    """Print what `explain` says of `f`, and compare its Laplacian with plain autodiff."""
    print(sparselap.explain(f, params, x, argnums=1))

    def by_autodiff(params: PyTree, x: Array) -> Array:
        return sparselap.LoopLaplacianOperator()(lambda x: f(params, x))(x)[0]

    methods = {"sparselap": sparselap.laplacian(f, argnums=1), "plain autodiff": by_autodiff}
    for name, method in methods.items():
        program = jax.jit(method).lower(params, x).compile()
        start = time.perf_counter()
        result = float(program(params, x))
        print(f"{name}: Laplacian {result:.8f} in {(time.perf_counter() - start) * 1e3:.0f} ms")
    print()


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    init = models.Init()
    weights = [init.matrix(3, 32), init.matrix(32, 32), init.matrix(32, 32)]
    show(jastrow, weights, init.normal(ELECTRONS, 3))
    network, params, (features,) = models.graph_attention(NODES, 1)
    show(network, params, features)


if __name__ == "__main__":
    main()
