"""These functions get a derivative f′(x) t out of JAX, as arrays or as a graph.

A *pushforward* takes a function `fn` from arrays to a list of arrays, the point `xs` and the
tangents `ts`, and returns the outputs' tangents. There are several, since JAX has no forward mode
for a `custom_vjp`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from sparselap.interpreter.flattening import flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Value, is_inexact

T = TypeVar("T")
Arrays = tuple[Array, ...]
Function = Callable[..., list[Array]]
Pushforward = Callable[[Function, Arrays, Arrays], list[Array]]


def replaced(items: Iterable[T], positions: Iterable[int], new: Iterable[T]) -> list[T]:
    """Return `items` with `new` ones at `positions`."""
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(i, item) for i, item in enumerate(items)]


def forward(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """Return f′(xs) ts by JAX's forward mode."""
    return jax.jvp(fn, xs, ts)[1]


def jvp_of(
    fn: Function, primals: Sequence[Array], tangents: Sequence[Array | ad.Zero | SymbolicZero]
) -> tuple[list[Array], list[Array]]:
    """Do what `jax.jvp` does, for tangents of which some are JAX's symbolic zeros."""
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)]
    return jax.jvp(
        lambda *xs: fn(*replaced(primals, moving, xs)),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )


def transposed(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """Return f′(xs) ts by transposing the pullback. Raise unless all its primitives are linear."""
    ys, pullback = jax.vjp(fn, *xs)
    return jax.linear_transpose(pullback, ys)(ts)[0]


def by_rows(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """Return f′(xs) ts for any `custom_vjp`, by one backward pass for each output element."""
    ys, pullback = jax.vjp(fn, *xs)

    def tangent(k: int, y: Array) -> Array:
        """Return the tangent of `y`, the output number `k`, one element at a time."""

        def entry(unit: Array) -> Array:
            """Pull the one-hot cotangent `unit` back, and return its dot with the tangents."""
            units = [
                unit.reshape(y.shape) if i == k else jnp.zeros_like(z) for i, z in enumerate(ys)
            ]
            products = ((g * t).sum().real for g, t in zip(pullback(units), ts, strict=True))
            return jnp.asarray(sum(products))

        units = jnp.eye(y.size, dtype=y.dtype)
        flat = jax.vmap(entry)(units)
        if jnp.iscomplexobj(y):
            flat = flat - 1j * jax.vmap(entry)(1j * units)
        return flat.reshape(y.shape).astype(y.dtype)

    return [tangent(k, y) for k, y in enumerate(ys)]


def forward_by_rows(fn: Function, xs: Arrays, ts: Arrays) -> list[Array]:
    """Return f′(xs) ts in forward mode, but `by_rows` for a `custom_vjp` outside control flow."""
    jaxpr = jax.make_jaxpr(fn)(*xs)
    graph = flatten(jaxpr, new_inputs(jaxpr, tracked=True))

    def bind(node: Node, *args: Array) -> list[Array]:
        """Evaluate `node`. If it is a `custom_vjp` call, give it a JVP that uses `by_rows`."""
        moving = [i for i, value in enumerate(node.inputs) if value.tracked]
        if node.name != "custom_vjp_call" or not moving:
            return node.bind(*args)
        results = node.bind(*map(jax.lax.stop_gradient, args))
        floating = [k for k, value in enumerate(node.outputs) if is_inexact(value.aval)]

        @jax.custom_jvp
        def call(args: Sequence[Array], ys: list[Array]) -> list[Array]:
            return ys

        @call.defjvp
        def _(
            primals: Sequence[Arrays], tangents: Sequence[Arrays]
        ) -> tuple[list[Array], list[Array]]:
            at, along = (tuple(part[0][i] for i in moving) for part in (primals, tangents))
            return call(primals[0], list(primals[1])), by_rows(
                restricted(node, moving, primals[0]), at, along
            )

        return replaced(results, floating, call(args, [results[k] for k in floating]))

    return forward(partial(graph.evaluate, bind=bind), xs, ts)


def restricted(
    node: Node, moving: Sequence[int], args: Sequence[Array]
) -> Callable[..., list[Array]]:
    """Return the node's floating outputs as a function of its operands at the positions `moving`.

    Its other operands are fixed at `args`.
    """

    def fn(*xs: Array) -> list[Array]:
        results = node.bind(*replaced(args, moving, xs))
        return [y for y, out in zip(results, node.outputs, strict=True) if is_inexact(out.aval)]

    return fn


def derivative_graph(
    node: Node, moving: Sequence[int], pushforward: Pushforward = forward
) -> Graph:
    """Return the graph of the node's derivative rule T(x, t) = f′(x) t.

    Its inputs are all the operands, and then the tangents of those at the positions `moving`. Its
    outputs are the tangents of the floating outputs.
    """

    def rule(args: list[Array], tangents: tuple[Array, ...]) -> list[Array]:
        return pushforward(restricted(node, moving, args), tuple(args[i] for i in moving), tangents)

    avals = [value.aval for value in node.inputs]
    jaxpr = jax.make_jaxpr(rule)(avals, tuple(avals[i] for i in moving))
    inputs = [value.as_input(i in moving) for i, value in enumerate(node.inputs)]
    inputs += [Value(avals[i], tracked=True) for i in moving]
    # The node's own value has the effects.
    return flatten(jaxpr, inputs, node, effects=False)


def pullback_graph(node: Node, moving: Sequence[int]) -> Graph:
    """Return the graph of the node's backward rule.

    Its inputs are all the operands, and then the cotangents of the floating outputs. Its outputs
    are the cotangents of the operands at the positions `moving`.
    """

    def rule(args: list[Array], cotangents: list[Array]) -> tuple[Array, ...]:
        return jax.vjp(restricted(node, moving, args), *(args[i] for i in moving))[1](cotangents)

    outputs = [value.aval for value in node.outputs if is_inexact(value.aval)]
    jaxpr = jax.make_jaxpr(rule)([value.aval for value in node.inputs], outputs)
    inputs = [*(value.as_input(False) for value in node.inputs), *map(Value, outputs)]
    return flatten(jaxpr, inputs, node, effects=False)
