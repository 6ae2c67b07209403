"""Gathers, and the sorts that are gathers by their own order."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet, Result, lossy
from sparselap.interpreter.rules.addressing import Addressing
from sparselap.interpreter.static import static_value
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Directions, Jacobian

# What `array[indices]` does to its indices anew each time, in at most this many steps.
_PREPARATIONS = frozenset(
    "add broadcast_in_dim convert_element_type lt pvary reshape select_n slice squeeze".split()
)
_DEEPEST = 8


def gathered_ranges(node: Node) -> list[dict[int, range]] | None:
    """What `output_ranges` gives for a slice, if a gather is one. Older JAX traces `x[::2]` so."""
    if node.name != "gather" or (known := static_value(node.inputs[1])) is None:
        return None
    operand, shape = node.inputs[0].shape, node.outputs[0].shape
    addressing = Addressing(operand, shape, *node.params["dimension_numbers"])
    coordinates, inside = addressing.locate(known)
    if 0 in shape or not inside.all():
        return None
    ranges, along = {}, {axis: [to] for axis, to in addressing.uncut.items() if shape[to] > 1}
    for axis, at in coordinates.items():
        along[axis] = [to for to in range(at.ndim) if np.ptp(at, to).any()]
        read = at[tuple(slice(None if to in along[axis] else 1) for to in range(at.ndim))]
        first, *rest = positions = np.ravel(read).tolist()
        ranges[axis] = range(first, positions[-1] + 1, max(rest[0] - first, 1) if rest else 1)
        if list(ranges[axis]) != positions:
            return None
    order = [to for axis in sorted(along) for to in along[axis]]
    return [ranges] if order == [to for to, size in enumerate(shape) if size > 1] else None


def _gather(site: Site, operand: Jet, indices: Jet) -> Jet:
    addressing = Addressing(operand.jacobian.shape, site.shape, *site.params["dimension_numbers"])
    names = None
    if (known := site.static(1)) is None:
        names = coordinate_names(site.node.inputs[1], addressing)
    coordinates, inside = addressing.locate(indices.value if known is None else known)
    where = inside if site.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
    taken = _taken(site.value, operand, coordinates, addressing.uncut, where, names)
    return replace(taken, loss="index" if known is None else None)


def _taken(value: Array, operand: Jet, *args: Any) -> Jet:
    def move(jacobian: Jacobian) -> Jacobian:
        return sparsity.take(jacobian, value.shape, *args)

    laplacian = operand.laplacian
    if laplacian is not None:  # It moves as a Jacobian with one direction does.
        laplacian = sparsity.densify(move(sparsity.from_dense(Directions(1), laplacian[None])))[0]
    return Jet(value, move(operand.jacobian), laplacian, operand.tracked)


def coordinate_names(
    indices: Value, addressing: Addressing, wrap: bool = False
) -> dict[int, Hashable]:
    """For each axis of the operand. Coordinates with equal names are equal at run time. With
    `wrap`, they are the names that `array[indices]` would give."""
    source, added = _unwrapped(indices) if indices.shape[-1] == 1 else (indices, None)
    expression = _expression(source)
    return {
        axis: (expression, size if wrap and added is None else added, addressing.role(axis))
        for axis, size in enumerate(addressing.operand)
    }


def _unshaped(value: Value, narrowed: bool = False) -> Value:
    """The same integers in the same order, before they got their shape and type. JAX narrows an
    index after it has wrapped it, for a gather and a scatter alike."""
    if not (node := value.made_by("broadcast_in_dim", "convert_element_type", "pvary", "reshape")):
        return value
    before, axes = node.inputs[0], list(node.params.get("broadcast_dimensions", ()))
    signed = before.dtype.kind == value.dtype.kind == "i"
    exact = signed and value.dtype.itemsize >= (4 if narrowed else before.dtype.itemsize)
    ordered = axes == sorted(axes) and node.params.get("dimensions") is None
    same_size = math.prod(before.shape) == math.prod(value.shape)
    return _unshaped(before, narrowed) if exact and ordered and same_size else value


def _unwrapped(value: Value) -> tuple[Value, int | None]:
    """`i` and `n`, if `value` is where(i < 0, i + n, i)."""
    if (node := _unshaped(value, narrowed=True).made_by("select_n")) and len(node.inputs) == 3:
        test, plain, total = (
            node.inputs[0].made_by("lt"),
            node.inputs[1],
            node.inputs[2].made_by("add"),
        )
        if test and total and test.inputs[0] is plain is total.inputs[0]:
            zero, added = (static_value(x.inputs[1]) for x in (test, total))
            if zero is not None and added is not None and not (zero.any() or added.shape):
                return _unshaped(plain), int(added)
    return _unshaped(value), None


def _expression(value: Value, depth: int = 0) -> Hashable:
    """Equal for indices that are computed alike, as those of `keys[i]` and `values[i]` are."""
    while value.outer:
        value = value.outer
    if not value.shape and (known := static_value(value)) is not None:
        return value.dtype, known.item()
    if depth < _DEEPEST and (node := value.made_by(*_PREPARATIONS)):
        return node.name, str(node.params), *(_expression(v, depth + 1) for v in node.inputs)
    return value


def _permuted(site: Site, operands: tuple[Jet, ...], order: Array, axis: int) -> Sequence[Result]:
    coordinates = dict(enumerate(np.indices(order.shape, sparse=True))) | {axis: order}
    names = {other: (site.node, other) for other in coordinates}
    pairs = zip(site.values, operands, strict=False)
    return lossy("order", [_taken(y, jet, coordinates, {}, None, names) for y, jet in pairs])


def _sort(site: Site, *operands: Jet) -> Sequence[Result]:
    axis, stable, keys = (site.params[key] for key in ("dimension", "is_stable", "num_keys"))
    positions = lax.broadcasted_iota(np.int32, site.shape, axis)
    order = lax.sort((*map(jnp.asarray, site.arguments[:keys]), positions), axis, stable, keys)[-1]
    return _permuted(site, operands, order, axis)


def _top_k(site: Site, operand: Jet) -> Sequence[Result]:
    order, axis = site.values[1], compat.top_k_axis(site.params, len(site.shape))
    return [*_permuted(site, (operand,), order, axis), order]


RULES: dict[str, Rule] = {"gather": _gather, "sort": _sort, "top_k": _top_k}
