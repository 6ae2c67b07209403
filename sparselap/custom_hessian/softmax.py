"""Softmax and logsumexp in centred form, which stays accurate when the softmax saturates.

The mean Σⱼ pⱼ Jⱼ is constant along the softmax's axis. For sparse logits it is therefore one small
dense term beside their narrow ones, and a later product with V contracts only that term's scale.
This is the two-step softmax: no array of directions × rows × columns exists at any point.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet, total, without_overflow
from sparselap.interpreter.pushforwards import derivative_graph
from sparselap.interpreter.rules.derivatives import body
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Jacobian

Axes = tuple[int, ...]


class Softmax(NamedTuple):
    operand: Value
    axes: Axes  # Of the result.
    order: Axes = ()  # `vmap` may transpose the operand inside a `custom_jvp` function.


def _centred(
    site: Site, logits: Jet, p: Array, axes: Axes
) -> tuple[Jacobian, Jacobian, Array | None]:
    """m = Σ p J,  c = J - m,  t = L + Σ c²."""
    shape = logits.jacobian.shape
    mean = sparsity.sum_over(logits.jacobian, axes, p)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    centred = sparsity.add(
        logits.jacobian, sparsity.broadcast(sparsity.scale(mean, -1), shape, kept)
    )
    squares = site.inner(centred, centred)
    squares = None if squares is None else without_overflow(squares, p == 0)
    return mean, centred, total(logits.laplacian, squares)


def _softmax(site: Site, logits: Jet, *, axes: Axes, order: Axes) -> Jet:
    """J = p c,  L = p (t - Σ p t)."""
    p = site.value
    if order:
        moved = None if logits.laplacian is None else logits.laplacian.transpose(order)
        logits = Jet(
            logits.value.transpose(order), sparsity.transpose(logits.jacobian, order), moved
        )
    _, centred, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else p * (t - (p * t).sum(axes, keepdims=True))
    return Jet(p, sparsity.scale(centred, p), laplacian)


def _logsumexp(site: Site, logits: Jet, *, axes: Axes) -> Jet:
    """J = m,  L = Σ p t."""
    p = jax.nn.softmax(logits.value, axes)
    mean, _, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else (p * t).sum(axes).reshape(site.shape)
    return Jet(site.value, sparsity.reshape(mean, site.shape), laplacian)


def match_softmax(node: Node) -> Match | None:
    found = softmax_of(node)
    return found and Match(partial(_softmax, axes=found.axes, order=found.order), [found.operand])


def softmax_of(node: Node) -> Softmax | None:
    """exp(a) / Σ exp(a), or a `custom_jvp` function with that body and a softmax's rule."""
    spelled = _spelled_softmax(node)
    return Softmax(*spelled) if spelled else _custom_softmax(node)


def match_logsumexp(node: Node) -> Match | None:
    """log Σ exp(a), or a `custom_jvp` function whose rule is Σ softmax(a) t."""
    if node.name == "log" and jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        absolute = node.inputs[0].made_by("abs")
        summed = sum_behind((absolute or node).inputs[0], keepdims=False)
        exp = summed and summed.operand.made_by("exp")
        if summed and exp and exp.outputs[0].dtype == node.outputs[0].dtype:
            return Match(partial(_logsumexp, axes=summed.axes), exp.inputs)
    elif _is_unary_custom(node):
        graph = derivative_graph(node, [0])
        summed = sum_behind(graph.outputs[0], keepdims=False)
        p = summed and other_factor(summed.operand, graph.inputs[1])
        if (
            summed
            and p
            and p.node
            and p.node.inputs == graph.inputs[:1]
            and _custom_softmax(p.node) == Softmax(graph.inputs[0], summed.axes)
        ):
            return Match(partial(_logsumexp, axes=summed.axes), node.inputs)
    return None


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


def _is_unary_custom(node: Node) -> bool:
    """A cheap filter before any rule is traced: one real operand, and an `exp` in the body."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    real = all(jnp.issubdtype(v.dtype, jnp.floating) for v in (*node.inputs, *node.outputs))
    names = {inner.name for inner in body(node).nodes}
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
    if not _is_unary_custom(node):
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


def _custom_softmax(node: Node) -> Softmax | None:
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
