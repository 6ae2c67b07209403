"""Identity primitives, which tell the compiler or the type checker something about an array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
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


def _on(platform: str, name: str, lowering: Any) -> Callable[[Array], Array]:
    """An identity that compiles as `lowering` says on one platform, and to nothing elsewhere."""
    primitive = identity(name, lambda aval: aval, dict)
    mlir.register_lowering(primitive, lowering, platform=platform)
    return primitive.bind


def _as(fn: Callable[..., Array]) -> Any:
    return mlir.lower_fun(fn, multiple_results=False)


def _row_major(context: Any, array: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:  # It would refuse the constraint.
        return [array]
    return _as(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))))(context, array)


def _rounded_to_itself(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        return lax.complex(*map(_rounded_to_itself, (array.real, array.imag)))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


# Keeps XLA from fusing what makes an array into what reads it.
stored = _on("cpu", "stored", _as(lax.optimization_barrier))
# Gives an array a buffer of its own. XLA would drop a plain copy.
copied = _on("cpu", "copied", _as(_rounded_to_itself))
# As `stored`, on a GPU.
apart = _on("cuda", "apart", _as(lax.optimization_barrier))
# Keeps the axes in their order in memory. Left to itself, XLA spreads the layout of some small
# array over whole Jacobians, and transposes them before and after each dot.
in_order = _on("cuda", "in_order", _row_major)

_indices = identity("indices", lambda aval: aval, dict)
# Marks the static indices of a gather.
indices = _indices.bind


_cotangent = identity(
    "stored_cotangent", lambda aval, backward: aval, lambda backward: {"backward": True}
)
mlir.register_lowering(
    _cotangent, _as(lambda x, backward: lax.optimization_barrier(x) if backward else x), "cpu"
)
# As `stored`, for the array's cotangent alone.
stored_cotangent = partial(_cotangent.bind, backward=False)


def hide_indices() -> None:
    """Keep XLA from folding our gathers of constants."""
    mlir.register_lowering(_indices, _as(lax.optimization_barrier))
