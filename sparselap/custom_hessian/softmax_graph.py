"""This file recognises a softmax or a logsumexp by what it computes, with or without a mask.

A softmax is either written out, or is a `custom_jvp` function. In that case the body, the rule and
the rule of the call inside that rule all have to match, since they give the value and the first and
second derivatives. A softmax that is missed still comes out right, only more slowly.

>>> import jax
>>> from sparselap.interpreter.flattening import flatten
>>> def by_hand(a):
...     e = jnp.exp(a - a.max(1, keepdims=True))
...     return e / e.sum(1, keepdims=True)
>>> graph = flatten(jax.make_jaxpr(by_hand)(jnp.ones((2, 3))))
>>> found = find_softmax(graph.nodes[-1])
>>> found.operand is graph.inputs[0], found.axes
(True, (1,))
"""

from typing import NamedTuple

import jax.numpy as jnp

from sparselap.interpreter.expressions import Behind, Bindings, Either, Expr
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.pushforwards import derivative_graph
from sparselap.interpreter.rules.derivatives import body
from sparselap.interpreter.static import static_value

Axes = tuple[int, ...]


class Broadcast(NamedTuple):
    """A broadcast describes an array as copies of a smaller one, `base`."""

    base: Value
    along: dict[int, int]  # For each axis along which the array varies, that axis of `base`.


class Softmax(NamedTuple):
    """This describes a softmax that was found, or the softmax that weights a logsumexp's slope."""

    operand: Value
    axes: Axes  # The axes of the result that sum to 1.
    order: Axes = ()  # `vmap` may transpose the operand inside a `custom_jvp` function.
    mask: Broadcast | None = None  # The result is zero where this is false.


def as_broadcast(value: Value) -> Broadcast:
    """Look through the broadcasts that made `value`, and reshapes that add or drop axes of size 1.

    For `x[None, :]` with `x` of shape (5,), this returns `x` and `{1: 0}`.
    """
    long = list(_own_axes(value))
    if node := value.made_by("broadcast_in_dim", "reshape"):
        (operand,) = node.inputs
        before = list(_own_axes(operand))
        base, along = as_broadcast(operand)
        if node.name == "broadcast_in_dim":
            moved = node.params["broadcast_dimensions"]
            return Broadcast(base, {int(moved[axis]): own for axis, own in along.items()})
        same = [operand.shape[axis] for axis in before] == [value.shape[axis] for axis in long]
        if same and node.params["dimensions"] is None:
            return Broadcast(base, {long[before.index(axis)]: own for axis, own in along.items()})
    return Broadcast(value, _own_axes(value))


def _own_axes(value: Value) -> dict[int, int]:
    """Map each axis of `value` whose size is not 1 to itself."""
    return {axis: axis for axis, size in enumerate(value.shape) if size != 1}


def _sum_of(summand: Expr) -> Expr:
    """Return the expression for a sum over some axes, which may have been broadcast again."""
    return Behind(lambda value: as_broadcast(value).base, Expr("reduce_sum", summand))


def _maybe_masked(inner: Expr) -> Expr:
    """Return the expression for either `inner` or `where(mask, inner, other)`."""
    return Either(Expr("select_n", Expr(), Expr(), inner), inner)


_LOGITS, _P, _T = Expr(), Expr(), Expr()
_EXP = Expr("exp", _LOGITS)
_TOTAL = _sum_of(_maybe_masked(_EXP))
_SOFTMAX = _maybe_masked(Expr("div", _EXP, _TOTAL))
# A softmax's rule is p (t - Σ p t). Since p is zero outside a mask, any part of it may be masked.
_TANGENTS = [Either(Expr("transpose", _T), _maybe_masked(_T)) for _ in range(2)]
_MEAN = _sum_of(_maybe_masked(Expr("mul", _P, _TANGENTS[0])))
_SOFTMAX_RULE = _maybe_masked(Expr("mul", _P, Expr("sub", _TANGENTS[1], _MEAN)))

_PLAIN_TOTAL = _sum_of(_EXP)
_LOGSUMEXP = Expr("log", Either(Expr("abs", _PLAIN_TOTAL), _PLAIN_TOTAL))
_LOGSUMEXP_RULE = _sum_of(Expr("mul", _P, _T))


def find_softmax(node: Node, masked: bool = False) -> Softmax | None:
    """Return the softmax whose last step is `node`, if there is one.

    With `masked`, it may also be `jax.nn.softmax(a, where=mask)`. The mask is then one of the
    node's own inputs.
    """
    if node.name == "custom_jvp_call":
        return _custom_softmax(node) if len(node.inputs) <= 1 + masked else None
    found = _written_softmax(node.outputs[0])
    if not (found and found.mask):
        return found
    mask = node.inputs[0]  # As the node reads it, after any broadcast.
    return found._replace(mask=Broadcast(mask, _own_axes(mask))) if masked else None


def find_logsumexp(node: Node) -> Softmax | None:
    """Return the operand and the axes if `node` is the last step of a real log Σ exp(a), or is a
    `custom_jvp` function whose rule is Σ softmax(a) t."""
    for found in _LOGSUMEXP.matches(node.outputs[0]):
        axes = _summed_axes(found[_PLAIN_TOTAL], keepdims=False)
        if axes is not None and _is_real(found[_EXP]):
            return Softmax(found[_LOGITS], axes)
    if not (_is_real_custom_call(node) and len(node.inputs) == 1):
        return None
    if not {"exp", "reduce_sum"} <= {step.name for step in body(node).nodes}:
        return None  # This saves tracing the rule.
    graph = derivative_graph(node, [0])
    (x, t), (tangent,) = graph.inputs, graph.outputs
    for found in _LOGSUMEXP_RULE.matches(tangent, {_T: t}):
        axes, call = _summed_axes(tangent, keepdims=False), found[_P].node
        if axes is not None and call and _custom_softmax(call) == Softmax(x, axes):
            return Softmax(node.inputs[0], axes)
    return None


