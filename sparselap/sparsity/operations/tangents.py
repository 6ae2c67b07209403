"""Jacobians that are aligned to common slots can serve as tangents for `jax.vmap` and `jax.jvp`.

That is how a function without a sparse rule is differentiated. If it acts on each row alone, and
row 0 depends on direction 5 while row 1 depends on direction 6, one slot serves both rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import place
from sparselap.sparsity.operations.blocks import times_metric
from sparselap.sparsity.operations.forms import as_terms, to_array
from sparselap.sparsity.operations.measures import is_dense
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.directions import Directions, Metric
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import Pattern, cover
from sparselap.sparsity.storage.terms import Term

Axes = Sequence[int]
Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class Tangents:
    """These are several Jacobians as plain arrays: `arrays[i][k]` is a tangent of operand `i`.

    Slot `k` may stand for another direction at each position along the independent axes, which
    is sound because the function never mixes those positions.
    """

    arrays: Arrays
    _patterns: tuple[Pattern | None, ...]  # Of each array.
    _directions: Directions
    _pattern: Pattern | None  # Along the independent axes alone.
    _times_blocks: Arrays | None = None  # `arrays` times the metric, if that is made of blocks.

    @property
    def windows(self) -> int:
        """Return how many chunks of directions make up all of them, if `arrays` holds one.

        It is 1 unless the tangents are dense and `chunk_size` splits the directions.
        """
        return 1 if self._pattern else self._directions.windows

    @property
    def metric(self) -> Metric | None:
        """This is the directions' metric, or None if there is no slot in use for it to act on."""
        return None if self._pattern and not self._pattern.used.any() else self._directions.metric

    def over_all_windows(self, part: Array) -> Array:
        """Turn a sum over these tangents, which may be one chunk, into one over all directions."""
        return part if self._pattern else self._directions.over_all_windows(part)

    def inner(self, form: Callable[[Arrays, Arrays], list[Array]]) -> list[Array]:
        """Sum a bilinear function of the tangents over all directions, with the metric."""
        parts = jax.vmap(form)(self.arrays, self._times_metric())
        return [self.over_all_windows(slots.sum(0)) for slots in parts]

    def polarised(self) -> tuple[Arrays, Arrays]:
        """Return u and v with Σ a[d, e] B(J[d], J[e]) = Σ B(u, u) - Σ B(v, v), for a symmetric B.

        This serves a function that sums over slots itself. They are (s J ± a J / s) / 2, where s
        gives both parts one size in each direction, or the difference would cancel.
        """
        assert self.metric
        size = lax.stop_gradient(jnp.abs(self.metric.a))
        size = jnp.sqrt(size.max(0) if size.ndim == 2 else size)
        least = size.min(initial=1, where=size > 0) * jnp.finfo(size.dtype).eps ** 0.5
        size = jnp.where(size > 0, size, least)
        left = self._weighted(self.arrays, Metric(size / 2))
        right = self._weighted(self._times_metric(), Metric(0.5 / size))
        return tuple(map(jnp.add, left, right)), tuple(map(jnp.subtract, left, right))

    def jacobian(self, tangents: Array, independent: Axes) -> Jacobian:
        """Return an output's Jacobian, given its tangent in each slot and its independent axes."""
        like = Jacobian(self._directions, tangents.shape[1:], tangents.dtype)
        return like._with([Term.of(_spread(self._pattern, independent, like), tangents)])

    def _times_metric(self) -> Arrays:
        """Return `arrays` times the directions' metric, in the same slots."""
        return self._times_blocks or self._weighted(self.arrays, self.metric)

    def _weighted(self, arrays: Arrays, metric: Metric | None) -> Arrays:
        """Multiply `arrays`, which lie in these slots, by a diagonal or full `metric`."""
        directions = replace(self._directions, metric=metric)
        return tuple(t.weighted(directions).data for t in map(Term.of, self._patterns, arrays))


def as_tangents(jacobians: Sequence[Jacobian], independent: Sequence[Axes]) -> Tangents:
    """Turn `jacobians` into plain arrays, stacks of tangents that `vmap` can map together.

    `independent[i]` lists the axes of the i-th along which the function never mixes positions.
    """
    jacobians, directions = list(map(as_terms, jacobians)), jacobians[0].directions
    n, metric = len(jacobians), directions.metric
    if metric and metric.columns is not None:  # Its products may need slots of their own.
        jacobians += [times_metric(jacobian, metric) for jacobian in jacobians]
    pairs = list(zip(jacobians, cycle(independent)))
    common = None
    if all(j.is_zero for j in jacobians):  # JAX cannot map every primitive over no slots.
        unused = np.full((1,) * (1 + len(independent[0])), directions.count)
        common = Pattern(unused, directions.count)
    elif not any(map(is_dense, jacobians)):
        common = cover([_along(pattern, axes) for j, axes in pairs for pattern in j._patterns])
        common = None if policy.too_wide(directions, common.width) else common
    patterns = tuple(_spread(common, axes, jacobian) for jacobian, axes in pairs)
    arrays = tuple(map(to_array, jacobians, patterns))
    return Tangents(arrays[:n], patterns[:n], directions, common, arrays[n:] or None)


def _along(pattern: Pattern, axes: Axes) -> Pattern:
    """Return a pattern that has only `axes`, by taking the union over all others."""
    others = [axis for axis in range(pattern.index.ndim - 1) if axis not in axes]
    index = cover([pattern], others).index.transpose(0, *(axis + 1 for axis in (*axes, *others)))
    return pattern.with_index(index.reshape(index.shape[: len(axes) + 1]))


def _spread(pattern: Pattern | None, axes: Axes, like: Jacobian) -> Pattern | None:
    """Give `pattern` the rank of `like`, with its own axes at `axes`."""
    return pattern and pattern.with_index(place(pattern.index, axes, len(like.shape)))
