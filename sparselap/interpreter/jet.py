"""What the interpreter carries for each array."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import sparsity
from sparselap.sparsity import Jacobian


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["value", "jacobian", "laplacian", "live"],
    meta_fields=["tracked", "vanishes"],
)
@dataclass(frozen=True, eq=False)
class Jet:
    """A value, its sparse Jacobian, and its Laplacian (None: zero).

    A rule gets a jet for every operand. A constant's is not `tracked` and has zero derivatives,
    so the same formula serves both.
    """

    value: Any
    jacobian: Jacobian
    laplacian: Array | None = None
    tracked: bool = True
    vanishes: bool = False  # The value is zero, as a tangent's is in a derivative rule.
    live: Array | None = None  # False where a mask has made it constant.

    def full_laplacian(self) -> Array:
        return jnp.zeros_like(self.value) if self.laplacian is None else self.laplacian

    def full_live(self) -> Array:
        everywhere = jnp.full_like(self.value, self.tracked, bool)
        return everywhere if self.live is None else everywhere & self.live

    def astype(self, dtype: np.dtype) -> "Jet":
        if dtype == self.jacobian.dtype:
            return self
        return replace(
            self,
            value=jnp.asarray(self.value).astype(dtype),
            jacobian=sparsity.convert(self.jacobian, dtype),
            laplacian=None if self.laplacian is None else self.laplacian.astype(dtype),
        )


def is_jet(item: Any) -> bool:
    return isinstance(item, Jet)


def value_of(item: Jet | Any) -> Any:
    return item.value if isinstance(item, Jet) else item


def laplacian_of(item: Jet | Array) -> Array:
    return item.full_laplacian() if isinstance(item, Jet) else jnp.zeros_like(item)


def total(*parts: Array | None) -> Array | None:
    """A sum in which None is zero."""
    present = [part for part in parts if part is not None]
    return sum(present[1:], present[0]) if present else None


def times(factor: Any, part: Array | None) -> Array | None:
    """A product in which None is zero."""
    return None if part is None else factor * part


def without_overflow(squares: Array, flat: Array) -> Array:
    """A sum of squares, with zero where it overflows and the function has gone `flat`.

    A finite Jacobian adds nothing there. An infinite one comes with a Laplacian that is not finite
    either, so a true singularity still shows.
    """
    return jnp.where(flat & ~jnp.isfinite(squares), np.zeros((), squares.dtype), squares)
