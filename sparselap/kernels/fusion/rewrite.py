"""The pass that turns a walk's equations into regions, and runs the result."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from sparselap.interpreter import compat
from sparselap.interpreter.graph import (
    CONTROL_FLOW,
    Graph,
    Node,
    Value,
    attached,
    flatten,
    is_inexact,
)
from sparselap.kernels.codegen import attention, determinant, formulas
from sparselap.kernels.codegen import rows as row_kernel
from sparselap.kernels.codegen.source import Source
from sparselap.kernels.codegen.writer import Kernel, is_concrete
from sparselap.kernels.fusion import rows, siblings
from sparselap.kernels.regions import primitive
from sparselap.kernels.regions.kernel_call import Fused
from sparselap.kernels.templates.template import Offer, Report

_OFFERED = {"attention": attention.source, "determinant": determinant.source}
_CHEAP = 1.25  # Several kernels may each recompute a value that reads this many times its size.


@dataclass(eq=False)
class _Region:
    """Stands in for the nodes that make `outputs`."""

    node: Node  # It lends its line.
    inputs: list[Value]
    outputs: Sequence[Value]
    plan: Fused


def rewritten(slots: int, report: Report, jaxpr: Any, *arrays: Array) -> list[Any]:
    graph = flatten(jaxpr, [Value(var.aval) for var in compat.opened(jaxpr)[0].invars])
    _drop_repeats(graph)
    for node in graph.nodes:
        if node.name in CONTROL_FLOW:
            params = jax.tree.map(partial(_nested, slots, report), node.eqn.params)
            node.eqn = node.eqn.replace(params=params)
    made = {x: region for region in _regions(slots, report, graph) for x in region.outputs}
    effects = [node for node in graph.nodes if node.eqn.effects]
    steps = _in_order([*effects, *(made.get(x, x.node) for x in graph.outputs)], made)
    read = [*(x for step in steps for x in step.inputs), *graph.outputs]
    stored = list(dict.fromkeys(x for x in read if isinstance(x.constant, Array)))
    # If the caller has no `jit`, this one frees arrays as it goes. It compiles on each call.
    run = jax.jit(partial(_run, steps, [*graph.inputs, *stored], graph.outputs))
    return run(*arrays, *(x.constant for x in stored))


def _nested(slots: int, report: Report, param: Any) -> Any:
    if not hasattr(param, "eqns"):
        return param
    avals = [var.aval for var in compat.opened(param)[0].invars]
    # The `jit` keeps the constants inside, since the enclosing equation has no operands for them.
    jaxpr = jax.make_jaxpr(jax.jit(partial(rewritten, slots, report, param)))(*avals)
    return jaxpr if hasattr(param, "consts") else jaxpr.jaxpr


def _drop_repeats(graph: Graph) -> None:
    """Rules multiply out one lazy term again for each use, and a region would store each copy."""
    seen: dict[Hashable, Sequence[Value]] = {}
    same: dict[Value, Value] = {}
    nodes = []

    def key(value: Value) -> Hashable:
        scalar = is_concrete(value) and not value.shape
        if scalar:
            return value.aval, np.asarray(value.constant, value.dtype).tobytes()
        return value if value.constant is None else id(value.constant)

    for node in graph.nodes:
        node.inputs = [same.get(x, x) for x in node.inputs]
        if formulas.is_elemental(node):
            name = node.name, repr(node.params), *map(key, node.inputs)
            if (first := seen.setdefault(name, node.outputs)) is not node.outputs:
                same.update(zip(node.outputs, first, strict=True))
                continue
        nodes.append(node)
    graph.nodes, graph.outputs = nodes, [same.get(x, x) for x in graph.outputs]
    for value in (x for node in nodes for x in (*node.inputs, *node.outputs)):
        value.users = []
    for user, values in (*((node, node.inputs) for node in nodes), (None, graph.outputs)):
        for value in dict.fromkeys(values):
            value.users.append(user)


def _regions(slots: int, report: Report, graph: Graph) -> Iterable[_Region]:
    nodes = graph.nodes
    found = rows.find(
        nodes,
        slots,
        _reads(nodes, set()).__getitem__,
        lambda node, reason: report(node, False, reason),
    )
    stored = {x for region in found for x in region.outputs}
    inside = {node for region in found for node in region.nodes}
    reads = _reads(nodes, stored)

    def is_stored(value: Value) -> bool:
        shared = len(value.users) > 1 and value.node not in inside and value in reads
        return value in stored or (shared and reads[value] > _CHEAP * formulas.numbers(value))

    bare = [region for region in found if _is_bare(region, is_stored)]
    for region in bare:  # XLA's own precise dot does not use the tensor cores.
        reason = "nothing follows this dot, so XLA's own is as fast"
        report(region.nodes[0], region.precise, "rows" if region.precise else reason)
    if siblings.join(graph, {dot: side for x in bare for dot, side in x.dots.items()}):
        _drop_repeats(graph)
        yield from _regions(slots, report, graph)
        return
    for region in (x for x in found if x.precise or x not in bare):
        first = region.nodes[0]
        kernel = Kernel("sparselap_rows", region.precise, is_stored)
        parts = region.roles, region.nodes, region.dots, region.sums, region.outputs
        source = row_kernel.source(kernel, region.space, *parts)
        for node in _computed([*region.nodes, *kernel.absorbed]):
            report(node, True, "rows")
        finishers = [row_kernel.finisher(x, region.roles, region.sums) for x in region.outputs]
        after = partial(_finish_rows, finishers)
        yield _region(
            first, kernel, source, region.nodes, region.outputs, [], after, first.location
        )
    for node in nodes:
        if node.name == primitive.NAME and isinstance(offer := node.params["plan"], Offer):
            prepared = attached(offer.prepare, node.inputs, node)
            count = len(prepared.outputs) - offer.kept
            if node.params["mapped"] or not all(
                map(formulas.fits, prepared.outputs + node.outputs)
            ):
                report(node, False, "an array has over 2³¹ elements for one walker")
                continue
            kernel = Kernel(f"sparselap_{offer.kernel}", offer.precise, is_stored)
            source = _OFFERED[offer.kernel](kernel, prepared.outputs[:count])
            for taken in _computed([node, *kernel.absorbed.difference(prepared.nodes)]):
                report(taken, True, offer.kernel)
            kept = prepared.outputs[count:]
            yield _region(
                node,
                kernel,
                source,
                [node, *prepared.nodes],
                node.outputs,
                kept,
                offer.finish,
                offer.location,
            )


def _is_bare(region: rows.Rows, is_stored: Callable[[Value], bool]) -> bool:
    """Whether it is one dot, with nothing to compute before or after."""
    dot, *others = (node for node in region.nodes if node.name not in formulas.MOVES)
    if others:
        return False
    value = dot.inputs[1 - region.dots[dot]]
    while value.node and formulas.is_elemental(value.node) and not is_stored(value):
        if value.node.name not in formulas.MOVES:
            return False
        value = value.node.inputs[0]
    return True


def _computed(nodes: Iterable[Node]) -> Iterable[Node]:
    """Yield those that do arithmetic on floats. Masks are shared between unrelated lines."""
    rest = (node for node in nodes if node.name not in formulas.MOVES)
    return (node for node in rest if any(is_inexact(x.aval) for x in node.inputs))


def _finish_rows(finishers: Sequence[Any], written: Sequence[Array], _: Any) -> list[Array]:
    return [finish(y) for finish, y in zip(finishers, written, strict=True)]


class _Reads(dict[Value, int]):
    def __missing__(self, value: Value) -> int:
        return formulas.numbers(value)


def _reads(nodes: Iterable[Node], stored: set[Value]) -> Mapping[Value, int]:
    """How many numbers come from memory if a value is recomputed as far back as it can be."""
    leaves: dict[Value, frozenset[Value]] = {}
    reads = _Reads()
    for node in filter(formulas.is_elemental, nodes):
        own = frozenset().union(*(leaves.get(x, [x]) for x in node.inputs))
        count = sum(map(formulas.numbers, own))
        for value in set(node.outputs) - stored:
            size = formulas.numbers(value)
            reads[value] = min(count, size) if node.name in formulas.MOVES else count
            if count <= _CHEAP * size or len(value.users) == 1:
                leaves[value] = own
    return reads


def _region(
    node: Node,
    kernel: Kernel,
    source: Source,
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    kept: Sequence[Value],
    after: Callable[..., Sequence[Array]],
    location: str,
) -> _Region:
    inside = {*nodes, *kernel.absorbed}
    loaded = [operand.value for operand in kernel.operands]
    body, before = (
        _in_order([x.node for x in wanted], {}, inside) for wanted in (outputs, [*loaded, *kept])
    )
    read = [*(x for step in (*body, *before) for x in step.inputs), *loaded, *kept]
    # Masks and indices stay inside, where a trial on random operands leaves them alone. So do the
    # constants of an offer's `prepare`, of which its body has copies.
    own = {x for step in nodes if node.name == primitive.NAME for x in step.inputs} - {*node.inputs}
    fixed = {
        x for x in read if is_concrete(x) and (x in own or not (x.shape and is_inexact(x.aval)))
    }
    inputs = list(dict.fromkeys(x for x in read if x.node not in inside and x not in fixed))

    def prepare(*arrays: Array) -> list[Array]:
        values = _run(before, inputs, [*loaded, *kept], *arrays)
        pairs = zip(values, kernel.operands, strict=False)
        return [*(jax.numpy.transpose(x, how.order) for x, how in pairs), *values[len(loaded) :]]

    plain, prepared = (
        jax.make_jaxpr(fn)(*(x.aval for x in inputs))
        for fn in (partial(_run, body, inputs, outputs, opened=True), prepare)
    )
    return _Region(node, inputs, outputs, Fused(source, plain, prepared, after, location))


def _in_order(
    last: Sequence[Node | _Region | None],
    made: Mapping[Value, _Region],
    within: set[Node] | None = None,
) -> list[Any]:
    """`last`, each after all that it needs."""
    done: dict[Node | _Region, None] = {}
    pending = [(step, False) for step in reversed(last)]
    while pending:
        step, ready = pending.pop()
        if step is None or step in done or (within is not None and step not in within):
            continue
        if ready:
            done[step] = None
        else:
            pending += [(step, True), *((made.get(x, x.node), False) for x in step.inputs[::-1])]
    return list(done)


def _run(
    steps: Iterable[Node | _Region],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    *arrays: Array,
    opened: bool = False,
) -> list[Any]:
    """With `opened`, an offer runs as its body."""
    env = dict(zip(inputs, arrays, strict=True))
    for step in steps:
        args = [env.get(x, x.constant) for x in step.inputs]
        with (step.node if isinstance(step, _Region) else step).source():
            if isinstance(step, _Region):
                results = primitive.bind(step.plan.body, step.plan, args)
            elif opened and step.name == primitive.NAME:
                results = jaxpr_as_fun(step.params["body"])(*args)
            else:
                results = step.bind(*args)
        env.update(zip(step.outputs, results, strict=True))
    return [env.get(x, x.constant) for x in outputs]
