"""Reductions over axes."""

import math

import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.rules.linear import linear
from sparselap.interpreter.walk import Rule, Site


def _extreme(site: Site, x: Jet) -> Jet:
    """The derivatives of the chosen element; ties share equally, as they do in JAX."""
    axes = tuple(site.params["axes"])
    chosen = x.value == jnp.expand_dims(site.value, axes)
    share = 1 / chosen.sum(axes, dtype=x.jacobian.dtype)
    jacobian = sparsity.scale(sparsity.sum_over(sparsity.select(x.jacobian, chosen), axes), share)
    laplacian = None if x.laplacian is None else jnp.where(chosen, x.laplacian, 0).sum(axes) * share
    return Jet(site.value, jacobian, laplacian)


def _product(site: Site, x: Jet) -> Jet:
    """Multiply halves until one element is left: no division, so zeros are safe, and a
    Jacobian widens only as fast as it has to."""
    axes = tuple(site.params["axes"])
    length = math.prod(x.jacobian.shape[axis] for axis in axes)
    if not length:
        return Jet(site.value, sparsity.sum_over(x.jacobian, axes))

    def tree(array: Array) -> Array:
        array = jnp.moveaxis(array, axes, range(len(axes))).reshape(length, *site.shape)
        odd = []
        while len(array) > 1:
            if len(array) % 2:
                odd.append(array[-1])
            even = len(array) // 2 * 2
            array = lax.slice_in_dim(array, 0, even, 2) * lax.slice_in_dim(array, 1, even, 2)
        return math.prod(odd, start=array[0])

    (result,) = site.interpret(tree, x)
    return Jet(site.value, result.jacobian, result.laplacian)


RULES: dict[str, Rule] = {
    "reduce_sum": linear(lambda site, jacobian: sparsity.sum_over(jacobian, site.params["axes"])),
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "reduce_prod": _product,
}
