"""This file finds attention, softmax(gain · q kᵀ + bias) v, however its axes are arranged.

Each axis longer than 1 gets a label, as in an einsum. The label follows it through transposes, and
through reshapes that only add or drop axes of size 1. In

    p = softmax(einsum("ihd,jhd->hij", q, k) / 8);  o = einsum("hij,jhe->ihe", p, v)

the search starts at the second dot, and goes back through the softmax and the division to the
first. The softmax runs over `j`, so the operand that has `j` is k, and the other one is q.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparselap.custom_hessian.softmax_graph import find_softmax
from sparselap.interpreter.graph import Node, Value, ancestors, downstream

Labels = tuple[Hashable, ...]  # One for each axis. An axis of size 1 has None.
_AFFINE = frozenset({"add", "sub", "mul", "div", "select_n"})
_LONGEST = 12  # No real model has more steps between its dot and its softmax.


class Step(NamedTuple):
    """A step is a node on the way from q kᵀ to the logits. The way enters it as input `side`."""

    node: Node
    side: int


@dataclass(frozen=True)
class Attention:
    """This describes one attention in a graph: its nodes, its arrays, and their axes' labels."""

    nodes: list[Node]  # From the first dot to the second.
    steps: Sequence[Step]  # The arithmetic and the selections between that dot and the softmax.
    q: Value
    k: Value
    v: Value
    p: Value  # The result of the softmax.
    mask: Value | None  # The `where` argument of the softmax.
    labels: Mapping[Node, Labels]  # Those of each step's result.
    arranged: Mapping[str, Labels]  # The labels of q, k, v, p, the output o and the mask m.
    sizes: Mapping[Hashable, int]

    def group(self, having: str, lacking: str = "") -> Labels:
        """Return the labels that all the arrays named in `having` have, and none in `lacking` has.

        So `group("qk", "p")` is the axes that the first dot sums over.
        """
        first, *others = (self.arranged[name] for name in having)
        absent = {None}.union(*(self.arranged[name] for name in lacking))
        return tuple(x for x in first if x not in absent and all(x in other for other in others))


def find(second: Node) -> Attention | None:
    """Return the attention whose product with the values is the node `second`, if there is one."""
    if second.name != "dot_general":
        return None
    return _find(second, 0) or _find(second, 1)


def _find(second: Node, side: int) -> Attention | None:
    """Return the attention whose softmax is operand `side` of the dot `second`, if there is one."""
    moves: list[Node] = []
    p = second.inputs[side]
    while p.node and _keeps_axes(p.node):
        moves, p = [p.node, *moves], p.node.inputs[0]
    if not (p.node and p.tracked and (softmax := find_softmax(p.node, masked=True))):
        return None
    if not (found := _path(softmax.operand, _LONGEST)):
        return None
    first, path = found
    left, right, now = _dot_labels(first, _labelled(first.inputs[0], "left"), 0, "right")
    labels: dict[Node, Labels] = {}
    for node, _ in path:
        now = labels[node] = _labels_after(node, now) if _keeps_axes(node) else now
    mask: Value | None = None
    on_mask: Labels = ()
    if softmax.mask:
        mask, along = softmax.mask
        own = {origin: now[axis] for axis, origin in along.items()}
        on_mask = tuple(map(own.get, range(len(mask.shape))))
    else:
        now = tuple(now[axis] for axis in softmax.order) or now
    keys, weights = {now[axis] for axis in softmax.axes} - {None}, now
    for node in moves:
        now = _labels_after(node, now)
    *operands, out = _dot_labels(second, now, side, "value")
    if (
        len(keys) != 1
        or keys != set(now) - {None, *out}
        or (keys <= set(left)) == (keys <= set(right))
    ):
        return None
    (q, on_q), (k, on_k) = sorted(
        zip(first.inputs, (left, right), strict=True), key=lambda x: keys <= set(x[1])
    )
    v, on_v = second.inputs[1 - side], operands[1 - side]
    recent = ancestors([], [second], through=lambda node: node.position >= first.position)
    inside = downstream(recent, first.outputs) | {first}
    others = [x for node, i in path for x in (*node.inputs[:i], *node.inputs[i + 1 :])]
    if any(value.node in inside for value in (v, mask or v, *others)):
        return None
    pairs = ((q, on_q), (k, on_k), (v, on_v))
    return Attention(
        [node for node in recent if node in inside],
        [step for step in path if not _keeps_axes(step.node)],
        q,
        k,
        v,
        p,
        mask,
        labels,
        {"q": on_q, "k": on_k, "v": on_v, "p": weights, "o": out, "m": on_mask},
        {x: n for value, own in pairs for x, n in zip(own, value.shape, strict=True)},
    )


def _path(value: Value, budget: int) -> tuple[Node, list[Step]] | None:
    """Return the dot of which `value` is an elementwise affine function, and the steps from it.

    Return None if there is no such dot within `budget` steps.
    """
    if not (node := value.node) or not value.tracked or not budget:
        return None
    if node.name == "dot_general":
        return (node, []) if all(x.tracked for x in node.inputs) else None
    if not (node.name in _AFFINE or _keeps_axes(node)):
        return None
    if node.name == "select_n" and node.inputs[0].dtype != bool:
        return None
    tracked = [i for i, x in enumerate(node.inputs) if x.tracked]
    if (node.name == "mul" and len(tracked) > 1) or (node.name == "div" and tracked != [0]):
        return None
    for i in tracked:
        same_shape = _keeps_axes(node) or node.inputs[i].shape == value.shape
        if same_shape and (found := _path(node.inputs[i], budget - 1)):
            return found[0], [*found[1], Step(node, i)]
    return None


def _long(value: Value) -> list[int]:
    """Return the shape of `value` without its axes of size 1."""
    return [n for n in value.shape if n != 1]


def _keeps_axes(node: Node) -> bool:
    """Return whether a node only reorders axes, or adds or drops axes of size 1."""
    if node.name in ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "pvary"):
        before, after = node.inputs[0], node.outputs[0]
        ordered = node.name != "reshape" or node.params["dimensions"] is None
        return ordered and _long(before) == _long(after) and before.dtype == after.dtype
    return node.name == "transpose"


def _labels_after(node: Node, labels: Labels) -> Labels:
    """Return the labels of the result of a node that `_keeps_axes`, given its operand's."""
    if node.name == "transpose":
        return tuple(labels[axis] for axis in node.params["permutation"])
    long = (x for x in labels if x is not None)
    return tuple(None if n == 1 else next(long) for n in node.outputs[0].shape)


def _labelled(value: Value, name: str) -> Labels:
    """Return a new label `(name, axis)` for each axis of `value` that is longer than 1."""
    return tuple(None if n == 1 else (name, axis) for axis, n in enumerate(value.shape))


def _dot_labels(node: Node, known: Labels, side: int, name: str) -> tuple[Labels, Labels, Labels]:
    """Return the labels of a dot's two operands and its result, given those of operand `side`.

    The other operand's own axes get new labels, made from `name`.
    """
    summed, batch = node.params["dimension_numbers"]
    shared = [(*batch[i], *summed[i]) for i in range(2)]
    other = list(_labelled(node.inputs[1 - side], name))
    for own, theirs in zip(shared[side], shared[1 - side], strict=True):
        other[theirs] = known[own]
    both = (tuple(other), known) if side else (known, tuple(other))
    free = [x for i in range(2) for axis, x in enumerate(both[i]) if axis not in shared[i]]
    return *both, (*(both[0][axis] for axis in batch[0]), *free)
