"""These are closed forms for `slogdet` and `det`, each from one LU factorisation."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.custom_hessian.factors import Factors, permuted, rank_revealing
from sparselap.custom_hessian.matrix_graph import matrix_axes
from sparselap.custom_hessian.traces import Traces, local_axis, trace_of_product
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, Result, times, total
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Contraction, Jacobian

_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_Three = tuple[Array, Array, Array]
_LARGEST_WRITTEN_OUT = 3  # Up to this size, JAX's own arithmetic is cheaper than a factorisation.


def match_slogdet(node: Node, traces: Callable[..., Traces] = Traces.of) -> Match | None:
    """Match `jnp.linalg.slogdet`. With `kernels=True`, a kernel stands in for `traces`."""
    if node.name != "custom_jvp_call" or len(node.outputs) != 2:
        return None
    real = jnp.issubdtype(node.inputs[0].dtype, jnp.floating)
    for method in (None, "qr") if real else (None,):
        if (order := matrix_axes(node, partial(jnp.linalg.slogdet, method=method))) is not None:
            rule = partial(_slogdet, order=order, traces=traces)
            return Match(rule, node.inputs, has_mask=False)
    return None


def _slogdet(
    site: Site, a: Jet, *, order: tuple[int, ...], traces: Callable[..., Traces]
) -> Sequence[Result]:
    """Differentiate `slogdet`, whose matrices lie on the last two of the axes in `order`.

    For g = log det A:  Jg = tr M,  Lg = tr(L A⁻¹) - Σ tr(M M),  where M = J A⁻¹.
    The sign s of a complex A is exp(i Im g):  J = i s Im Jg,  L = s (i Im Lg - Σ (Im Jg)²).
    """
    sign, logarithm, inverse = _with_inverse(a.value.transpose(order))
    jacobian, square = _traces(site, sparsity.transpose(a.jacobian, order), inverse, traces)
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


def _traces(
    site: Site, jacobian: Jacobian, inverse: Array, traces: Callable[..., Traces]
) -> tuple[Jacobian, Array | None]:
    """Return tr M, which is a Jacobian, and Σ tr(M M) over the directions, for M = J A⁻¹."""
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
    """Split A⁻¹ into G + v wᵀ, with v wᵀ through the row and the column of its largest entry.

    That part grows as A turns singular. Kept apart, it cancels before it is squared.
    """
    fixed, positions = lax.stop_gradient(inverse), jnp.arange(inverse.shape[-1])
    in_row = jnp.abs(fixed).max(-1).argmax(-1, keepdims=True) == positions
    row = jnp.where(in_row[..., None], fixed, 0).sum(-2)
    in_column = jnp.abs(row).argmax(-1, keepdims=True) == positions
    v = jnp.where(in_column[..., None, :], fixed, 0).sum(-1)
    w = row / jnp.where(in_column, row, 0).sum(-1, keepdims=True)
    return inverse - v[..., :, None] * w[..., None, :], v, w


@jax.custom_jvp
def _with_inverse(a: Array) -> _Three:
    """Return sign det A, log |det A| and A⁻¹."""
    factors = Factors.of(a)
    sign = jnp.sign(factors.pivots).prod(-1) * factors.parity
    return sign, jnp.log(jnp.abs(factors.pivots)).sum(-1), factors.inverse()


@_with_inverse.defjvp
def _with_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Three, _Three]:
    """Differentiate all three results through the inverse, so that A is factored only once."""
    sign, logarithm, inverse = _with_inverse(*primals)
    trace = trace_of_product(tangents[0], inverse)
    turn = 1j * trace.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return (sign, logarithm, inverse), (
        turn,
        trace.real,
        -_matmul(_matmul(inverse, tangents[0]), inverse),
    )


def match_det(node: Node, traces: Callable[..., Traces] = Traces.of) -> Match | None:
    """Match `jnp.linalg.det`. With `kernels=True`, a kernel stands in for `traces`."""
    order = matrix_axes(node, jnp.linalg.det) if len(node.outputs) == 1 else None
    if order is None or node.inputs[0].shape[order[-1]] <= _LARGEST_WRITTEN_OUT:
        return None
    return Match(partial(_det, order=order, traces=traces), node.inputs, has_mask=False)


def _det(site: Site, a: Jet, *, order: tuple[int, ...], traces: Callable[..., Traces]) -> Jet:
    """Differentiate `det` without dividing by it, so that singular matrices come out right.

    With the adjugate adj = c (u G + v wᵀ), g = tr(J G) and h = wᵀ J v:
    J = tr(J adj),  L = tr(L adj) + c Σ [u (g² - tr(J G J G)) + 2 (g h - wᵀ J G J v)].
    """
    matrix = a.value.transpose(order)
    c, u, g, v, w = _at_smallest_pivot(matrix)
    adjugate = c[..., None, None] * (u[..., None, None] * g + v[..., :, None] * w[..., None, :])
    jacobian, spec = sparsity.transpose(a.jacobian, order), partial(Contraction.of, batch=c.ndim)
    laplacian = (
        None if a.laplacian is None else trace_of_product(a.laplacian.transpose(order), adjugate)
    )
    # A determinant is linear in each row, so a direction that moves one row adds no curvature.
    if site.interpreter.second_order and local_axis(jacobian) is None:
        t = traces(site, jacobian, g, v, w, u)
        parts = times(u, site.inner(t.g, t.g)), times(2, site.inner(t.g, t.h)), times(-1, t.square)
        laplacian = total(laplacian, times(c, total(*parts)))
    value = _with_slope(c * u, matrix, adjugate)
    return Jet(value, sparsity.contract(jacobian, adjugate, spec("ij,ji->")), laplacian)


@jax.custom_jvp
def _with_slope(value: Array, matrix: Array, adjugate: Array) -> Array:
    """Return the determinant `value`, with a derivative from the adjugate. An LU's may be NaN."""
    return value


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _with_slope(*primals), trace_of_product(tangents[1], primals[2])


