"""The directions that Jacobians are taken along."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from sparselap.sparsity.aliases import Aliases, Ledger, looked_up, united

Threshold = Literal["auto"] | int | float


def is_threshold(value: object) -> bool:
    if isinstance(value, str):
        return value == "auto"
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return float(value) >= 0 if isinstance(value, Integral) else 0 <= float(value) <= 1


@dataclass(frozen=True, eq=False)
class Window:
    """The `size` directions from the traced `start` on: one of `count` such windows.

    The last one may reach past the last direction, and dense terms are zero there.
    """

    start: Array
    size: int
    count: int
    AVERAGED: ClassVar[str] = "sparselap.averaged"

    def cut(self, array: Array | np.ndarray) -> Array:
        """This window's rows of an array with a row for each direction."""
        if missing := self.size * self.count - len(array):
            array = jnp.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
        return lax.dynamic_slice_in_dim(array, self.start, self.size, allow_negative_indices=False)

    @classmethod
    def averaged(cls, array: Array, factor: int = 1) -> Array:
        """`factor * array`, marked as differing between windows and right in the mean over them.

        The mean is taken in float32 at least: a long sum overflows float16 and stalls in bfloat16.
        """
        wide = array.astype(jnp.promote_types(array.dtype, np.float32))
        return checkpoint_name(factor * wide, cls.AVERAGED).astype(array.dtype)


@dataclass(frozen=True, eq=False)
class Metric:
    """Makes the sum over directions Σ a[d, e] Ja[d] Jb[e]. `a` is a diagonal, or a symmetric
    matrix, which needs dense terms and one window. With `partners` it is made of small blocks,
    and `a[j, d]` is the entry in row `d` and column `partners[j, d]`."""

    a: Array
    partners: np.ndarray | None = None
    grain: int = 1  # No block crosses a multiple of it.
    silent: np.ndarray | None = None  # The directions whose weights are known to be zero.

    @property
    def is_full(self) -> bool:
        return self.a.ndim == 2 and self.partners is None

    def applied(
        self, data: Array, index: Array | np.ndarray | None, window: Window | None
    ) -> Array:
        """a J, for `data` in the slots of `index` (None: dense)."""
        a = self.a.astype(jnp.finfo(data.dtype).dtype)
        if a.ndim == 2:
            assert self.is_full and index is None and window is None
            return jnp.tensordot(a, data, 1, precision=lax.Precision.HIGHEST)
        if index is not None:
            return data * jnp.take(a, index, mode="clip")
        return data * (window.cut(a) if window else a).reshape(-1, *(1,) * (data.ndim - 1))


@dataclass(frozen=True)
class Directions:
    """`count` directions. It is the input's size only when the seed is the identity.

    Indexed terms always hold all directions. Dense terms hold those of the `window`, if there is
    one, and a Laplacian is then right in the mean over all windows. A `threshold` of None
    keeps a mask on every term, however wide; `policy.py` reads it.
    """

    count: int
    threshold: Threshold | None = "auto"
    window: Window | None = None
    largest: int = 1  # The size of the largest array that has derivatives.
    metric: Metric | None = None  # None is the identity.
    ledger: Ledger | None = field(default=None, compare=False)  # None rules aliases out.
    aliases: tuple[Aliases, ...] = field(default=(), compare=False)  # Those that a Jacobian uses.
    # It hears each width that is held against the threshold.
    listen: Callable[[int], None] = field(default=lambda _: None, compare=False)

    @property
    def slots(self) -> int:
        """The width of a dense term."""
        return self.window.size if self.window else self.count

    @property
    def windows(self) -> int:
        return self.window.count if self.window else 1

    def knowing(self, *others: "Directions") -> "Directions":
        """With the aliases of `others` too."""
        if not any(other.aliases for other in others):
            return self
        return replace(self, aliases=united(x.aliases for x in (self, *others)))

    def resolved(self, index: Array | np.ndarray) -> Any:
        """`index`, with its aliases looked up. Only a NumPy index can hold any."""
        aliased = isinstance(index, np.ndarray) and (index < 0).any()
        return looked_up(np.asarray(index), self.aliases) if aliased else index

    def dense_slots(self, index: Any) -> Any:
        """Where a dense term holds each direction of `index`; -1 if it does not."""
        index = self.resolved(index)
        slots = index - self.window.start if self.window else index
        inside = (index < self.count) & (slots >= 0) & (slots < self.slots)
        return (np if isinstance(slots, np.ndarray) else jnp).where(inside, slots, -1)

    def over_all_windows(self, part: Array) -> Array:
        """`part` is a sum over a dense term's slots, so over one window. Times the number of
        windows, its mean over them is the sum over all directions."""
        return Window.averaged(part, self.windows) if self.window else part
