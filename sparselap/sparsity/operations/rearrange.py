"""These operations move elements about: the same move on `data` in JAX and on the index in NumPy.

Each part of a term keeps size 1 along the axes on which the move leaves it constant. Slots that no
element uses any more are dropped, so a slice can make a term narrower.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Protocol, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap.sparsity.arrays.axes import (
    ArrayT,
    Shape,
    place,
    reshape_groups,
    shrink,
    stretch,
    surviving_axis,
)
from sparselap.sparsity.operations.forms import as_terms
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.terms import Term


class Move(Protocol):
    """A move rearranges the element axes of a term's index, data or scale."""

    def __call__(self, part: ArrayT, /) -> ArrayT:
        """Return `part` rearranged. Its first axis, that of the derivatives, stays as it is."""


def moved(term: Term, move: Move) -> Term:
    """Apply `move` to the index, the data and the scale of `term`."""
    pattern = term.pattern and term.pattern.with_index(shrink(move(term.pattern.index)))
    return term.mapped(pattern, move)


def _rearrange(jacobian: Jacobian, shape: Sequence[int], move: Move) -> Jacobian:
    """Return a Jacobian of `shape`, made of the terms of `jacobian` after `move`."""
    return jacobian._with((moved(term, move) for term in jacobian._terms), tuple(shape))


def broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    """Broadcast to `shape`, with old axis `i` at `axes[i]` (by default, as NumPy does).

    Only size-1 axes are added: an index `(1, 3)` of a vector is `(1, 1, 3)` for a 4 x 3 matrix.
    """
    if axes is None:
        axes = range(len(shape) - len(jacobian.shape), len(shape))
    if uneven := jacobian._uneven:
        to = int(axes[uneven.axis])
        if shape[to] != jacobian.shape[uneven.axis]:  # One row becomes many.
            return broadcast(as_terms(jacobian), shape, axes)
        data = broadcast(uneven.data, uneven.data_shape(shape, to), axes)
        return uneven.holding(data, to).beside(broadcast(jacobian._even, shape, axes))
    if tuple(axes) == tuple(range(len(shape))):
        return jacobian if shape == jacobian.shape else jacobian._with(jacobian._terms, shape)
    return _rearrange(jacobian, shape, lambda part: place(part, axes, len(shape)))


def transpose(jacobian: Jacobian, permutation: Sequence[int]) -> Jacobian:
    """Permute the axes, so that the new axis `i` is the old `permutation[i]`."""
    shape = tuple(jacobian.shape[axis] for axis in permutation)
    return broadcast(jacobian, shape, np.argsort(permutation).tolist())


def reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    """Reshape to `shape`. A part is expanded only along axes that merge with one where it varies.

    From the shape (4, 3, 5) to (12, 5), an index `(1, 4, 1, 1)` becomes `(1, 12, 1)`.
    """
    if shape == jacobian.shape:
        return jacobian
    if uneven := jacobian._uneven:
        if (to := surviving_axis(jacobian.shape, shape, uneven.axis)) is None:
            return uneven.reshape(jacobian._even, shape)
        data = reshape(uneven.data, uneven.data_shape(shape, to))
        return uneven.holding(data, to).beside(reshape(jacobian._even, shape))

    def move(part: ArrayT) -> ArrayT:
        """Reshape a term's index, data or scale, and keep axes of size 1 where possible."""
        sizes: dict[int, int] = {}
        result = [1] * len(shape)
        for old, new in reshape_groups(jacobian.shape, shape):
            if any(part.shape[axis + 1] > 1 for axis in old):
                sizes |= {axis: jacobian.shape[axis] for axis in old}
                result[new.start : new.stop] = shape[new.start : new.stop]
        return cast(ArrayT, stretch(part, sizes).reshape(len(part), *result))

    return _rearrange(jacobian, shape, move)


def cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    """Slice the axes in `ranges`, whose steps are positive.

    `{0: range(1, 3)}` takes the index `[[5, 6, 7]]` to `[[6, 7]]`, and leaves `[[5]]` alone.
    """
    if uneven := jacobian._uneven:
        if (axis := uneven.axis) in ranges:
            uneven = uneven.only(np.array(ranges[axis], int), jacobian.shape[axis])
        data = cut(uneven.data, {a: span for a, span in ranges.items() if a != axis})
        return uneven.holding(data).beside(cut(jacobian._even, ranges))

    def move(part: ArrayT) -> ArrayT:
        """Slice a term's index, data or scale, except along the axes where it broadcasts."""
        spans = [range(len(part))]
        for axis, size in enumerate(part.shape[1:]):
            spans.append(ranges.get(axis, range(size)) if size > 1 else range(1))
        if tuple(map(len, spans)) == part.shape:
            return part
        bounds = [(span.start, span[-1] + 1, span.step) for span in spans]
        if isinstance(part, np.ndarray):
            return cast(ArrayT, part[tuple(slice(*bound) for bound in bounds)])
        return cast(ArrayT, lax.slice(part, *zip(*bounds, strict=True)))

    shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(jacobian.shape)]
    return _rearrange(jacobian, shape, move)


def flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    """Reverse `axes`: the index `[[5, 6, 7]]` becomes `[[7, 6, 5]]`."""
    if uneven := jacobian._uneven:
        if (axis := uneven.axis) in axes:
            uneven = uneven.only(np.arange(jacobian.shape[axis])[::-1], jacobian.shape[axis])
        data = flip(uneven.data, [a for a in axes if a != axis])
        return uneven.holding(data).beside(flip(jacobian._even, axes))

    def move(part: ArrayT) -> ArrayT:
        xp: ModuleType = np if isinstance(part, np.ndarray) else jnp
        return xp.flip(part, [axis + 1 for axis in axes])

    return _rearrange(jacobian, jacobian.shape, move)
