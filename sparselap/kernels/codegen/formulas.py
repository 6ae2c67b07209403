"""This file lists the primitives that a kernel can compute one element at a time, and says how.

Arithmetic has a formula in Triton's language. A view, such as a transpose, has only a change of
position: element `(i, j)` of `x.T` is read from `x` at `(j, i)`.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.primitives import Trait, named
from sparselap.kernels.codegen.indices import Index, ravel, unravel

Position = tuple[Index, ...]
Parts = Sequence[str]  # A real tile, or the real and the imaginary part of a complex one.

# How an array of each type lies in memory.
STORED_AS = {"float32": "fp32", "complex64": "fp32", "int32": "i32", "bool": "i8"}
RESHAPES = named(Trait.HINT | Trait.RESHAPE)  # These keep every element, in its order.
REORDERINGS = RESHAPES | {"transpose"}  # These keep every element.
# A view only changes where its one operand is read, so a kernel computes it by index arithmetic.
VIEWS = REORDERINGS | {"broadcast_in_dim", "slice", "split"}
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
# The real and the imaginary part of each result, as sums of products. `-0i 1i` stands for minus
# the first operand's imaginary part times the second's.
_COMPLEX = {
    "add": ("+0r,+1r", "+0i,+1i"),
    "add_any": ("+0r,+1r", "+0i,+1i"),
    "sub": ("+0r,-1r", "+0i,-1i"),
    "mul": ("+0r 1r,-0i 1i", "+0r 1i,+0i 1r"),
    "neg": ("-0r", "-0i"),
    "conj": ("+0r", "-0i"),
    "complex": ("+0r", "+1r"),
    "convert_element_type": ("+0r", "+0i"),
    "real": ("+0r",),
    "imag": ("+0i",),
}


def is_addressable(value: Value) -> bool:
    """Return whether a kernel can load `value`, by its dtype and with 32-bit offsets."""
    known = all(isinstance(size, int) for size in value.shape)
    return str(value.dtype) in STORED_AS and known and 0 < scalar_count(value) < 2**31


def is_complex(value: Value) -> bool:
    return value.dtype == np.complex64


def scalar_count(value: Value) -> int:
    """Return how many real numbers `value` holds. A complex element counts as two."""
    return math.prod(value.shape) * (1 + is_complex(value))


def formula(node: Node) -> str | None:
    """Return Triton's expression for a real elementwise node, in its operands `{0}`, `{1}`, ...

    Return None for any other node.
    """
    values = (*node.inputs, *node.outputs)
    if not (node.inputs and all(map(is_addressable, values))) or any(map(is_complex, values)):
        return None
    boolean = node.inputs[0].dtype == bool
    if node.name == "select_n":
        return "tl.where({0}, {2}, {1})" if boolean and len(node.inputs) == 3 else None
    if node.outputs and node.outputs[0].dtype == np.float32:
        return _ARITHMETIC.get(node.name)
    return (_BOOLEAN if boolean else _LOGIC).get(node.name)


def can_inline(node: Node) -> bool:
    """Return whether a kernel can compute any one element of the node's result on its own."""
    if node.name in VIEWS or node.name in ("concatenate", "iota"):
        few = len(node.inputs) <= _MOST_PIECES
        permutes = node.name == "reshape" and node.params["dimensions"] is not None
        return few and not permutes and all(map(is_addressable, (*node.inputs, *node.outputs)))
    return formula(node) is not None or _is_complex_arithmetic(node)


def _is_complex_arithmetic(node: Node) -> bool:
    """Return whether `complex_formula` can express the node."""
    selects = node.name == "select_n" and len(node.inputs) == 3 and node.inputs[0].dtype == bool
    values = (*node.inputs[selects:], *node.outputs)
    floats = all(is_addressable(x) and x.dtype.kind in "fc" for x in values)
    return floats and (selects or node.name in _COMPLEX)


def complex_formula(name: str, *operands: Parts) -> list[str]:
    """Return expressions for the real and the imaginary part of the elementwise primitive `name`.

    A real operand has no imaginary part, so a product with it takes two multiplications and not
    four.

    >>> complex_formula("mul", ["a", "b"], ["c"])
    ['a * c', 'b * c']
    """
    if name == "select_n":
        (which,), *cases = operands
        pairs = zip_longest(*cases, fillvalue="0.0")
        return [f"tl.where({which}, {chosen}, {other})" for other, chosen in pairs]
    known = {f"{i}{x}": y for i, z in enumerate(operands) for x, y in zip("ri", z, strict=False)}
    parts = []
    for total in _COMPLEX[name]:
        products = ((x[0], x[1:].split()) for x in total.split(","))
        present = (x for x in products if known.keys() >= set(x[1]))
        parts.append(" ".join(f"{sign} {' * '.join(known[x] for x in xs)}" for sign, xs in present))
    return [part.removeprefix("+ ") for part in parts if part]


def broadcast(position: Sequence[Index], operand: Value) -> Position:
    """Return where an elementwise node reads `operand` for its result at `position`.

    The operand may be a scalar, or have axes of size 1.
    """
    pairs = zip(position, operand.shape, strict=False)
    return tuple(Index() if size == 1 else index for index, size in pairs)


def position_in_operand(value: Value, position: Position) -> Position:
    """For the result of a view, return where its element at `position` lies in the operand."""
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
