"""This pass replaces parts of the transformed jaxpr by kernels, and runs the result.

For the layer `tanh(h @ w)`, where `h` has the dense Jacobian `J`, the walk makes

    a = dot_general(J, w);  b = mul(a, a);  s = reduce_sum(b, over the directions)

among other equations. The pass leaves `a, s = region(J, w)`, whose kernel never stores `b` and does
not read `a` back. It also writes the kernels of the templates that rules have marked.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from sparselap.interpreter.flattening import AnyJaxpr, attached, flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, is_inexact
from sparselap.interpreter.primitives import Trait
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen import rows as row_kernel
from sparselap.kernels.codegen.rows import RowRegion
from sparselap.kernels.codegen.source import Source
from sparselap.kernels.codegen.writer import SourceBuilder, is_concrete
from sparselap.kernels.fusion import rows, siblings
from sparselap.kernels.fusion.editing import traced_at
from sparselap.kernels.regions import primitive
from sparselap.kernels.regions.kernel import After, Kernel, Template
from sparselap.kernels.templates.common import Report

_CHEAP = 1.25  # Several kernels may each recompute a value that reads this many times its size.


def run_fused(slots: int, report: Report, jaxpr: AnyJaxpr, *arrays: Array) -> list[Array]:
    """Evaluate `jaxpr` on `arrays`, with kernels in place of some of its equations.

    `slots` is the size of a dense Jacobian's first axis, by which the pass recognises one.
    """
    graph = flatten(jaxpr)
    for node in graph.nodes:
        if node.has(Trait.CONTROL_FLOW):
            params = jax.tree.map(partial(_fused_param, slots, report), node.eqn.params)
            node.eqn = node.eqn.replace(params=params)
    _insert_regions(graph, slots, report)
    closed_over = [x for x in graph.read() if isinstance(x.constant, Array)]
    graph.inputs += closed_over
    # If the caller has no `jit`, this one frees arrays as it goes. It compiles on each call.
    return jax.jit(partial(Graph.evaluate, graph))(*arrays, *(x.constant for x in closed_over))


def _fused_param(slots: int, report: Report, param: AnyJaxpr) -> AnyJaxpr:
    """Return a parameter of a loop or a branch, with regions in it if it is a jaxpr."""
    if not hasattr(param, "eqns"):
        return param
    # The `jit` keeps the constants inside, since the enclosing equation has no operands for them.
    fused = jax.jit(partial(run_fused, slots, report, param))
    jaxpr = jax.make_jaxpr(fused)(*(x.aval for x in new_inputs(param)))
    return jaxpr if hasattr(param, "consts") else jaxpr.jaxpr


def _insert_regions(graph: Graph, slots: int, report: Report) -> None:
    """Edit `graph`, so that each row region and each template is one node with a kernel."""
    # Rules multiply a term's data by its scale again for each use, and a region would store each.
    graph.merge_equal(formulas.can_inline)
    found = rows.find(graph.nodes, slots, _read_costs(graph.nodes, ()), report)
    outputs = {x for region in found for x in region.outputs}
    inside = {node for region in found for node in region.nodes}
    reads = _read_costs(graph.nodes, outputs)

    def is_stored(value: Value) -> bool:
        """Return whether kernels are to load `value`, and not compute it from its operands."""
        shared = len(value.users) > 1 and value.node not in inside
        return value in outputs or (shared and reads(value) > _CHEAP * formulas.scalar_count(value))

    lone = [region for region in found if _is_lone_dot(region, is_stored)]
    for region in lone:  # XLA's own precise dot does not use the tensor cores.
        reason = "nothing follows this dot, so XLA's own is as fast"
        report(region.nodes[0], region.precise, "rows" if region.precise else reason)
    if siblings.join(graph, {dot: side for x in lone for dot, side in x.dots.items()}):
        return _insert_regions(graph, slots, report)
    # A kernel takes these constants as operands, and autotuning replaces them by random numbers.
    # Any other, such as a mask, an index or a constant of a template's own, stays inside.
    weights = {x for x in graph.read() if is_concrete(x) and x.shape and is_inexact(x.aval)}
    new: dict[Value, Value] = {}
    for region in (x for x in found if x.precise or x not in lone):
        builder = SourceBuilder("sparselap_rows", region.precise, is_stored)
        source, first = row_kernel.source(builder, region), region.nodes[0]
        for node in _arithmetic([*region.nodes, *builder.inlined]):
            report(node, True, "rows")
        work, after = Graph([], region.nodes, region.outputs), row_kernel.after(region)
        results = _region_outputs(first, work, builder, source, [], after, first.location, weights)
        new.update(zip(region.outputs, results, strict=True))
    for node in graph.nodes:
        if node.name == primitive.NAME and isinstance(node.params["kernel"], Template):
            results = _template_outputs(node, is_stored, weights, report)
            new.update(zip(node.outputs, results, strict=True))
    graph.substitute(new)


def _template_outputs(
    node: Node, is_stored: Callable[[Value], bool], weights: Collection[Value], report: Report
) -> list[Value]:
    """Write the kernel that `node` is marked for, and return the values that replace its outputs.

    They are its own outputs if no kernel can be written.
    """
    template: Template = node.params["kernel"]
    body, before = (attached(x, node.inputs, node) for x in (*node.params["body"], template.before))
    addressable = all(map(formulas.is_addressable, before.outputs + node.outputs))
    if node.params["batched"] or not addressable:
        report(node, False, "an array has over 2³¹ elements for one walker")
        return node.outputs
    for added in (*body.nodes, *before.nodes):  # They come after all that `node` reads.
        added.position += node.position
    count = len(before.outputs) - template.kept
    builder = SourceBuilder(f"sparselap_{template.name}", template.precise, is_stored)
    source, kept = template.write(builder, before.outputs[:count]), before.outputs[count:]
    for taken in _arithmetic([node, *builder.inlined.difference(before.nodes)]):
        report(taken, True, template.name)
    body.nodes += before.nodes
    return _region_outputs(
        node, body, builder, source, kept, template.after, template.location, weights
    )


def _region_outputs(
    node: Node,
    work: Graph,
    builder: SourceBuilder,
    source: Source,
    kept: Sequence[Value],
    after: After,
    location: str,
    weights: Collection[Value],
) -> list[Value]:
    """Make a region that computes the outputs of `work` with `source`, and return its outputs.

    The region holds the nodes of `work` and those that `builder` has inlined. Its operands are the
    values that they read from outside, and of their constants only the `weights`.
    """
    inside = {*work.nodes, *builder.inlined}
    loaded = [operand.value for operand in builder.operands]
    body, before = (
        Graph([], ancestors(wanted, through=inside.__contains__), wanted)
        for wanted in (work.outputs, [*loaded, *kept])
    )
    outside = (x for x in dict.fromkeys(body.read() + before.read()) if x.node not in inside)
    body.inputs = before.inputs = inputs = [
        x for x in outside if x in weights or not is_concrete(x)
    ]

    def prepare(*arrays: Array) -> list[Array]:
        values = before.evaluate(*arrays)
        pairs = zip(values, builder.operands, strict=False)
        return [*(jnp.transpose(x, how.order) for x, how in pairs), *values[len(loaded) :]]

    avals = [x.aval for x in inputs]
    plain, first = (jax.make_jaxpr(fn)(*avals) for fn in (partial(Graph.evaluate, body), prepare))
    kernel = Kernel(source, plain, first, after, location)
    return traced_at(node, lambda *xs: primitive.bind(plain, kernel, xs), inputs)


def _is_lone_dot(region: RowRegion, is_stored: Callable[[Value], bool]) -> bool:
    """Return whether a region is one dot, with no arithmetic to fuse before or after it."""
    dot, *others = (node for node in region.nodes if node.name not in formulas.VIEWS)
    if others:
        return False
    value = dot.inputs[1 - region.dots[dot]]
    while value.node and formulas.can_inline(value.node) and not is_stored(value):
        if value.node.name not in formulas.VIEWS:
            return False
        value = value.node.inputs[0]
    return True


def _arithmetic(nodes: Iterable[Node]) -> Iterable[Node]:
    """Yield the nodes that do arithmetic on floats, which are those that `explain` lists as fused.

    A node that computes a mask may be shared between unrelated lines.
    """
    rest = (node for node in nodes if node.name not in formulas.VIEWS)
    return (node for node in rest if any(is_inexact(x.aval) for x in node.inputs))


def _read_costs(nodes: Iterable[Node], stored: Collection[Value]) -> Callable[[Value], int]:
    """Return a function that counts the numbers that a kernel has to load to get a value.

    The kernel is taken to inline nodes as far back as it can, but not past the `stored` values. So
    `x[:, None] * y` for two vectors of size n costs 2 n, and the result of a dot costs its size.
    """
    leaves: dict[Value, frozenset[Value]] = {}
    reads: dict[Value, int] = {}
    for node in filter(formulas.can_inline, nodes):
        own = frozenset().union(*(leaves.get(x, [x]) for x in node.inputs))
        count = sum(map(formulas.scalar_count, own))
        for value in (x for x in node.outputs if x not in stored):
            size = formulas.scalar_count(value)
            reads[value] = min(count, size) if node.name in formulas.VIEWS else count
            if count <= _CHEAP * size or len(value.users) == 1:
                leaves[value] = own
    return lambda value: reads.get(value, formulas.scalar_count(value))
