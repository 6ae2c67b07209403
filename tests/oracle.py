"""Plain autodiff as the reference for values, and measures of a traced program's structure."""

import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import sparselap
from sparselap import sparsity
from sparselap.interpreter.compat import opened
from sparselap.interpreter.jet import Jet
from sparselap.tracing import Call


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def reference(fn, *args, reverse=False):
    """(value, Jacobian, Laplacian) for each output leaf, from the whole Hessian."""
    mode = jax.jacrev if reverse else jax.jacfwd

    def differentiate(*args):
        flat, unravel = ravel_pytree(args)

        def parts(z):  # Real outputs only, as reverse mode requires.
            leaves = jax.tree.leaves(fn(*unravel(z)))
            return [jnp.stack([jnp.real(y), jnp.imag(y)]).astype(flat.dtype) for y in leaves]

        results = []
        values = map(jnp.asarray, jax.tree.leaves(fn(*args)))
        for y, first, second in zip(
            values, mode(parts)(flat), mode(mode(parts))(flat), strict=True
        ):
            both = jnp.moveaxis(first, -1, 1), jnp.trace(second, 0, -2, -1)
            results.append((y, *(a[0] + 1j * a[1] if jnp.iscomplexobj(y) else a[0] for a in both)))
        return results

    return jax.device_get(jax.jit(differentiate)(*args))


def computed(fn, *args, threshold="auto"):
    """The same from sparselap. A plain output claims that its derivatives are zero."""
    outputs = jax.jit(sparselap.forward_laplacian(fn, threshold))(*args)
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


def assert_agrees(fn, *args, thresholds=(0, 4, "auto"), reverse=False, expected=None):
    expected = expected or reference(fn, *args, reverse=reverse)
    for threshold in thresholds:
        for got, want in zip(computed(fn, *args, threshold=threshold), expected, strict=True):
            for name, a, b in zip(("value", "Jacobian", "Laplacian"), got, want, strict=True):
                assert_close(a, b, message=f"{name} at threshold {threshold}")


def masks(fn, *args, threshold=1.0):
    """For each output leaf, booleans (D, *shape): where sparselap holds a derivative."""
    found = []

    def run(*args):
        outputs, _ = Call.of("forward_laplacian", fn, args, {}, None, False).propagate(threshold)
        for y in jax.tree.leaves(outputs, lambda y: isinstance(y, Jet)):
            found.append(sparsity.dependencies(y.jacobian) if isinstance(y, Jet) else False)

    jax.eval_shape(run, *args)
    return found


def assert_exact_mask(fn, *args):
    """The numbers are right, and the mask holds the true non-zeros and nothing else."""
    expected = reference(fn, *args)
    assert_agrees(fn, *args, expected=expected, thresholds=(0, 1.0))
    for mask, (_, jacobian, _) in zip(masks(fn, *args), expected, strict=True):
        np.testing.assert_array_equal(mask, jacobian != 0)


def equations(jaxpr):
    """All equations, nested ones too."""
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for param in jax.tree.leaves(eqn.params):
            if hasattr(param, "eqns"):
                yield from equations(param)


def traced(fn, *args, threshold="auto"):
    return jax.make_jaxpr(sparselap.laplacian(fn, threshold))(*args)


def largest_array(fn, *args, threshold="auto"):
    """The element count of the largest array or constant in the Laplacian's jaxpr."""
    jaxpr = traced(fn, *args, threshold=threshold)
    variables = [v for eqn in equations(jaxpr) for v in (*eqn.invars, *eqn.outvars)]
    return max(math.prod(getattr(v.aval, "shape", ())) for v in variables)


def primitives(fn, *args, threshold="auto"):
    return Counter(eqn.primitive.name for eqn in equations(traced(fn, *args, threshold=threshold)))


def dot_flops(fn, *args, threshold="auto"):
    total = 0
    for eqn in equations(traced(fn, *args, threshold=threshold)):
        if eqn.primitive.name == "dot_general":
            inner = math.prod(
                eqn.invars[0].aval.shape[a] for a in eqn.params["dimension_numbers"][0][0]
            )
            total += 2 * inner * math.prod(eqn.outvars[0].aval.shape)
    return total
