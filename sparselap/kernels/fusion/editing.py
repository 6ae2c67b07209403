"""This function makes new nodes for the pass that inserts kernels."""

from collections.abc import Sequence

import jax

from sparselap.interpreter.flattening import attached
from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.runtime.partition import ArrayFunction


def traced_at(node: Node, fn: ArrayFunction, inputs: Sequence[Value]) -> list[Value]:
    """Return the values of `fn(*inputs)`, made by new nodes that have the source line of `node`."""
    new = attached(jax.make_jaxpr(fn)(*(x.aval for x in inputs)), inputs, node)
    for added in new.nodes:
        added.eqn = added.eqn.replace(source_info=node.eqn.source_info)
    return new.outputs
