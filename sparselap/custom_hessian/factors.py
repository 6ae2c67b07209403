"""This module finds the LU factors of a batch of matrices."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Factors(NamedTuple):
    """These are the factors A[permutation] = L U of a batch. `parity` is the permutation's sign."""

    lu: Array
    permutation: Array
    parity: Array

    @classmethod
    def of(cls, a: Array) -> "Factors":
        """Factor each matrix, with partial pivoting."""
        lu, swaps, permutation = lax.linalg.lu(a)
        count = (swaps != lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)).sum(-1)
        return cls(lu, permutation, (1 - 2 * (count % 2)).astype(a.dtype))

    @property
    def pivots(self) -> Array:
        """These are the entries on the diagonal of U."""
        n = self.lu.shape[-1]
        return self.lu.reshape(*self.lu.shape[:-2], n * n)[..., :: n + 1]

    def solve_upper(self, b: Array) -> Array:
        """Return U⁻¹ b."""
        return lax.linalg.triangular_solve(self.lu, b, left_side=True, lower=False)

    def inverse(self) -> Array:
        """Return A⁻¹."""
        columns = lax.broadcasted_iota(self.permutation.dtype, self.lu.shape, self.lu.ndim - 1)
        rows = (self.permutation[..., None] == columns).astype(self.lu.dtype)
        half = lax.linalg.triangular_solve(
            self.lu, rows, left_side=True, lower=True, unit_diagonal=True
        )
        return self.solve_upper(half)


_Pivoted = tuple[Factors, Array]  # The factors, and the order of the columns.


def permuted(array: Array, order: Array, axis: int) -> Array:
    """Permute each matrix or vector of a batch along `axis`, by its own row of `order`."""
    if order.ndim == array.ndim:  # Under an Explicit mesh axis, JAX cannot gather from a constant.
        hits = order[..., None] == jnp.arange(order.shape[-1])
        return jnp.where(hits, array[..., None, :], 0).sum(-1, dtype=array.dtype)
    take = partial(jnp.take, axis=axis, mode="clip")
    for _ in order.shape[:-1]:
        take = jax.vmap(take)
    return take(array, order)


@jax.custom_jvp
def rank_revealing(a: Array) -> _Pivoted:
    """Return the LU factors of A[:, columns], and `columns`. The parity covers both orders.

    Exchanging rows alone can leave more small pivots than A has null vectors: a shift matrix has
    only zero pivots. Such a matrix is factored again, with the largest entry as each pivot. For all
    others that loop takes no steps.
    """
    factors, n = Factors.of(a), a.shape[-1]
    pivots, small = abs(factors.pivots), float(jnp.finfo(a.dtype).eps) ** 0.5
    rows = abs(jnp.triu(factors.lu)).max(-1)
    several = (pivots <= small * rows.max(-1, keepdims=True)).sum(-1) > 1
    again = several & (pivots < small * rows).any(-1)
    positions = jnp.zeros_like(factors.permutation) + jnp.arange(n, dtype=factors.permutation.dtype)
    start = Factors(a, positions, jnp.ones_like(factors.parity)), positions

    def step(state: tuple[Array, _Pivoted]) -> tuple[Array, _Pivoted]:
        return state[0] + 1, _eliminated(state[0], *state[1])

    _, redone = lax.while_loop(lambda state: state[0] < n, step, (n * ~again.any(), start))

    def chosen(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(again, range(again.ndim, new.ndim)), new, old)

    return jax.tree.map(chosen, redone, (factors, positions))


def _eliminated(k: Array, factors: Factors, columns: Array) -> _Pivoted:
    """Take step `k` of Gaussian elimination with complete pivoting."""
    lu, rows, parity = factors
    positions = jnp.arange(lu.shape[-1])
    sizes = jnp.where((positions[:, None] >= k) & (positions >= k), abs(lu), -1)
    i, j = jnp.divmod(lax.collapse(sizes, lu.ndim - 2).argmax(-1), len(positions))
    by_row, by_column = (
        jnp.where(positions == k, at, jnp.where(positions == at, k, positions))
        for at in (i[..., None], j[..., None])
    )
    lu = permuted(permuted(lu, by_row, -2), by_column, -1)
    row, column = (lax.dynamic_index_in_dim(lu, k, lu.ndim - axis) for axis in (2, 1))
    pivot = lax.dynamic_index_in_dim(row, k, lu.ndim - 1)
    below, multiples = positions[:, None] > k, column / jnp.where(pivot == 0, 1, pivot)
    lu = jnp.where(below & (positions > k), lu - multiples * row, lu)
    lu = jnp.where(below & (positions == k), multiples, lu)
    parity = jnp.where((i != k) ^ (j != k), -parity, parity)
    return Factors(lu, permuted(rows, by_row, -1), parity), permuted(columns, by_column, -1)


@rank_revealing.defjvp
def _rank_revealing_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pivoted, _Pivoted]:
    """Differentiate the factors. With F = L⁻¹ dA U⁻¹:  dL = L tril(F, -1)  and  dU = triu(F) U."""
    factors, columns = found = rank_revealing(*primals)
    lu, solve = factors.lu, lax.linalg.triangular_solve
    tangent = permuted(permuted(tangents[0], factors.permutation, -2), columns, -1)
    f = solve(lu, solve(lu, tangent, left_side=True, lower=True, unit_diagonal=True))
    below = jnp.tril(f, -1)
    slope = below + _matmul(jnp.tril(lu, -1), below) + _matmul(jnp.triu(f), jnp.triu(lu))
    none: Any = np.zeros(columns.shape, jax.dtypes.float0)
    return found, (Factors(slope, none, jnp.zeros_like(factors.parity)), none)
