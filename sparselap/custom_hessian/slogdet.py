"""The sign and logarithm of a determinant, from one factorisation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.custom_hessian import lu
from sparselap.custom_hessian.fused_traces import traces
from sparselap.custom_hessian.recognition import matrix_axes
from sparselap.custom_hessian.traces import local_axis, trace_of_product
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Contraction, Jacobian

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def match(node: Node) -> Match | None:
    if node.name != "custom_jvp_call" or len(node.outputs) != 2:
        return None
    real = jnp.issubdtype(node.inputs[0].dtype, jnp.floating)
    for method in (None, "qr") if real else (None,):
        if (order := matrix_axes(node, partial(jnp.linalg.slogdet, method=method))) is not None:
            return Match(partial(_slogdet, order=order), node.inputs)
    return None


def _slogdet(site: Site, a: Jet, *, order: tuple[int, ...]) -> list[Jet | Any]:
    """For g = log det A:  Jg = tr M,  Lg = tr(L A⁻¹) - Σ tr(M M),  where M = J A⁻¹.

    The sign s of a complex A is exp(i Im g):  J = i s Im Jg,  L = s (i Im Lg - Σ (Im Jg)²).
    """
    sign, logarithm, inverse = _factorise(a.value.transpose(order))
    jacobian, square = _traces(site, sparsity.transpose(a.jacobian, order), inverse)
    laplacian = times(-1, square)
    if a.laplacian is not None:
        laplacian = total(laplacian, trace_of_product(a.laplacian.transpose(order), inverse))
    if not jnp.iscomplexobj(sign):
        return [sign, Jet(logarithm, jacobian, laplacian)]
    real, imaginary = (None, None) if laplacian is None else (laplacian.real, laplacian.imag)
    angle = sparsity.imaginary_part(jacobian)
    turn = total(times(1j, imaginary), times(-1, site.inner(angle, angle)))
    return [
        Jet(
            sign, sparsity.scale(sparsity.convert(angle, sign.dtype), 1j * sign), times(sign, turn)
        ),
        Jet(logarithm, sparsity.real_part(jacobian), real),
    ]


def _traces(site: Site, jacobian: Jacobian, inverse: Array) -> tuple[Jacobian, Array | None]:
    """tr M and Σ tr(M M)."""
    batch = inverse.ndim - 2
    spec = partial(Contraction.of, batch=batch)
    if axis := local_axis(jacobian):
        # Each direction moves one row, so M has rank one, and tr(M M) = (tr M)²: O(n²).
        own = sparsity.contract(jacobian, inverse, spec(f"ij,ji->{axis}"))
        return sparsity.sum_over(own, [batch]), site.inner(own, own, spec("i,i->"))
    if not site.interpreter.second_order:
        return sparsity.contract(jacobian, inverse, spec("ij,ji->")), None
    g, h, square = traces(site, jacobian, *_split(inverse))
    return sparsity.add(g, h), total(square, site.inner(h, h))


def _split(inverse: Array) -> tuple[Array, Array, Array]:
    """G, v and w, with v wᵀ through the row and the column of the largest entry."""
    fixed, positions = lax.stop_gradient(inverse), jnp.arange(inverse.shape[-1])
    in_row = jnp.abs(fixed).max(-1).argmax(-1, keepdims=True) == positions
    row = jnp.where(in_row[..., None], fixed, 0).sum(-2)
    in_column = jnp.abs(row).argmax(-1, keepdims=True) == positions
    v = jnp.where(in_column[..., None, :], fixed, 0).sum(-1)
    w = row / jnp.where(in_column, row, 0).sum(-1, keepdims=True)
    return inverse - v[..., :, None] * w[..., None, :], v, w


@jax.custom_jvp
def _factorise(a: Array) -> tuple[Array, Array, Array]:
    """sign det A, log |det A| and A⁻¹."""
    factors = lu.Factors.of(a)
    sign = jnp.sign(factors.pivots).prod(-1) * factors.parity
    return sign, jnp.log(jnp.abs(factors.pivots)).sum(-1), factors.inverse()


@_factorise.defjvp
def _factorise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    sign, logarithm, inverse = _factorise(*primals)
    trace = trace_of_product(tangents[0], inverse)
    turn = 1j * trace.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return (sign, logarithm, inverse), (
        turn,
        trace.real,
        -_matmul(_matmul(inverse, tangents[0]), inverse),
    )
