"""Autodiff without its luck.

In `arctan2(u, u)`, autodiff subtracts two terms that are rounded alike, and gets an exact zero that
no other order of operations would. Likewise its order may just avoid an overflow. Here each use of
a tangent is rounded anew, and all tangents can be made larger or smaller. What that does to a
derivative is an error that autodiff escaped only by chance.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from sparselap import compat


@jax.custom_jvp
def with_tangent_times(x, factor):
    return x


with_tangent_times.defjvp(lambda xs, ts: (with_tangent_times(*xs), ts[0] * xs[1]))


def shaken(fn, phase, unit, *args):
    """Call `fn`, with tangents that start `unit` times as large, and then err by an ulp in each
    equation. Each `phase` gives other errors, and 0 gives none."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    rng = np.random.default_rng(0)

    def rounded(x):
        if not (isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)):
            return x
        re, im = jnp.finfo(x.dtype).eps * jnp.sin(phase * rng.uniform(0, 99, (2, *x.shape)))
        error = re + 1j * im if jnp.iscomplexobj(x) else re
        return with_tangent_times(x, (1 + error).astype(x.dtype))

    def run(closed, inputs):
        jaxpr, constants = compat.opened(closed)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atoms):
            return [x.val if isinstance(x, Literal) else env[x] for x in atoms]

        for eqn in jaxpr.eqns:
            body, xs = compat.inlined_body(eqn), read(eqn.invars)
            ys = run(body, xs) if body else compat.bind(eqn, list(map(rounded, xs)))
            env.update(zip(eqn.outvars, ys, strict=True))
        return read(jaxpr.outvars)

    inputs = [with_tangent_times(x, unit.astype(x.dtype)) for x in jax.tree.leaves(args)]
    return jax.tree.unflatten(jax.tree.structure(shapes), run(closed, inputs))
