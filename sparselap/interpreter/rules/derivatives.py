"""Primitives defined by a derivative rule: `custom_jvp`, `custom_vjp`, and any that we don't know.

A rule is a function T(x, t) = f′(x) t made of other primitives, so our own rules can walk it and
keep its sparsity. With `x` carrying its Jacobian J alone, and t = (value 0, J, 2L), the result has
the Jacobian f′ J and the Laplacian 2 (f′ L + Σ f″[J, J]).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparselap import sparsity
from sparselap.interpreter import compat, liveness
from sparselap.interpreter.graph import (
    Graph,
    Node,
    Value,
    ancestors,
    downstream,
    flatten,
    is_inexact,
    named_axes,
)
from sparselap.interpreter.jet import Jet, Result, times
from sparselap.interpreter.linearity import nonlinear_step
from sparselap.interpreter.pushforwards import (
    Pushforward,
    by_rows,
    derivative_graph,
    forward,
    forward_by_rows,
    pullback_graph,
    restricted,
    transposed,
)
from sparselap.interpreter.rules.generic import (
    differentiating,
    floating_outputs,
    nested_jvp,
)
from sparselap.interpreter.static import static_value
from sparselap.interpreter.walk import Rule, Site

# A rule may call its own function on a tangent, which would recurse forever.
_DEEPEST = 2
_JOINTLY_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate conj convert_element_type copy cumsum imag neg
    pad real reduce_sum reshape rev slice split squeeze stack sub transpose""".split()
)


def body(node: Node) -> Graph:
    """What a function with a custom derivative computes."""
    return flatten(node.params["call_jaxpr"], [value.as_input() for value in node.inputs], node)


def through_jvp(site: Site, *operands: Jet) -> Sequence[Result]:
    """Walk the node's derivative rule; where that is not sound, evaluate it on dense slots."""
    results = _by_rule(site, *operands)
    if all(jet.live is None for jet in operands) or not liveness.may_be_singular(site.node):
        return results
    known = {v: jet.live for v, jet in zip(site.node.inputs, operands, strict=True) if jet.tracked}
    return list(map(_masked, results, liveness.of_outputs(site.node, site.arguments, known)))


def _masked(result: Result, live: liveness.Live) -> Result:
    if live is None or not isinstance(result, Jet):
        return result
    laplacian = None if result.laplacian is None else liveness.masked(result.laplacian, live)
    return replace(result, jacobian=sparsity.select(result.jacobian, live), laplacian=laplacian)


def _by_rule(site: Site, *operands: Jet) -> Sequence[Result]:
    reverse = site.node.name == "custom_vjp_call"
    moving = [i for i, jet in enumerate(operands) if jet.tracked]
    graph = None
    if site.interpreter.depth < _DEEPEST:
        graph = _walkable_rule(site.node, moving, transposed if reverse else forward)
    if reverse or (graph is None and site.node.name == "custom_jvp_call"):
        _refuse_a_nonlinear_rule(site, moving, reverse)
    if graph is None and reverse:
        return nested_jvp(site, *operands, first=by_rows, second=_over_reverse(site.node, moving))
    if graph is None:
        return nested_jvp(site, *operands)
    tangents = graph.inputs[len(operands) :]
    primal = frozenset(graph.nodes) - downstream(graph.nodes, tangents)
    second_order = site.interpreter.second_order
    inputs = [
        Jet(jet.value, jet.jacobian) if jet.tracked and second_order else jet.value
        for jet in operands
    ]
    for jet in (operands[i] for i in moving):
        inputs.append(Jet(jnp.zeros_like(jet.value), jet.jacobian, times(2, jet.laplacian)))
    interpreter = replace(site.interpreter, depth=site.interpreter.depth + 1, effects=False)
    outputs = interpreter.run(graph, inputs, primal, _vanishing(graph, tangents))
    results = list(site.values)
    for k, output, value in zip(floating_outputs(site), outputs, graph.outputs, strict=True):
        if isinstance(output, Jet) and value.node not in primal:
            results[k] = Jet(results[k], output.jacobian, times(0.5, output.laplacian))
    return results


def _over_reverse(node: Node, moving: Sequence[int]) -> Pushforward:
    """Choose how to differentiate a `custom_vjp`'s own rules. JAX has no forward mode for a
    `custom_vjp` that they call, and no reverse mode for a `while` loop."""
    nodes = pullback_graph(node, moving).nodes
    calls = [n for n in nodes if n.name == "custom_vjp_call"]
    others = {compat.name(e) for n in nodes if n not in calls for e in compat.equations(n.eqn)}
    in_reverse = "custom_vjp_call" in others or (calls and "while" not in others)
    return by_rows if in_reverse else forward_by_rows


def _walkable_rule(node: Node, moving: Sequence[int], pushforward: Pushforward) -> Graph | None:
    """The rule's graph, if it is linear in the tangents step by step.

    The walk gives the tangents the value 0, which would mislead a rule that compares them, or that
    iterates until they converge. JAX can transpose exactly the rules that do neither.
    """

    def transpose(args: list[Any]) -> Any:
        fn, xs = restricted(node, moving, args), tuple(args[i] for i in moving)
        return jax.linear_transpose(partial(forward, fn, xs), xs)(fn(*xs))

    try:
        graph = derivative_graph(node, moving, pushforward)
        tangents = graph.inputs[len(node.inputs) :]
        linear = downstream(graph.nodes, tangents)
        plainly_linear = {v for n in linear for v in n.outputs} <= _vanishing(graph, tangents)
        if pushforward is forward and not plainly_linear:
            jax.make_jaxpr(transpose)([value.aval for value in node.inputs])
    except Exception:  # JAX refuses in many ways. If there is no rule at all, the caller says so.
        return None
    own_derivative = node.name not in RULES and any(n.name == node.name for n in linear)
    return None if own_derivative else graph


