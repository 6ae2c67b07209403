"""This file finds the elements that a mask or a selection has made constant.

sqrt(where(keep, x, 0)) has an infinite slope at the elements that are not kept, and their Jacobian
is zero. The product is NaN, although those elements do not move. Taking 0 · inf for 0 would hide
true singularities too, so the walk follows selections, padding and products with a mask instead.

An array's *activity mask* is false where the array is locally constant. Here the result of
`where` has the mask `keep`, and outside it the rule for `sqrt` selects a zero slope and curvature.
Masks are computed only on the way to a function whose slope can be infinite, and they cross control
flow with their jets. `activity_masks.py` has the forms that they take.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import compat, sparsity
from sparselap.interpreter.activity_masks import (
    NOWHERE,
    ActivityMask,
    both,
    either,
    is_known,
    known_mask,
    masked,
    traced,
)
from sparselap.interpreter.flattening import flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, is_inexact
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.pushforwards import derivative_graph, forward, transposed
from sparselap.interpreter.static import cheap_value, evaluate, has_plain_types, static_value

_SINGULAR = named(Trait.SMOOTH) - named(Trait.FINITE_SLOPE)
# The primitives that masks are followed through. After any other, all elements count as active.
_FOLLOWED = {"dot_general", "reduce_max", "sort"} | named(
    Trait.ELEMENTWISE | Trait.SELECTION | Trait.MOVE | Trait.SUM | Trait.CUSTOM_DERIVATIVE
)
# The masks of the values that have derivatives. All other values are constant.
Masks = Mapping[Value, ActivityMask]


def may_be_singular(node: Node) -> bool:
    """Return whether the node's slope can be infinite at finite operands."""
    match node.name:
        case "div":
            return node.inputs[1].tracked
        case "integer_pow":
            return node.params["y"] < 0
        case "custom_jvp_call" | "custom_vjp_call":
            names = set(map(compat.name, compat.equations(node.eqn)))
            return not names <= (_FOLLOWED | {"jit"}) - _SINGULAR - {"div"}
    return node.name in _SINGULAR


def needed(graph: Graph, nested: bool) -> set[Node]:
    """Return the nodes whose activity masks can reach a node that may be singular.

    Masks enter and leave control flow, so the outputs of a `nested` graph may reach one too.
    """
    asking = (n for n in graph.nodes if may_be_singular(n) or n.has(Trait.CONTROL_FLOW))
    read = [value for node in asking for value in node.inputs] + graph.outputs * nested
    return set(ancestors((value for value in read if value.tracked), through=_is_followed))


def _is_followed(node: Node) -> bool:
    """Return whether `node` has derivatives, and masks are followed through it."""
    return node.name in _FOLLOWED and any(value.tracked for value in node.outputs)


def multiplies_by_a_mask(node: Node) -> bool:
    """Return whether `node` is a product with booleans, or with a constant that has zeros."""
    return node.name == "mul" and any(map(_is_mask, node.inputs))


def _is_mask(value: Value) -> bool:
    """Return whether `value` is made of booleans, or is a constant with zeros.

    It may have been moved since, also into or out of control flow. A parameter that happens to be
    zero is no mask, since it has a gradient.
    """
    while value.dtype != bool and (source := _copied_from(value)):
        value = source
    if value.dtype == bool:
        return True
    if (node := value.node) and node.name in ("cond", "remat2", "scan") and not value.static:
        if value.is_mask is None:  # Or each branch in a chain would double the search.
            results = _in_bodies(node, node.outputs.index(value))
            others = [y for y in results if not _is_mask(y)]
            value.is_mask = len(others) < len(results) and all(y.static for y in others)
        return value.is_mask
    known = cheap_value(value) if value.shape else None
    return known is not None and not known.all()


def _copied_from(value: Value) -> Value | None:
    """Return the one value whose elements `value` holds, if there is one."""
    if not (node := value.node):
        return value.outer or value.stack
    moves = node.has(Trait.MOVE) and not any(is_inexact(v.aval) for v in node.inputs[1:])
    return node.inputs[0] if moves or node.name == "convert_element_type" else None


