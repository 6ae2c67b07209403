"""What `forward_laplacian` returns for each output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jaxtyping import Array, Inexact


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DenseJacobian:
    """`dense_array[d]` is the derivative along the d-th differentiated scalar."""

    dense_array: Inexact[Array, " directions *shape"]

    @property
    def data(self) -> NoReturn:
        raise AttributeError(
            "folx's `data` is `dense_array` here, with one row for each direction."
        )

    def __repr__(self) -> str:
        return f"DenseJacobian({_short(self.dense_array)})"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Triple:
    """A value `x`, its `jacobian` and its `laplacian`. A pytree of three plain arrays.

    `jacobian.dense_array` has the shape `(D, *x.shape)`, and `laplacian` that of `x`. To build one,
    pass the Jacobian as an array `(k, *x.shape)` over any `k` directions.
    """

    x: Inexact[Array, "*shape"]
    jacobian: DenseJacobian
    laplacian: Inexact[Array, "*shape"]

    def __init__(
        self,
        x: Inexact[Array, "*shape"],
        jacobian: Inexact[Array, " directions *shape"] | DenseJacobian,
        laplacian: Inexact[Array, "*shape"],
    ) -> None:
        wrapped = jacobian if isinstance(jacobian, DenseJacobian) else DenseJacobian(jacobian)
        vars(self).update(x=x, jacobian=wrapped, laplacian=laplacian)

    @property
    def dense_jacobian(self) -> Inexact[Array, " directions *shape"]:
        """`jacobian.dense_array`."""
        return self.jacobian.dense_array

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `x`, as are `ndim` and `dtype`."""
        return np.shape(self.x)

    @property
    def ndim(self) -> int:
        return np.ndim(self.x)

    @property
    def dtype(self) -> np.dtype:
        return jax.numpy.result_type(self.x)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.jacobian, self.laplacian))

    def __repr__(self) -> str:
        fields = (f"{key.name}={_short(leaf)}" for key, leaf in self.tree_flatten_with_keys()[0])
        return f"Triple({', '.join(fields)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        leaves = {"x": self.x, "jacobian": self.jacobian.dense_array, "laplacian": self.laplacian}
        return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in leaves.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Triple":
        return cls(*leaves)


def is_triple(node: Any) -> bool:
    return isinstance(node, Triple)


def flatten_to_triples(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of a pytree, with each `Triple` as one, and its structure."""
    return jax.tree.flatten(tree, is_triple)


def _short(leaf: Any) -> str:
    """A scalar as its number, and any other array as its type and shape."""
    if not hasattr(leaf, "shape"):
        return repr(leaf)
    if isinstance(leaf, jax.Array) and not leaf.shape and not isinstance(leaf, jax.core.Tracer):
        return f"{leaf.item():.6g}"
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
