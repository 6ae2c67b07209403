"""These are the rules for the modulus of a complex number, and its powers.

At z = 0, |z| is the tip of a cone and has no Laplacian, while |z|² is smooth. The chain rule cannot
get from one to the other, so a power is taken straight from z.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.graph import Graph, Node, Value
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.static import cheap_value
from sparselap.interpreter.walk import Match, Site, plain

_MOST_STEPS = 8  # Between a modulus and its power.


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
    """Match |z|ᵖ, for a complex z and a known p of at least 2.

    Under an even power, |z| may first be moved or multiplied by constants, as in (|z| / n)².
    """
    if node.name not in ("integer_pow", "mul", "pow", "square"):
        return None
    base, steps = _steps_from_a_modulus(node.inputs[0])
    if base is None or node.inputs[0].shape != node.outputs[0].shape:
        return None
    exponent = node.params.get("y", 2)
    if node.name == "mul" and node.inputs[1] is not node.inputs[0]:
        other, more = _steps_from_a_modulus(node.inputs[1])
        if other is None or other.inputs[0] is not base.inputs[0] or steps or more:
            return None
    if node.name == "pow":
        if node.inputs[1].shape or (known := cheap_value(node.inputs[1])) is None:
            return None
        exponent = float(known)
    if exponent < 2 or (steps and exponent % 2):
        return None
    constants = list(dict.fromkeys(v for step in steps for v in step.inputs if not v.tracked))
    linear = Graph([*base.outputs, *constants], steps, node.inputs[:1])
    operands = [*base.inputs, *constants]
    return Match(partial(_power, linear=linear, same=operands, exponent=exponent), operands)


def _steps_from_a_modulus(value: Value) -> tuple[Node | None, list[Node]]:
    """Return the `abs` of a complex number that `value` is linear in, if any, and the steps."""
    steps: list[Node] = []
    while (node := value.node) and len(tracked := [v for v in node.inputs if v.tracked]) == 1:
        if node.name == "abs":
            return node if jnp.issubdtype(tracked[0].dtype, jnp.complexfloating) else None, steps
        moves = node.has(Trait.MOVE) and len(node.inputs) == len(node.outputs) == 1
        scales = node.name == "mul" or (node.name == "div" and node.inputs[0].tracked)
        if not (moves or scales) or len(steps) == _MOST_STEPS:
            break
        value, steps = tracked[0], [node, *steps]
    return None, []


def _power(
    site: Site, *operands: Jet, linear: Graph, same: Sequence[Value], exponent: float
) -> Jet:
    """Differentiate g(|z|)ᵖ as a power of g(Re z)² + g(Im z)².

    The function g is `linear`, the moves and constant factors between the modulus and its power.
    """

    def of(z: Array, *constants: Array) -> Array:
        re, im = (lax.square(linear.evaluate(x, *constants)[0]) for x in (z.real, z.imag))
        square = re + im
        if exponent % 2 == 0:
            return square ** int(exponent // 2)
        # The last term lets an infinite Jacobian show as NaN, where the select would drop it.
        raised = jnp.where(square == 0, 1, square) ** (exponent / 2)
        return jnp.where(square == 0, 0, raised) + 0 * square

    jaxpr = jax.make_jaxpr(of)(*(value.aval for value in same))
    (y,) = site.call(jaxpr, list(map(plain, operands)), same)
    assert isinstance(y, Jet)
    return Jet(site.value, y.jacobian, y.laplacian)
