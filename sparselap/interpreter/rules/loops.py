"""`scan` and `while`. They stay loops, so the traced program's size ignores the trip count."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, replay
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.rules.ports import Packed, Port, carry_ports, pack, unpack
from sparselap.interpreter.walk import Rule, Site, plain


def _while(site: Site, *operands: Jet) -> list[Jet | Any]:
    tests, constants = site.params["cond_nconsts"], site.params["body_nconsts"]
    if site.params["cond_jaxpr"].out_avals[0].shape:
        return site.interpret(partial(_until_all_stop, site), *operands)
    items = [plain(jet) for jet in operands]
    fixed, initial = items[tests : tests + constants], items[tests + constants :]

    def step(carry: list[Jet | Any]) -> list[Jet | Any]:
        return site.call(
            site.params["body_jaxpr"], fixed + carry, site.node.inputs[tests : tests + constants]
        )

    def test(carry: list[Packed]) -> Any:
        return site.call(
            site.params["cond_jaxpr"], site.arguments[:tests] + [parts[0] for parts in carry]
        )[0]

    ports = carry_ports(initial, step)
    final = lax.while_loop(
        test, lambda carry: pack(ports, step(unpack(ports, carry))), pack(ports, initial)
    )
    return unpack(ports, final)


def _until_all_stop(site: Site, *args: Any) -> list[Any]:
    """A `while` under `vmap`, with a condition for each example, as one with a single condition."""
    tests, constants = site.params["cond_nconsts"], site.params["body_nconsts"]
    test, step = (jaxpr_as_fun(site.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))

    def body(carry: list[Any]) -> list[Any]:
        (going,) = test(*args[:tests], *carry)
        return [
            lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)
            for new, old in zip(step(*args[tests : tests + constants], *carry), carry, strict=True)
        ]

    return lax.while_loop(
        lambda carry: test(*args[:tests], *carry)[0].any(), body, list(args[tests + constants :])
    )


def _scan(site: Site, *operands: Jet) -> list[Jet | Any]:
    constants, carried = compat.scan_counts(site.params)
    items = [plain(jet) for jet in operands]
    if site.params["length"] and (rewritten := _with_rows_hoisted(site, operands)):
        return site.call(rewritten, items, site.node.inputs)
    fixed, initial = items[:constants], items[constants : constants + carried]
    scanned = [_rows(item) for item in items[constants + carried :]]
    xs = [arrays for arrays, _ in scanned]
    stacked: list[Port] = []

    def step(carry: list[Jet | Any], row: list[Any]) -> list[Jet | Any]:
        row = [rebuild(*arrays) for (_, rebuild), arrays in zip(scanned, row, strict=True)]
        return site.call(site.params["jaxpr"], fixed + carry + row, site.node.inputs[:constants])

    def any_step(carry: list[Jet | Any]) -> list[Jet | Any]:
        return step(carry, jax.tree.map(lambda a: jnp.zeros_like(a, shape=a.shape[1:]), xs))[
            :carried
        ]

    ports = carry_ports(initial, any_step) if carried else []

    def body(carry: list[Packed], row: list[Any]) -> tuple[list[Packed], list[Packed]]:
        results = step(unpack(ports, carry), row)
        stacked[:] = [Port().widened(y) for y in results[carried:]]
        return pack(ports, results[:carried]), pack(stacked, results[carried:])

    final, ys = _scan_like(site, body, pack(ports, initial), xs)
    return unpack(ports, final) + [
        port.unpack_stacked(y) for port, y in zip(stacked, ys, strict=True)
    ]


def _scan_like(site: Site, body: Callable[..., Any], initial: Any, xs: Any) -> tuple[Any, Any]:
    return lax.scan(
        body, initial, xs, **{key: site.params[key] for key in ("length", "reverse", "unroll")}
    )


def _rows(item: Jet | Any) -> tuple[list[Any], Callable[..., Jet | Any]]:
    """Arrays to scan over, and the function from one row of each to that row's jet."""
    if not isinstance(item, Jet):
        return [item], lambda row: row
    arrays, rebuild = sparsity.unstack(item.jacobian)
    return [item.value, item.laplacian, *arrays], lambda x, lap, *rest: Jet(x, rebuild(*rest), lap)


def _with_rows_hoisted(site: Site, operands: Sequence[Jet]) -> Any | None:
    """A jaxpr of the scan in which work on sparse rows that ignores the carry is a `vmap` ahead.

    Inside the loop a row's directions change with each step, so its Jacobian would be dense. All
    rows together, each with its own few directions, take no more memory than that one dense row.
    """
    constants, carried = compat.scan_counts(site.params)
    first = constants + carried
    local = [
        i for i in range(first, len(operands)) if sparsity.changes_along_rows(operands[i].jacobian)
    ]
    if not local:
        return None
    graph = site.flatten(site.params["jaxpr"], [plain(jet) for jet in operands])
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
        final, ys = _scan_like(site, body, list(args[constants:first]), [*args[first:], *early])
        found = dict(zip(crossing + staying, early + ys, strict=True))
        return final + [found[y] for y in graph.outputs[carried:]]

    try:
        return jax.make_jaxpr(rewritten)(*(value.aval for value in site.node.inputs))
    except NotImplementedError:  # A primitive in the body has no batching rule.
        return None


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


RULES: dict[str, Rule] = {"scan": _scan, "while": _while}
