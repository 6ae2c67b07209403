"""`make_laplacian_input` marks an array inside a larger argument as the one to differentiate."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from sparselap.frontend import arguments


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Marked:
    """A `Marked` wraps an array that a transform is to differentiate, with optional weights."""

    x: Float[Array, "*shape"]
    weights: Float[Array, "*shape"] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype


def is_marked(node: object) -> bool:
    return isinstance(node, Marked)


def make_laplacian_input(
    x: PyTree[Float[ArrayLike, "..."]],
    sparse_axis: int | None = None,
    weights: PyTree[Real[ArrayLike, "..."]] | None = None,
) -> PyTree[Marked]:
    """Mark `x` as the input of a transform. All else in the call's arguments is then a constant.

    >>> data = {"electrons": make_laplacian_input(jnp.ones(3)), "charge": 2.0}
    >>> print(laplacian(lambda d: d["charge"] * (d["electrons"] ** 2).sum())(data))
    12.0

    Every transform takes such an input in place of `argnums`. Several marks count in flattening
    order, and their gradient is a tuple. The Jacobian is as sparse as for a plain argument.

    Args:
        x: An array, or a pytree of them.
        sparse_axis: Has no effect, since sparsity is followed along every axis. JaQMC passes it.
        weights: As for `forward_laplacian`, but they broadcast to `x` as in NumPy. Only that
            transform and `laplacian` accept them.
    """
    leaves, structure = jax.tree.flatten(x)
    given = [None] * len(leaves) if weights is None else arguments.per_leaf(weights, x, "weights")

    def marked(leaf: ArrayLike, weight: ArrayLike | None) -> Marked:
        array = arguments.real_input(leaf, "the marked input")
        if weight is None:
            return Marked(array, None)
        ranked = jnp.array(weight, ndmin=array.ndim)
        (fitted,) = arguments.per_input(ranked, array, "weights")
        return Marked(array, jnp.broadcast_to(fitted, array.shape))

    return jax.tree.unflatten(structure, map(marked, leaves, given))
