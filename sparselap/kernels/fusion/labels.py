"""Which axes of a value hold a row region's directions, rows and features, node by node."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.rows import WIDEST, Roles, Space, Sum


def weights_side(node: Node, slots: int) -> int | None:
    """If `node` is a dot of a dense Jacobian with a matrix, which operand the matrix is.

    A Jacobian is known by an axis of the size `slots`. Any other array of that shape is only a
    poor choice for a region, never a wrong one.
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
    """It is the first axis, except in a batch of dots."""
    batched = bool(node.params["dimension_numbers"][1][0])
    axes = (a for a in free_axes(node, side) if batched or a == 0)
    return next((a for a in axes if node.inputs[side].shape[a] == slots), None)


def of_dot(node: Node, side: int, slots: int) -> tuple[Space, Roles]:
    batch = "r" * len(node.params["dimension_numbers"][1][0])
    axis = _directions_axis(node, 1 - side, slots)
    parts = [
        "".join("rd"[a == axis] for a in free_axes(node, 1 - side)),
        "f" * len(free_axes(node, side)),
    ]
    shape = node.outputs[0].shape
    roles = _tidy(batch + "".join(parts if side else parts[::-1]), shape)
    return _space(shape, roles), roles


def of_node(node: Node, known: Mapping[Value, Roles], space: Space) -> Roles | None:
    """For a node that keeps each element in its row and direction. `known` has those of its
    inputs that the region holds."""
    if len(node.outputs) != 1 or not formulas.is_elemental(node):
        return None
    shape, first = node.outputs[0].shape, known.get(node.inputs[0], "")
    roles: Roles | None = None
    if formulas.formula(node):
        columns = [set(column) - {"-"} for column in zip(*known.values(), strict=True)]
        agree = all(len(column) < 2 for column in columns)
        roles = "".join(min(column, default="f") for column in columns) if agree else None
    elif node.name == "transpose":
        roles = _picked(first, node.params["permutation"])
    elif node.name == "broadcast_in_dim":
        kept = dict(zip(node.params["broadcast_dimensions"], first, strict=True))
        roles = "".join(kept.get(axis, "-").replace("-", "f") for axis in range(len(shape)))
    elif node.name in formulas.RESHAPES:
        roles = _reshaped(first, node.inputs[0].shape, shape)
    if roles is None:
        return None
    roles = _tidy(roles, shape)
    return roles if _space(shape, roles) in (space, space._replace(f=1)) else None


def as_sum(node: Node, known: Mapping[Value, Roles], space: Space) -> tuple[Sum, Roles] | None:
    """For a sum over the directions or over the features, and its result's roles. A sum over the
    directions has none, since no program holds all of it."""
    if not all(map(formulas.fits, (*node.inputs, *node.outputs))):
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
    roles = known[total.operand]
    held = known.get(total.factor) if total.factor else None
    if held and held != _picked(roles, total.factor_axes):
        return None
    summed, left = ({roles[a] for a in axes} for axes in (total.axes, total.kept))
    if "d" in summed:
        return None if "d" in left else (total, "")
    if "r" in summed or ("f" in summed and ("f" in left or space.f > WIDEST)):
        return None
    result = _picked(roles, total.kept)
    return (total, result) if result else None


def _vector_sides(node: Node, known: Mapping[Value, Roles]) -> tuple[int, int] | None:
    sides = ((i, 1 - i) for i in range(2) if node.inputs[i] in known and not free_axes(node, 1 - i))
    return next(sides, None)


def free_axes(node: Node, side: int) -> list[int]:
    summed, batch = node.params["dimension_numbers"]
    return [
        a for a in range(len(node.inputs[side].shape)) if a not in (*summed[side], *batch[side])
    ]


def _tidy(roles: Roles, shape: Sequence[int]) -> Roles:
    return "".join("-" if n == 1 else role for role, n in zip(roles, shape, strict=True))


def _space(shape: Sequence[int], roles: Roles) -> Space:
    pairs = list(zip(roles, shape, strict=True))
    return Space(*(math.prod(n for own, n in pairs if own == role) for role in "drf"))


def _picked(roles: Roles, axes: Sequence[int]) -> Roles | None:
    """The parts of one role must stay in order."""
    parts = ([axis for axis in axes if roles[axis] == role] for role in "drf")
    return "".join(roles[a] for a in axes) if all(x == sorted(x) for x in parts) else None


def _reshaped(roles: Roles, old: Sequence[int], new: Sequence[int]) -> Roles | None:
    long = [pair for pair in zip(roles, old, strict=True) if pair[0] != "-"]
    runs = ((role, math.prod(n for _, n in run)) for role, run in groupby(long, lambda x: x[0]))
    result, role, left = "", "-", 1
    for n in new:
        if n > 1 and left == 1:
            role, left = next(runs)
        if left % n:
            return None
        result, left = result + role, left // n
    return result
