"""This module computes the kinetic energy from the derivatives of a wave function's logarithm."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from sparselap import sparsity
from sparselap.frontend import arguments
from sparselap.interpreter.jet import Jet, is_jet, times, total, value_of


def kinetic(outputs: PyTree) -> Array:
    """Return -½ (L + Σ J²) for the Jacobian J and the Laplacian L of log ψ.

    `outputs` is the jet of log ψ, or the pair `(sign or phase, log|ψ|)`.
    """
    parts = list(outputs) if isinstance(outputs, tuple | list) and len(outputs) == 2 else [outputs]
    _check_form(outputs, [value_of(part) for part in parts])
    *phase, logarithm = parts
    if phase and _has_derivatives(phase[0]):
        _check_order(phase[0], logarithm)
    jets = [_log_phase(part) for part in phase if isinstance(part, Jet)]
    jets += [logarithm] if isinstance(logarithm, Jet) else []
    values = [value_of(part) for part in (logarithm, *jets)]
    shape, dtype = jnp.broadcast_shapes(*(v.shape for v in values)), jnp.result_type(*values)
    energy = None
    if jets:
        jacobian = sparsity.add(
            *(sparsity.broadcast(jet.astype(dtype).jacobian, shape) for jet in jets)
        )
        energy = times(
            -0.5, total(*(jet.laplacian for jet in jets), sparsity.inner(jacobian, jacobian))
        )
    return (
        jnp.zeros(shape, dtype) if energy is None else jnp.broadcast_to(energy.astype(dtype), shape)
    )


def _log_phase(phase: Jet) -> Jet:
    """Return the phase's part of log ψ: i θ for a real angle θ, and log s for a complex s.

    A real sign has zero derivatives, so it does no harm to read it as an angle.
    """
    if not jnp.iscomplexobj(phase.value):
        angle = phase.astype(jnp.result_type(phase.value, 1j))
        return Jet(1j * angle.value, sparsity.scale(angle.jacobian, 1j), times(1j, angle.laplacian))
    jacobian = sparsity.scale(phase.jacobian, 1 / phase.value)
    laplacian = total(
        times(1 / phase.value, phase.laplacian), times(-1, sparsity.inner(jacobian, jacobian))
    )
    return Jet(jnp.log(phase.value), jacobian, laplacian)


def _check_form(outputs: PyTree, values: list[PyTree]) -> None:
    """Raise unless `values`, the parts of `outputs`, are a logarithm or a sign and a logarithm."""
    if not all(isinstance(value, Array) for value in values):
        found = f"the pytree {jax.tree.structure(outputs, is_jet)}"
    elif not jnp.issubdtype(values[-1].dtype, jnp.inexact):
        found = f"a logarithm of dtype {values[-1].dtype}"
    elif values[0].shape not in ((), values[-1].shape):
        found = f"a sign of shape {values[0].shape} with a logarithm of shape {values[-1].shape}"
    else:
        return
    raise arguments.error(
        TypeError,
        f"log_psi returned {found}. It must return log ψ as one floating array, or the pair "
        "(sign or phase, log|ψ|) with equal shapes; use `has_aux=True` for extra outputs.",
    )


def _has_derivatives(part: Jet | Array) -> bool:
    """Say whether the Jacobian or the Laplacian of `part` may be non-zero."""
    return isinstance(part, Jet) and not (part.jacobian.is_zero and part.laplacian is None)


def _check_order(first: Jet, second: Jet | Array) -> None:
    """Refuse a pair that looks like (log|ψ|, sign), as from `logsumexp(return_sign=True)`.

    It would otherwise pass for an angle and a logarithm.
    """
    if not _has_derivatives(second):
        found = "second part has no derivatives"
    elif jnp.iscomplexobj(value_of(second)) and not jnp.iscomplexobj(first.value):
        found = "second part is complex"
    else:
        return
    raise arguments.error(
        ValueError,
        f"log_psi returned a pair whose first part has derivatives and whose {found}, but the "
        "order is (sign or phase, log|ψ|). If the pair is (log|ψ|, sign), as from "
        "`logsumexp(return_sign=True)`, swap it. If ψ is a pure phase, return log ψ as one complex "
        "array: `1j * angle`, or `jnp.log(phase)`.",
    )
