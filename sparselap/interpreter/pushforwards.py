"""Ways to get f′(x) t out of JAX. `fn` maps arrays to a list of arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Arrays = tuple[Array, ...]
Function = Callable[..., list[Array]]
Pushforward = Callable[[Function, Arrays, Arrays], list[Array]]


def replaced(items: Iterable[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """`items`, with `new` ones at `positions`."""
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(i, item) for i, item in enumerate(items)]


def forward(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    return jax.jvp(fn, xs, ts)[1]


def transposed(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """For a `custom_vjp`. It raises unless the backward rule is made of linear primitives."""
    ys, pullback = jax.vjp(fn, *xs)
    return jax.linear_transpose(pullback, ys)(ts)[0]


def by_rows(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """For any `custom_vjp`, at the price of one backward pass for each output element."""
    ys, pullback = jax.vjp(fn, *xs)

    def tangent(k: int, y: Array) -> Array:
        def entry(unit: Array) -> Any:
            units = [
                unit.reshape(y.shape) if i == k else jnp.zeros_like(z) for i, z in enumerate(ys)
            ]
            return sum((g * t).sum().real for g, t in zip(pullback(units), ts, strict=True))

        units = jnp.eye(y.size, dtype=y.dtype)
        flat = jax.vmap(entry)(units)
        if jnp.iscomplexobj(y):
            flat = flat - 1j * jax.vmap(entry)(1j * units)
        return flat.reshape(y.shape).astype(y.dtype)

    return [tangent(k, y) for k, y in enumerate(ys)]
