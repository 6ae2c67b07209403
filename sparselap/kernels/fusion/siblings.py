"""Joining dots that read the same Jacobian, so that it comes from memory once.

`q = J @ Wq; k = J @ Wk` becomes `q, k = split(J @ concatenate([Wq, Wk]))`. A kernel that reads `q`
takes its columns from the joined result, so the split copies nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax import Array, lax

from sparselap.interpreter.graph import Graph, Node, Value, ancestors, attached
from sparselap.kernels.fusion.labels import free_axes


def join(graph: Graph, dots: Mapping[Node, int]) -> bool:
    """Edit `graph`, and return whether it changed. `dots` says which operand is the weights. The
    values' lists of users are left for the caller to renew."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node, side in dots.items():
        shape = list(node.inputs[side].shape)
        del shape[free_axes(node, side)[0]]
        groups[node.inputs[1 - side], side, repr(node.params), *shape].append(node)
    changes = [_join(graph, group, dots[group[0]]) for group in groups.values() if len(group) > 1]
    return any(changes)


def _join(graph: Graph, group: Sequence[Node], side: int) -> bool:
    first = min(group, key=lambda node: node.position)
    operands = [first.inputs[1 - side], *(node.inputs[side] for node in group)]
    early = ancestors(operands, through=lambda node: node.position >= first.position)
    if any(node in group or node.eqn.effects for node in early):
        return False
    axis, *_ = free = free_axes(first, side)
    # A dot's result has the batch, then the left operand's free axes, and then the right one's.
    batch = len(first.params["dimension_numbers"][1][0])
    result_axis = len(first.outputs[0].shape) - len(free) if side else batch

    def joined(jacobian: Array, *weights: Array) -> Sequence[Array]:
        pair = jacobian, lax.concatenate(weights, axis)
        (result,) = first.bind(*(pair if side else pair[::-1]))
        return lax.split(result, [x.shape[axis] for x in weights], result_axis)

    new = attached(jax.make_jaxpr(joined)(*(x.aval for x in operands)), operands, first)
    for node in new.nodes:
        node.eqn = node.eqn.replace(source_info=first.eqn.source_info)
    gone, at = {*group, *early}, graph.nodes.index(first)
    rest = (node for node in graph.nodes[at:] if node not in gone)
    graph.nodes[at:] = [*early, *new.nodes, *rest]
    same: dict[Value, Value] = dict(zip((x.outputs[0] for x in group), new.outputs, strict=True))
    for position, node in enumerate(graph.nodes):
        node.position, node.inputs = position, [same.get(x, x) for x in node.inputs]
    graph.outputs = [same.get(x, x) for x in graph.outputs]
    return True
