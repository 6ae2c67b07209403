"""Which elements a mask or a selection has made constant.

sqrt(where(keep, x, 0)) has an infinite slope at the elements that are not kept, and their Jacobian
is zero. The product is NaN, although those elements do not move. Taking 0 · inf for 0 would hide
true singularities too, so the walk follows the selections instead. An array's *live* mask is false
where it is locally constant, and is None if that is known of no element.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import (
    CONTROL_FLOW,
    Graph,
    Node,
    Value,
    ancestors,
    downstream,
    is_inexact,
    replay,
)
from sparselap.interpreter.pushforwards import derivative_graph, forward, transposed
from sparselap.interpreter.static import cheap_value

Live = Array | None

# Real or holomorphic, so that one number describes each first derivative.
SMOOTH = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 igamma igammac integer_pow lgamma log log1p log2
    logistic one_minus_square polygamma polynomial pow regularized_incomplete_beta rsqrt
    sin sinh sqrt square tan tanh zeta""".split()
)
_REGULAR = frozenset("asinh atan cos erf erfc logistic one_minus_square sin square tanh".split())
_ELEMENTWISE = SMOOTH | frozenset(
    """abs add add_any complex conj convert_element_type copy div fma imag mul name neg pvary real
    reduce_precision rem sub""".split()
)
# Each adds up or moves its floating operands' elements, so it can do the same to their masks.
_MOVES = frozenset(
    """broadcast_in_dim concatenate cumsum dynamic_slice dynamic_update_slice gather pad reduce_max
    reduce_sum reshape rev scatter scatter-add slice split squeeze stack tile transpose
    unstack""".split()
)
_SELECTIONS = frozenset({"clamp", "max", "min", "select_n"})
_RULES = {"custom_jvp_call": forward, "custom_vjp_call": transposed}
_FOLLOWED = _ELEMENTWISE | _MOVES | _SELECTIONS | {*_RULES, "dot_general", "sort"}


def may_be_singular(node: Node) -> bool:
    """Whether its slope can be infinite at finite operands."""
    match node.name:
        case "div":
            return node.inputs[1].tracked
        case "integer_pow":
            return node.params["y"] < 0
        case "abs":
            return jnp.issubdtype(node.inputs[0].dtype, jnp.complexfloating)
        case "custom_jvp_call" | "custom_vjp_call":
            names = set(map(compat.name, compat.equations(node.eqn)))
            return not names <= (_FOLLOWED | {"jit"}) - (SMOOTH - _REGULAR) - {"div"}
    return node.name in SMOOTH - _REGULAR


def needed(graph: Graph, nested: bool) -> set[Node]:
    """The nodes whose live masks can reach one that may be singular. Masks cross the borders of
    control flow with their jets, so those of a `nested` graph's outputs may reach one too."""
    asking = (node for node in graph.nodes if may_be_singular(node) or node.name in CONTROL_FLOW)
    read = [value for node in asking for value in node.inputs] + graph.outputs * nested
    return set(ancestors((value for value in read if value.tracked), through=_is_followed))


def _is_followed(node: Node) -> bool:
    return node.name in _FOLLOWED and any(value.tracked for value in node.outputs)


def masked(array: Array, live: Live) -> Array:
    return array if live is None else jnp.where(live, array, np.zeros((), array.dtype))


def multiplies_by_a_mask(node: Node) -> bool:
    return node.name == "mul" and any(not v.tracked and _is_mask(v) for v in node.inputs)


def _is_mask(value: Value) -> bool:
    """Booleans, or a constant with zeros. A parameter that happens to be zero has a gradient."""
    while node := value.made_by("broadcast_in_dim", "convert_element_type", "pvary", "reshape"):
        (value,) = node.inputs
    if value.dtype == bool:
        return True
    known = cheap_value(value) if value.shape else None
    return known is not None and not known.all()


def of_outputs(node: Node, args: Sequence[Any], known: Mapping[Value, Live]) -> list[Live]:
    """The live masks of a node's outputs. An input that is not in `known` is constant."""
    lives = [known[value] for value in node.inputs if value in known]
    if node.name in _SELECTIONS:
        return [_of_selection(node, args, known)]
    if node.name in _ELEMENTWISE:
        live = _any(lives)
        for value, factor in zip(node.inputs, args, strict=True):
            if node.name == "mul" and value not in known and _is_mask(value):
                live = _both(live, jnp.not_equal(factor, 0))
        return [live]
    if node.name in _MOVES and _may_be_constant(node, known):
        marks = [
            _marks(x, value, known) if is_inexact(value.aval) else x
            for x, value in zip(args, node.inputs, strict=True)
        ]
        return [y != 0 for y in node.bind(*marks)]
    if node.name == "dot_general" and all(live is not None for live in lives):
        return [
            _any([_of_factor(node, side, known) for side in (0, 1) if node.inputs[side] in known])
        ]
    if node.name == "sort" and len(args) == 1 and lives[0] is not None:
        both = jnp.asarray(args[0]), jnp.broadcast_to(lives[0], node.inputs[0].shape)
        return [lax.sort(both, node.params["dimension"], num_keys=1)[1]]
    if node.name in _RULES:
        return _through_rule(node, args, known)
    return [None] * len(node.outputs)


