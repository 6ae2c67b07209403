"""This file recognises a `custom_jvp` call as one of JAX's matrix functions, under any `vmap`s.

JAX's function is traced under each nesting of `vmap`s that fits the shapes, until its body and its
rule equal the call's. For `vmap(det, in_axes=2)` of an array of shape (3, 3, 5), that gives the
axes (2, 0, 1): the batch, the rows and the columns.

To save time, this is tried only if the called function has the same name as JAX's. An equal name
proves nothing, and a function with another name gets the general rule.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice

import jax
from jax.core import ShapedArray

from sparselap import compat
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Node, is_inexact

Function = Callable[[jax.Array], object]
Axes = tuple[int, ...]
# The ways to batch grow as the factorial of the rank. The likeliest are tried first.
_MOST_TRIED = 64


def matrix_axes(node: Node, function: Function) -> Axes | None:
    """If `node` is `function` of a batch of square matrices, return its operand's axes in order.

    The batch axes come first, in the outputs' order, and then the row and the column axis.
    """
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or node.params["num_consts"]:
        return None
    (operand,) = node.inputs
    if len(operand.shape) != len(node.outputs[0].shape) + 2 or not is_inexact(operand.aval):
        return None
    shape = operand.shape
    size = next(iter(Counter(shape) - Counter(node.outputs[0].shape)))  # The output lacks it.
    sample = _call(function, jax.ShapeDtypeStruct((size, size), operand.dtype))
    if sample is None or _function_name(sample) != _function_name(node):
        return None
    ways = (
        way
        for moved in range(len(shape) - 1)
        for way in _batched(function, tuple(range(len(shape))), shape, node.outputs[0].shape, moved)
    )
    # `closures.py` computes constants at once if a rule reads a local one. JAX cannot do that
    # inside a `shard_map`.
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for candidate, order in islice(ways, _MOST_TRIED):
        for tracing in (nullcontext,) if manual else (nullcontext, jax.ensure_compile_time_eval):
            with tracing():
                call = _call(candidate, operand.aval)
            if call and _same(node, call):
                return order
    return None


def _call(function: Function, aval: ShapedArray | jax.ShapeDtypeStruct) -> Node | None:
    """Trace `function`, and return its node if it is a single `custom_jvp` call."""
    graph = flatten(jax.make_jaxpr(lambda matrix: function(matrix))(aval))
    single = [node.outputs for node in graph.nodes] == [graph.outputs]
    return graph.nodes[0] if single and graph.nodes[0].name == "custom_jvp_call" else None


def _function_name(node: Node) -> str:
    """Return the name of the function that a `custom_jvp` node calls."""
    return compat.opened(node.params["call_jaxpr"])[0].debug_info.func_name


def _batched(
    function: Function, axes: Axes, shape: Axes, batch: Axes, moved: int
) -> Iterator[tuple[Function, Axes]]:
    """Yield `function` under each nesting of `vmap`s that gives its output the shape `batch`.

    `shape` is the whole operand's, and `axes` are those of its axes that no outer `vmap` has taken.
    Exactly `moved` of the `vmap`s map another axis than the first. With each function comes the
    order in which it takes the axes.
    """
    sizes = tuple(shape[axis] for axis in axes)
    if not moved and sizes[:-2] == batch and sizes[-1] == sizes[-2]:
        yield function, axes
    for position, axis in enumerate(axes if batch else ()):
        if shape[axis] == batch[0] and bool(position) <= moved <= len(batch):
            rest = axes[:position] + axes[position + 1 :]
            for mapped, order in _batched(function, rest, shape, batch[1:], moved - bool(position)):
                yield jax.vmap(mapped, position), (axis, *order)


def _same(a: Node, b: Node) -> bool:
    """Return whether two `custom_jvp` calls have equal bodies and equal rules."""
    if str(a.params["call_jaxpr"]) != str(b.params["call_jaxpr"]):
        return False
    # Equal objects come from JAX's own trace cache, which saves tracing both rules.
    return a.eqn is b.eqn or _rule_text(a) == _rule_text(b)


def _rule_text(node: Node) -> str:
    """Return the printed jaxpr of the node's derivative."""
    aval = node.inputs[0].aval
    compat.forget_traces(node.eqn)  # An earlier trace prints the mesh that was set at that time.
    return str(jax.make_jaxpr(lambda x, t: jax.jvp(node.bind, (x,), (t,)))(aval, aval))
