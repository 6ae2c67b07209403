"""Moving elements about: the same move on a term's `data` in JAX and on its index in NumPy.

Each part of a term keeps size 1 along the axes on which the move leaves it constant.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.masks import Mask, shrink
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import Part, place
from sparselap.sparsity.terms import Term


def _rearrange(jacobian: Jacobian, shape: Sequence[int], move: Callable[[Part], Part]) -> Jacobian:
    def moved(term: Term) -> Term:
        mask = term.mask and Mask(shrink(move(term.mask.index)), term.mask.count)
        return Term.of(mask, move(term.data), None if term.scale is None else move(term.scale))

    return jacobian._with(map(moved, jacobian._terms), tuple(shape))


def stretch(part: Part, sizes: Mapping[int, int]) -> Part:
    """Broadcast the element axes in `sizes`."""
    shape = (len(part), *(sizes.get(axis, size) for axis, size in enumerate(part.shape[1:])))
    if shape == part.shape:
        return part
    return (np if isinstance(part, np.ndarray) else jnp).broadcast_to(part, shape)


@Operation
def broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    """Broadcast to `shape`, with old axis `i` at `axes[i]` (by default, as NumPy does).

    Only size-1 axes are added: an index `(1, 3)` of a vector is `(1, 1, 3)` for a 4 x 3 matrix.
    """
    if axes is None:
        axes = range(len(shape) - len(jacobian.shape), len(shape))
    if tuple(axes) == tuple(range(len(shape))):
        return jacobian if shape == jacobian.shape else jacobian._with(jacobian._terms, shape)
    return _rearrange(jacobian, shape, lambda part: place(part, axes, len(shape)))


def transpose(jacobian: Jacobian, permutation: Sequence[int]) -> Jacobian:
    """The new axis `i` is the old `permutation[i]`."""
    shape = tuple(jacobian.shape[axis] for axis in permutation)
    return broadcast(jacobian, shape, np.argsort(permutation).tolist())


@Operation
def reshape(jacobian: Jacobian, shape: Shape) -> Jacobian:
    """A part is expanded only along axes that merge with one on which it varies.

    From the shape (4, 3, 5) to (12, 5), an index `(1, 4, 1, 1)` becomes `(1, 12, 1)`.
    """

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


def surviving_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """Where `axis` lies after a reshape, or None if it is split or merged.

    >>> surviving_axis((6, 5), (1, 6, 5), axis=0), surviving_axis((6, 5), (2, 3, 5), axis=0)
    (1, None)
    """
    group = next((after for before, after in reshape_groups(old, new) if axis in before), ())
    long = [to for to in group if new[to] > 1]
    return long[0] if [new[to] for to in long] == [old[axis]] else None


@Operation
def cut(jacobian: Jacobian, ranges: Mapping[int, range]) -> Jacobian:
    """Slice the axes in `ranges`. Steps are positive.

    `{0: range(1, 3)}` takes the index `[[5, 6, 7]]` to `[[6, 7]]`, and leaves `[[5]]` alone.
    """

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


@Operation
def flip(jacobian: Jacobian, axes: Sequence[int]) -> Jacobian:
    """Reverse `axes`: the index `[[5, 6, 7]]` becomes `[[7, 6, 5]]`."""

    def move(part: Part) -> Part:
        return (np if isinstance(part, np.ndarray) else jnp).flip(part, [a + 1 for a in axes])

    return _rearrange(jacobian, jacobian.shape, move)


def inverse(rows: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` positions, where it stands among `rows`, or -1.

    >>> inverse(np.array([2, 0]), size=3).tolist()
    [1, -1, 0]
    """
    positions = np.full(size, -1)
    positions[rows] = np.arange(len(rows))
    return positions


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
