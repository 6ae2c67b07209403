"""The primitives that a kernel can compute one element at a time, and how."""

import math
from collections.abc import Sequence

import numpy as np

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.indices import Index, ravel, unravel

Position = tuple[Index, ...]

# How an array of each type lies in memory.
STORED_AS = {np.dtype("float32"): "fp32", np.dtype("int32"): "i32", np.dtype("bool"): "i8"}
IDENTITIES = frozenset({"apart", "copied", "copy", "in_order", "pvary", "stored"})
RESHAPES = IDENTITIES | {"reshape", "squeeze"}
REORDERINGS = RESHAPES | {"transpose"}
MOVES = REORDERINGS | {"broadcast_in_dim", "slice", "split"}
_MOST_PIECES = 4  # Each piece of a concatenation costs a load, although a masked one.

_ARITHMETIC = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "convert_element_type": "{0}.to(tl.float32)",
}
_LOGIC = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
}
_BOOLEAN = {"and": "{0} & {1}", "or": "{0} | {1}", "not": "{0} == 0"}


def fits(value: Value) -> bool:
    """Whether a kernel can address it: with 32 bits, and sizes that are known."""
    known = all(isinstance(size, int) for size in value.shape)
    return value.dtype in STORED_AS and known and 0 < math.prod(value.shape) < 2**31


def formula(node: Node) -> str | None:
    """For an elementwise node, its result in terms of its operands `{0}`, `{1}`, ..."""
    if not (node.inputs and all(map(fits, (*node.inputs, *node.outputs)))):
        return None
    boolean = node.inputs[0].dtype == bool
    if node.name == "select_n":
        return "tl.where({0}, {2}, {1})" if boolean and len(node.inputs) == 3 else None
    if node.outputs and node.outputs[0].dtype == np.float32:
        return _ARITHMETIC.get(node.name)
    return (_BOOLEAN if boolean else _LOGIC).get(node.name)


def is_elemental(node: Node) -> bool:
    if node.name in MOVES or node.name in ("concatenate", "iota"):
        few = len(node.inputs) <= _MOST_PIECES
        permutes = node.name == "reshape" and node.params["dimensions"] is not None
        return few and not permutes and all(map(fits, (*node.inputs, *node.outputs)))
    return formula(node) is not None


def broadcast(position: Sequence[Index], operand: Value) -> Position:
    """Where an elementwise node's operand is read. It may be a scalar, or have axes of size 1."""
    pairs = zip(position, operand.shape, strict=False)
    return tuple(Index() if size == 1 else index for index, size in pairs)


def moved_from(value: Value, position: Position) -> Position:
    """Where the element at `position` lies in the operand of the move that makes `value`."""
    assert value.node
    node, params = value.node, value.node.params
    match node.name:
        case "transpose":
            return tuple(position[axis] for axis in np.argsort(params["permutation"]))
        case "broadcast_in_dim":
            kept = [position[axis] for axis in params["broadcast_dimensions"]]
            return broadcast(kept, node.inputs[0])
        case "slice":
            strides = params["strides"] or [1] * len(position)
            cuts = zip(position, strides, params["start_indices"], strict=True)
            return tuple(index.stretched(int(n), int(start)) for index, n, start in cuts)
        case "split":
            axis, start = params["axis"], sum(params["sizes"][: node.outputs.index(value)])
            return (
                *position[:axis],
                position[axis].stretched(1, int(start)),
                *position[axis + 1 :],
            )
    return unravel(ravel(position, value.shape), node.inputs[0].shape)
