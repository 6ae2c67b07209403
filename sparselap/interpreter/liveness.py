"""Which elements a mask or a selection has made constant.

sqrt(where(keep, x, 0)) has an infinite slope at the elements that are not kept, and their Jacobian
is zero. The product is NaN, although those elements do not move. Taking 0 · inf for 0 would hide
true singularities too, so the walk follows the selections instead. An array's *live* mask is false
where it is locally constant. `live_masks.py` has the forms that it takes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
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
from sparselap.interpreter.live_masks import (
    NOWHERE,
    Live,
    both,
    either,
    is_known,
    known_mask,
    masked,
    traced,
)
from sparselap.interpreter.pushforwards import derivative_graph, forward, transposed
from sparselap.interpreter.static import cheap_value, evaluate, has_plain_types, static_value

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
        live = either(lives)
        for value, factor in zip(node.inputs, args, strict=True):
            if node.name == "mul" and value not in known and _is_mask(value):
                live = both(live, _where(value, factor, lambda x: x != 0))
        return [live]
    if node.name in _MOVES and _may_be_constant(node, known):
        return _moved(node, args, known)
    if node.name == "dot_general":
        sides = [side for side in (0, 1) if node.inputs[side] in known]
        if all(live is not None for live in lives):
            return [either([_of_factor(node, side, known[node.inputs[side]]) for side in sides])]
    if node.name == "sort" and len(args) == 1 and lives[0] is not None:
        pair = jnp.asarray(args[0]), jnp.broadcast_to(traced(lives[0]), node.inputs[0].shape)
        return [lax.sort(pair, node.params["dimension"], num_keys=1)[1]]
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


def _where(value: Value, array: Any, test: Callable[[Any], Any]) -> Live:
    """The mask `test(array)`, for the array of a `value` that has no derivatives."""
    if has_plain_types([value]) and (fixed := static_value(value)) is not None:
        return known_mask(test(sparsity.shrink(fixed, 0)))
    live = test(jnp.asarray(array))
    # What the caller computed outside the function may still be a constant for XLA.
    return live if _follows_the_input(value) else lax.optimization_barrier(live)


def _follows_the_input(value: Value) -> bool:
    nodes = set(ancestors([value], through=lambda node: not any(v.tracked for v in node.inputs)))
    read = [value, *(v for node in nodes for v in node.inputs)]
    return any(v.node and v.node not in nodes for v in read)


def _moved(node: Node, args: Sequence[Any], known: Mapping[Value, Live]) -> list[Live]:
    """The node itself moves or adds up ones for the live elements, and zeros for the others."""
    lives = {v: known.get(v, NOWHERE) for v in node.inputs if is_inexact(v.aval)}
    if node.name in ("reduce_max", "reduce_sum"):
        return [_any(lives[node.inputs[0]], node.inputs[0], node.params["axes"])]
    if all(map(is_known, lives.values())) and has_plain_types([*node.inputs, *node.outputs]):
        fixed = [
            np.broadcast_to(True if (live := lives[v]) is None else live, v.shape)
            if v in lives
            else static_value(v)
            for v in node.inputs
        ]
        if all(x is not None for x in fixed):
            return [known_mask(np.asarray(y)) for y in evaluate(node, fixed)]
    marks = [
        masked(jnp.ones_like(x, v.dtype), traced(lives[v])) if v in lives else x
        for x, v in zip(args, node.inputs, strict=True)
    ]
    return [y != 0 for y in node.bind(*marks)]


def _any(live: Live, value: Value, axes: Sequence[int]) -> Live:
    """Where some element along `axes` is live."""
    if live is None:
        return None
    found: Any = live[(None,) * (len(value.shape) - live.ndim)].any(tuple(axes))
    return known_mask(found) if isinstance(live, np.ndarray) else found


def _of_selection(node: Node, args: Sequence[Any], known: Mapping[Value, Live]) -> Live:
    cases = node.inputs[1:] if node.name == "select_n" else node.inputs
    if all(value in known and known[value] is None for value in cases):
        return None

    def chosen(k: int) -> Live:
        if node.name != "select_n":
            return ~is_passed_over(node, args, k)
        return _where(node.inputs[0], args[0], lambda x: x.astype(np.int32).clip(0, last) == k)

    last = len(cases) - 1
    return either([both(known[v], chosen(k)) for k, v in enumerate(cases) if v in known])


def is_passed_over(node: Node, args: Sequence[Any], position: int) -> Array:
    """Where `max`, `min` or `clamp` takes another operand than the one at `position`.

    It compares the operands with each other. The result is a copy of one of them, which XLA may
    compute twice and round differently.
    """
    if node.name == "clamp":
        low, x, high = map(jnp.asarray, args)
        if position == 2:
            return (high > low) & (high > x)
        return (x < low) | (x > high) if position else (low < x) | (low > high)
    return (jnp.less if node.name == "max" else jnp.greater)(args[position], args[1 - position])


def _of_factor(node: Node, side: int, live: Live) -> Live:
    """Where an element of a dot reads a live one of the operand at `side`."""
    (summed, batch), value = node.params["dimension_numbers"], node.inputs[side]
    if (live := _any(live, value, summed[side])) is None:
        return None
    kept = [axis for axis in range(len(value.shape)) if axis not in summed[side]]
    free = [axis for axis in kept if axis not in batch[side]]
    live = live.transpose([kept.index(axis) for axis in (*batch[side], *free)])
    others = (None,) * (len(node.outputs[0].shape) - len(kept))
    return live[(slice(None),) * len(batch[side] if side else kept) + others + (...,)]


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
