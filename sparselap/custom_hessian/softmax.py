"""These rules for softmax and logsumexp use a centred form, which is accurate when they saturate.

With the weights p = softmax(a), and the Jacobian J and the Laplacian L of the logits a:

    m = Σⱼ pⱼ Jⱼ        c = J - m        t = L + Σ_d c[d]²

The mean m is constant along the softmax's axis. For sparse logits it is therefore one small dense
term beside their narrow ones, and a later product with V contracts only that term's scale. This is
the two-step softmax: no array of directions × rows × columns exists at any point.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.custom_hessian.softmax_graph import Axes, find_logsumexp, find_softmax
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, total
from sparselap.interpreter.magnitudes import unless_flat
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Jacobian


def _centred(
    site: Site, logits: Jet, p: Array, axes: Axes
) -> tuple[Jacobian, Jacobian, Array | None]:
    """Return the mean m = Σ p J over `axes`, the centred Jacobian c = J - m, and t = L + Σ c²."""
    shape = logits.jacobian.shape
    mean = sparsity.sum_over(logits.jacobian, axes, p)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    centred = sparsity.add(
        logits.jacobian, sparsity.broadcast(sparsity.scale(mean, -1), shape, kept)
    )
    squares = site.inner(centred, centred)
    squares = None if squares is None else unless_flat(squares, p)
    return mean, centred, total(logits.laplacian, squares)


def _softmax(site: Site, logits: Jet, *, axes: Axes, order: Axes) -> Jet:
    """A softmax has J = p c and L = p (t - Σ p t). The logits are first transposed by `order`."""
    p = site.value
    if order:
        moved = None if logits.laplacian is None else logits.laplacian.transpose(order)
        logits = Jet(
            logits.value.transpose(order), sparsity.transpose(logits.jacobian, order), moved
        )
    _, centred, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else p * (t - (p * t).sum(axes, keepdims=True))
    return Jet(p, sparsity.scale(centred, _unless_saturated(p, axes)), laplacian)


def _unless_saturated(p: Array, axes: Axes) -> Array:
    """Return the weights p, with zero for one that has all the weight.

    Its J and m are equal. They are stored apart, so they would cancel only after later rules have
    added to one of them, and a huge J would round that away.
    """
    large = abs(p - 1) < 0.25  # Weights may be complex.
    rest = jnp.where(large, 0, abs(p)).sum(axes, keepdims=True)
    return jnp.where(large & (rest < float(jnp.finfo(p.dtype).eps) ** 2), 0, p)


def _logsumexp(site: Site, logits: Jet, *, axes: Axes) -> Jet:
    """A logsumexp has J = m and L = Σ p t."""
    p = jax.nn.softmax(logits.value, axes)
    mean, _, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else (p * t).sum(axes).reshape(site.shape)
    return Jet(site.value, sparsity.reshape(mean, site.shape), laplacian)


def match_softmax(node: Node) -> Match | None:
    """Return the softmax rule, applied to the logits, if `node` is the last step of a softmax."""
    found = find_softmax(node)
    return found and Match(partial(_softmax, axes=found.axes, order=found.order), [found.operand])


def match_logsumexp(node: Node) -> Match | None:
    """Return the logsumexp rule, applied to the logits, if `node` is the last step of one."""
    found = find_logsumexp(node)
    return found and Match(partial(_logsumexp, axes=found.axes), [found.operand])
