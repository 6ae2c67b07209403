"""Finding attention in a graph:  softmax(gain · q kᵀ + bias) v,  however its axes are arranged.

Each axis longer than 1 gets a label, which follows it through transposes and through reshapes
that only add or drop axes of size 1.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparselap.custom_hessian.softmax_graph import Masked, masked_softmax, softmax_of
from sparselap.interpreter.graph import Node, Value, ancestors, downstream

Labels = tuple[Hashable, ...]  # One for each axis. An axis of size 1 has None.
_AFFINE = frozenset({"add", "sub", "mul", "div", "select_n"})
_LONGEST = 12  # No real model has more steps between its dot and its softmax.


class Step(NamedTuple):
    """A node on the way from q kᵀ to the logits, which enters it as input `side`."""

    node: Node
    side: int


@dataclass(frozen=True)
class Attention:
    nodes: Sequence[Node]  # From the first dot to the second.
    steps: Sequence[Step]  # The affine ones.
    q: Value
    k: Value
    v: Value
    p: Value
    mask: Value | None  # The softmax's own.
    labels: Mapping[Node, Labels]  # Of each step's result.
    arranged: Mapping[str, Labels]  # The labels of q, k, v, p, the output o and the mask m.
    sizes: Mapping[Hashable, int]

    def group(self, having: str, lacking: str = "") -> Labels:
        """The labels that all the arrays named in `having` have, and none in `lacking`."""
        first, *others = (self.arranged[name] for name in having)
        absent = {None}.union(*(self.arranged[name] for name in lacking))
        return tuple(x for x in first if x not in absent and all(x in other for other in others))


def find(second: Node) -> Attention | None:
    """The attention whose product with the values is `second`."""
    if second.name != "dot_general":
        return None
    return _find(second, 0) or _find(second, 1)


def _find(second: Node, side: int) -> Attention | None:
    moves: list[Node] = []
    p = second.inputs[side]
    while p.node and _is_move(p.node):
        moves, p = [p.node, *moves], p.node.inputs[0]
    if not (p.node and p.tracked and (softmax := softmax_of(p.node) or masked_softmax(p.node))):
        return None
    if not (found := _path(softmax.operand, _LONGEST)):
        return None
    first, path = found
    left, right, now = _dot_labels(first, _labelled(first.inputs[0], "left"), 0, "right")
    labels: dict[Node, Labels] = {}
    for node, _ in path:
        now = labels[node] = _moved(node, now) if _is_move(node) else now
    mask: Value | None = None
    on_mask: Labels = ()
    if isinstance(softmax, Masked):
        own = {origin: now[axis] for axis, origin in softmax.along.items()}
        mask, on_mask = softmax.mask, tuple(map(own.get, range(len(softmax.mask.shape))))
    else:
        now = tuple(now[axis] for axis in softmax.order) or now
    keys, weights = {now[axis] for axis in softmax.axes} - {None}, now
    for node in moves:
        now = _moved(node, now)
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
        [step for step in path if not _is_move(step.node)],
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
    """The dot that `value` is an affine function of, element by element, and the way from it."""
    if not (node := value.node) or not value.tracked or not budget:
        return None
    if node.name == "dot_general":
        return (node, []) if all(x.tracked for x in node.inputs) else None
    if not (node.name in _AFFINE or _is_move(node)):
        return None
    if node.name == "select_n" and node.inputs[0].dtype != bool:
        return None
    tracked = [i for i, x in enumerate(node.inputs) if x.tracked]
    if (node.name == "mul" and len(tracked) > 1) or (node.name == "div" and tracked != [0]):
        return None
    for i in tracked:
        same_shape = _is_move(node) or node.inputs[i].shape == value.shape
        if same_shape and (found := _path(node.inputs[i], budget - 1)):
            return found[0], [*found[1], Step(node, i)]
    return None


def _long(value: Value) -> list[int]:
    return [n for n in value.shape if n != 1]


def _is_move(node: Node) -> bool:
    if node.name in ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "pvary"):
        before, after = node.inputs[0], node.outputs[0]
        ordered = node.name != "reshape" or node.params["dimensions"] is None
        return ordered and _long(before) == _long(after) and before.dtype == after.dtype
    return node.name == "transpose"


def _moved(node: Node, labels: Labels) -> Labels:
    if node.name == "transpose":
        return tuple(labels[axis] for axis in node.params["permutation"])
    long = (x for x in labels if x is not None)
    return tuple(None if n == 1 else next(long) for n in node.outputs[0].shape)


def _labelled(value: Value, name: str) -> Labels:
    return tuple(None if n == 1 else (name, axis) for axis, n in enumerate(value.shape))


def _dot_labels(node: Node, known: Labels, side: int, name: str) -> tuple[Labels, Labels, Labels]:
    """The labels of both operands and of the result, given those of the operand on `side`."""
    summed, batch = node.params["dimension_numbers"]
    shared = [(*batch[i], *summed[i]) for i in range(2)]
    other = list(_labelled(node.inputs[1 - side], name))
    for own, theirs in zip(shared[side], shared[1 - side], strict=True):
        other[theirs] = known[own]
    both = (tuple(other), known) if side else (known, tuple(other))
    free = [x for i in range(2) for axis, x in enumerate(both[i]) if axis not in shared[i]]
    return *both, (*(both[0][axis] for axis in batch[0]), *free)
