"""This file turns a jaxpr into a graph.

On the way it inlines every `jit`, drops dead code, and marks each value that may have derivatives,
or that can be computed at trace time.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

from sparselap import compat
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, is_inexact
from sparselap.interpreter.primitives import TRAITS, Trait

AnyJaxpr = core.ClosedJaxpr | core.Jaxpr


def new_inputs(jaxpr: AnyJaxpr, tracked: bool = False) -> list[Value]:
    """Return a new value for each input of `jaxpr`, linked to no other graph."""
    avals: list[Any] = [var.aval for var in compat.opened(jaxpr)[0].invars]
    return [Value(aval, tracked=tracked) for aval in avals]


def flatten(
    jaxpr: AnyJaxpr,
    inputs: Sequence[Value] | None = None,
    caller: Node | None = None,
    effects: bool = True,
) -> Graph:
    """Return the graph of `jaxpr`, with every `jit` inlined and dead code dropped.

    `inputs` default to `new_inputs(jaxpr)`. `caller` is the node that holds the jaxpr, if any.
    Without `effects`, prints and other effects count as dead code too.
    """
    inputs = new_inputs(jaxpr) if inputs is None else list(inputs)
    nodes: list[Node] = []
    outputs = _inline(jaxpr, inputs, nodes, (caller.eqn, *caller.callers) if caller else ())
    kept = (node for node in nodes if (node.must_run if effects else node.has_reference))
    graph = Graph(inputs, ancestors(outputs, kept), outputs)
    graph.list_users()
    return graph


def attached(jaxpr: AnyJaxpr, inputs: Sequence[Value], caller: Node) -> Graph:
    """Return the graph of `jaxpr` with values of another graph as its `inputs`, so that a search
    can go on upstream of them. The other graph is not changed."""
    graph = flatten(jaxpr, caller=caller)
    outer = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        node.inputs = [outer.get(x, x) for x in node.inputs]
    return Graph(list(inputs), graph.nodes, [outer.get(x, x) for x in graph.outputs])


def _inline(
    closed: AnyJaxpr,
    inputs: Sequence[Value],
    nodes: list[Node],
    callers: tuple[core.JaxprEqn, ...],
    inlined: int = 0,
) -> list[Value]:
    """Append a node to `nodes` for each equation, inside calls too, and return the outputs."""
    jaxpr, constants = compat.opened(closed)
    env = {var: _constant(var.aval, c) for var, c in zip(jaxpr.constvars, constants, strict=True)}
    env.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: core.Var | core.Literal) -> Value:
        return _constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if (body := compat.inlined_body(eqn)) is not None:
            outputs = _inline(body, operands, nodes, (eqn, *callers), inlined + 1)
        else:
            nodes.append(node := Node(eqn, operands, len(nodes), callers, inlined))
            tracked = any(value.tracked for value in operands) and not _has_zero_derivative(node)
            static = all(value.static for value in operands) and not _needs_run_time(node)
            avals: list[Any] = [var.aval for var in eqn.outvars]
            node.outputs = outputs = [
                Value(aval, node, tracked=tracked and is_inexact(aval), static=static)
                for aval in avals
            ]
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(aval: Any, constant: ArrayLike) -> Value:
    """Return the value for a literal or a closed-over array. It is static unless it is a tracer."""
    static = isinstance(aval, ShapedArray) and not isinstance(constant, jax.core.Tracer)
    return Value(aval, constant=constant, static=static)


def _has_zero_derivative(node: Node) -> bool:
    """Return whether `node` is constant between its jumps, or stops derivatives."""
    if node.name == "sign":
        return not jnp.issubdtype(node.inputs[0].dtype, jnp.complexfloating)
    return node.has(Trait.FLAT)


def _needs_run_time(node: Node) -> bool:
    """Return whether the node cannot run at trace time, even if its operands are known then."""
    # By its label, since JAX does not export all of these primitives.
    return bool(node.eqn.effects) or Trait.RUN_TIME in TRAITS.get(node.label, Trait(0))
