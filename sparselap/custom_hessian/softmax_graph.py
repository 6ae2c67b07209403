"""Recognising a softmax and a logsumexp by what they compute, with or without a mask."""

from typing import NamedTuple

import jax.numpy as jnp

from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.pushforwards import derivative_graph
from sparselap.interpreter.rules.derivatives import body
from sparselap.interpreter.static import static_value

Axes = tuple[int, ...]


class Softmax(NamedTuple):
    operand: Value
    axes: Axes  # Of the result.
    order: Axes = ()  # `vmap` may transpose the operand inside a `custom_jvp` function.


def softmax_of(node: Node) -> Softmax | None:
    """exp(a) / Σ exp(a), or a `custom_jvp` function with that body and a softmax's rule."""
    spelled = _spelled_softmax(node)
    return Softmax(*spelled) if spelled else custom_softmax(node)


class _Sum(NamedTuple):
    operand: Value
    axes: Axes


def sum_behind(value: Value, keepdims: bool) -> _Sum | None:
    """The `reduce_sum` that `value` is, but for axes of size 1. With `keepdims`, it must line up
    with the sum's operand, and may be broadcast to that."""
    base, along = origins(value)
    if not (node := base.made_by("reduce_sum")):
        return None
    operand, axes = node.inputs[0], tuple(map(int, node.params["axes"]))
    kept = [axis for axis in range(len(operand.shape)) if axis not in axes]
    if keepdims:
        fits = along == {kept[axis]: axis for axis, size in enumerate(base.shape) if size != 1}
        fits = fits and len(value.shape) in (0, len(operand.shape))
    else:
        long = [axis for axis, size in enumerate(value.shape) if size != 1]
        fits = sorted(along) == long and [along[axis] for axis in long] == sorted(along.values())
    return _Sum(operand, axes) if fits else None


def _spelled_softmax(node: Node) -> _Sum | None:
    """The logits and the axes, if `node` is exp(a) / Σ exp(a)."""
    if node.name == "div" and (exp := node.inputs[0].made_by("exp")):
        summed = sum_behind(node.inputs[1], keepdims=True)
        if (
            summed
            and summed.operand is node.inputs[0]
            and node.outputs[0].shape == summed.operand.shape
        ):
            return _Sum(unshifted(exp.inputs[0], summed.axes), summed.axes)
    return None


def origins(value: Value) -> tuple[Value, dict[int, int]]:
    """What `value` is a broadcast of, and the axis there of each axis along which it varies."""
    long = [axis for axis, size in enumerate(value.shape) if size != 1]
    if node := value.made_by("broadcast_in_dim", "reshape"):
        (operand,) = node.inputs
        before = [axis for axis, size in enumerate(operand.shape) if size != 1]
        base, along = origins(operand)
        if node.name == "broadcast_in_dim":
            return base, {int(node.params["broadcast_dimensions"][a]): o for a, o in along.items()}
        same = [operand.shape[axis] for axis in before] == [value.shape[axis] for axis in long]
        if same and node.params["dimensions"] is None:
            return base, {long[before.index(axis)]: origin for axis, origin in along.items()}
    return value, {axis: axis for axis in long}


def unshifted(logits: Value, axes: Axes) -> Value:
    """A softmax ignores a shift, such as the maximum, so its derivatives are never needed."""
    if not (sub := logits.made_by("sub")) or sub.inputs[0].shape != logits.shape:
        return logits
    return sub.inputs[0] if set(axes).isdisjoint(origins(sub.inputs[1])[1]) else logits


def is_unary_custom(node: Node) -> bool:
    """A cheap filter before any rule is traced: one real operand, and an `exp` in the body."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    real = all(jnp.issubdtype(v.dtype, jnp.floating) for v in (*node.inputs, *node.outputs))
    names = {nested.name for nested in body(node).nodes}
    return real and not node.params["num_consts"] and {"exp", "reduce_sum"} <= names


def _order(value: Value, base: Value) -> Axes | None:
    """The order of `base`'s axes in `value`, if that is `base` or a transpose of it."""
    if (node := value.made_by("transpose")) and node.inputs[0] is base:
        return tuple(map(int, node.params["permutation"]))
    return () if value is base else None


def other_factor(product: Value, factor: Value, order: Axes = ()) -> Value | None:
    node = product.made_by("mul")
    for own, other in (node.inputs, node.inputs[::-1]) if node else ():
        if _order(own, factor) == order and other.shape == own.shape:
            return other
    return None


def _softmax_rule(node: Node) -> tuple[Node, Softmax] | None:
    """If the rule is p (t - Σ p t), with p a call on the same operand: that call, and the softmax
    that the rule is of."""
    if not is_unary_custom(node):
        return None
    graph = derivative_graph(node, [0])
    x, t = graph.inputs
    product = graph.outputs[0].made_by("mul")
    for p, centred in (product.inputs, product.inputs[::-1]) if product else ():
        if (
            (sub := centred.made_by("sub"))
            and (order := _order(sub.inputs[0], t)) is not None
            and p.node
            and p.node.inputs == [x]
        ):
            summed = sum_behind(sub.inputs[1], keepdims=True)
            if summed and other_factor(summed.operand, t, order) is p and same_body(node, p.node):
                return p.node, Softmax(node.inputs[0], summed.axes, order)
    return None


def same_body(a: Node, b: Node) -> bool:
    return a.name == b.name and str(a.params["call_jaxpr"]) == str(b.params["call_jaxpr"])


def custom_softmax(node: Node) -> Softmax | None:
    """If the body is a softmax (the closed form needs Σ p = 1), and so are the rule and the rule
    of the call inside it, which give the first and the second derivative."""
    if not (first := _softmax_rule(node)):
        return None
    (call, found), graph = first, body(node)
    last, second = graph.outputs[0].node, _softmax_rule(call)
    if not (second and last and (spelled := _spelled_softmax(last))):
        return None
    in_body = spelled.axes, _order(spelled.operand, graph.inputs[0])
    return found if found[1:] == second[1][1:] == in_body else None


class Masked(NamedTuple):
    operand: Value
    axes: Axes
    mask: Value
    along: dict[int, int]  # The mask's axis for each axis of the result along which it varies.


def masked_softmax(node: Node) -> Masked | None:
    """`jax.nn.softmax(a, where=mask)`, which is zero outside its mask."""
    if node.name != "custom_jvp_call":
        return _spelled_masked(node.outputs[0])
    if len(node.inputs) != 2 or node.inputs[1].dtype != bool or len(node.outputs) != 1:
        return None
    graph = body(node)
    if not (found := _spelled_masked(graph.outputs[0])):
        return None
    mask, along = origins(found.mask)
    if mask is not graph.inputs[1] or _kept(found.operand, mask, along) is not graph.inputs[0]:
        return None
    found = Masked(node.inputs[0], found.axes, node.inputs[1], along)
    call = _call_in_rule(node, found)
    return found if call and _call_in_rule(call, found) else None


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


def _spelled_masked(value: Value) -> Masked | None:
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
