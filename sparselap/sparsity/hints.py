"""Identity primitives, which tell the compiler or the type checker something about an array."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def identity(name: str, typed: Callable[..., Any], transposed: Callable[..., Any]) -> Primitive:
    """Its result has the type `typed(aval, **params)`, and its transpose the parameters
    `transposed(**params)`."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(typed)
    mlir.register_lowering(primitive, lambda _, x, **params: [x])
    batching.primitive_batchers[primitive] = lambda xs, axes, **p: (
        primitive.bind(*xs, **p),
        axes[0],
    )
    ad.deflinear2(primitive, lambda t, _, **params: [primitive.bind(t, **transposed(**params))])
    return primitive


def _on_a_cpu(name: str, fn: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """An identity that compiles to `fn` on a CPU, and to nothing elsewhere."""
    primitive = identity(name, lambda aval: aval, dict)
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False), platform="cpu")
    return primitive.bind


def _rounded_to_itself(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        return lax.complex(*map(_rounded_to_itself, (array.real, array.imag)))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


# Keeps XLA from fusing what makes an array into what reads it.
stored = _on_a_cpu("stored", lax.optimization_barrier)
# Gives an array a buffer of its own. XLA would drop a plain copy.
copied = _on_a_cpu("copied", _rounded_to_itself)

_indices = identity("indices", lambda aval: aval, dict)
# Marks the static indices of a gather.
indices = _indices.bind


def hide_indices() -> None:
    """Keep XLA from folding our gathers of constants."""
    barrier = mlir.lower_fun(lax.optimization_barrier, multiple_results=False)
    mlir.register_lowering(_indices, barrier)
