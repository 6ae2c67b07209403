"""These are the rules for primitives that only move elements, such as reshapes and slices.

Each makes the same move on the Jacobian, which keeps its sparsity.
"""

from itertools import accumulate, pairwise

import numpy as np

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.rules.linear import identity, linear
from sparselap.interpreter.static import static_value
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Jacobian


def _reshape(site: Site, jacobian: Jacobian) -> Jacobian:
    """Reshape the Jacobian, after the transpose that `lax.reshape` may include."""
    if site.params["dimensions"] is not None:
        jacobian = sparsity.transpose(jacobian, site.params["dimensions"])
    return sparsity.reshape(jacobian, site.shape)


def output_ranges(node: Node) -> list[dict[int, range]] | None:
    """Return where each output of a slice or a split lies in the operand, as a range for each axis.

    For `x[1:5:2]` that is `[{0: range(1, 5, 2)}]`. Return None for any other node, and for a
    slice whose bounds are not static.
    """
    p = node.params
    if node.name == "slice":
        steps = p["strides"] or (1,) * len(p["start_indices"])
        return [dict(enumerate(map(range, p["start_indices"], p["limit_indices"], steps)))]
    if node.name in ("split", "unstack"):
        sizes = p["sizes"] if node.name == "split" else [1] * len(node.outputs)
        return [{p["axis"]: range(*e)} for e in pairwise(accumulate(map(int, sizes), initial=0))]
    if node.name == "dynamic_slice":
        starts = block_starts(node, 1, node.outputs[0].shape)
        if starts is not None:
            sizes = zip(starts, node.outputs[0].shape, strict=True)
            return [{axis: range(start, start + n) for axis, (start, n) in enumerate(sizes)}]
    return None


def block_starts(node: Node, first: int, block: tuple[int, ...]) -> list[int] | None:
    """Return where a dynamic slice or update of the shape `block` starts, clamped as in JAX.

    The node's operands from `first` on give the start. Return None unless they are static.
    """
    starts = []
    for axis, (size, length) in enumerate(zip(node.inputs[0].shape, block, strict=True)):
        start = 0 if size == length else static_value(node.inputs[first + axis])
        if start is None:
            return None
        starts.append(min(max(int(start), 0), size - length))
    return starts


@linear
def cut(site: Site, jacobian: Jacobian, *_: Jacobian) -> list[Jacobian]:
    """Return the Jacobian of each output of a slice with static bounds, or of a split."""
    pairs = zip(output_ranges(site.node) or (), site.node.outputs, strict=True)
    return [sparsity.reshape(sparsity.cut(jacobian, ranges), out.shape) for ranges, out in pairs]


def _stack(site: Site, *jacobians: Jacobian) -> Jacobian:
    """Join the Jacobians along a new axis."""
    axis = site.params["axis"]
    shape = sparsity.resized(site.shape, axis, 1)
    return sparsity.concatenate([sparsity.reshape(j, shape) for j in jacobians], axis)


def _tile(site: Site, jacobian: Jacobian) -> Jacobian:
    """Repeat the Jacobian along each axis, by a broadcast and a reshape."""
    shape = tuple(n for pair in zip(site.params["reps"], jacobian.shape, strict=True) for n in pair)
    return sparsity.reshape(
        sparsity.broadcast(jacobian, shape, range(1, len(shape), 2)), site.shape
    )


def padded(jacobian: Jacobian, widths: list[tuple[int, int, int]]) -> tuple[Jacobian, np.ndarray]:
    """Pad a Jacobian with zeros, by `(low, high, interior)` on each axis as in `lax.pad`.

    Return also a boolean array that is true where the result holds the operand's elements.
    """
    rank = len(widths)
    inside = np.ones((1,) * rank, bool)
    for axis, (low, high, interior) in enumerate(widths):
        if not (low or high or interior):
            continue
        size = jacobian.shape[axis]
        length = low + high + size + max(size - 1, 0) * interior
        shape, along = (sparsity.resized(s, axis, length) for s in (jacobian.shape, (1,) * rank))
        source, gap = np.divmod(np.arange(length).reshape(along) - low, interior + 1)
        present = (gap == 0) & (source >= 0) & (source < size)
        inside = inside & present
        if not size or (present.any() and not interior):
            ends = (max(low, 0), max(high, 0)) if size else (length, 0)
            if size and min(low, high) < 0:
                jacobian = sparsity.cut(jacobian, {axis: range(max(-low, 0), size + min(high, 0))})
            shapes = (sparsity.resized(shape, axis, n) for n in ends)
            before, after = (Jacobian(jacobian.directions, s, jacobian.dtype) for s in shapes)
            jacobian = sparsity.concatenate([before, jacobian, after], axis)
        else:
            at, kept = {axis: source.clip(0, size - 1)}, sparsity.other_axes(axis, rank)
            jacobian = sparsity.take(jacobian, shape, at, kept, present)
    return jacobian, inside


def _pad(site: Site, jacobian: Jacobian, padding: Jacobian) -> Jacobian:
    """Pad the Jacobian with that of the padding value, which is usually zero."""
    jacobian, inside = padded(jacobian, site.params["padding_config"])
    return sparsity.add(jacobian, sparsity.select(sparsity.broadcast(padding, site.shape), ~inside))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*named(Trait.IDENTITY), "reduce_precision"), identity),
    "broadcast_in_dim": linear(
        lambda s, j: sparsity.broadcast(j, s.shape, s.params["broadcast_dimensions"])
    ),
    "concatenate": linear(lambda s, *js: sparsity.concatenate(js, s.params["dimension"])),
    "pad": linear(_pad),
    "pvary": linear(lambda _, j: j),
    "reshape": linear(_reshape),
    "rev": linear(lambda s, j: sparsity.flip(j, s.params["dimensions"])),
    "slice": cut,
    "split": cut,
    "squeeze": linear(lambda s, j: sparsity.reshape(j, s.shape)),
    "stack": linear(_stack),
    "tile": linear(_tile),
    "transpose": linear(lambda s, j: sparsity.transpose(j, s.params["permutation"])),
    "unstack": cut,
}
