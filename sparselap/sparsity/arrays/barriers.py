"""These identity primitives steer XLA on one platform, and compile to nothing on the others.

| Function | Placed on | Without it, XLA |
|---|---|---|
| `cpu_barrier` | Shared copies and sums; small factors | Repeats the work for each reader |
| `cpu_cotangent_barrier` | A dot's dense Jacobian in a window | Slows a transposing copy |
| `cpu_copy` | An array that is updated in place | May read what it has just overwritten |
| `cuda_barrier` | A last-axis sum's value and Laplacian | Tunes a kernel for each layer norm |
| `cuda_barrier` | A slope that scales a dense Jacobian | Makes two passes over the Jacobian |
| `cuda_barrier` | A factor that keeps squares in range | Repeats its arithmetic in each reader |
| `cuda_row_major` | A wide Jacobian that is summed | Transposes it around each dot |
| `static_indices` | A gather's NumPy indices | Folds the gather wrongly, before JAX 0.8.3 |
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparselap import compat

_LARGE = 2**11  # On fewer numbers, a scatter saves too little to pay for compiling it.


def identity(
    name: str,
    typed: Callable[..., jax.core.ShapedArray] = lambda aval: aval,
    transposed: Callable[..., Mapping[str, object]] = dict,
) -> Primitive:
    """Define a linear primitive that returns its operand.

    Its result has the type `typed(aval, **params)`. Its transpose is the same primitive, with the
    parameters `transposed(**params)`.
    """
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


def _identity_on(platform: str, name: str, rule: mlir.LoweringRule) -> Callable[[Array], Array]:
    """Define an identity that is lowered by `rule` on one platform, and to nothing elsewhere."""
    primitive = identity(name)
    mlir.register_lowering(primitive, rule, platform=platform)
    return primitive.bind


def _lowering(fn: Callable[..., Array]) -> mlir.LoweringRule:
    """Make a lowering rule from a JAX function with one result."""
    return mlir.lower_fun(fn, multiple_results=False)


def _lower_row_major(context: mlir.LoweringRuleContext, array: Any) -> Any:
    """Constrain an MLIR value to the row-major layout, except for `jax.export`, which refuses."""
    if compat.is_for_export(context):
        return [array]
    rule = _lowering(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))))
    return rule(context, array)


def unshared_size(context: mlir.LoweringRuleContext) -> int:
    """Return the size of a lowering rule's operand, or 0 if the compiler may still shard it."""
    aval: Any = context.avals_in[0]
    mesh = aval.sharding.mesh
    shared = compat.device_count(context) > 1 or mesh.auto_axes or mesh.explicit_axes
    return 0 if shared or compat.is_for_export(context) else aval.size


def _lower_cpu_barrier(context: mlir.LoweringRuleContext, array: Any) -> Any:
    """Where XLA would drop a barrier, give a large array a scatter, which XLA never fuses."""
    dropped = not compat.HONOURS_BARRIERS and unshared_size(context) >= _LARGE
    return _lowering(_scatter_nothing if dropped else lax.optimization_barrier)(context, array)


def _scatter_nothing(array: Array) -> Array:
    """Write two numbers beyond the array's end, which happens in place and has no effect.

    XLA would turn a scatter of one number into an update that it fuses.
    """
    beyond = np.full((2, array.ndim), array.shape, np.int32)
    axes = tuple(range(array.ndim))
    numbers = lax.ScatterDimensionNumbers((), axes, axes)
    return lax.scatter(array, beyond, jnp.zeros_like(array, shape=2), numbers, mode="drop")


def _rounded_to_itself(array: Array) -> Array:
    """Round `array` to the precision that it has. XLA keeps that, while it drops a plain copy."""
    if jnp.iscomplexobj(array):
        return lax.complex(*map(_rounded_to_itself, (array.real, array.imag)))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    info = jnp.finfo(array.dtype)
    return lax.reduce_precision(array, info.nexp, info.nmant)


# These two keep XLA from fusing what makes an array into what reads it.
cpu_barrier = _identity_on("cpu", "cpu_barrier", _lower_cpu_barrier)
cuda_barrier = _identity_on("cuda", "cuda_barrier", _lowering(lax.optimization_barrier))
# This gives an array a buffer of its own.
cpu_copy = _identity_on("cpu", "cpu_copy", _lowering(_rounded_to_itself))
# This keeps the axes in their order in memory. Left to itself, XLA spreads the layout of some small
# array over whole Jacobians, and transposes them before and after each dot.
cuda_row_major = _identity_on("cuda", "cuda_row_major", _lower_row_major)

_indices = identity("indices")
# This marks the NumPy indices of a gather, for the barrier at the end of this file.
static_indices = _indices.bind

_cotangent = identity(
    "cpu_cotangent_barrier", lambda aval, backward: aval, lambda backward: {"backward": True}
)
mlir.register_lowering(
    _cotangent, _lowering(lambda x, backward: lax.optimization_barrier(x) if backward else x), "cpu"
)
# This is `cpu_barrier` for the array's cotangent alone, so it acts only under `grad`.
cpu_cotangent_barrier = partial(_cotangent.bind, backward=False)


if compat.FOLDS_GATHERS_WRONGLY:  # A barrier keeps XLA from folding our gathers' NumPy indices.
    mlir.register_lowering(_indices, _lowering(lax.optimization_barrier))
