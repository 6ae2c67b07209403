"""Jacobians in common slots, as plain arrays, for a function that has no sparse rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.jacobian import Jacobian, pack, together
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.rearrange import place
from sparselap.sparsity.terms import Term

Axes = Sequence[int]
Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class Bundle:
    """`arrays[i][k]` is a tangent of operand `i`.

    Slot `k` may stand for another direction at each position along the independent axes, which
    is sound because the function never mixes those positions.
    """

    arrays: tuple[Array, ...]
    weighted: tuple[Array, ...] | None  # With the metric applied, unless that changes nothing.
    _directions: Directions
    _mask: Mask | None

    @property
    def windows(self) -> int:
        """How many windows it takes to see all directions."""
        return 1 if self._mask else self._directions.windows

    def extrapolated(self, part: Array) -> Array:
        """What stands for the sum over all directions, given `part`, that over the slots."""
        return part if self._mask else self._directions.extrapolated(part)

    def inner(self, form: Callable[[Arrays, Arrays], list[Array]]) -> list[Array]:
        """The sum over directions of any bilinear function of the tangents."""
        parts = jax.vmap(form)(self.arrays, self.weighted or self.arrays)
        return [self.extrapolated(slots.sum(0)) for slots in parts]

    def polarised(self) -> tuple[list[Array], list[Array], Array]:
        """u, v and s with Σ a[d, e] B(J[d], J[e]) = s Σ (B(u, u) - B(v, v)), for a symmetric B.

        This serves a function that sums over slots itself. s brings a J to the size of J, or the
        difference would cancel.
        """
        assert self.weighted and self._directions.metric
        size = lax.stop_gradient(jnp.abs(self._directions.metric.a).max())
        size = jnp.where(size > 0, size, 1)
        pairs = [
            (j, w / size.astype(w.dtype)) for j, w in zip(self.arrays, self.weighted, strict=True)
        ]
        return [(j + w) / 2 for j, w in pairs], [(j - w) / 2 for j, w in pairs], size

    def jacobian(self, tangents: Array, independent: Axes) -> Jacobian:
        """The Jacobian of an output, from its tangent in each slot."""
        like = Jacobian(self._directions, tangents.shape[1:], tangents.dtype)
        return like._with([Term(_placed(self._mask, independent, like), tangents)])


def bundle(jacobians: Sequence[Jacobian], independent: Sequence[Axes]) -> Bundle:
    """Align Jacobians. `independent[i]` lists the independent axes of the i-th."""
    directions = together(jacobians).directions
    terms = [
        (term, axes) for j, axes in zip(jacobians, independent, strict=True) for term in j._terms
    ]
    mask = None
    if not terms:  # One unused slot, since JAX cannot map every primitive over none.
        mask = Mask(np.full((1,) * (1 + len(independent[0])), directions.count), directions.count)
    elif all(term.mask for term, _ in terms):
        mask = cover([_along(term.mask, axes) for term, axes in terms if term.mask])
        mask = None if directions.too_wide(mask.width) else mask
    masks = [_placed(mask, axes, j) for j, axes in zip(jacobians, independent, strict=True)]
    arrays = tuple(
        pack(replace(j, directions=directions), m) for j, m in zip(jacobians, masks, strict=True)
    )
    weighted = None
    if directions.metric and terms:
        weighted = tuple(term.weighted(directions).data for term in map(Term, masks, arrays))
    return Bundle(arrays, weighted, directions, mask)


def _along(mask: Mask, axes: Axes) -> Mask:
    """The union over all other axes, which are dropped."""
    others = [axis for axis in range(mask.index.ndim - 1) if axis not in axes]
    index = cover([mask], others).index.transpose(0, *(axis + 1 for axis in (*axes, *others)))
    return Mask(index.reshape(index.shape[: len(axes) + 1]), mask.count)


def _placed(mask: Mask | None, axes: Axes, like: Jacobian) -> Mask | None:
    return mask and Mask(place(mask.index, axes, len(like.shape)), mask.count)
