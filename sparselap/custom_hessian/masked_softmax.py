"""Recognising `jax.nn.softmax(a, where=mask)`, which is zero outside its mask."""

from typing import NamedTuple

from sparselap.custom_hessian.softmax import (
    Axes,
    origins,
    other_factor,
    same_body,
    sum_behind,
    unshifted,
)
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.rules.derivatives import body, derivative_graph
from sparselap.interpreter.static import static_value


class Masked(NamedTuple):
    operand: Value
    axes: Axes
    mask: Value
    along: dict[int, int]  # The mask's axis for each axis of the result along which it varies.


def masked_softmax(node: Node) -> Masked | None:
    if node.name != "custom_jvp_call":
        return _spelled(node.outputs[0])
    if len(node.inputs) != 2 or node.inputs[1].dtype != bool or len(node.outputs) != 1:
        return None
    graph = body(node)
    if not (found := _spelled(graph.outputs[0])):
        return None
    mask, along = origins(found.mask)
    if mask is not graph.inputs[1] or _kept(found.operand, mask, along) is not graph.inputs[0]:
        return None
    found = Masked(node.inputs[0], found.axes, node.inputs[1], along)
    inner = _call_in_rule(node, found)
    return found if inner and _call_in_rule(inner, found) else None


def _kept(value: Value, mask: Value, along: dict[int, int], zero: bool = False) -> Value | None:
    """What `value` is inside the mask. With `zero`, it must be zero outside."""
    if not (node := value.made_by("select_n")) or len(node.inputs) != 3:
        return None
    outside = static_value(origins(node.inputs[1])[0])
    cleared = outside is not None and not outside.any()
    return (
        node.inputs[2]
        if origins(node.inputs[0]) == (mask, along) and (cleared or not zero)
        else None
    )


def _spelled(value: Value) -> Masked | None:
    """where(mask, e / Σ where(mask, e, 0), 0), with e = exp(a)."""
    if not (select := value.made_by("select_n")) or select.inputs[0].dtype != bool:
        return None
    mask = select.inputs[0]
    inside = _kept(value, *origins(mask), zero=True)
    if not (inside and (div := inside.made_by("div")) and (exp := div.inputs[0].made_by("exp"))):
        return None
    summed = sum_behind(div.inputs[1], keepdims=True)
    if not summed or _kept(summed.operand, *origins(mask), zero=True) is not div.inputs[0]:
        return None
    along = {axis: axis for axis, size in enumerate(mask.shape) if size != 1}
    return Masked(unshifted(exp.inputs[0], summed.axes), summed.axes, mask, along)


def _call_in_rule(node: Node, found: Masked) -> Node | None:
    """If the rule is p (t - Σ p t), with p the same call again: that call. Since p is zero outside
    the mask, any part of the rule may be cleared there."""
    graph = derivative_graph(node, [0])
    x, mask, t = graph.inputs

    def inside(value: Value) -> Value:
        return _kept(value, mask, found.along, zero=True) or value

    product = inside(graph.outputs[0]).made_by("mul")
    for p, centred in (product.inputs, product.inputs[::-1]) if product else ():
        sub = centred.made_by("sub")
        if sub and inside(sub.inputs[0]) is t and p.node and p.node.inputs == [x, mask]:
            summed = sum_behind(sub.inputs[1], keepdims=True)
            mean = summed and summed.axes == found.axes and inside(summed.operand)
            if mean and other_factor(mean, sub.inputs[0]) is p and same_body(node, p.node):
                return p.node
    return None
