"""The seed is the Jacobian J and the Laplacian L that the inputs start with.

A forward pass gives each output Σ_d f″[J[d], J[d]] + f′ L, summed over the directions d. So the
seed decides which operator it computes:

    J = I,  L = 0    the Laplacian
    J = diag(w)      Σ wᵢ² ∂ᵢ²
    J = σᵀ           Σ (σ σᵀ)ᵢⱼ ∂ᵢ∂ⱼ, or a random estimate for random σ
    L = b            adds Σ bᵢ ∂ᵢ

Any other coefficient `a` is a `Metric`, which weights every sum over directions. It is never
factored as σ σᵀ, so it may be indefinite, and its gradient is finite everywhere.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import compat, sparsity
from sparselap.interpreter.jet import Jet, laplacian_of
from sparselap.sparsity import Directions, Metric
from sparselap.triple import is_triple

Leaf = Any  # A leaf of the input. All leaves of one call are arrays, or all are `Triple`s.


@dataclass(frozen=True)
class Seed:
    """A `Seed` describes the derivatives that `D` input scalars start with.

    The default is J = I and L = 0. Inputs that are `Triple`s bring their own J and L.

    Attributes:
        weights: J = diag(weights), with an array for each leaf of the input.
        columns: J = columnsᵀ, for an array `(D, directions)`.
        index: The direction of each input scalar, or -1 for one that needs none.
        drift: L, of the shape `(D,)`. It is the real part of the coefficient `b`.
        metric: The coefficient `a`.
        imaginary_drift: The imaginary part of `b`, for each direction. A real input's L cannot hold
            it, so `operator` adds i Σ imaginary_drift[d] J[d] at the end.
    """

    weights: Sequence[Array] | None = None
    columns: Array | None = None
    index: np.ndarray | None = None
    drift: Array | None = None
    metric: Metric | None = None
    imaginary_drift: Array | None = None

    def count(self, leaves: Sequence[Leaf]) -> int:
        """Return the number of directions, for the input's `leaves`."""
        if any(map(is_triple, leaves)):
            return len(leaves[0].jacobian.dense_array)
        if self.columns is not None:
            return self.columns.shape[1]
        return (
            sum(x.size for x in leaves)
            if self.index is None
            else int(self.index.max(initial=-1)) + 1
        )

    def operator(self, output: Jet | Array) -> Array:
        """Return the result of the operator that this seed stands for, on one output."""
        result = laplacian_of(output)
        if self.imaginary_drift is None:
            return result
        result = result.astype(jnp.promote_types(result.dtype, np.complex64))
        if not isinstance(output, Jet):
            return result
        rows = sparsity.densify(output.jacobian).astype(result.dtype)
        imaginary_drift = 1j * self.imaginary_drift.astype(result.dtype)
        return result + jnp.tensordot(imaginary_drift, rows, 1, precision=lax.Precision.HIGHEST)

    def gradient(self, output: Jet) -> Array:
        """Return an output's dense Jacobian with a row for each input scalar.

        Every input must have a direction. Directions that only pad are dropped.
        """
        rows = sparsity.densify(output.jacobian)
        return rows if self.index is None or len(self.index) == len(rows) else rows[self.index]

    def varying(self, leaves: Sequence[Leaf]) -> frozenset[Hashable]:
        """Return the mesh axes of a `shard_map` along which the seed differs between devices.

        The inputs' values have to be typed as varying along those too.
        """
        given = [(leaf.jacobian, leaf.laplacian) for leaf in leaves if is_triple(leaf)]
        arrays = given, self.weights, self.columns, self.drift, self.metric and self.metric.a
        return frozenset().union(*(compat.varying(jax.typeof(x)) for x in jax.tree.leaves(arrays)))

    def jets(
        self, leaves: Sequence[Leaf], values: Sequence[Array], directions: Directions
    ) -> list[Jet]:
        """Return the initial jet of each of `leaves`, which are all arrays or all `Triple`s.

        Each jet takes its value from `values`, and varies along the same mesh axes as that does.
        """
        return [
            jax.tree.map(partial(compat.vary_like, like=jax.typeof(x)), replace(jet, value=x))
            for jet, x in zip(self._jets(leaves, directions), values, strict=True)
        ]

    def _jets(self, leaves: Sequence[Leaf], directions: Directions) -> list[Jet]:
        """Return the initial jets, without regard to mesh axes."""

        def dense(array: Array) -> sparsity.Jacobian:
            cut = directions.window.cut if directions.window else jnp.asarray
            return sparsity.from_dense(directions, cut(array))

        if any(map(is_triple, leaves)):
            return [Jet(x, dense(j.dense_array), laplacian) for x, j, laplacian in leaves]
        if self.columns is not None:
            jacobians = list(map(dense, like_inputs(self.columns.T, leaves)))
        else:
            *firsts, size = accumulate((x.size for x in leaves), initial=0)
            index = np.arange(size) if self.index is None else self.index % (directions.count + 1)
            weights: Sequence[Array | None] = self.weights or [None] * len(leaves)
            jacobians = [
                sparsity.seed(directions, x, index[first : first + x.size], weight)
                for x, first, weight in zip(leaves, firsts, weights, strict=True)
            ]
        drifts = [None] * len(leaves) if self.drift is None else like_inputs(self.drift, leaves)
        return list(map(Jet, leaves, jacobians, drifts))


def like_inputs(flat: Array, leaves: Sequence[Array]) -> list[Array]:
    """Split the last axis, of length D, into the shapes and the real types of `leaves`."""
    parts = []
    for x, end in zip(leaves, accumulate(x.size for x in leaves), strict=True):
        part = flat[..., end - x.size : end].reshape((*flat.shape[:-1], *x.shape))
        parts.append(part if jnp.iscomplexobj(part) else part.astype(x.dtype))
    return parts
