"""Ways to get f′(x) t out of JAX. `fn` maps arrays to a list of arrays."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from sparselap.interpreter.graph import Graph, Node, Value, flatten, is_inexact

Arrays = tuple[Array, ...]
Function = Callable[..., list[Array]]
Pushforward = Callable[[Function, Arrays, Arrays], list[Array]]


def replaced(items: Iterable[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """`items`, with `new` ones at `positions`."""
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(i, item) for i, item in enumerate(items)]


def forward(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    return jax.jvp(fn, xs, ts)[1]


def jvp_of(fn: Function, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, for tangents of which some are JAX's symbolic zeros."""
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)]
    return jax.jvp(
        lambda *xs: fn(*replaced(primals, moving, xs)),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )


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


def forward_by_rows(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """Forward mode, in which each call of a `custom_vjp` outside control flow goes `by_rows`."""
    jaxpr = jax.make_jaxpr(fn)(*xs)
    graph = flatten(jaxpr, [Value(aval, tracked=True) for aval in jaxpr.in_avals])

    def bind(node: Node, *args: Any) -> list[Any]:
        moving = [i for i, value in enumerate(node.inputs) if value.tracked]
        if node.name != "custom_vjp_call" or not moving:
            return node.bind(*args)
        results = node.bind(*map(jax.lax.stop_gradient, args))
        floating = [k for k, value in enumerate(node.outputs) if is_inexact(value.aval)]

        @jax.custom_jvp
        def call(args: Sequence[Any], ys: list[Array]) -> list[Array]:
            return ys

        @call.defjvp
        def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
            at, along = (tuple(part[0][i] for i in moving) for part in (primals, tangents))
            return call(*primals), by_rows(restricted(node, moving, primals[0]), at, along)

        return replaced(results, floating, call(args, [results[k] for k in floating]))

    return forward(partial(graph.evaluate, bind=bind), xs, ts)


def restricted(
    node: Node, moving: Sequence[int], args: Sequence[Any]
) -> Callable[..., list[Array]]:
    """The node's floating outputs, as a function of its operands at the positions `moving`."""

    def fn(*xs: Array) -> list[Array]:
        results = node.bind(*replaced(args, moving, xs))
        return [y for y, out in zip(results, node.outputs, strict=True) if is_inexact(out.aval)]

    return fn


def derivative_graph(
    node: Node, moving: Sequence[int], pushforward: Pushforward = forward
) -> Graph:
    """T(x, t): from all operands and the tangents of those in `moving` to output tangents."""

    def rule(args: list[Any], tangents: tuple[Array, ...]) -> list[Array]:
        return pushforward(restricted(node, moving, args), tuple(args[i] for i in moving), tangents)

    avals = [value.aval for value in node.inputs]
    jaxpr = jax.make_jaxpr(rule)(avals, tuple(avals[i] for i in moving))
    inputs = [value.as_input(i in moving) for i, value in enumerate(node.inputs)]
    inputs += [Value(avals[i], tracked=True) for i in moving]
    # The node's own value has the effects.
    return flatten(jaxpr, inputs, node, effects=False)


def pullback_graph(node: Node, moving: Sequence[int]) -> Graph:
    """From all operands and the floating outputs' cotangents to those of the `moving` operands."""

    def rule(args: list[Any], cotangents: list[Array]) -> tuple[Array, ...]:
        return jax.vjp(restricted(node, moving, args), *(args[i] for i in moving))[1](cotangents)

    outputs = [value.aval for value in node.outputs if is_inexact(value.aval)]
    jaxpr = jax.make_jaxpr(rule)([value.aval for value in node.inputs], outputs)
    inputs = [*(value.as_input(False) for value in node.inputs), *map(Value, outputs)]
    return flatten(jaxpr, inputs, node, effects=False)
