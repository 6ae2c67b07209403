"""Recognising a `custom_jvp` call as one of JAX's own matrix functions, under any `vmap`s."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from sparselap.interpreter.graph import Node, Value, flatten, is_inexact

Function = Callable[..., Any]


def matrix_axes(node: Node, function: Function) -> tuple[int, ...] | None:
    """If `node` is `function` of a batch of square matrices: the batch axes, in the outputs'
    order, then the row and the column axis. Both the body and the JVP rule have to agree."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or node.params["num_consts"]:
        return None
    (operand,) = node.inputs
    if len(operand.shape) != len(node.outputs[0].shape) + 2 or not is_inexact(operand.aval):
        return None
    for candidate, order in _batched(function, tuple(range(len(operand.shape)))):
        *batch, rows, columns = (operand.shape[axis] for axis in order)
        if rows != columns or tuple(batch) != node.outputs[0].shape:
            continue
        graph = flatten(jax.make_jaxpr(candidate)(operand.aval), [Value(operand.aval)])
        if [other.outputs for other in graph.nodes] == [graph.outputs] and _same(
            node, graph.nodes[0]
        ):
            return order
    return None


def _batched(
    function: Function, axes: tuple[int, ...]
) -> Iterator[tuple[Function, tuple[int, ...]]]:
    yield (lambda matrix: function(matrix)), axes
    for position in range(len(axes) if len(axes) > 2 else 0):
        for inner, order in _batched(function, axes[:position] + axes[position + 1 :]):
            yield jax.vmap(inner, position), (axes[position], *order)


def _same(a: Node, b: Node) -> bool:
    if a.name != b.name or str(a.params["call_jaxpr"]) != str(b.params["call_jaxpr"]):
        return False
    # Equal objects come from JAX's own trace cache, which saves tracing both rules.
    return a.eqn is b.eqn or _rule_text(a) == _rule_text(b)


def _rule_text(node: Node) -> str:
    aval = node.inputs[0].aval
    return str(jax.make_jaxpr(lambda x, t: jax.jvp(node.bind, (x,), (t,)))(aval, aval))
