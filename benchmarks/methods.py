"""The ways to compute value, gradient and Laplacian that are timed against each other."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

import sparselap

Function = Callable[[Array], Array]
Derivatives = tuple[Array, Array, Array]
Variant = Literal["kernels"] | None  # Of sparselap.
FOLX_THRESHOLDS = (0, 4, 6, 8)
WHOLE = 10**9  # A `chunk_size` that gives one window.


def with_sparselap(f: Function, x: Array, kernels: bool, chunk_size: int | None) -> Derivatives:
    return sparselap.value_grad_and_laplacian(f, chunk_size=chunk_size, kernels=kernels)(x)


def with_folx(f: Function, x: Array, threshold: int) -> Derivatives:
    import folx

    out = folx.forward_laplacian(f, threshold)(x)
    return out.x, out.jacobian.dense_array.reshape(x.shape), out.laplacian


def with_loop(f: Function, x: Array) -> Derivatives:
    laplacian, gradient = sparselap.LoopLaplacianOperator()(f)(x)
    return f(x), gradient.reshape(x.shape), laplacian


class Setting(NamedTuple):
    method: str  # "sparselap", "folx" or "loop"
    batching: str  # "vmap", "map" for `lax.map`, or "loop" for `chunk` walkers at a time.
    threshold: int | None = None  # folx's. sparselap runs on its default.
    variant: Variant = None
    chunk: int | None = None  # The most walkers under one `vmap`.
    window: int | None = None  # sparselap's `chunk_size`, which turns its own loops off.

    def __str__(self) -> str:
        batching = f"chunks of {self.chunk}" if self.chunk else self.batching
        if self.window:
            batching += ", no windows" if self.window == WHOLE else f", windows of {self.window}"
        return batching if self.threshold is None else f"{self.threshold}, {batching}"

    @property
    def label(self) -> str:
        return f"{self.method} + {self.variant}" if self.variant else self.method

    def batched(self, fn: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Derivatives]:
        """`(params, walkers) -> derivatives`, as a fresh function that JAX has not traced yet."""
        methods: dict[str, Callable[..., Derivatives]] = {
            "sparselap": partial(
                with_sparselap, kernels=bool(self.variant), chunk_size=self.window
            ),
            "folx": partial(with_folx, threshold=self.threshold or 0),
            "loop": with_loop,
        }

        def run(params: Any, walkers: Array) -> Derivatives:
            one = partial(methods[self.method], lambda x: fn(params, x))
            if self.chunk:
                return sparselap.batched_vmap(one, self.chunk)(walkers)
            return jax.vmap(one)(walkers) if self.batching == "vmap" else jax.lax.map(one, walkers)

        return run
