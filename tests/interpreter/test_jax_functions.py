"""Every public function of JAX's array modules that autodiff can differentiate twice.

Each is tried on a list of argument patterns, so functions that a new JAX adds are walked too.
"""

import inspect
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Value
from tests.oracle import assert_agrees, normal, reference

pytestmark = pytest.mark.sweep
MODULES = {
    "numpy": (jnp, 170),  # With the least number of functions that the patterns must reach.
    "numpy.linalg": (jnp.linalg, 22),
    "numpy.fft": (jnp.fft, 14),
    "nn": (jax.nn, 28),
    "lax": (lax, 85),
    "scipy.special": (jax.scipy.special, 35),
}
SHARDS = 4
# These touch files or settings, or return memory that was never written.
LEFT_OUT = (
    "save",
    "load",
    "from",
    "set_",
    "printoptions",
    "empty",
    "infeed",
    "outfeed",
    "rng_",
    "dce_sink",
)
V, A, B, I = normal(6), normal(3, 3), normal(3, 3, seed=1), np.array([2, 0])  # noqa: E741

PATTERNS = [
    lambda f, a, b: f(a),
    lambda f, a, b: f(a, b),
    lambda f, a, b: f(a[0]),
    lambda f, a, b: f(a[0], b[0]),
    lambda f, a, b: f([a, b]),
    lambda f, a, b: f(a, b, a * b),
    lambda f, a, b: f(a, 1),
    lambda f, a, b: f(2, a),
    lambda f, a, b: f(a, (1,)),
    lambda f, a, b: f(a, (1, 0)),
    lambda f, a, b: f(a, (9, 1)),
    lambda f, a, b: f(a, 0, 1),
    lambda f, a, b: f([a, b], 1),
    lambda f, a, b: f(a, I),
    lambda f, a, b: f(a, I[None], 0),
    lambda f, a, b: f(a, 1, b[0], 0),
    lambda f, a, b: f(a > 0.5, a, b),
    lambda f, a, b: f(lax.complex(a, b)),
    lambda f, a, b: f(jnp.stack([a, b])),
    lambda f, a, b: f(jnp.stack([a, b]), jnp.stack([b, a])),
    lambda f, a, b: f(2.5, 1.5, a),
    lambda f, a, b: f(a + 1),
    lambda f, a, b: f(a[0], np.array([0.1, 0.5, 0.9]), b[0]),
    lambda f, a, b: f(a[:, :2]),
    lambda f, a, b: f(a, (1, 1), (2, 2)),
    lambda f, a, b: f(a, b[:2, :2], (1, 0)),
    lambda f, a, b: f(a, 1, 2, 1),
    lambda f, a, b: f("ij,kj", a, b),
    lambda f, a, b: f(a[None], b[None], (1,), "SAME"),
    lambda f, a, b: f(a, jnp.float64),
]


def program(f, pattern, v):
    """Operands in (0, 1) with different masks, Laplacians of their own and no ties."""
    a = 0.15 * jnp.sin(v[:3, None] + A) + (0.2 + 0.6 * np.eye(3))
    b = 0.25 * jnp.sin(v[3:] + B) + (0.3 + 0.4 * np.eye(3))
    return [
        y * y
        for y in jax.tree.leaves(pattern(f, a, b))
        if jnp.issubdtype(jnp.result_type(y), jnp.inexact)
    ]


def first_differentiable_use(f):
    for pattern in PATTERNS:
        fn = partial(program, f, pattern)
        try:
            jaxpr = jax.make_jaxpr(partial(pattern, f))(A, B)
            inputs = [Value(aval, tracked=True) for aval in jaxpr.in_avals]
            if not any(y.tracked for y in flatten(jaxpr, inputs).outputs):
                continue
            expected = reference(fn, V)
        except Exception:  # The pattern does not suit this function.
            continue
        if all(np.isfinite(array).all() for array in jax.tree.leaves(expected)):
            return fn, expected
    return None


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("name", MODULES)
def test_module(name, shard):
    module, least = MODULES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        members = inspect.getmembers(module, lambda f: callable(f) and not inspect.isclass(f))
        chosen = [(n, f) for n, f in members if not n.startswith(("_", *LEFT_OUT))][shard::SHARDS]
        uses = {n: use for n, f in chosen if (use := first_differentiable_use(f))}
    failures = []
    for function, (fn, expected) in uses.items():
        try:
            # `dot_product_attention` rounds to float32 inside, whatever it is given.
            rtol = 1e-4 if function == "dot_product_attention" else 1e-8
            assert_agrees(fn, V, thresholds=[1.0], expected=expected, rtol=rtol)
        except Exception as error:
            failures.append(f"{function}: {type(error).__name__}: {error}")
    print(f"jax.{name}: {len(uses)} functions: {' '.join(uses)}")
    assert not failures, "\n".join(failures)
    assert len(uses) >= least / SHARDS * 0.6
