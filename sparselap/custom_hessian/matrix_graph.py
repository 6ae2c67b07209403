"""Recognising a `custom_jvp` call as one of JAX's own matrix functions, under any `vmap`s."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, Value, flatten, is_inexact

Function = Callable[..., Any]
Axes = tuple[int, ...]
# The ways to batch grow as the factorial of the rank. The likeliest are tried first.
_MOST_TRIED = 64


def matrix_axes(node: Node, function: Function) -> tuple[int, ...] | None:
    """If `node` is `function` of a batch of square matrices: the batch axes, in the outputs'
    order, then the row and the column axis. Both the body and the JVP rule have to agree."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or node.params["num_consts"]:
        return None
    (operand,) = node.inputs
    if len(operand.shape) != len(node.outputs[0].shape) + 2 or not is_inexact(operand.aval):
        return None
    shape = operand.shape
    # A cheap filter, and no proof: the many ways to batch are tried only for a likely function.
    sample = _call(function, jax.ShapeDtypeStruct((_size(shape, node),) * 2, operand.dtype))
    if sample is None or _title(sample) != _title(node):
        return None
    ways = (
        way
        for moved in range(len(shape) - 1)
        for way in _batched(function, tuple(range(len(shape))), shape, node.outputs[0].shape, moved)
    )
    for candidate, order in islice(ways, _MOST_TRIED):
        if (call := _call(candidate, operand.aval)) and _same(node, call):
            return order
    return None


def _size(shape: tuple[int, ...], node: Node) -> int:
    """The length of an axis that the call removes."""
    return next(iter(Counter(shape) - Counter(node.outputs[0].shape)))


def _call(function: Function, aval: Any) -> Node | None:
    """The `custom_jvp` call that `function` is, if it is just one."""
    jaxpr = jax.make_jaxpr(lambda matrix: function(matrix))(aval)
    graph = flatten(jaxpr, [Value(jaxpr.in_avals[0])])
    single = [node.outputs for node in graph.nodes] == [graph.outputs]
    return graph.nodes[0] if single and graph.nodes[0].name == "custom_jvp_call" else None


def _title(node: Node) -> str:
    return compat.opened(node.params["call_jaxpr"])[0].debug_info.func_name


def _batched(
    function: Function, axes: Axes, shape: Axes, batch: Axes, moved: int
) -> Iterator[tuple[Function, Axes]]:
    """Under `vmap`s that give the shape `batch`, `moved` of them over another axis than the
    first. With each comes its order of the `axes`."""
    sizes = tuple(shape[axis] for axis in axes)
    if not moved and sizes[:-2] == batch and sizes[-1] == sizes[-2]:
        yield function, axes
    for position, axis in enumerate(axes if batch else ()):
        if shape[axis] == batch[0] and bool(position) <= moved <= len(batch):
            rest = axes[:position] + axes[position + 1 :]
            for mapped, order in _batched(function, rest, shape, batch[1:], moved - bool(position)):
                yield jax.vmap(mapped, position), (axis, *order)


def _same(a: Node, b: Node) -> bool:
    if a.name != b.name or str(a.params["call_jaxpr"]) != str(b.params["call_jaxpr"]):
        return False
    # Equal objects come from JAX's own trace cache, which saves tracing both rules.
    return a.eqn is b.eqn or _rule_text(a) == _rule_text(b)


def _rule_text(node: Node) -> str:
    aval = node.inputs[0].aval
    return str(jax.make_jaxpr(lambda x, t: jax.jvp(node.bind, (x,), (t,)))(aval, aval))