def _in_bodies(node: Node, position: int) -> list[Value]:
    """Return the output at `position` of each jaxpr that a branch, checkpoint or scan runs."""
    inputs = [value.as_input() for value in node.inputs[node.name == "cond" :]]
    bodies = compat.jaxprs(node.params)
    if node.name == "scan":
        constants, carried = compat.scan_counts(node.params)
        inputs[constants:] = new_inputs(bodies[0])[constants:]
        for row, stack in list(zip(inputs, node.inputs, strict=True))[constants + carried :]:
            row.stack = stack
    return [flatten(body, inputs, node).outputs[position] for body in bodies]


def of_outputs(node: Node, args: Sequence[Array], known: Masks) -> list[ActivityMask]:
    """Return the activity masks of a node's outputs, from its inputs' arrays and `known` masks."""
    masks = [known[value] for value in node.inputs if value in known]
    if node.has(Trait.IDENTITY):
        return [known.get(value, NOWHERE) for value in node.inputs]
    if node.has(Trait.SELECTION):
        return [_of_selection(node, args, known)]
    if node.has(Trait.ELEMENTWISE):
        active = either(masks)
        for value, factor in zip(node.inputs, args, strict=True):
            if node.name == "mul" and _is_mask(value):
                active = both(active, _where(value, factor, lambda x: x != 0))
        return [active]
    if node.name in ("reduce_max", "reduce_sum"):
        return [_any(known.get(node.inputs[0], NOWHERE), node.inputs[0], node.params["axes"])]
    if node.has(Trait.MOVE | Trait.SUM) and _may_be_constant(node, known):
        return _moved(node, args, known)
    if node.name == "dot_general":
        sides = [side for side in (0, 1) if node.inputs[side] in known]
        if all(active is not None for active in masks):
            return [either([_of_factor(node, side, known[node.inputs[side]]) for side in sides])]
    if node.name == "sort" and len(args) == 1 and masks[0] is not None:
        pair = jnp.asarray(args[0]), jnp.broadcast_to(traced(masks[0]), node.inputs[0].shape)
        return [lax.sort(pair, node.params["dimension"], num_keys=1)[1]]
    if node.has(Trait.CUSTOM_DERIVATIVE):
        return _through_rule(node, args, known)
    return [None] * len(node.outputs)


def _may_be_constant(node: Node, known: Masks) -> bool:
    """Return whether a node that moves or adds up elements may give some constant ones."""
    if node.name == "scatter" and node.params["update_jaxpr"]:
        return False
    fills = node.name == "gather" and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    operands = [value for value in node.inputs if is_inexact(value.aval)]
    return (fills and node.params["fill_value"] == 0) or any(
        value not in known or known[value] is not None for value in operands
    )


def _where(value: Value, array: Array, test: Callable[[Any], Any]) -> ActivityMask:
    """Return the mask `test(array)`, in NumPy if it can be. `array` belongs to `value`."""
    if has_plain_types([value]) and (fixed := static_value(value)) is not None:
        return known_mask(test(sparsity.shrink(fixed, 0)))
    active = test(jnp.asarray(array))
    # What the caller computed outside the function may still be a constant for XLA.
    return active if _follows_the_input(value) else lax.optimization_barrier(active)


def _follows_the_input(value: Value) -> bool:
    """Return whether `value`, which has no derivatives, is computed from one that has."""
    nodes = set(ancestors([value], through=lambda node: not any(v.tracked for v in node.inputs)))
    read = [value, *(v for node in nodes for v in node.inputs)]
    return any(v.node and v.node not in nodes for v in read)


def _moved(node: Node, args: Sequence[Array], known: Masks) -> list[ActivityMask]:
    """Return the masks after a move or a sum, by applying the node itself to its inputs' masks."""
    masks = {v: known.get(v, NOWHERE) for v in node.inputs if is_inexact(v.aval)}
    if all(map(is_known, masks.values())) and has_plain_types([*node.inputs, *node.outputs]):
        fixed = [
            np.broadcast_to(True if (active := masks[v]) is None else active, v.shape)
            if v in masks
            else static_value(v)
            for v in node.inputs
        ]
        if len(arrays := [x for x in fixed if x is not None]) == len(fixed):
            return [known_mask(np.asarray(y)) for y in evaluate(node, arrays)]
    marks = [
        masked(jnp.ones_like(x, v.dtype), traced(masks[v])) if v in masks else x
        for x, v in zip(args, node.inputs, strict=True)
    ]
    return [y != 0 for y in node.bind(*marks)]


