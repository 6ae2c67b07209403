"""Directions are the vectors that derivatives are taken along: by default, the input's scalars."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from sparselap.sparsity.arrays.axes import AnyArray, laid_along

Threshold = Literal["auto"] | int | float


def is_threshold(value: object) -> bool:
    """Say whether `value` is "auto", a count of slots, or a fraction of the directions."""
    if isinstance(value, str):
        return value == "auto"
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return float(value) >= 0 if isinstance(value, Integral) else 0 <= float(value) <= 1


@dataclass(frozen=True, eq=False)
class Window:
    """A window is one chunk of directions, as `chunk_size` asks for.

    Dense terms hold just these `size` directions, in one of the `count` steps of a loop.

    It begins at the traced direction `start`. The last window may reach past the last direction,
    and dense terms are zero there.
    """

    start: Array
    size: int
    count: int
    AVERAGED: ClassVar[str] = "sparselap.averaged"

    def cut(self, array: AnyArray) -> Array:
        """Return this window's rows of an array that has a row for each direction."""
        if missing := self.size * self.count - len(array):
            array = jnp.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
        return lax.dynamic_slice_in_dim(array, self.start, self.size, allow_negative_indices=False)

    @classmethod
    def averaged(cls, array: Array, factor: int = 1) -> Array:
        """Return `factor * array`, marked so that the loop over windows takes its mean.

        The mean is taken in float32 at least: a long sum overflows float16 and stalls in bfloat16.
        """
        wide = array.astype(jnp.promote_types(array.dtype, np.float32))
        return checkpoint_name(factor * wide, cls.AVERAGED).astype(array.dtype)


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric is a symmetric matrix that turns the sum over directions into Σ a[d, e] Ja[d] Jb[e].

    It has one of three forms. A vector `a` is the diagonal. A matrix `a` is the whole metric, which
    needs dense terms and a single window. With `columns` it is made of small blocks, and `a[j, d]`
    is the entry in row `d` and column `columns[j, d]`. It is never factored, so a gradient with
    respect to it is finite everywhere.
    """

    a: Array
    columns: np.ndarray | None = None
    alignment: int = 1  # No block straddles a multiple of it, so a window may start there.
    known_zero: np.ndarray | None = None  # For each direction: are all its weights zero?

    @property
    def is_full(self) -> bool:
        """A full metric is a whole matrix, and neither diagonal nor made of blocks."""
        return self.a.ndim == 2 and self.columns is None

    def applied(self, data: Array, index: AnyArray | None, window: Window | None) -> Array:
        """Multiply `data` by a diagonal or full metric. `index` gives its slots' directions, and is
        None for dense data."""
        a = self.a.astype(jnp.finfo(data.dtype).dtype)
        if a.ndim == 2:
            assert self.is_full and index is None and window is None
            return jnp.tensordot(a, data, 1, precision=lax.Precision.HIGHEST)
        if index is not None:
            return data * jnp.take(a, index, mode="clip")
        return data * laid_along(window.cut(a) if window else a, 0, data.ndim)


@dataclass(frozen=True)
class Directions:
    """These are the settings that all Jacobians of one walk share.

    There are `count` directions, which is the input's size only when the seed is the identity.
    Sparse terms can hold any of them. Dense terms hold those of the `window`, if there is one, and
    a Laplacian is then right in the mean over all windows.

    `policy.py` reads the `threshold`. None asks for the static sparsity pattern: no term turns
    dense however wide it is, and a gather by traced indices takes the union of all it might read.

    `for_matrix` says that the result is a sparse matrix, which a dense term would spoil. Such a
    walk takes no inner products, so a direction may be stored twice where merging would be costly.
    """

    count: int
    threshold: Threshold | None = "auto"
    window: Window | None = None
    largest: int = 1  # The size of the largest array that has derivatives.
    metric: Metric | None = None  # None is the identity.
    for_matrix: bool = False
    # This is called with each width that is compared with the threshold, for diagnostics.
    listen: Callable[[int], None] = field(default=lambda _: None, compare=False)

    @property
    def slots(self) -> int:
        """Return how many directions a dense term holds at once: one chunk of them, or all."""
        return self.window.size if self.window else self.count

    @property
    def windows(self) -> int:
        """Return the number of chunks that the directions are split into, which may be 1."""
        return self.window.count if self.window else 1

    def dense_slots(self, index: AnyArray) -> AnyArray:
        """Return the slot in which a dense term holds each direction of `index`, or -1."""
        slots = index - self.window.start if self.window else index
        inside = (index < self.count) & (slots >= 0) & (slots < self.slots)
        return (np if isinstance(slots, np.ndarray) else jnp).where(inside, slots, -1)

    def over_all_windows(self, part: Array) -> Array:
        """Turn a sum over the current chunk of directions into a sum over all of them.

        In a window, `part` is multiplied by the number of windows and marked for their mean.
        """
        return Window.averaged(part, self.windows) if self.window else part
