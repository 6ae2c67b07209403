"""Jacobians in common slots, as plain arrays, for a function that has no sparse rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity import policy
from sparselap.sparsity.blocks import mixed
from sparselap.sparsity.directions import Directions, Metric
from sparselap.sparsity.forms import as_terms, pack, under
from sparselap.sparsity.jacobian import Jacobian, together
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.slots import place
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
    _masks: tuple[Mask | None, ...]  # Of each array.
    _directions: Directions
    _mask: Mask | None
    _mixed: Arrays | None = None  # `arrays` times a metric of blocks, which moves between slots.

    def halved(self) -> "Bundle":
        """From a bundle of Jacobians and then of their products with the metric."""
        n = len(self.arrays) // 2
        return replace(self, arrays=self.arrays[:n], _masks=self._masks[:n], _mixed=self.arrays[n:])

    @property
    def windows(self) -> int:
        """How many windows it takes to see all directions."""
        return 1 if self._mask else self._directions.windows

    @property
    def metric(self) -> Metric | None:
        """None if there is none, or no slot in use for it to act on."""
        return None if self._mask and not self._mask.used.any() else self._directions.metric

    def over_all_windows(self, part: Array) -> Array:
        """As `Directions.over_all_windows`, for a sum over these slots."""
        return part if self._mask else self._directions.over_all_windows(part)

    def inner(self, form: Callable[[Arrays, Arrays], list[Array]]) -> list[Array]:
        """The sum over directions of any bilinear function of the tangents."""
        parts = jax.vmap(form)(self.arrays, self._mixed or self._weighted(self.arrays, self.metric))
        return [self.over_all_windows(slots.sum(0)) for slots in parts]

    def polarised(self) -> tuple[Arrays, Arrays]:
        """u and v with Σ a[d, e] B(J[d], J[e]) = Σ B(u, u) - Σ B(v, v), for a symmetric B.

        This serves a function that sums over slots itself. They are (s J ± a J / s) / 2, where s
        gives both parts one size in each direction, or the difference would cancel.
        """
        assert self.metric
        size = lax.stop_gradient(jnp.abs(self.metric.a))
        size = jnp.sqrt(size.max(0) if size.ndim == 2 else size)
        least = size.min(initial=1, where=size > 0) * jnp.finfo(size.dtype).eps ** 0.5
        size = jnp.where(size > 0, size, least)
        left = self._weighted(self.arrays, Metric(size / 2))
        right = self._weighted(
            self._mixed or self._weighted(self.arrays, self.metric), Metric(0.5 / size)
        )
        return tuple(map(jnp.add, left, right)), tuple(map(jnp.subtract, left, right))

    def _weighted(self, arrays: Arrays, metric: Metric | None) -> Arrays:
        directions = replace(self._directions, metric=metric)
        return tuple(term.weighted(directions).data for term in map(Term.of, self._masks, arrays))

    def jacobian(self, tangents: Array, independent: Axes) -> Jacobian:
        """The Jacobian of an output, from its tangent in each slot."""
        like = Jacobian(self._directions, tangents.shape[1:], tangents.dtype)
        return like._with([Term.of(_placed(self._mask, independent, like), tangents)])


def bundle(jacobians: Sequence[Jacobian], independent: Sequence[Axes]) -> Bundle:
    """Align Jacobians. `independent[i]` lists the independent axes of the i-th."""
    jacobians, metric = list(map(as_terms, jacobians)), jacobians[0].directions.metric
    if not metric or metric.partners is None:
        return _aligned(jacobians, independent)
    weighted = (mixed(under(x, replace(x.directions, metric=None)), metric) for x in jacobians)
    return _aligned([*jacobians, *weighted], [*independent, *independent]).halved()


def _aligned(jacobians: Sequence[Jacobian], independent: Sequence[Axes]) -> Bundle:
    directions = together(jacobians).directions
    terms = [
        (term, axes) for j, axes in zip(jacobians, independent, strict=True) for term in j._terms
    ]
    mask = None
    if not terms:  # One unused slot, since JAX cannot map every primitive over none.
        mask = Mask(np.full((1,) * (1 + len(independent[0])), directions.count), directions.count)
    elif all(term.mask for term, _ in terms):
        mask = cover([_along(term.mask, axes) for term, axes in terms if term.mask])
        mask = None if policy.too_wide(directions, mask.width) else mask
    masks = [_placed(mask, axes, j) for j, axes in zip(jacobians, independent, strict=True)]
    arrays = tuple(
        pack(replace(j, directions=directions), m) for j, m in zip(jacobians, masks, strict=True)
    )
    return Bundle(arrays, tuple(masks), directions, mask)


def _along(mask: Mask, axes: Axes) -> Mask:
    """The union over all other axes, which are dropped."""
    others = [axis for axis in range(mask.index.ndim - 1) if axis not in axes]
    index = cover([mask], others).index.transpose(0, *(axis + 1 for axis in (*axes, *others)))
    return Mask(index.reshape(index.shape[: len(axes) + 1]), mask.count)


def _placed(mask: Mask | None, axes: Axes, like: Jacobian) -> Mask | None:
    return mask and Mask(place(mask.index, axes, len(like.shape)), mask.count)
