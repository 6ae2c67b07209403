"""These are the rules for reductions over axes."""

import math

import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.rules.linear import linear_jets
from sparselap.interpreter.walk import Rule, Site

# A sum of at most this many slices, each of at least this size, is faster as a chain of adds.
_MOST_SLICES, _SMALLEST_SLICE = 24, 2**13


def _sum(site: Site, x: Jet) -> Jet:
    """Sum the Jacobian and the Laplacian as the value is, in forms that XLA compiles well."""
    axes, shape = site.params["axes"], x.jacobian.shape
    jacobian = sparsity.sum_over(x.jacobian, axes)
    short = len(axes) == 1 and axes[0] < len(shape) - 1 and 1 < shape[axes[0]] <= _MOST_SLICES
    if short and math.prod(site.shape) >= _SMALLEST_SLICE and x.laplacian is not None:
        # Stored here: fused into a later transpose or concatenation, the chain is not vectorised.
        laplacian = sparsity.cpu_barrier(sparsity.unrolled_sum(x.laplacian, axes[0]))
        return Jet(site.value, jacobian, laplacian)
    y = linear_jets(site, [x], jacobian)[0]
    if axes != (len(shape) - 1,):
        return y
    # On a GPU, XLA makes a tiled kernel of a row's sum that is broadcast back, as in a layer norm.
    # It then searches the tilings anew for each operation that it fuses in, Jacobians and all.
    fenced = None if y.laplacian is None else sparsity.cuda_barrier(y.laplacian)
    return Jet(sparsity.cuda_barrier(y.value), jacobian, fenced)


def _extreme(site: Site, x: Jet) -> Jet:
    """Give a maximum or a minimum the derivatives of its winner. Ties share equally, as in JAX."""
    axes = tuple(site.params["axes"])
    chosen = x.value == jnp.expand_dims(site.value, axes)
    share = 1 / chosen.sum(axes, dtype=x.jacobian.dtype)
    jacobian = sparsity.scale(sparsity.sum_over(sparsity.select(x.jacobian, chosen), axes), share)
    laplacian = None if x.laplacian is None else jnp.where(chosen, x.laplacian, 0).sum(axes) * share
    return Jet(site.value, jacobian, laplacian)


def _product(site: Site, x: Jet) -> Jet:
    """Differentiate a product by multiplying halves until one element is left.

    Nothing is divided, so zeros are safe, and a Jacobian widens only as fast as it has to.
    """
    axes = tuple(site.params["axes"])
    length = math.prod(x.jacobian.shape[axis] for axis in axes)
    if not length:
        return Jet(site.value, sparsity.sum_over(x.jacobian, axes))

    def tree(array: Array) -> Array:
        """Multiply the elements along the reduced axes pairwise, as a binary tree."""
        array = jnp.moveaxis(array, axes, range(len(axes))).reshape(length, *site.shape)
        odd = []
        while len(array) > 1:
            if len(array) % 2:
                odd.append(array[-1])
            even = len(array) // 2 * 2
            array = lax.slice_in_dim(array, 0, even, 2) * lax.slice_in_dim(array, 1, even, 2)
        return math.prod(odd, start=array[0])

    return site.rewritten(tree, x)


RULES: dict[str, Rule] = {
    "reduce_sum": _sum,
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "reduce_prod": _product,
}