def _may_be_constant(node: Node, known: Mapping[Value, Live]) -> bool:
    if node.name == "scatter" and node.params["update_jaxpr"]:
        return False
    fills = node.name == "gather" and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    operands = [value for value in node.inputs if is_inexact(value.aval)]
    return (fills and node.params["fill_value"] == 0) or any(
        value not in known or known[value] is not None for value in operands
    )


def _marks(array: Any, value: Value, known: Mapping[Value, Live]) -> Array:
    """1 where it is live, and 0 elsewhere."""
    if value not in known:
        return jnp.zeros_like(array, value.dtype)
    return masked(jnp.ones_like(array, value.dtype), known[value])


def _of_selection(node: Node, args: Sequence[Any], known: Mapping[Value, Live]) -> Live:
    cases = node.inputs[1:] if node.name == "select_n" else node.inputs
    if all(value in known and known[value] is None for value in cases):
        return None
    if node.name == "select_n":
        which = jnp.asarray(args[0], np.int32).clip(0, len(cases) - 1)
        chosen = [which == k for k in range(len(cases))]
    else:
        (result,) = node.bind(*args)
        chosen = [(result == x) | jnp.isnan(result) for x in args]
    pairs = zip(cases, chosen, strict=True)
    return _any([_both(known[value], here) for value, here in pairs if value in known])


def _of_factor(node: Node, side: int, known: Mapping[Value, Live]) -> Array:
    """Where an element of a dot reads a live one of the operand at `side`."""
    (summed, batch), value = node.params["dimension_numbers"], node.inputs[side]
    live, rank = (
        jnp.broadcast_to(_both(known[value], jnp.array(True)), value.shape),
        len(value.shape),
    )
    free = [axis for axis in range(rank) if axis not in (*summed[side], *batch[side])]
    kept, shape = [*batch[side], *free], node.outputs[0].shape
    live = live.transpose(*kept, *summed[side]).any(range(len(kept), rank))
    first = len(shape) - len(free) if side else len(batch[side])
    axes = (*range(len(batch[side])), *range(first, first + len(free)))
    return lax.broadcast_in_dim(live, shape, axes)


def _selects(node: Node) -> bool:
    selects = node.name in (*_SELECTIONS, *_RULES) or multiplies_by_a_mask(node)
    return selects and _is_followed(node)


def _through_rule(node: Node, args: Sequence[Any], known: Mapping[Value, Live]) -> list[Live]:
    """An output is live where its tangent is, as `relu`'s rule selects it."""
    moving = [i for i, value in enumerate(node.inputs) if value in known]
    try:
        graph = derivative_graph(node, moving, _RULES[node.name])
    except Exception:  # The node's own rule says what is wrong, if anything is.
        return [None] * len(node.outputs)
    tangents = graph.inputs[len(args) :]
    given = {t: known[node.inputs[i]] for t, i in zip(tangents, moving, strict=True)}
    found = iter(
        _through(
            graph,
            [*args, *(args[i] for i in moving)],
            given,
        )
    )
    return [next(found) if is_inexact(value.aval) else None for value in node.outputs]


def _through(graph: Graph, args: Sequence[Any], known: dict[Value, Live]) -> list[Live]:
    """Rules inside the graph are not followed, since one may call its own function."""
    followed = ancestors(graph.outputs, through=_is_followed)
    moving = downstream(graph.nodes, known)
    followed = [node for node in followed if node in moving and node.name not in _RULES]
    if not any(map(_selects, followed)) and all(live is None for live in known.values()):
        return [None] * len(graph.outputs)
    read = [value for node in followed for value in node.inputs]
    given = dict(zip(graph.inputs, args, strict=True))
    env = dict(zip(read, replay(ancestors(read), given, read), strict=True))
    known = known | {value: None for node in moving for value in node.outputs if value.tracked}
    for node in followed:
        lives = of_outputs(node, [env[value] for value in node.inputs], known)
        known |= {v: live for v, live in zip(node.outputs, lives, strict=True) if v.tracked}
    return [known.get(value) for value in graph.outputs]


def _both(live: Live, other: Array) -> Array:
    return other if live is None else live & other


def _any(lives: Sequence[Live]) -> Live:
    arrays = [live for live in lives if live is not None]
    return reduce(jnp.logical_or, arrays) if arrays and len(arrays) == len(lives) else None
