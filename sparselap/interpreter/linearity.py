"""This file finds out whether a derivative rule is linear in its tangents or its cotangents.

A rule that returns `clip(t, -1, 1)` is the derivative of no function: what it gives depends on the
size of `t`, and the tangents of a Laplacian differ from those of `jax.grad`. So it is refused, as
is one that returns `t + 0.01 * x`.

Two things look nonlinear and are not. A test for equality only guards a special value, and a solver
that loops until it converges is linear up to its tolerance.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from sparselap import compat
from sparselap.interpreter.flattening import AnyJaxpr, flatten
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, is_inexact
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.static import static_value

# How a value depends on the tangents: linearly, through a solver's loop, or through a node that is
# not linear, which is the first such on the way. None stands for not at all.
State = Literal["linear", "solved"] | Node


def nonlinear_step(graph: Graph, tangents: Sequence[Value]) -> Node | None:
    """Return a node of a rule's graph that makes the outputs not linear in `tangents`, if any."""
    states = _follow(graph, dict.fromkeys(tangents, "linear"))
    return next((x for x in states if isinstance(x, Node)), None) or _offset(graph, tangents)


def zero_values(graph: Graph, tangents: Sequence[Value]) -> frozenset[Value]:
    """Return values that are zero if `tangents` are. Missing one costs time, not accuracy."""
    zeros = {*tangents, *filter(_is_literal_zero, graph.read())}
    for node in graph.nodes:
        if _gives_zero(node, zeros):
            zeros.update(node.outputs)
    return frozenset(zeros)


def _gives_zero(node: Node, zeros: set[Value]) -> bool:
    """Return whether `node` gives zero if the values in `zeros` are zero."""
    match node.name:
        case "select_n":  # The first operand is the condition.
            return zeros.issuperset(node.inputs[1:])
        case "mul" | "dot_general":
            return not zeros.isdisjoint(node.inputs)
        case "div":
            return node.inputs[0] in zeros
    return node.has(Trait.LINEAR) and zeros.issuperset(node.inputs)


def _is_literal_zero(value: Value) -> bool:
    """Return whether `value` is a floating scalar constant that is zero."""
    if value.constant is None or not (value.static and is_inexact(value.aval)) or value.shape:
        return False
    return bool(np.asarray(value.constant) == 0)


def _offset(graph: Graph, tangents: Sequence[Value]) -> Node | None:
    """Return a node that adds an offset to a multiple of `tangents`, as in `t + 0.01 * x`."""
    zero, moving = zero_values(graph, tangents), downstream(graph.nodes, tangents)

    def is_foreign(value: Value) -> bool:
        """Return whether `value` is an offset: it is not zero, and no tangent enters it."""
        if value in zero or value.node in moving:
            return False
        if (known := static_value(value)) is not None:
            return bool(known.any())
        return zero.isdisjoint(v for node in ancestors([value]) for v in node.inputs)

    sums = (node for node in graph.nodes if node in moving and node.name in ("add", "sub"))
    linear = (node for node in sums if not zero.isdisjoint(node.inputs))
    found = [node for node in linear if any(map(is_foreign, node.inputs))]
    shifted = downstream(graph.nodes, (value for node in found for value in node.outputs))
    return found[0] if found and not any(map(_has_a_while_loop, shifted)) else None


def _has_a_while_loop(node: Node) -> bool:
    """Return whether `node` is a `while` loop or holds one, as an iterative solver does."""
    return any(compat.name(eqn) == "while" for eqn in compat.equations(node.eqn))


def _follow(graph: Graph, given: Mapping[Value, State | None]) -> list[State | None]:
    """Return how each output depends on the tangents, `given` how the inputs do."""
    states = dict(given)
    for node in graph.nodes:
        inputs = [states.get(value) for value in node.inputs]
        if any(inputs) and not node.has(Trait.EQUALITY):
            states.update(zip(node.outputs, _step(node, inputs), strict=True))
    return [states.get(value) for value in graph.outputs]


def _step(node: Node, inputs: list[State | None]) -> list[State | None]:
    """Return how each of the node's outputs depends on the tangents, given how its inputs do."""

    def inside(jaxpr: AnyJaxpr, states: Sequence[State | None]) -> list[State | None]:
        graph = flatten(jaxpr, caller=node, effects=False)
        return _follow(graph, dict(zip(graph.inputs, states, strict=True)))

    if node.name == "scan":
        constants, carried = compat.scan_counts(node.params)
        while True:
            outputs = inside(node.params["jaxpr"], inputs)
            old = inputs[constants : constants + carried]
            if (new := list(map(_worst, old, outputs))) == old:
                return outputs
            inputs[constants : constants + carried] = new
    if node.name == "cond":
        branches = (inside(branch, inputs[1:]) for branch in node.params["branches"])
        return [_worst(inputs[0], *states) for states in zip(*branches, strict=True)]
    if _has_a_while_loop(node):
        # A first step size or a tolerance may be nonlinear, if the tangents themselves go in too.
        state = "solved" if {"linear", "solved"} & set(inputs) else _worst(*inputs)
        return [state] * len(node.outputs)
    if node.has(Trait.CUSTOM_DERIVATIVE) or node.name == "remat2":
        return inside(node.params["jaxpr" if node.name == "remat2" else "call_jaxpr"], inputs)
    state = _worst(*inputs)
    # A solver's times and counts depend on the tangents too, and it may do anything with those.
    clips = state == "solved" and node.has(Trait.SELECTION) and node.has(Trait.NONLINEAR)
    nonlinear = _is_nonlinear(node, inputs) if state == "linear" else clips
    return [node if nonlinear else state] * len(node.outputs)


def _is_nonlinear(node: Node, inputs: Sequence[State | None]) -> bool:
    """Return whether `node` is not linear in those of its inputs that depend on the tangents."""
    match node.name:
        case "mul" | "dot_general":
            return all(inputs)
        case "div":
            return inputs[1] is not None
        case "convert_element_type":
            return not is_inexact(node.outputs[0].aval)
    return node.has(Trait.NONLINEAR)


def _worst(*states: State | None) -> State | None:
    """Return the state that is furthest from linear."""
    order = {None: 0, "linear": 1, "solved": 2}
    return max(states, key=lambda state: 3 if isinstance(state, Node) else order[state])
