"""Moving elements about: the same move on a term's `data` in JAX and on its index in NumPy.

Each part of a term keeps size 1 along the axes on which the move leaves it constant.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import Mask, shrink
from sparselap.sparsity.terms import Term

Part = Any  # A NumPy index or a JAX array, with a slot axis first.


def _rearrange(jacobian: Jacobian, shape: Sequence[int], move: Callable[[Part], Part]) -> Jacobian:
    def moved(term: Term) -> Term:
        mask = term.mask and Mask(shrink(move(term.mask.index)), term.mask.count)
        return Term(mask, move(term.data), None if term.scale is None else move(term.scale))

    return jacobian._with(map(moved, jacobian._terms), tuple(shape))


def stretch(part: Part, sizes: Mapping[int, int]) -> Part:
    """Broadcast the element axes in `sizes`."""
    shape = (len(part), *(sizes.get(axis, size) for axis, size in enumerate(part.shape[1:])))
    if shape == part.shape:
        return part
    return (np if isinstance(part, np.ndarray) else jnp).broadcast_to(part, shape)


def place(part: Part, axes: Sequence[int], rank: int) -> Part:
    """Send element axis `i` to `axes[i]`, among `rank` axes; the new ones have size 1."""
    sizes = dict(zip(axes, part.shape[1:], strict=True))
    long = [axis for axis in axes if sizes[axis] > 1]
    if long != sorted(long):
        part = part.transpose(0, *(1 + int(axis) for axis in np.argsort(axes)))
    return part.reshape(len(part), *(sizes.get(axis, 1) for axis in range(rank)))


def broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    """Broadcast to `shape`, with old axis `i` at `axes[i]` (by default, as NumPy does)."""
    if axes is None:
        axes = range(len(shape) - len(jacobian.shape), len(shape))
    if tuple(axes) == tuple(range(len(shape))):
        return jacobian if shape == jacobian.shape else jacobian._with(jacobian._terms, shape)
    return _rearrange(jacobian, shape, lambda part: place(part, axes, len(shape)))


def reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    def move(part: Part) -> Part:
        sizes: dict[int, int] = {}
        result = [1] * len(shape)
        for old, new in reshape_groups(jacobian.shape, shape):
            if any(part.shape[axis + 1] > 1 for axis in old):
                sizes |= {axis: jacobian.shape[axis] for axis in old}
                result[new.start : new.stop] = shape[new.start : new.stop]
        return stretch(part, sizes).reshape(len(part), *result)

    return jacobian if shape == jacobian.shape else _rearrange(jacobian, shape, move)


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes with equal sizes: (6, 5) to (2, 3, 5) pairs 6 with (2, 3)."""
    i = j = 0
    while i < len(old) and j < len(new):
        stop_i, stop_j = i + 1, j + 1
        while (a := math.prod(old[i:stop_i])) != (b := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (a < b), stop_j + (b < a)
        yield range(i, stop_i), range(j, stop_j)
        i, j = stop_i, stop_j


def cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    """Slice the axes in `ranges`. Steps are positive."""

    def move(part: Part) -> Part:
        spans = [range(len(part))]
        for axis, size in enumerate(part.shape[1:]):
            spans.append(ranges.get(axis, range(size)) if size > 1 else range(1))
        if tuple(map(len, spans)) == part.shape:
            return part
        bounds = [(span.start, span[-1] + 1, span.step) for span in spans]
        if isinstance(part, np.ndarray):
            return part[tuple(slice(*bound) for bound in bounds)]
        return lax.slice(part, *zip(*bounds, strict=True))

    shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(jacobian.shape)]
    return _rearrange(jacobian, shape, move)


def flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    def move(part: Part) -> Part:
        return (np if isinstance(part, np.ndarray) else jnp).flip(part, [a + 1 for a in axes])

    return _rearrange(jacobian, jacobian.shape, move)
