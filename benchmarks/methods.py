"""The ways to compute value, gradient and Laplacian that are timed against each other."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

import sparselap

Function = Callable[[Array], Array]
Derivatives = tuple[Array, Array, Array]
BATCHINGS = ("vmap", "map")
FOLX_THRESHOLDS = (0, 4, 6, 8)


def with_sparselap(f: Function, x: Array) -> Derivatives:
    return sparselap.value_grad_and_laplacian(f)(x)


def with_folx(f: Function, x: Array, threshold: int) -> Derivatives:
    import folx

    out = folx.forward_laplacian(f, threshold)(x)
    return out.x, out.jacobian.dense_array.reshape(x.shape), out.laplacian


def with_loop(f: Function, x: Array) -> Derivatives:
    laplacian, gradient = sparselap.LoopLaplacianOperator()(f)(x)
    return f(x), gradient.reshape(x.shape), laplacian


class Setting(NamedTuple):
    method: str  # "sparselap", "folx" or "loop"
    batching: str
    threshold: int | None = None  # folx's. sparselap runs on its defaults.

    def __str__(self) -> str:
        return self.batching if self.threshold is None else f"{self.threshold}, {self.batching}"

    def batched(self, fn: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Derivatives]:
        """`(params, walkers) -> derivatives`, as a fresh function that JAX has not traced yet."""
        methods: dict[str, Callable[..., Derivatives]] = {
            "sparselap": with_sparselap,
            "folx": partial(with_folx, threshold=self.threshold or 0),
            "loop": with_loop,
        }

        def run(params: Any, walkers: Array) -> Derivatives:
            one = partial(methods[self.method], lambda x: fn(params, x))
            return jax.vmap(one)(walkers) if self.batching == "vmap" else jax.lax.map(one, walkers)

        return run


def settings(method: str) -> list[Setting]:
    thresholds = FOLX_THRESHOLDS if method == "folx" else (None,)
    return [Setting(method, batching, t) for t in thresholds for batching in BATCHINGS]