def _any(active: ActivityMask, value: Value, axes: Sequence[int]) -> ActivityMask:
    """Return where some element of `value` along `axes` is active."""
    if active is None:
        return None
    found: Any = active[(None,) * (len(value.shape) - active.ndim)].any(tuple(axes))
    return known_mask(found) if isinstance(active, np.ndarray) else found


def _of_selection(node: Node, args: Sequence[Array], known: Masks) -> ActivityMask:
    """Return where `select_n`, `max`, `min` or `clamp` chooses an active element."""
    cases = node.inputs[1:] if node.name == "select_n" else node.inputs
    if all(value in known and known[value] is None for value in cases):
        return None

    def chosen(k: int) -> ActivityMask:
        if node.name != "select_n":
            return ~_is_passed_over(node, args, k)
        return _where(node.inputs[0], args[0], lambda x: x.astype(np.int32).clip(0, last) == k)

    last = len(cases) - 1
    return either([both(known[v], chosen(k)) for k, v in enumerate(cases) if v in known])


def _is_passed_over(node: Node, args: Sequence[Array], position: int) -> Array:
    """Return where `max`, `min` or `clamp` takes another operand than the one at `position`.

    This compares the operands with each other, and not with the result. That is a copy of one of
    them, which XLA may compute twice and round differently.
    """
    if node.name == "clamp":
        low, x, high = map(jnp.asarray, args)
        if position == 2:
            return (high > low) & (high > x)
        return (x < low) | (x > high) if position else (low < x) | (low > high)
    return (jnp.less if node.name == "max" else jnp.greater)(args[position], args[1 - position])


def _of_factor(node: Node, side: int, active: ActivityMask) -> ActivityMask:
    """Return where a dot's result reads a non-constant element of its operand number `side`."""
    (summed, batch), value = node.params["dimension_numbers"], node.inputs[side]
    if (active := _any(active, value, summed[side])) is None:
        return None
    kept = [axis for axis in range(len(value.shape)) if axis not in summed[side]]
    free = [axis for axis in kept if axis not in batch[side]]
    active = active.transpose([kept.index(axis) for axis in (*batch[side], *free)])
    others = (None,) * (len(node.outputs[0].shape) - len(kept))
    return active[(slice(None),) * len(batch[side] if side else kept) + others + (...,)]


def _selects(node: Node) -> bool:
    """Return whether `node` can replace elements that depend on the input by constants."""
    selects = node.has(Trait.SELECTION | Trait.CUSTOM_DERIVATIVE) or multiplies_by_a_mask(node)
    return selects and _is_followed(node)


def _through_rule(node: Node, args: Sequence[Array], known: Masks) -> list[ActivityMask]:
    """Return the masks after a function with a custom derivative, by following its rule.

    An output is active where its tangent is. For `relu`, that is where the rule selects it.
    """
    moving = [i for i, value in enumerate(node.inputs) if value in known]
    pushforward = transposed if node.name == "custom_vjp_call" else forward
    try:
        graph = derivative_graph(node, moving, pushforward)
    except Exception:  # The node's own rule says what is wrong, if anything is.
        return [None] * len(node.outputs)
    tangents = graph.inputs[len(args) :]
    given = {t: known[node.inputs[i]] for t, i in zip(tangents, moving, strict=True)}
    found = iter(_of_graph(graph, [*args, *(args[i] for i in moving)], given))
    return [next(found) if is_inexact(value.aval) else None for value in node.outputs]


def _of_graph(
    graph: Graph, args: Sequence[Array], known: dict[Value, ActivityMask]
) -> list[ActivityMask]:
    """Return the masks of a rule's outputs, from the arrays and the `known` masks of its inputs.

    Rules inside the rule are not followed, since one may call its own function.
    """
    moving = downstream(graph.nodes, known)
    reached = ancestors(graph.outputs, through=_is_followed)
    followed = [n for n in reached if n in moving and not n.has(Trait.CUSTOM_DERIVATIVE)]
    if not any(map(_selects, followed)) and all(active is None for active in known.values()):
        return [None] * len(graph.outputs)
    read = [value for node in followed for value in node.inputs]
    env = dict(zip(read, Graph(graph.inputs, ancestors(read), read).evaluate(*args), strict=True))
    known = known | {value: None for node in moving for value in node.outputs if value.tracked}
    for node in followed:
        masks = of_outputs(node, [env[value] for value in node.inputs], known)
        known |= {v: active for v, active in zip(node.outputs, masks, strict=True) if v.tracked}
    return [known.get(value) for value in graph.outputs]
