"""An LU factorisation, and what the determinant rules read from it."""

from typing import NamedTuple

from jax import Array, lax


class Factors(NamedTuple):
    """A[permutation] = L U for a batch of matrices. `parity` is the permutation's sign."""

    lu: Array
    permutation: Array
    parity: Array

    @classmethod
    def of(cls, a: Array) -> "Factors":
        lu, swaps, permutation = lax.linalg.lu(a)
        count = (swaps != lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)).sum(-1)
        return cls(lu, permutation, (1 - 2 * (count % 2)).astype(a.dtype))

    @property
    def pivots(self) -> Array:
        n = self.lu.shape[-1]
        return self.lu.reshape(*self.lu.shape[:-2], n * n)[..., :: n + 1]

    def solve_upper(self, b: Array) -> Array:
        return lax.linalg.triangular_solve(self.lu, b, left_side=True, lower=False)

    def inverse(self) -> Array:
        columns = lax.broadcasted_iota(self.permutation.dtype, self.lu.shape, self.lu.ndim - 1)
        rows = (self.permutation[..., None] == columns).astype(self.lu.dtype)
        half = lax.linalg.triangular_solve(
            self.lu, rows, left_side=True, lower=True, unit_diagonal=True
        )
        return self.solve_upper(half)
