"""Softmax and logsumexp in centred form, which stays accurate when the softmax saturates.

The mean Σⱼ pⱼ Jⱼ is constant along the softmax's axis. For sparse logits it is therefore one small
dense term beside their narrow ones, and a later product with V contracts only that term's scale.
This is the two-step softmax: no array of directions × rows × columns exists at any point.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.custom_hessian.softmax_graph import (
    Axes,
    Softmax,
    custom_softmax,
    is_unary_custom,
    other_factor,
    softmax_of,
    sum_behind,
)
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, total
from sparselap.interpreter.magnitudes import unless_flat
from sparselap.interpreter.pushforwards import derivative_graph
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Jacobian


def _centred(
    site: Site, logits: Jet, p: Array, axes: Axes
) -> tuple[Jacobian, Jacobian, Array | None]:
    """m = Σ p J,  c = J - m,  t = L + Σ c²."""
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
    """J = p c,  L = p (t - Σ p t)."""
    p = site.value
    if order:
        moved = None if logits.laplacian is None else logits.laplacian.transpose(order)
        logits = Jet(
            logits.value.transpose(order), sparsity.transpose(logits.jacobian, order), moved
        )
    _, centred, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else p * (t - (p * t).sum(axes, keepdims=True))
    return Jet(p, sparsity.scale(centred, p), laplacian)


def _logsumexp(site: Site, logits: Jet, *, axes: Axes) -> Jet:
    """J = m,  L = Σ p t."""
    p = jax.nn.softmax(logits.value, axes)
    mean, _, t = _centred(site, logits, p, axes)
    laplacian = None if t is None else (p * t).sum(axes).reshape(site.shape)
    return Jet(site.value, sparsity.reshape(mean, site.shape), laplacian)


def match_softmax(node: Node) -> Match | None:
    found = softmax_of(node)
    return found and Match(partial(_softmax, axes=found.axes, order=found.order), [found.operand])


def match_logsumexp(node: Node) -> Match | None:
    """log Σ exp(a), or a `custom_jvp` function whose rule is Σ softmax(a) t."""
    if node.name == "log" and jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
        absolute = node.inputs[0].made_by("abs")
        summed = sum_behind((absolute or node).inputs[0], keepdims=False)
        exp = summed and summed.operand.made_by("exp")
        if summed and exp and exp.outputs[0].dtype == node.outputs[0].dtype:
            return Match(partial(_logsumexp, axes=summed.axes), exp.inputs)
    elif is_unary_custom(node):
        graph = derivative_graph(node, [0])
        summed = sum_behind(graph.outputs[0], keepdims=False)
        p = summed and other_factor(summed.operand, graph.inputs[1])
        if (
            summed
            and p
            and p.node
            and p.node.inputs == graph.inputs[:1]
            and custom_softmax(p.node) == Softmax(graph.inputs[0], summed.axes)
        ):
            return Match(partial(_logsumexp, axes=summed.axes), node.inputs)
    return None
