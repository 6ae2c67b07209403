"""These are the rules for `custom_jvp`, `custom_vjp`, and any primitive without one of its own.

Each has a derivative rule in JAX: a function T(x, t) = f′(x) t made of other primitives. For a
`custom_vjp`, T is the transposed pullback. So the interpreter can walk T, and keep its sparsity.
It gives `x` its Jacobian J alone, and `t` the value 0, the Jacobian J and the Laplacian 2L. The
result then has the Jacobian f′ J and the Laplacian 2 (f′ L + Σ f″[J, J]).

For f = sin, T = cos(x) t. The product rule gives the Jacobian cos(x) J, since t is zero, and the
Laplacian cos(x) 2L - 2 sin(x) Σ J².

Nodes of T that ignore `t` need only Jacobians, which ends the recursion for a rule that calls its
own function. The value always comes from the user's own equation, so an outer `grad` still sees
their rule. A rule that cannot be walked is evaluated on real tangents, by `generic.nested_jvp`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import compat, sparsity
from sparselap.interpreter import activity
from sparselap.interpreter.activity_masks import ActivityMask, masked
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Graph, Node, downstream, named_axes
from sparselap.interpreter.jet import Jet, Result, times
from sparselap.interpreter.linearity import nonlinear_step, zero_values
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
from sparselap.interpreter.rules.generic import differentiating, floating_outputs, nested_jvp
from sparselap.interpreter.rules.linear import identity
from sparselap.interpreter.walk import Rule, Site

# A rule may call its own function on a tangent, which would recurse forever.
_DEEPEST = 2


def body(node: Node) -> Graph:
    """Return the graph of the function that a `custom_jvp` or `custom_vjp` node calls."""
    return flatten(node.params["call_jaxpr"], [value.as_input() for value in node.inputs], node)


def through_jvp(site: Site, *operands: Jet) -> Sequence[Result]:
    """Apply the derivative rule that JAX has for the node. Constant elements get no derivatives."""
    results = _by_rule(site, *operands)
    if all(jet.active is None for jet in operands) or not activity.may_be_singular(site.node):
        return results
    known = {
        v: jet.active for v, jet in zip(site.node.inputs, operands, strict=True) if jet.tracked
    }
    return list(map(_masked, results, activity.of_outputs(site.node, site.arguments, known)))


def _masked(result: Result, active: ActivityMask) -> Result:
    """Return `result` with zero derivatives where its activity mask is false."""
    if active is None or not isinstance(result, Jet):
        return result
    laplacian = None if result.laplacian is None else masked(result.laplacian, active)
    return replace(result, jacobian=sparsity.select(result.jacobian, active), laplacian=laplacian)


def _by_rule(site: Site, *operands: Jet) -> Sequence[Result]:
    """Run the node's derivative rule on sparse Jacobians if that is sound, or else `vmap` it."""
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
    outputs = interpreter.run(graph, inputs, primal, zero_values(graph, tangents))
    results: list[Result] = list(site.values)
    for k, output, value in zip(floating_outputs(site), outputs, graph.outputs, strict=True):
        if isinstance(output, Jet) and value.node not in primal:
            results[k] = Jet(site.values[k], output.jacobian, times(0.5, output.laplacian))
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
    """Return the graph of the node's rule, if it is linear in the tangents step by step.

    The walk gives the tangents the value 0, which would mislead a rule that compares them, or that
    iterates until they converge. JAX can transpose exactly the rules that do neither.
    """

    def transpose(args: list[Array]) -> object:
        fn, xs = restricted(node, moving, args), tuple(args[i] for i in moving)
        return jax.linear_transpose(partial(forward, fn, xs), xs)(fn(*xs))

    try:
        graph = derivative_graph(node, moving, pushforward)
        tangents = graph.inputs[len(node.inputs) :]
        linear = downstream(graph.nodes, tangents)
        plainly_linear = {v for n in linear for v in n.outputs} <= zero_values(graph, tangents)
        if pushforward is forward and not plainly_linear:
            jax.make_jaxpr(transpose)([value.aval for value in node.inputs])
    except Exception:  # JAX refuses in many ways. If there is no rule at all, the caller says so.
        return None
    own_derivative = node.name not in RULES and any(n.name == node.name for n in linear)
    return None if own_derivative else graph


def _refuse_a_nonlinear_rule(site: Site, moving: Sequence[int], reverse: bool) -> None:
    """Raise if the user's rule, the backward one if `reverse`, is not linear in its tangents."""
    node = site.node
    with differentiating(site):
        graph = pullback_graph(node, moving) if reverse else derivative_graph(node, moving)
    if step := nonlinear_step(graph, graph.inputs[len(node.inputs) :]):
        what = "backward rule is not linear in its cotangent" if reverse else "rule is not linear"
        raise site.error(
            f"this function's {what} (`{step.label}` at {step.location}), so it is no derivative "
            "and defines no Laplacian",
            "Use the function without that rule here. To clip a gradient, clip it outside the "
            "function.",
        )


def _custom(site: Site, *operands: Jet) -> Sequence[Result]:
    """Apply the user's `custom_jvp` or `custom_vjp` rule."""
    if any(jet.tracked for jet in operands[: site.params["num_consts"]]):
        raise site.error(
            "a function with a custom derivative closes over a value that depends on the input, "
            "and its rule does not cover that value",
            "Pass the value to the function as an argument.",
        )
    return through_jvp(site, *operands)


def unknown(site: Site, *operands: Jet) -> Sequence[Result]:
    """Differentiate a primitive that has no rule of its own, by what JAX knows about it."""
    _refuse_mixing_inputs(site)
    if (position := _returned_operand(site, operands)) is not None:
        return identity(site, operands[position])
    return through_jvp(site, *operands)


def _refuse_mixing_inputs(site: Site) -> None:
    """Raise for a collective, such as `psum`, over devices that differentiate different inputs."""
    shared = compat.varying(site.node.inputs[0].aval) - site.interpreter.varying
    if axes := named_axes(site.node.eqn) - shared:
        raise site.error(
            f"`{site.node.label}` combines values along the axis {axes.pop()!r}, on which each "
            "position may have its own input, so it is unclear what the Laplacian is taken of",
            "Move it out of the function, pass its operand through `jax.lax.stop_gradient`, or "
            "replicate the input along that axis in a `jax.shard_map` with `check_vma=True`.",
        )


def _returned_operand(site: Site, operands: Sequence[Jet]) -> int | None:
    """Return the position of the operand that the node returns unchanged, if it is only a tag.

    The pullback of a tag, such as K-FAC's, hands one operand the cotangent itself, and the others
    zero. Its JVP is just another tag, which shows nothing.
    """
    node = site.node
    if len(node.outputs) != 1:
        return None
    moving = [i for i, jet in enumerate(operands) if jet.tracked]

    try:
        graph = pullback_graph(node, moving)
    except (NotImplementedError, TypeError, ValueError):  # Forward mode may still work.
        return None
    zero = zero_values(graph, ())
    rest = [(i, v) for i, v in zip(moving, graph.outputs, strict=True) if v not in zero]
    return rest[0][0] if len(rest) == 1 and rest[0][1] is graph.inputs[-1] else None


RULES: dict[str, Rule] = {"custom_jvp_call": _custom, "custom_vjp_call": _custom}
