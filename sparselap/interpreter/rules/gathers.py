"""These are the rules for gathers, and for sorts, which are gathers by their own order.

Static indices move the sparsity pattern at trace time. Traced ones cannot, so `sparsity.take` keeps
a table of directions for them. To let `keys[i]` and `values[i]` share one table, this file gives
indices *names* that are equal if the indices were computed alike.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import compat, sparsity
from sparselap.interpreter.expressions import Expr
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet, Result, lossy
from sparselap.interpreter.rules.addressing import Addressing
from sparselap.interpreter.rules.linear import on_array
from sparselap.interpreter.static import static_value
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Jacobian

# `array[indices]` prepares its indices anew each time, by at most `_DEEPEST` steps such as these.
_PREPARATIONS = frozenset(
    "add broadcast_in_dim convert_element_type lt pvary reshape select_n slice squeeze".split()
)
_DEEPEST = 8
# where(i < 0, i + n, i), by which JAX counts a negative index from the end.
_I, _ZERO, _N = Expr(), Expr(), Expr()
_WRAPPED = Expr("select_n", Expr("lt", _I, _ZERO), _I, Expr("add", _I, _N))


def gathered_ranges(node: Node) -> list[dict[int, range]] | None:
    """If a gather is really a slice, return the range that it reads along each axis.

    Older JAX traces `x[::2]` as such a gather. The result is as that of `layout.output_ranges`.
    """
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
    """Gather the derivatives as the values are. An element that is filled in has none."""
    addressing = Addressing(operand.jacobian.shape, site.shape, *site.params["dimension_numbers"])
    names = None
    if (known := site.static(1)) is None:
        names = coordinate_names(site.node.inputs[1], addressing)
    coordinates, inside = addressing.locate(indices.value if known is None else known)
    where = inside if site.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None

    def take(jacobian: Jacobian) -> Jacobian:
        return sparsity.take(jacobian, site.shape, coordinates, addressing.uncut, where, names)

    return replace(_moved(take, operand, site.value), loss="index" if known is None else None)


def _moved(move: Callable[[Jacobian], Jacobian], operand: Jet, value: Array) -> Jet:
    """Return the jet of `value`, whose derivatives are the operand's after `move`."""
    laplacian = None if operand.laplacian is None else on_array(move, operand.laplacian)
    return Jet(value, move(operand.jacobian), laplacian, operand.tracked)


def coordinate_names(
    indices: Value, addressing: Addressing, wrap: bool = False
) -> dict[int, Hashable]:
    """Return a name for the coordinates that `indices` give along each axis of the operand.

    Coordinates with equal names are equal at run time. With `wrap`, the names are those that
    `array[indices]` would give, which counts negative indices from the end.
    """
    source, added = _unwrapped(indices) if indices.shape[-1] == 1 else (indices, None)
    expression = _expression(source)
    return {
        axis: (expression, size if wrap and added is None else added, addressing.axis_key(axis))
        for axis, size in enumerate(addressing.operand)
    }


def _unshaped(value: Value, narrowed: bool = False) -> Value:
    """Return the same integers in the same order, from before they got their shape and type.

    With `narrowed`, look through a conversion to 32 bits too. JAX narrows an index after it has
    wrapped it, for a gather and a scatter alike.
    """
    if not (node := value.made_by("broadcast_in_dim", "convert_element_type", "pvary", "reshape")):
        return value
    before, axes = node.inputs[0], list(node.params.get("broadcast_dimensions", ()))
    signed = before.dtype.kind == value.dtype.kind == "i"
    exact = signed and value.dtype.itemsize >= (4 if narrowed else before.dtype.itemsize)
    ordered = axes == sorted(axes) and node.params.get("dimensions") is None
    same_size = math.prod(before.shape) == math.prod(value.shape)
    return _unshaped(before, narrowed) if exact and ordered and same_size else value


def _unwrapped(value: Value) -> tuple[Value, int | None]:
    """Return `i` and `n` if `value` is where(i < 0, i + n, i), and else `value` and None."""
    for found in _WRAPPED.matches(_unshaped(value, narrowed=True)):
        zero, added = static_value(found[_ZERO]), static_value(found[_N])
        if zero is not None and added is not None and not (zero.any() or added.shape):
            return _unshaped(found[_I]), int(added)
    return _unshaped(value), None


def _expression(value: Value, depth: int = 0) -> Hashable:
    """Return a key that is equal for indices that are computed alike, as in `k[i]` and `v[i]`."""
    while value.outer:
        value = value.outer
    if not value.shape and (known := static_value(value)) is not None:
        return value.dtype, known.item()
    if depth < _DEEPEST and (node := value.made_by(*_PREPARATIONS)):
        return node.name, str(node.params), *(_expression(v, depth + 1) for v in node.inputs)
    return value


def _permuted(site: Site, operands: tuple[Jet, ...], order: Array, axis: int) -> Sequence[Result]:
    """Return the jets of the outputs that are `operands` taken in `order` along `axis`."""
    coordinates = dict(enumerate(np.indices(order.shape, sparse=True))) | {axis: order}
    names: dict[int, Hashable] = {other: (site.node, other) for other in coordinates}

    def take(jacobian: Jacobian) -> Jacobian:
        return sparsity.take(jacobian, site.shape, coordinates, {}, None, names)

    pairs = zip(operands, site.values, strict=False)
    return lossy("order", [_moved(take, jet, value) for jet, value in pairs])


def _sort(site: Site, *operands: Jet) -> Sequence[Result]:
    """Put the derivatives of each operand in the order in which the keys are sorted."""
    axis, stable, keys = (site.params[key] for key in ("dimension", "is_stable", "num_keys"))
    positions = lax.broadcasted_iota(np.int32, site.shape, axis)
    order = lax.sort((*map(jnp.asarray, site.arguments[:keys]), positions), axis, stable, keys)[-1]
    return _permuted(site, operands, order, axis)


def _top_k(site: Site, operand: Jet) -> Sequence[Result]:
    """Take the derivatives of the k largest elements. The second output is their positions."""
    order, axis = site.values[1], compat.top_k_axis(site.params, len(site.shape))
    return [*_permuted(site, (operand,), order, axis), order]


RULES: dict[str, Rule] = {"gather": _gather, "sort": _sort, "top_k": _top_k}
