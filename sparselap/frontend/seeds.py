"""The derivatives that the inputs start with. They decide which operator a pass computes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.jet import Jet, laplacian_of
from sparselap.sparsity import Directions, Metric
from sparselap.triple import is_triple


@dataclass(frozen=True)
class Seed:
    """By default J = I and L = 0, which gives the Laplacian. `Triple`s bring their own J and L."""

    weights: Sequence[Array] | None = None  # J = diag(weights), with an array for each leaf.
    columns: Array | None = None  # Or J = columnsᵀ, of the shape (D, directions).
    index: np.ndarray | None = None  # The direction of each of the D inputs; -1 for none.
    drift: Array | None = None  # L, of the shape (D,).
    metric: Metric | None = None
    twist: Array | None = None  # The operator has i Σ twist[d] J[d] too: a drift's imaginary part.

    def count(self, leaves: Sequence[Any]) -> int:
        """The number of directions."""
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
        """The operator that this seed stands for, on one output."""
        result = laplacian_of(output)
        if self.twist is None:
            return result
        result = result.astype(jnp.promote_types(result.dtype, np.complex64))
        if not isinstance(output, Jet):
            return result
        rows = sparsity.densify(output.jacobian).astype(result.dtype)
        twist = 1j * self.twist.astype(result.dtype)
        return result + jnp.tensordot(twist, rows, 1, precision=lax.Precision.HIGHEST)

    def gradient(self, output: Jet) -> Array:
        """With a row for each input, if all have a direction."""
        rows = sparsity.densify(output.jacobian)
        return rows if self.index is None or len(self.index) == len(rows) else rows[self.index]

    def varying(self, leaves: Sequence[Any]) -> frozenset[Hashable]:
        """The mesh axes along which the derivatives differ. The inputs have to be typed so too."""
        given = [(leaf.jacobian, leaf.laplacian) for leaf in leaves if is_triple(leaf)]
        arrays = given, self.weights, self.columns, self.drift, self.metric and self.metric.a
        return frozenset().union(*(compat.varying(jax.typeof(x)) for x in jax.tree.leaves(arrays)))

    def jets(
        self, leaves: Sequence[Any], values: Sequence[Array], directions: Directions
    ) -> list[Jet]:
        """A jet for each of `leaves`, which are all arrays or all triples, at `values`."""
        return [
            jax.tree.map(partial(compat.vary_like, like=jax.typeof(x)), replace(jet, value=x))
            for jet, x in zip(self._jets(leaves, directions), values, strict=True)
        ]

    def _jets(self, leaves: Sequence[Any], directions: Directions) -> list[Jet]:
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
