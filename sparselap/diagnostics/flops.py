"""Estimating the floating-point operations of a traced program."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, Value, flatten, is_inexact

_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice
    gather indices iota name optimization_barrier pad reshape rev slice split squeeze stack
    stop_gradient tile transpose unstack apart copied in_order stored""".split()
)
# Rough multiples of rows · columns · min(rows, columns).
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4 / 3, "eigh": 9, "svd": 20, "eig": 25}


def costs(jaxpr: Any, scopes: str = "", times: int = 1) -> Iterator[tuple[str, int]]:
    """The name stack and the FLOPs of each equation that the outputs need.

    A scan's body counts once for each step. A `while`'s body and each branch count once.
    """
    inputs = [Value(var.aval) for var in compat.opened(jaxpr)[0].invars]
    for node in flatten(jaxpr, inputs).nodes:
        stacks = (str(eqn.source_info.name_stack) for eqn in (*node.callers[::-1], node.eqn))
        here = "/".join((scopes, *stacks))
        bodies = [param for param in jax.tree.leaves(node.params) if hasattr(param, "eqns")]
        if node.name == "custom_linear_solve":
            bodies = [node.params["jaxprs"].solve]
        elif node.name.startswith(("scatter", "reduce", "select_and")):
            bodies = []  # These hold a function of two scalars.
        for body in bodies:
            yield from costs(body, here, times * node.params.get("length", 1))
        yield here, 0 if bodies else times * _flops(node)


def _flops(node: Node) -> int:
    values = [value for value in (*node.inputs, *node.outputs) if is_inexact(value.aval)]
    if node.name in _MOVES or not values:
        return 0
    first, size = node.inputs[0].shape if node.inputs else (), math.prod(values[-1].shape)
    if node.name == "dot_general":
        return 2 * size * math.prod(first[axis] for axis in node.params["dimension_numbers"][0][0])
    if node.name == "conv_general_dilated":
        kernel, (_, *window) = node.inputs[1].shape, node.params["dimension_numbers"].rhs_spec
        return 2 * size * math.prod(kernel[axis] for axis in window)
    if node.name == "triangular_solve":
        return size * first[-1]
    if node.name in _FACTORISATIONS:
        return round(_FACTORISATIONS[node.name] * math.prod(first) * min(first[-2:]))
    if node.name == "fft":
        return round(5 * size * math.log2(max(math.prod(node.params["fft_lengths"]), 1)))
    return max(math.prod(value.shape) for value in values)
