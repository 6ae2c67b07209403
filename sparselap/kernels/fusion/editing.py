"""These two functions edit a graph for the pass that inserts kernels."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from sparselap.interpreter.graph import Graph, Node, Value, attached
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.writer import is_concrete
from sparselap.kernels.runtime.partition import ArrayFunction


def traced_at(node: Node, fn: ArrayFunction, inputs: Sequence[Value]) -> list[Value]:
    """Return the values of `fn(*inputs)`, made by new nodes that have the source line of `node`."""
    new = attached(jax.make_jaxpr(fn)(*(x.aval for x in inputs)), inputs, node)
    for added in new.nodes:
        added.eqn = added.eqn.replace(source_info=node.eqn.source_info)
    return new.outputs


def merge_common_subexpressions(graph: Graph) -> None:
    """Keep only the first of any equal nodes that a kernel could inline.

    Rules multiply a term's data by its scale again for each use. XLA would merge those products,
    but a region would store each one.
    """
    seen: dict[Hashable, Sequence[Value]] = {}
    same: dict[Value, Value] = {}

    def key(value: Value) -> Hashable:
        if is_concrete(value) and not value.shape:
            return value.aval, np.asarray(value.constant, value.dtype).tobytes()
        return same.get(value, value) if value.constant is None else id(value.constant)

    for node in filter(formulas.can_inline, graph.nodes):
        first = seen.setdefault(
            (node.name, repr(node.params), *map(key, node.inputs)), node.outputs
        )
        same.update(zip(node.outputs, first, strict=True))
    graph.substitute(same)
