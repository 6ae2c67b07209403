"""The determinant, from one factorisation and without dividing by it.

With u the smallest pivot of A's LU factors, det A = c u and A⁻¹ = G + v wᵀ / u, where c, G, v and w
stay moderate as A turns singular. In the derivatives of det A the 1 / u² terms cancel exactly, so
writing them out keeps the accuracy that the route through `slogdet` would lose.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.custom_hessian import lu
from sparselap.custom_hessian.fused_traces import traces
from sparselap.custom_hessian.recognition import matrix_axes
from sparselap.custom_hessian.traces import local_axis, trace_of_product
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Contraction

_LARGEST_WRITTEN_OUT = 3  # Up to this size, JAX's own arithmetic is cheaper than a factorisation.


def match(node: Node) -> Match | None:
    order = matrix_axes(node, jnp.linalg.det) if len(node.outputs) == 1 else None
    if order is None or node.inputs[0].shape[order[-1]] <= _LARGEST_WRITTEN_OUT:
        return None
    return Match(partial(_det, order=order), node.inputs)


def _det(site: Site, a: Jet, *, order: tuple[int, ...]) -> Jet:
    """With adj = c (u G + v wᵀ), g = tr(J G) and h = wᵀ J v:

    J = tr(J adj),  L = tr(L adj) + c Σ [u (g² - tr(J G J G)) + 2 (g h - wᵀ J G J v)].
    """
    matrix = a.value.transpose(order)
    c, u, g, v, w = _factorise(matrix)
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
    """`value`, whose derivative comes from the adjugate: that of a singular LU is NaN."""
    return value


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _with_slope(*primals), trace_of_product(tangents[1], primals[2])


def _factorise(a: Array) -> tuple[Array, Array, Array, Array, Array]:
    """c, u, G, v and w."""
    factors = lu.Factors.of(a)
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
    return c, u, inverse - v[..., :, None] * (w / largest)[..., None, :], v, w