def _refuse_a_nonlinear_rule(site: Site, moving: Sequence[int], reverse: bool) -> None:
    node = site.node
    with differentiating(site):
        graph = pullback_graph(node, moving) if reverse else derivative_graph(node, moving)
    tangents = graph.inputs[len(node.inputs) :]
    step = nonlinear_step(graph, tangents) or _shift(graph, tangents)
    if step is not None:
        what = "backward rule is not linear in its cotangent" if reverse else "rule is not linear"
        raise site.error(
            f"this function's {what} (`{step.label}` at {step.location}), so it is no derivative "
            "and defines no Laplacian",
            "Use the function without that rule here. To clip a gradient, clip it outside the "
            "function.",
        )


def _shift(graph: Graph, tangents: Sequence[Value]) -> Node | None:
    """A step that adds something else to a multiple of the tangents, as weight decay does."""
    zero, moving = _vanishing(graph, tangents), downstream(graph.nodes, tangents)

    def is_foreign(value: Value) -> bool:
        if value in zero or value.node in moving:
            return False
        if (known := static_value(value)) is not None:
            return bool(known.any())
        return zero.isdisjoint(v for node in ancestors([value]) for v in node.inputs)

    sums = (node for node in graph.nodes if node in moving and node.name in ("add", "sub"))
    linear = (node for node in sums if not zero.isdisjoint(node.inputs))
    found = [node for node in linear if any(map(is_foreign, node.inputs))]
    shifted = downstream(graph.nodes, (value for node in found for value in node.outputs))
    solves = any(compat.name(e) == "while" for node in shifted for e in compat.equations(node.eqn))
    return found[0] if found and not solves else None


def _vanishing(graph: Graph, tangents: Sequence[Value]) -> frozenset[Value]:
    """Values that are zero where the tangents are. Missing one costs time, not accuracy."""
    zero = set(tangents)
    for node in graph.nodes:
        zero.update(value for value in node.inputs if _is_literal_zero(value))
        if _gives_zero(node, zero):
            zero.update(node.outputs)
    return frozenset(zero)


def _gives_zero(node: Node, zeros: set[Value]) -> bool:
    """Whether `node` gives zero where the values in `zeros` are zero."""
    match node.name:
        case "select_n":  # The first operand is the condition.
            return zeros.issuperset(node.inputs[1:])
        case "mul" | "dot_general":
            return not zeros.isdisjoint(node.inputs)
        case "div":
            return node.inputs[0] in zeros
    return node.name in _JOINTLY_LINEAR and zeros.issuperset(node.inputs)


def _is_literal_zero(value: Value) -> bool:
    if value.constant is None or not (value.static and is_inexact(value.aval)) or value.shape:
        return False
    return bool(np.asarray(value.constant) == 0)


def _custom(site: Site, *operands: Jet) -> Sequence[Result]:
    if any(jet.tracked for jet in operands[: site.params["num_consts"]]):
        raise site.error(
            "a function with a custom derivative closes over a value that depends on the input, "
            "and its rule does not cover that value",
            "Pass the value to the function as an argument.",
        )
    return through_jvp(site, *operands)


def unknown(site: Site, *operands: Jet) -> Sequence[Result]:
    """The rule for a primitive that has none of its own."""
    _refuse_mixing_inputs(site)
    if (position := _returned_operand(site, operands)) is not None:
        jet = operands[position]
        return [Jet(site.value, jet.jacobian, jet.laplacian, jet.tracked)]
    return through_jvp(site, *operands)


def _refuse_mixing_inputs(site: Site) -> None:
    """A collective is well defined only if all devices differentiate one and the same input."""
    shared = compat.varying(site.node.inputs[0].aval) - site.interpreter.varying
    if axes := named_axes(site.node.eqn) - shared:
        raise site.error(
            f"`{site.node.label}` combines values along the axis {axes.pop()!r}, on which each "
            "position may have its own input, so it is unclear what the Laplacian is taken of",
            "Move it out of the function, pass its operand through `jax.lax.stop_gradient`, or "
            "replicate the input along that axis in a `jax.shard_map` with `check_vma=True`.",
        )


def _returned_operand(site: Site, operands: Sequence[Jet]) -> int | None:
    """Spot a tag, such as K-FAC's: its pullback hands one operand the cotangent itself, and the
    others zero. Its JVP is just another tag, which shows nothing."""
    node = site.node
    if len(node.outputs) != 1:
        return None
    moving = [i for i, jet in enumerate(operands) if jet.tracked]

    try:
        graph = pullback_graph(node, moving)
    except (NotImplementedError, TypeError, ValueError):  # Forward mode may still work.
        return None
    zero = _vanishing(graph, ())
    rest = [
        (i, v)
        for i, v in zip(moving, graph.outputs, strict=True)
        if not (v in zero or _is_literal_zero(v))
    ]
    return rest[0][0] if len(rest) == 1 and rest[0][1] is graph.inputs[-1] else None


RULES: dict[str, Rule] = {"custom_jvp_call": _custom, "custom_vjp_call": _custom}
