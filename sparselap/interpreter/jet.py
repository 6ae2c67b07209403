"""What the interpreter carries for each array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.live_masks import NOWHERE, Live, traced
from sparselap.sparsity import Jacobian

# Why a rule's Jacobians may be wider than the true ones: an index or an order that is known only at
# run time, a primitive without a sparse rule, or a user's rule.
Loss = Literal["index", "order", "primitive", "custom"]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Fixed:
    """Hides a NumPy mask from JAX's transforms, which would trace it."""

    live: np.ndarray


@jax.tree_util.register_pytree_node_class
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
    live: Live = None  # False where a mask has made it constant.
    loss: Loss | None = None  # In a rule's result, for `explain`.

    def full_laplacian(self) -> Array:
        return jnp.zeros_like(self.value) if self.laplacian is None else self.laplacian

    def full_live(self) -> Array:
        return jnp.ones_like(self.value, bool) & traced(self.live if self.tracked else NOWHERE)

    def tree_flatten(self) -> tuple[Any, Any]:
        live = _Fixed(self.live) if isinstance(self.live, np.ndarray) else self.live
        arrays = self.value, self.jacobian, self.laplacian, live
        return arrays, (self.tracked, self.vanishes, self.loss)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Jet":
        (tracked, vanishes, loss), (value, jacobian, laplacian, live) = static, arrays
        live = live.live if isinstance(live, _Fixed) else live
        return cls(value, jacobian, laplacian, tracked, vanishes, live, loss)

    def astype(self, dtype: np.dtype) -> "Jet":
        if dtype == self.jacobian.dtype:
            return self
        return replace(
            self,
            value=jnp.asarray(self.value).astype(dtype),
            jacobian=sparsity.convert(self.jacobian, dtype),
            laplacian=None if self.laplacian is None else self.laplacian.astype(dtype),
        )


# For one output of a node: a plain array if it has no derivatives.
Result = Jet | Array


def lossy(loss: Loss | None, results: Sequence[Result]) -> list[Result]:
    return [replace(y, loss=loss) if isinstance(y, Jet) else y for y in results]


def is_jet(item: Any) -> TypeGuard[Jet]:
    return isinstance(item, Jet)


def value_of(item: Result) -> Any:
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
