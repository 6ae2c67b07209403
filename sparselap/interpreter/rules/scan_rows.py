"""This file moves a scan's work on sparse rows ahead of the loop.

In `scan(lambda c, x: (c + sin(x), None), 0.0, xs)`, each row `x` has one direction of its own. But
that direction changes with each step, and a loop's body has one static sparsity pattern, so `sin`
would work on a dense Jacobian. Since `sin(x)` ignores the carry, the scan is rewritten as
`scan(lambda c, s: (c + s, None), 0.0, vmap(sin)(xs))`, in which `sin` stays sparse.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from sparselap import compat, sparsity
from sparselap.interpreter.graph import Graph, Node, Value, downstream, split
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Site, plain

# Hoisted Jacobians may be this many times one step's dense ones, or have this many entries.
_MOST_GROWTH, _SMALL = 2, 2**14


Carry = TypeVar("Carry")
Xs = TypeVar("Xs")
Ys = TypeVar("Ys")


def scan_like(
    site: Site, body: Callable[[Carry, Xs], tuple[Carry, Ys]], initial: Carry, xs: Xs
) -> tuple[Carry, Ys]:
    """Run `lax.scan` with the length, the direction and the unrolling of the scan at `site`."""
    return lax.scan(
        body, initial, xs, **{key: site.params[key] for key in ("length", "reverse", "unroll")}
    )


def with_rows_hoisted(site: Site, operands: Sequence[Jet]) -> ClosedJaxpr | None:
    """Return the scan as a jaxpr in which work on sparse rows is a `vmap` ahead of the loop.

    Return None if there is no such work, or if it would take too much memory.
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
    ys = graph.outputs[carried:]
    if not hoisted and made.isdisjoint(ys):
        return None
    ahead, rest = split(graph, lambda node: node not in hoisted)
    staying = [y for y in ys if y not in made]
    rest.outputs = graph.outputs[:carried] + staying

    def rewritten(*args: Array) -> list[Array]:
        """Run the hoisted work under `vmap`, and scan the rest of the body over its results."""

        def body(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            results = rest.evaluate(*args[:constants], *carry, *row)
            return results[:carried], results[carried:]

        rows = [*args[first:], *jax.vmap(partial(ahead.evaluate, *args[:first]))(*args[first:])]
        final, stacked = scan_like(site, body, list(args[constants:first]), rows)
        found = dict(zip(rest.inputs[first:] + staying, rows + stacked, strict=True))
        return final + [found[y] for y in ys]

    try:
        return jax.make_jaxpr(rewritten)(*(value.aval for value in site.node.inputs))
    except NotImplementedError:  # A primitive in the body has no batching rule.
        return None


def _fits(site: Site, body: Graph, width: int) -> bool:
    """Return whether all rows together, each with `width` directions of its own, take about the
    memory of one dense row. Where there are more, the loop is there to bound the memory."""
    directions, length = site.interpreter.directions, site.params["length"]
    small = length * width * body.largest() <= _SMALL
    needed = directions.threshold is None or directions.for_matrix
    return small or needed or length * width <= _MOST_GROWTH * directions.count


def _hoistable(
    graph: Graph, operands: Sequence[Jet], local: Sequence[int], carry: range
) -> set[Node]:
    """Return the nodes that can move ahead of the loop. They depend on a sparse row, one of the
    inputs at `local`, but on no carry, no dense Jacobian and no node that `vmap` would change."""
    unmappable = [node for node in graph.nodes if not _survives_vmap(node)]
    blocked: list[Value] = [value for node in unmappable for value in node.outputs]
    blocked += [
        v
        for i, v in enumerate(graph.inputs)
        if i in carry or sparsity.is_dense(operands[i].jacobian)
    ]
    reading = downstream(graph.nodes, [graph.inputs[i] for i in local])
    return reading - downstream(graph.nodes, blocked) - set(unmappable)


def _survives_vmap(node: Node) -> bool:
    """Return whether the node does the same under `vmap`.

    Some generators would draw other numbers. A `cond` would run all its branches, so a loop that it
    guards might never end.
    """
    names = {eqn.primitive.name for eqn in compat.equations(node.eqn)}
    special = any(name.startswith(("random_", "rng_", "pure_callback")) for name in names)
    return not (node.eqn.effects or special or {"cond", "while"} <= names)
