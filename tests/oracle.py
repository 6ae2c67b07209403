"""Plain autodiff as the reference for values, and measures of a traced program's structure."""

import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import sparselap
from benchmarks import floor
from sparselap import compat, sparsity
from sparselap.frontend.call import Call
from sparselap.frontend.options import Options
from sparselap.interpreter.jet import is_jet
from tests.effort import sparsest

WHOLE = 10**9  # A `chunk_size` that gives one window.


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def autodiff(fn, *args, reverse=False):
    """(value, Jacobian, the Hessian's diagonal) for each output leaf, with the inputs' axis first.
    `reverse` is for a `custom_vjp`."""
    flat, unravel = ravel_pytree(args)

    def leaves(z):
        return [jnp.asarray(y) for y in jax.tree.leaves(fn(*unravel(z)))]

    def floats(z):
        return [y if jnp.issubdtype(y.dtype, jnp.inexact) else 0.0 * y for y in leaves(z)]

    def along(v):
        return jax.jvp(lambda z: jax.jvp(floats, (z,), (v,))[1], (flat,), (v,))

    if reverse:
        first = [jnp.moveaxis(y, -1, 0) for y in jax.jacrev(floats)(flat)]
        hessians = jax.jacrev(jax.jacrev(floats))(flat)
        diagonal = [jnp.moveaxis(jnp.diagonal(y, 0, -2, -1), -1, 0) for y in hessians]
    else:
        first, diagonal = jax.vmap(along)(jnp.eye(flat.size, dtype=flat.dtype))
    return list(zip(leaves(flat), first, diagonal, strict=True))


def reference(fn, *args, reverse=False):
    """(value, Jacobian, Laplacian) for each output leaf."""

    def differentiate(*args):
        return [(y, j, h.sum(0)) for y, j, h in autodiff(fn, *args, reverse=reverse)]

    return jax.device_get(jax.jit(differentiate)(*args))


def computed(fn, *args, threshold="auto", **options):
    """The same from sparselap. A plain output claims that its derivatives are zero."""
    outputs = jax.jit(sparselap.forward_laplacian(fn, threshold, **options))(*args)
    leaves, structure = jax.tree.flatten(outputs, lambda y: isinstance(y, sparselap.Triple))
    assert structure == jax.tree.structure(jax.eval_shape(fn, *args))
    size = sum(np.size(leaf) for leaf in jax.tree.leaves(args))
    return [
        jax.device_get(jax.tree.leaves(y))
        if isinstance(y, sparselap.Triple)
        else (np.asarray(y), np.zeros((size, *y.shape)), np.zeros(y.shape))
        for y in leaves
    ]


def assert_close(got, want, rtol=1e-8, message=""):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, message
    assert np.isfinite(want).all(), "the reference is not finite"
    atol = rtol / 100 * np.abs(1.0 * want).max(initial=1)
    np.testing.assert_allclose(1.0 * got, 1.0 * want, rtol, atol, err_msg=message)


def assert_agrees(
    fn, *args, thresholds=(0, 4, "auto"), reverse=False, expected=None, rtol=1e-8, **options
):
    expected = expected or reference(fn, *args, reverse=reverse)
    for threshold in sparsest(thresholds):
        for got, want in zip(
            computed(fn, *args, threshold=threshold, **options), expected, strict=True
        ):
            for name, a, b in zip(("value", "Jacobian", "Laplacian"), got, want, strict=True):
                assert_close(a, b, rtol, message=f"{name} at threshold {threshold}")


def jets(fn, args, threshold, chunk_size=WHOLE):
    outputs, _ = Call.of("forward_laplacian", fn, args, {}, None, False).propagate(
        Options(threshold, chunk_size)
    )
    return jax.tree.leaves(outputs, is_jet)


def mask_of(output):
    """Booleans (D, *shape): where sparselap holds a derivative."""
    return sparsity.dependencies(output.jacobian) if is_jet(output) else False


def masks(fn, *args, threshold=1.0):
    found = []
    jax.eval_shape(lambda *args: found.extend(map(mask_of, jets(fn, args, threshold))), *args)
    return found


def assert_exact_mask(fn, *args):
    """The numbers are right, and the mask holds the true non-zeros and nothing else."""
    expected = reference(fn, *args)
    assert_agrees(fn, *args, expected=expected, thresholds=(0, 1.0))
    for found in (masks(fn, *args), jax.tree.leaves(sparselap.jacobian_sparsity(fn, *args))):
        for mask, (_, jacobian, _) in zip(found, expected, strict=True):
            np.testing.assert_array_equal(mask, jacobian != 0)


def equations(jaxpr):
    """All equations, nested ones too."""
    return (inner for eqn in jaxpr.eqns for inner in compat.equations(eqn))


def traced(fn, *args, threshold="auto", chunk_size=WHOLE, **options):
    return jax.make_jaxpr(sparselap.laplacian(fn, threshold, chunk_size=chunk_size, **options))(
        *args
    )


def largest_array(fn, *args, **options):
    """The element count of the largest array or constant in the Laplacian's jaxpr."""
    jaxpr = traced(fn, *args, **options)
    variables = [v for eqn in equations(jaxpr) for v in (*eqn.invars, *eqn.outvars)]
    return max(math.prod(getattr(v.aval, "shape", ())) for v in variables)


def primitives(fn, *args, **options):
    return Counter(eqn.primitive.name for eqn in equations(traced(fn, *args, **options)))


def dot_flops(fn, *args, **options):
    return floor.dot_flops(traced(fn, *args, **options))
