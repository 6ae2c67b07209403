"""This module keeps a second derivative within the range of its type.

The term f″ Σ J² is often ordinary where its two factors are not: for log(1e-25) in float32, f″
overflows and Σ J² underflows. So it is computed as (f″ t²) · Σ (k J)² / (k t)², with two numbers
for each element. The *gain* k is guessed from the values, and only has to bring k J within 18
decades of 1. It scales J, so the sum is still one pass. That sum then tells the true size t of J,
and f″ t² is a second derivative along a tangent of that size, as in autodiff.

Both are powers of two, so they change no rounding. They cancel, so they need no derivatives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.interpreter.graph import Node
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.static import cheap_value

# A cube's curvature is not bounded, but this keeps `gelu` on the short path.
_HIGHEST_MILD_POWER, _LARGEST_MILD_FACTOR = 3, 2.0**10


def is_mild(node: Node) -> bool:
    """Tell whether an elementwise node's second derivative is never huge, as with `tanh`.

    Then Σ J² leaves the range only where the whole term does, or where the function is flat, and
    so it needs no gain.
    """
    if node.name == "integer_pow":
        return 0 <= node.params["y"] <= _HIGHEST_MILD_POWER
    if node.name == "mul" or (node.name == "div" and not node.inputs[1].tracked):
        return not has_extreme_factor(node)
    return node.has(Trait.MILD)


def has_extreme_factor(node: Node) -> bool:
    """Tell whether the node multiplies or divides by a constant that may be huge or tiny."""
    constants = [v for v in node.inputs if not v.tracked] if node.name in ("div", "mul") else []
    factors, most = (None if v.shape else cheap_value(v) for v in constants), _LARGEST_MILD_FACTOR
    return not all(x is not None and 1 / most <= abs(complex(x)) <= most for x in factors)


class Size(NamedTuple):
    """This holds the magnitude t of each element's derivatives, measured after scaling by k."""

    tangent: Array  # t
    reciprocal: Array  # 1 / (k t)


def is_smooth_at_zero(node: Node) -> bool:
    """Tell whether an elementwise node has an ordinary curvature where its operand is tiny."""
    return is_mild(node) or node.has(Trait.SMOOTH_AT_ZERO)


@partial(jax.jit, static_argnums=2)
def gain(x: Array, slope: Array, smooth_at_zero: bool) -> Array:
    """Return the power of two by which to scale a Jacobian before its entries are squared.

    It is near √|f″|, taking slope / x for f″, and has the type of float32 at least. For a function
    that is `smooth_at_zero`, an x below 1 counts as 1.

    It leans towards 1, since x may be small by chance, and a tail's curvature exceeds the guess.
    A slope that is larger than x, as an envelope's, is left out: it would make the sum as large.
    """
    own = jnp.maximum(_exponent(x), 0) if smooth_at_zero else _exponent(x)
    ratio = _exponent(slope).reshape(x.shape) - own if slope.size == x.size else -own
    exponent = lax.shift_right_arithmetic(7 * ratio - jnp.maximum(own, 0), np.int32(4))
    wide = np.dtype(np.float32) if x.dtype.itemsize < 4 else x.dtype
    real = jnp.finfo(wide)
    field = (exponent + (real.maxexp - 1)).astype(f"int{real.bits}")
    return lax.bitcast_convert_type(field << real.nmant, real.dtype).astype(wide)


@partial(jax.jit, static_argnums=2)
def size(squares: Array, k: Array, dtype: np.dtype) -> Size:
    """Return the magnitude of a Jacobian J in the type `dtype`, given `squares` = Σ (k J)²."""
    total, k, limits = abs(lax.stop_gradient(squares)), k.real, jnp.finfo(dtype)
    root = jnp.sqrt(jnp.minimum(total, jnp.finfo(total.dtype).max))
    # Where J is zero, the tangent is at most 1, so that the curvature stays finite.
    tangent = jnp.where(total == 0, jnp.minimum(k, 1), root) / k
    tangent = _rounded_down(
        jnp.minimum(jnp.maximum(tangent, float(limits.tiny)), float(limits.max))
    )
    return Size(tangent.astype(dtype), 1 / (k * tangent))


def unless_flat(squares: Array, weight: Array) -> Array:
    """Return a sum of squares, with zero where it has overflowed and its `weight` is zero.

    A finite Jacobian adds nothing where a function is flat. An infinite one comes with a Laplacian
    that is not finite either, so a true singularity still shows.
    """
    return jnp.where((weight == 0) & ~jnp.isfinite(squares), np.zeros((), squares.dtype), squares)


def near_one(node: Node, fn: Callable[..., Array], args: Sequence[Array]) -> Array:
    """Compute the node's function, `fn(*args)`, in a form whose derivatives stay in range.

    JAX's go through x⁻² or the like, whatever the size of the tangent, and that leaves the range
    long before x does. Here the operand is divided by its own value first, which is held constant.
    """
    x, *rest = args
    match node.name:
        case "div" if node.inputs[1].tracked:
            anchor = _anchor(args[1], 1)
            return fn(x * (1 / anchor), 1 + (args[1] - anchor) * (1 / anchor))
        case "atan2":
            factor = 1 / _anchor(abs(x) + abs(args[1]), 1).astype(x.dtype)
            return fn(x * factor, args[1] * factor)
        case "log" | "log2":
            anchor = _anchor(x, 1)
            return fn(anchor) + fn(1 + (x - anchor) * (1 / anchor))
        case "log1p":
            anchor = _anchor(x, 0)
            return fn(anchor) + fn((x - anchor) * (1 / (1 + anchor)))
        case "pow":
            # Divided by a tiny x, a tangent may overflow. So JAX's form stays wherever it works.
            curvature = abs(lax.stop_gradient(fn(_anchor(x, 1), rest[0] - 2)))
            plain = jnp.isfinite(curvature) & (curvature >= float(jnp.finfo(x.dtype).tiny))
            anchor = jnp.where(plain, 1, _anchor(x, 1))
            ratio = jnp.where(plain, x, 1 + (x - anchor) * (1 / anchor))
            return fn(anchor, *rest) * fn(ratio, *rest)
        case "rsqrt" | "integer_pow" if node.params.get("y", -1) < 0:
            anchor = _anchor(x, 1)
            return fn(anchor, *rest) * fn(1 + (x - anchor) * (1 / anchor), *rest)
    return fn(*args)


def _anchor(x: Array, default: int) -> Array:
    """Return `x` without derivatives, as the point to expand a function around.

    It is `default` where `x` is not finite, or is the function's pole, which lies 1 below that.
    """
    x = lax.stop_gradient(x)
    regular = jnp.isfinite(x) & (x != default - 1)
    return lax.select(regular, x, jnp.full_like(x, default))


def _bits(x: Array) -> Array:
    """Return the bits of a float as an integer."""
    return lax.bitcast_convert_type(x, np.dtype(f"int{jnp.finfo(x.dtype).bits}"))


def _exponent(x: Array) -> Array:
    """Return ⌊log₂ |x|⌋. It is 0 at zero, and just above the range for what is not finite."""
    x = abs(lax.stop_gradient(x))
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    field = (_bits(x) >> jnp.finfo(x.dtype).nmant).astype(np.int32)
    return lax.select(field == 0, field, field - (jnp.finfo(x.dtype).maxexp - 1))


def _rounded_down(x: Array) -> Array:
    """Round a positive float down to a power of two."""
    return lax.bitcast_convert_type(_bits(x) & -(1 << int(jnp.finfo(x.dtype).nmant)), x.dtype)
