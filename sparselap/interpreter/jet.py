"""This file defines the jet that is carried for each array, and arithmetic with None for zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.activity_masks import NOWHERE, ActivityMask, traced
from sparselap.sparsity import Jacobian

# Why a rule's Jacobians may be wider than the true ones: an index or an order that is known only at
# run time, a primitive without a sparse rule, or a user's rule.
Loss = Literal["index", "order", "primitive", "custom"]
_Static = tuple[bool, bool, Loss | None]  # The fields of a jet that are no arrays.


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Fixed:
    """This wrapper hides a NumPy mask from JAX's transforms, which would trace it."""

    active: np.ndarray


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Jet:
    """A jet is an array's value with its sparse Jacobian and its Laplacian.

    A rule gets a jet for every operand. A constant's is not `tracked` and has zero derivatives, so
    one formula serves all cases. A rule need set only the first three fields of its result.
    """

    value: Array  # For an integer operand, this may also be a NumPy array or a literal.
    jacobian: Jacobian
    laplacian: Array | None = None  # None stands for zero.
    tracked: bool = True  # It may have derivatives.
    value_is_zero: bool = False  # This is known of a tangent in a derivative rule.
    active: ActivityMask = None  # It is false where a selection has made an element constant.
    loss: Loss | None = None  # In a rule's result, this tells `explain` why sparsity was lost.

    def full_laplacian(self) -> Array:
        """Return the Laplacian as an array, even if it is zero."""
        return jnp.zeros_like(self.value) if self.laplacian is None else self.laplacian

    def full_activity(self) -> Array:
        """Return booleans of the value's shape, which are false where it is locally constant."""
        return jnp.ones_like(self.value, bool) & traced(self.active if self.tracked else NOWHERE)

    def tree_flatten(self) -> tuple[tuple[object, ...], _Static]:
        active = _Fixed(self.active) if isinstance(self.active, np.ndarray) else self.active
        arrays = self.value, self.jacobian, self.laplacian, active
        return arrays, (self.tracked, self.value_is_zero, self.loss)

    @classmethod
    def tree_unflatten(cls, static: _Static, arrays: Sequence[Any]) -> "Jet":
        (tracked, value_is_zero, loss), (value, jacobian, laplacian, active) = static, arrays
        active = active.active if isinstance(active, _Fixed) else active
        return cls(value, jacobian, laplacian, tracked, value_is_zero, active, loss)

    def astype(self, dtype: np.dtype) -> "Jet":
        """Return the jet with its value and derivatives converted to `dtype`."""
        if dtype == self.jacobian.dtype:
            return self
        return replace(
            self,
            value=jnp.asarray(self.value).astype(dtype),
            jacobian=sparsity.convert(self.jacobian, dtype),
            laplacian=None if self.laplacian is None else self.laplacian.astype(dtype),
        )


# The result for one output of a node is a jet, or a plain array if it has no derivatives.
Result = Jet | Array


def lossy(loss: Loss | None, results: Sequence[Result]) -> list[Result]:
    """Return `results`, with `loss` as the reason why their Jacobians may be too wide."""
    return [replace(y, loss=loss) if isinstance(y, Jet) else y for y in results]


def is_jet(item: object) -> TypeGuard[Jet]:
    return isinstance(item, Jet)


def value_of(item: Result) -> Array:
    """Return a jet's value, or a plain array itself."""
    return item.value if isinstance(item, Jet) else item


def laplacian_of(item: Jet | Array) -> Array:
    """Return a jet's Laplacian as an array, or zeros for a plain array."""
    return item.full_laplacian() if isinstance(item, Jet) else jnp.zeros_like(item)


total = sparsity.total


def times(factor: Array | complex, part: Array | None) -> Array | None:
    """Return `factor * part`, in which None stands for zero."""
    return None if part is None else factor * part
