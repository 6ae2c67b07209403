"""The Hessian and its diagonal take a backward pass, which this file extends to any output."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from sparselap.frontend import arguments


def jacrev(
    fn: Callable[[PyTree], tuple[PyTree, PyTree]], inputs: PyTree, name: str, instead: str
) -> tuple[PyTree, PyTree]:
    """Return `jax.jacrev(fn, has_aux=True)(inputs)`, for complex and integer outputs too.

    If JAX cannot, the error tells users of the transform called `name` what to take `instead`.
    """

    def real(inputs: PyTree) -> tuple[list[list[Array]], PyTree]:
        outputs, aux = fn(inputs)
        ys, structure = jax.tree.flatten(outputs)
        return [_real_parts(jnp.asarray(y)) for y in ys], (structure, aux)

    try:
        rows, (structure, aux) = jax.jacrev(real, has_aux=True)(inputs)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        raise arguments.error(
            NotImplementedError,
            f"{name} needs reverse mode, which JAX lacks for a `while_loop` or a `fori_loop` with "
            f"traced bounds. Use `lax.scan`, or take {instead}.",
        ) from error
    joined = (jax.tree.map(_complex, *parts) if parts[1:] else parts[0] for parts in rows)
    return structure.unflatten(joined), aux


def _real_parts(y: Array) -> list[Array]:
    """Return `[real, imaginary]` for a complex `y`, and otherwise `[y]` as floats."""
    if jnp.iscomplexobj(y):
        return [y.real, y.imag]
    return [y if jnp.issubdtype(y.dtype, jnp.floating) else y.astype(float)]


def _complex(real: Array, imaginary: Array) -> Array:
    """Join two parts, in single precision at least, since no complex type is narrower."""
    dtype = jnp.promote_types(real.dtype, jnp.float32)
    return lax.complex(real.astype(dtype), imaginary.astype(dtype))
