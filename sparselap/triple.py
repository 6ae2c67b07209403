"""A `Triple` is what `forward_laplacian` returns for each output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jaxtyping import Array, Inexact, PyTree

PyTreeDef = Any  # `jax.tree_util.PyTreeDef`, whose methods a type checker cannot see.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DenseJacobian:
    """A Jacobian whose `dense_array[d]` is the derivative along the d-th input scalar."""

    dense_array: Inexact[Array, " directions *shape"]

    @property
    def data(self) -> NoReturn:
        """Raise an `AttributeError` that sends a user of folx to `dense_array`."""
        raise AttributeError(
            "folx's `data` is `dense_array` here, with one row for each direction."
        )

    def __repr__(self) -> str:
        return f"DenseJacobian({_short_repr(self.dense_array)})"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Triple:
    """A `Triple` holds a value `x`, its `jacobian` and its `laplacian`.

    `jacobian.dense_array`, or `dense_jacobian`, has the shape `(D, *x.shape)` for `D` input
    scalars. `laplacian`, `shape`, `ndim` and `dtype` follow `x`. It is a pytree of three plain
    arrays, so it passes through `jit`, `vmap`, `scan` and `cond`. Under `jit`, a Jacobian that you
    don't read is never built.

    `forward_laplacian` and `laplacian` also take `Triple`s as arguments, to chain results or to
    differentiate along your own `k` directions. Plain arguments beside them are constants. This is
    d²/dt² of (1 + t)(2 + t):

    >>> along_diagonal = Triple(jnp.array([1.0, 2.0]), jnp.ones((1, 2)), jnp.zeros(2))
    >>> print(laplacian(jnp.prod)(along_diagonal))
    2.0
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
        """Return `jacobian.dense_array`."""
        return self.jacobian.dense_array

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of `x`."""
        return np.shape(self.x)

    @property
    def ndim(self) -> int:
        return np.ndim(self.x)

    @property
    def dtype(self) -> np.dtype:
        return jax.numpy.result_type(self.x)

    def __iter__(self) -> Iterator[Array | DenseJacobian]:
        """Unpack as `x, jacobian, laplacian`."""
        return iter((self.x, self.jacobian, self.laplacian))

    def __repr__(self) -> str:
        fields = (
            f"{key.name}={_short_repr(leaf)}" for key, leaf in self.tree_flatten_with_keys()[0]
        )
        return f"Triple({', '.join(fields)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], None]:
        leaves = {"x": self.x, "jacobian": self.jacobian.dense_array, "laplacian": self.laplacian}
        return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in leaves.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Array]) -> "Triple":
        return cls(*leaves)


def is_triple(node: object) -> bool:
    return isinstance(node, Triple)


def flatten_to_triples(tree: PyTree) -> tuple[list[Any], PyTreeDef]:
    """Flatten a pytree as `jax.tree.flatten` does, but keep each `Triple` as one leaf."""
    return jax.tree.flatten(tree, is_triple)


def _short_repr(leaf: Array) -> str:
    """Format a scalar as its number, and any other array as its type and shape."""
    if not hasattr(leaf, "shape"):
        return repr(leaf)
    if isinstance(leaf, jax.Array) and not leaf.shape and not isinstance(leaf, jax.core.Tracer):
        return f"{leaf.item():.6g}"
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
