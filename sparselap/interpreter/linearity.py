"""Whether a derivative rule is linear in its tangents, or in its cotangents.

One that clips them is the derivative of no function: what it gives depends on their size, and those
of a Laplacian differ from those of `jax.grad`. Two things look nonlinear and are not. A test for
equality only guards a special value, and a solver that loops until it converges is linear up to
its tolerance.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph, Node, Value, flatten, is_inexact
from sparselap.interpreter.liveness import SMOOTH

# Of a value that depends on the tangents. A node is the first nonlinear step on the way to it.
State = Literal["linear", "solved"] | Node

_GUARDS = frozenset({"eq", "is_finite", "ne"})
_CLIPS = frozenset({"clamp", "max", "min"})
_NONLINEAR = frozenset(
    """abs argmax argmin ceil cummax cummin cumprod floor ge gt le lt reduce_max reduce_min
    reduce_prod rem round sign sort top_k""".split()
).union(SMOOTH, _CLIPS)


def nonlinear_step(graph: Graph, tangents: Sequence[Value]) -> Node | None:
    """A step that is not linear in `tangents`, and that an output depends on."""
    states = _follow(graph, dict.fromkeys(tangents, "linear"))
    return next((state for state in states if isinstance(state, Node)), None)


def _follow(graph: Graph, given: Mapping[Value, State | None]) -> list[State | None]:
    states = dict(given)
    for node in graph.nodes:
        inputs = [states.get(value) for value in node.inputs]
        if any(inputs) and node.name not in _GUARDS:
            states.update(zip(node.outputs, _step(node, inputs), strict=True))
    return [states.get(value) for value in graph.outputs]


def _step(node: Node, inputs: list[State | None]) -> list[State | None]:
    def inside(jaxpr: Any, states: Sequence[State | None]) -> list[State | None]:
        values = [Value(var.aval) for var in compat.opened(jaxpr)[0].invars]
        return _follow(flatten(jaxpr, values, node, False), dict(zip(values, states, strict=True)))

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
    if any(compat.name(eqn) == "while" for eqn in compat.equations(node.eqn)):
        # A first step size or a tolerance may be nonlinear, if the tangents themselves go in too.
        state = "solved" if {"linear", "solved"} & set(inputs) else _worst(*inputs)
        return [state] * len(node.outputs)
    if node.name in ("custom_jvp_call", "custom_vjp_call", "remat2"):
        return inside(node.params.get("call_jaxpr", node.params.get("jaxpr")), inputs)
    state = _worst(*inputs)
    # A solver's times and counts depend on the tangents too, and it may do anything with those.
    bent = _bends(node, inputs) if state == "linear" else state == "solved" and node.name in _CLIPS
    return [node if bent else state] * len(node.outputs)


def _bends(node: Node, inputs: Sequence[State | None]) -> bool:
    match node.name:
        case "mul" | "dot_general":
            return all(inputs)
        case "div":
            return inputs[1] is not None
        case "convert_element_type":
            return not is_inexact(node.outputs[0].aval)
    return node.name in _NONLINEAR


def _worst(*states: State | None) -> State | None:
    order = {None: 0, "linear": 1, "solved": 2}
    return max(states, key=lambda state: 3 if isinstance(state, Node) else order[state])
