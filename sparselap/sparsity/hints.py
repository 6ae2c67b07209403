"""Identity primitives, which tell the compiler or the type checker something about an array."""

from collections.abc import Callable
from typing import Any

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


_stored = identity("stored", lambda aval: aval, dict)
mlir.register_lowering(
    _stored, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu"
)


def stored(array: Array) -> Array:
    """On a CPU, keep XLA from fusing what makes `array` into what reads it. Elsewhere, where that
    has not been measured, it compiles to nothing."""
    return _stored.bind(array)
