"""An operator is an object that a configuration can name. It maps `f` to `x -> (Δf, ∇f)`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree

from sparselap.frontend import arguments
from sparselap.sparsity import Threshold
from sparselap.transforms import forward_laplacian
from sparselap.triple import Triple, is_triple

LaplacianAndGradient = tuple[Inexact[Array, "*out"], Inexact[Array, " inputs *out"]]


class ForwardLaplacianOperator:
    """This operator maps `f` to `x -> (laplacian, gradient)`, by `forward_laplacian`.

    >>> print(*ForwardLaplacianOperator()(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    4.0 [2. 4.]

    The gradient is flat, with the shape `(x.size, *f(x).shape)`. The operator can be copied,
    pickled, compared and hashed.

    Args:
        sparsity_threshold: As for `forward_laplacian`.
        **options: Any keyword options of `forward_laplacian`.
    """

    def __init__(self, sparsity_threshold: Threshold = "auto", **options: Any) -> None:
        forward_laplacian(jnp.sum, sparsity_threshold, **options)  # Bad options fail here.
        self.sparsity_threshold = sparsity_threshold
        self.options = options

    def __call__(self, f: Callable[..., PyTree]) -> Callable[..., LaplacianAndGradient]:
        """Transform `f` to return `(laplacian, gradient)`, from one forward pass."""
        forward = forward_laplacian(f, self.sparsity_threshold, **self.options)

        def laplacian_and_gradient(*args: PyTree, **kwargs: PyTree) -> PyTree:
            name, has_aux = type(self).__name__, self.options.get("has_aux", False)
            chosen = arguments.positions(self.options.get("argnums"), len(args), name, False)
            inputs = [args[i] for i in chosen]
            arguments.refuse_triples(inputs, name)
            result = forward(*args, **kwargs)
            count = sum(map(np.size, jax.tree.leaves(inputs)))
            pair = _laplacians_and_jacobians(result[0] if has_aux else result, count)
            return (pair, result[1]) if has_aux else pair

        return laplacian_and_gradient

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForwardLaplacianOperator) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        options = {"sparsity_threshold": self.sparsity_threshold, **self.options}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in options.items())})"

    def _key(self) -> tuple[Hashable, ...]:
        """Return the options in a hashable form, with each array as its bytes."""
        leaves, structure = jax.tree.flatten((self.sparsity_threshold, self.options))
        return structure, *((a.dtype, a.shape, a.tobytes()) for a in map(np.asarray, leaves))


@dataclass(frozen=True)
class LoopLaplacianOperator:
    """This operator maps `f` to `x -> (laplacian, gradient)`, by plain autodiff.

    >>> print(*LoopLaplacianOperator()(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    4.0 [2. 4.]

    It linearises the gradient once, and takes one Hessian column at a time. That is slow, needs
    little memory and shares no code with the forward pass, so it serves as a reference. `f` takes
    one real array, returns one real or complex array, and must allow reverse mode, which
    `lax.while_loop` does not. The results have `ForwardLaplacianOperator`'s shapes.
    """

    def __call__(
        self, f: Callable[[Float[Array, "*shape"]], Inexact[Array, "*out"]]
    ) -> Callable[[Float[Array, "*shape"]], LaplacianAndGradient]:
        """Transform `f` to return `(laplacian, gradient)`, by a loop over its inputs."""

        def laplacian_and_gradient(x: Array) -> LaplacianAndGradient:
            x = arguments.real_input(_one_array(x, "takes"), "the argument")

            def parts(flat: Array) -> list[Array]:
                y = jnp.asarray(_one_array(f(flat.reshape(x.shape)), "returns"))
                return [y.real, y.imag] if jnp.iscomplexobj(y) else [y]

            def gradient(flat: Array) -> Array:
                real, *imaginary = jax.jacrev(parts)(flat)
                return jnp.moveaxis(lax.complex(real, *imaginary) if imaginary else real, -1, 0)

            slopes, column = jax.linearize(gradient, x.ravel())
            if not x.size:
                return slopes.sum(0), slopes
            diagonal = lax.map(
                lambda i: column(jax.nn.one_hot(i, x.size, dtype=x.dtype))[i], jnp.arange(x.size)
            )
            return diagonal.sum(0), slopes

        return laplacian_and_gradient


def _one_array(tree: PyTree, verb: str) -> Array:
    """Return `tree` if it is a single array, and otherwise raise a `TypeError`."""
    if not jax.tree_util.all_leaves([tree]):
        raise arguments.error(
            TypeError,
            f"LoopLaplacianOperator needs a function that {verb} one array, but got "
            f"{jax.tree.structure(tree)}. Use `ForwardLaplacianOperator` for pytrees.",
        )
    return tree


def _laplacians_and_jacobians(outputs: PyTree, count: int) -> tuple[PyTree, PyTree]:
    """Split a pytree of `Triple`s into their Laplacians and their Jacobians.

    A plain array gets zeros, with `count` directions in its Jacobian.
    """

    def laplacian(y: Triple | Array) -> Array:
        return y.laplacian if isinstance(y, Triple) else jnp.zeros_like(y)

    def jacobian(y: Triple | Array) -> Array:
        return y.dense_jacobian if isinstance(y, Triple) else jnp.zeros((count, *y.shape), y.dtype)

    return (
        jax.tree.map(laplacian, outputs, is_leaf=is_triple),
        jax.tree.map(jacobian, outputs, is_leaf=is_triple),
    )
