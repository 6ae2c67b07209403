"""Rules for the modulus of a complex number, and its powers.

At z = 0, |z| is the tip of a cone and has no Laplacian, while |z|² is smooth. The chain rule cannot
get from one to the other, so a power is taken straight from z.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.static import cheap_value
from sparselap.interpreter.walk import Match, Site


def modulus(site: Site, z: Jet) -> Jet:
    """Differentiate |z| for a complex z.

    With w = J z̄ / |z|:  J = Re w,  L = Re(L z̄ / |z|) + Σ (Im w)² / |z|.
    At a zero, J is zero as in JAX, and L is NaN unless z is constant there to second order.
    """
    zero = z.value == 0
    size = jnp.where(zero, 1, site.value)
    phase = jnp.where(zero, 1, z.value.conj() * (1 / size))
    turned = sparsity.scale(sparsity.apply_scales(sparsity.add(z.jacobian, cancelling=True)), phase)
    along = sparsity.real_part(turned)
    across = sparsity.scale(sparsity.imaginary_part(turned), 1 / jnp.sqrt(size))
    curved, bending = times(phase, z.laplacian), site.inner(across, across)
    laplacian = total(None if curved is None else curved.real, bending)
    if laplacian is not None:
        parts = (curved, bending, site.inner(along, along))
        moves = jnp.stack([zero & (part != 0) for part in parts if part is not None]).any(0)
        # As 0 / 0, since a NaN constant would trip `jax_debug_nans`.
        laplacian = jnp.where(zero, 0, laplacian) / ~moves
    return Jet(site.value, sparsity.scale(along, ~zero), laplacian)


def power(node: Node) -> Match | None:
    """Match |z|ᵖ, for a complex z and a known p of at least 2."""
    if node.name not in ("integer_pow", "mul", "pow", "square"):
        return None
    if (z := _under_modulus(node.inputs[0])) is None or z.shape != node.outputs[0].shape:
        return None
    exponent = node.params.get("y", 2)
    if node.name == "mul" and _under_modulus(node.inputs[1]) is not z:
        return None
    if node.name == "pow":
        if node.inputs[1].shape or (known := cheap_value(node.inputs[1])) is None:
            return None
        exponent = float(known)
    return Match(partial(_power, source=z, exponent=exponent), [z]) if exponent >= 2 else None


def _under_modulus(value: Value) -> Value | None:
    """Return z if `value` is |z| for a complex z."""
    node = value.made_by("abs")
    is_complex = node and jnp.issubdtype(node.inputs[0].dtype, jnp.complexfloating)
    return node.inputs[0] if node and is_complex and value.tracked else None


def _power(site: Site, z: Jet, *, source: Value, exponent: float) -> Jet:
    """Differentiate |z|ᵖ as a power of Re(z)² + Im(z)²."""

    def of(z: Array) -> Array:
        square = lax.square(z.real) + lax.square(z.imag)
        if exponent % 2 == 0:
            return square ** int(exponent // 2)
        return jnp.where(square == 0, 0, jnp.where(square == 0, 1, square) ** (exponent / 2))

    (y,) = site.call(jax.make_jaxpr(of)(source.aval), [z], [source])
    assert isinstance(y, Jet)
    return Jet(site.value, y.jacobian, y.laplacian)