def _written_softmax(value: Value) -> Softmax | None:
    """Return the softmax if `value` is e / Σ e with e = exp(a), or its masked form
    where(mask, e / Σ where(mask, e, 0), 0)."""
    for found in _SOFTMAX.matches(value):
        axes, masks = _summed_axes(found[_TOTAL], keepdims=True), _masks(found)
        if axes is None or masks is None or value.shape != found[_EXP].shape:
            continue
        if masks[:1] == masks[1:]:  # No mask, or the same one twice.
            return Softmax(_unshifted(found[_LOGITS], axes), axes, mask=next(iter(masks), None))
    return None


def _custom_softmax(node: Node) -> Softmax | None:
    """Return the softmax if `node` calls a `custom_jvp` function of the logits, and perhaps of a
    mask, that has a softmax's value and first two derivatives."""
    if not _is_real_custom_call(node):
        return None
    graph = body(node)
    if not (found := _written_softmax(graph.outputs[0])):
        return None
    logits, mask = found.operand, found.mask
    if mask and (select := logits.made_by("select_n")) and as_broadcast(select.inputs[0]) == mask:
        logits = select.inputs[2]
    elif not mask and (transpose := logits.made_by("transpose")):
        logits = transpose.inputs[0]
    if graph.inputs != ([logits, mask.base] if mask else [logits]):
        return None
    outer_mask = mask and Broadcast(node.inputs[1], mask.along)
    softmax = Softmax(node.inputs[0], found.axes, _permutation(found.operand), outer_mask)
    call = _call_in_rule(node, softmax)
    return softmax if call and _call_in_rule(call, softmax) else None


def _call_in_rule(node: Node, softmax: Softmax) -> Node | None:
    """If the node's rule is p (t - Σ p t), where p calls the same function again, return that call.

    The rule has to use the axes, the order and the mask of `softmax`.
    """
    graph = derivative_graph(node, [0])
    *operands, t = graph.inputs
    mask = softmax.mask and Broadcast(operands[1], softmax.mask.along)
    for found in _SOFTMAX_RULE.matches(graph.outputs[0], {_T: t}):
        call, masks = found[_P].made_by(node.name), _masks(found)
        if (
            call
            and call.inputs == operands
            and _summed_axes(found[_MEAN], keepdims=True) == softmax.axes
            and all(_permutation(found[tangent]) == softmax.order for tangent in _TANGENTS)
            and masks is not None
            and all(other == mask for other in masks)
            and str(call.params["call_jaxpr"]) == str(node.params["call_jaxpr"])
        ):
            return call
    return None


def _masks(found: Bindings) -> list[Broadcast] | None:
    """Return the mask of each `where` in a match, or None unless all are `where(mask, ..., 0)`."""
    masks = []
    for expression, value in found.items():
        if expression.name == "select_n" and value.node:
            mask, outside, _ = map(as_broadcast, value.node.inputs)
            fill = static_value(outside.base)
            if mask.base.dtype != bool or fill is None or fill.any():
                return None
            masks.append(mask)
    return masks


def _summed_axes(total: Value, keepdims: bool) -> Axes | None:
    """Return the axes that `total`, a broadcast of a `reduce_sum`, was summed over.

    With `keepdims`, each axis that was kept must be back in its place. Without, `total` may only
    have gained or lost axes of size 1. Otherwise this returns None.
    """
    base, along = as_broadcast(total)
    assert base.node
    rank, axes = len(base.node.inputs[0].shape), tuple(map(int, base.node.params["axes"]))
    if keepdims:
        kept = [axis for axis in range(rank) if axis not in axes]
        fits = along == {kept[axis]: axis for axis in _own_axes(base)}
        fits = fits and len(total.shape) in (0, rank)
    else:
        long = list(_own_axes(total))
        fits = sorted(along) == long and [along[axis] for axis in long] == sorted(along.values())
    return axes if fits else None


def _unshifted(logits: Value, axes: Axes) -> Value:
    """Return `a` if `logits` is `a - shift`, for a shift that is constant along `axes`.

    A softmax ignores such a shift, which is usually the maximum, so it needs no derivatives.
    """
    if not (sub := logits.made_by("sub")) or sub.inputs[0].shape != logits.shape:
        return logits
    return sub.inputs[0] if set(axes).isdisjoint(as_broadcast(sub.inputs[1]).along) else logits


def _permutation(value: Value) -> Axes:
    """Return the permutation of the transpose that made `value`, or () if none did."""
    node = value.made_by("transpose")
    return tuple(map(int, node.params["permutation"])) if node else ()


def _is_real(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _is_real_custom_call(node: Node) -> bool:
    """Return whether `node` calls a `custom_jvp` function that closes over nothing, and that has a
    real first operand and one real output."""
    if node.name != "custom_jvp_call" or node.params["num_consts"] or len(node.outputs) != 1:
        return False
    return bool(node.inputs) and _is_real(node.inputs[0]) and _is_real(node.outputs[0])
