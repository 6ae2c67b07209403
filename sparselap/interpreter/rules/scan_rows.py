"""Moving a scan's work on sparse rows ahead of the loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, replay
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Site, plain

# Hoisted Jacobians may be this many times one step's dense ones, or have this many entries.
_MOST_GROWTH, _SMALL = 2, 2**14


def scan_like(site: Site, body: Callable[..., Any], initial: Any, xs: Any) -> tuple[Any, Any]:
    return lax.scan(
        body, initial, xs, **{key: site.params[key] for key in ("length", "reverse", "unroll")}
    )


def with_rows_hoisted(site: Site, operands: Sequence[Jet]) -> Any | None:
    """A jaxpr of the scan in which work on sparse rows that ignores the carry is a `vmap` ahead.

    Inside the loop a row's directions change with each step, so its Jacobian would be dense. The
    rows are hoisted if all together, each with its own few directions, take about the memory of
    that one dense row. Where there are more, the loop is there to bound the memory.
    """
    constants, carried = compat.scan_counts(site.params)
    first = constants + carried
    local = [
        i for i in range(first, len(operands)) if sparsity.changes_along_rows(operands[i].jacobian)
    ]
    if not local:
        return None
    graph = site.flatten(site.params["jaxpr"], [plain(jet) for jet in operands])
    if not _fits(site, graph, max(sparsity.width(operands[i].jacobian) for i in local)):
        return None
    hoisted = _hoistable(graph, operands, local, range(constants, first))
    made = {value for node in hoisted for value in node.outputs} | {graph.inputs[i] for i in local}
    staying = [y for y in graph.outputs[carried:] if y not in made]
    if not hoisted and len(staying) == len(graph.outputs[carried:]):
        return None
    effects = [node for node in graph.nodes if node.eqn.effects]
    rest = [
        node
        for node in ancestors(graph.outputs[:carried] + staying, effects)
        if node not in hoisted
    ]
    read = [value for node in rest for value in node.inputs] + graph.outputs
    crossing = list(dict.fromkeys(value for value in read if value in made))
    rowwise = graph.inputs[first:] + crossing

    def rewritten(*args: Any) -> list[Any]:
        fixed = dict(zip(graph.inputs[:constants], args[:constants], strict=True))

        def ahead(*row: Any) -> list[Any]:
            env = fixed | dict(zip(graph.inputs[first:], row, strict=True))
            return replay(ancestors(crossing), env, crossing)

        def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            env = fixed | dict(
                zip(graph.inputs[constants:first] + rowwise, carry + row, strict=True)
            )
            results = replay(rest, env, graph.outputs[:carried] + staying)
            return results[:carried], results[carried:]

        early = jax.vmap(ahead)(*args[first:])
        final, ys = scan_like(site, body, list(args[constants:first]), [*args[first:], *early])
        found = dict(zip(crossing + staying, early + ys, strict=True))
        return final + [found[y] for y in graph.outputs[carried:]]

    try:
        return jax.make_jaxpr(rewritten)(*(value.aval for value in site.node.inputs))
    except NotImplementedError:  # A primitive in the body has no batching rule.
        return None


def _fits(site: Site, body: Graph, width: int) -> bool:
    directions, length = site.interpreter.directions, site.params["length"]
    small = length * width * body.largest() <= _SMALL
    return (
        small or length * width <= _MOST_GROWTH * directions.count or directions.threshold is None
    )


def _hoistable(
    graph: Graph, operands: Sequence[Jet], local: Sequence[int], carry: range
) -> set[Node]:
    """The nodes that read a sparse row, but no carry, dense Jacobian or pinned node."""
    pinned = [node for node in graph.nodes if not _survives_vmap(node)]
    blocked: list[Value] = [value for node in pinned for value in node.outputs]
    blocked += [
        v
        for i, v in enumerate(graph.inputs)
        if i in carry or sparsity.is_dense(operands[i].jacobian)
    ]
    reading = downstream(graph.nodes, [graph.inputs[i] for i in local])
    return reading - downstream(graph.nodes, blocked) - set(pinned)


def _survives_vmap(node: Node) -> bool:
    """Under `vmap`, some generators draw other numbers, and a `cond` runs all its branches, so a
    loop that it guards might never end."""
    names = {eqn.primitive.name for eqn in compat.equations(node.eqn)}
    special = any(name.startswith(("random_", "rng_", "pure_callback")) for name in names)
    return not (node.eqn.effects or special or {"cond", "while"} <= names)
