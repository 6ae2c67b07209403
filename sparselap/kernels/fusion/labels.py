"""This file labels each axis in a row region as directions (d), rows (r) or features (f).

The labels start at a dot and follow the nodes behind it. With 12 directions, 4 rows and 6 features:

    a = dot_general(J, w)    (12, 4, 6)       "drf"
    b = reshape(a)           (12, 4, 2, 3)    "drff"
    c = transpose(b)         (2, 12, 4, 3)    "fdrf"
    s = reduce_sum(a, 2)     (12, 4)          "dr"

A node that has no labels, such as a reshape to `(12, 24)`, cannot join the region.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.rows import WIDEST, Labels, Sizes, Sum


def weights_side(node: Node, slots: int) -> int | None:
    """If `node` is a dot of a dense Jacobian with weights, return which operand the weights are.

    A Jacobian is known by an axis of the size `slots`. Any other array of that shape is only a poor
    choice for a region, never a wrong one.
    """
    if node.name != "dot_general":
        return None
    sizes = [n for x in node.inputs for n in x.shape]
    if not all(isinstance(n, int) for n in sizes) or slots < 2:
        return None
    for data in sorted(range(2), key=lambda i: -math.prod(node.inputs[i].shape)):
        if _directions_axis(node, data, slots) is not None:
            columns = math.prod(node.inputs[1 - data].shape[a] for a in free_axes(node, 1 - data))
            return 1 - data if columns > 1 else None
    return None


def _directions_axis(node: Node, side: int, slots: int) -> int | None:
    """Return the axis of a dot's operand `side` that has `slots` directions, if it has one.

    It has to be the first axis, except in a batch of dots.
    """
    batched = bool(node.params["dimension_numbers"][1][0])
    axes = (a for a in free_axes(node, side) if batched or a == 0)
    return next((a for a in axes if node.inputs[side].shape[a] == slots), None)


def of_dot(node: Node, side: int, slots: int) -> tuple[Sizes, Labels]:
    """Return the sizes and labels of the result of a dot whose operand `side` is the weights."""
    batch = "r" * len(node.params["dimension_numbers"][1][0])
    axis = _directions_axis(node, 1 - side, slots)
    parts = [
        "".join("rd"[a == axis] for a in free_axes(node, 1 - side)),
        "f" * len(free_axes(node, side)),
    ]
    shape = node.outputs[0].shape
    labels = _tidy(batch + "".join(parts if side else parts[::-1]), shape)
    return _sizes(shape, labels), labels


def of_node(node: Node, known: Mapping[Value, Labels], sizes: Sizes) -> Labels | None:
    """Return the labels of a node's result, or None if an element leaves its row or direction.

    `known` has the labels of those operands that are in the region.
    """
    if len(node.outputs) != 1 or not formulas.can_inline(node):
        return None
    shape, first = node.outputs[0].shape, known.get(node.inputs[0], "")
    labels: Labels | None = None
    if formulas.formula(node):
        columns = [set(column) - {"-"} for column in zip(*known.values(), strict=True)]
        agree = all(len(column) < 2 for column in columns)
        labels = "".join(min(column, default="f") for column in columns) if agree else None
    elif node.name == "transpose":
        labels = _picked(first, node.params["permutation"])
    elif node.name == "broadcast_in_dim":
        kept = dict(zip(node.params["broadcast_dimensions"], first, strict=True))
        labels = "".join(kept.get(axis, "-").replace("-", "f") for axis in range(len(shape)))
    elif node.name in formulas.RESHAPES:
        labels = _reshaped(first, node.inputs[0].shape, shape)
    if labels is None:
        return None
    labels = _tidy(labels, shape)
    return labels if _sizes(shape, labels) in (sizes, sizes._replace(f=1)) else None


def as_sum(node: Node, known: Mapping[Value, Labels], sizes: Sizes) -> tuple[Sum, Labels] | None:
    """If a node sums over the directions or over the features, return that sum and its labels.

    A dot with a vector counts as a sum. One over the directions has empty labels, so nothing can
    follow it in the region: no single Triton program holds all of it.
    """
    if not all(map(formulas.is_addressable, (*node.inputs, *node.outputs))):
        return None
    if node.name == "reduce_sum":
        axes = tuple(map(int, node.params["axes"]))
        kept = tuple(a for a in range(len(node.inputs[0].shape)) if a not in axes)
        total = Sum(node.inputs[0], axes, kept)
    elif node.name == "dot_general" and (sides := _vector_sides(node, known)):
        summed, batch = node.params["dimension_numbers"]
        (own, other), pairs = sides, [(*batch[i], *summed[i]) for i in sides]
        factor_axes = tuple(int(a) for _, a in sorted(zip(pairs[1], pairs[0], strict=True)))
        kept = (*map(int, batch[own]), *free_axes(node, own))
        axes = tuple(map(int, summed[own]))
        total = Sum(node.inputs[own], axes, kept, node.inputs[other], factor_axes)
    else:
        return None
    if any(x.dtype != "float32" for x in (*node.inputs, *node.outputs)):
        return None
    labels = known[total.operand]
    held = known.get(total.factor) if total.factor else None
    if held and held != _picked(labels, total.factor_axes):
        return None
    summed, left = ({labels[a] for a in axes} for axes in (total.axes, total.kept))
    if "d" in summed:
        return None if "d" in left else (total, "")
    if "r" in summed or ("f" in summed and ("f" in left or sizes.f > WIDEST)):
        return None
    result = _picked(labels, total.kept)
    return (total, result) if result else None


def _vector_sides(node: Node, known: Mapping[Value, Labels]) -> tuple[int, int] | None:
    """If a dot multiplies a `known` value by vectors, return the side (0 or 1) of each."""
    sides = ((i, 1 - i) for i in range(2) if node.inputs[i] in known and not free_axes(node, 1 - i))
    return next(sides, None)


def free_axes(node: Node, side: int) -> list[int]:
    """Return the axes of a dot's operand `side` that are neither summed nor batch axes."""
    summed, batch = node.params["dimension_numbers"]
    return [
        a for a in range(len(node.inputs[side].shape)) if a not in (*summed[side], *batch[side])
    ]


def _tidy(labels: Labels, shape: Sequence[int]) -> Labels:
    """Return `labels` with `-` for each axis of size 1."""
    return "".join("-" if n == 1 else label for label, n in zip(labels, shape, strict=True))


def _sizes(shape: Sequence[int], labels: Labels) -> Sizes:
    """Return the numbers of directions, rows and features for this shape and these labels."""
    pairs = list(zip(labels, shape, strict=True))
    return Sizes(*(math.prod(n for own, n in pairs if own == label) for label in "drf"))


def _picked(labels: Labels, axes: Sequence[int]) -> Labels | None:
    """Return the labels of these `axes`, or None if that reorders the axes that have one label."""
    parts = ([axis for axis in axes if labels[axis] == label] for label in "drf")
    return "".join(labels[a] for a in axes) if all(x == sorted(x) for x in parts) else None


def _reshaped(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels | None:
    """Return the labels after a reshape from `old` to `new`, or None if it mixes two labels."""
    long = [pair for pair in zip(labels, old, strict=True) if pair[0] != "-"]
    runs = ((label, math.prod(n for _, n in run)) for label, run in groupby(long, lambda x: x[0]))
    result, label, left = "", "-", 1
    for n in new:
        if n > 1 and left == 1:
            label, left = next(runs)
        if left % n:
            return None
        result, left = result + label, left // n
    return result