def _at_smallest_pivot(a: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Split the determinant and the inverse of A into parts that are finite if A is singular.

    They are c, u, G, v and w.
    With u the smallest pivot of A's LU factors, det A = c u and A⁻¹ = G + v wᵀ / u, where c, G, v
    and w stay moderate as A turns singular. In the derivatives of det A the 1 / u² terms cancel
    exactly, so writing them out keeps the accuracy that the route through `slogdet` would lose.
    """
    factors, columns = rank_revealing(a)
    pivots, eye = factors.pivots, np.eye(a.shape[-1], dtype=bool)
    sizes = lax.stop_gradient(jnp.abs(pivots))
    smallest = sizes.argmin(-1, keepdims=True) == jnp.arange(len(eye))
    largest = jnp.where(sizes.any(-1, keepdims=True), sizes.max(-1, keepdims=True), 1)
    # A second zero pivot moves by a rounding error, which leaves all three results finite.
    others = jnp.where(pivots == 0, largest * jnp.finfo(a.dtype).eps, pivots)
    regular = factors._replace(
        lu=jnp.where(eye, jnp.where(smallest, largest, others)[..., None], factors.lu)
    )
    inverse = regular.inverse()
    v = largest * regular.solve_upper(smallest[..., None].astype(a.dtype))[..., 0]
    w = largest * jnp.where(smallest[..., None], inverse, 0).sum(-2)
    others = jnp.where(smallest, 1, others)
    size = jnp.abs(others)
    c = factors.parity * (others / size).prod(-1) * jnp.exp(jnp.log(size).sum(-1))
    u = jnp.where(smallest, pivots, 0).sum(-1)
    g, back = inverse - v[..., :, None] * (w / largest)[..., None, :], columns.argsort(-1)
    return c, u, permuted(g, back, -2), permuted(v, back, -1), w
