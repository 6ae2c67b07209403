"""This file joins dots that read the same Jacobian, so that it comes from memory once.

`q = J @ Wq; k = J @ Wk` becomes `q, k = split(J @ concatenate([Wq, Wk]))`. A kernel that reads `q`
takes its columns from the joined result, so the split copies nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from jax import Array, lax

from sparselap.interpreter.graph import Graph, Node, ancestors
from sparselap.kernels.fusion.editing import traced_at
from sparselap.kernels.fusion.labels import free_axes


def join(graph: Graph, dots: Mapping[Node, int]) -> bool:
    """Join those `dots` of `graph` that read one Jacobian in one way. Return whether any were.

    `dots` says for each which operand is the weights.
    """
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node, side in dots.items():
        shape = list(node.inputs[side].shape)
        del shape[free_axes(node, side)[0]]
        groups[node.inputs[1 - side], side, repr(node.params), *shape].append(node)
    changes = [_join(graph, group, dots[group[0]]) for group in groups.values() if len(group) > 1]
    return any(changes)


def _join(graph: Graph, group: Sequence[Node], side: int) -> bool:
    """Replace the dots in `group` by one and a split, and return whether that was possible.

    It is not if one dot's weights depend on another dot, or on an effect between them.
    """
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

    results = traced_at(first, joined, operands)
    graph.substitute(dict(zip((node.outputs[0] for node in group), results, strict=True)))
    return True
