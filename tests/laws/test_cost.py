"""The fifth law: ten times the leaves, steps, depth or walkers cost at most about ten times the
tracing and compiling.

Nothing is timed. Tracing is measured in Python's calls, and compiling by the size of the program
that XLA is given, constants included.
"""

import cProfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import sparselap
from sparselap import compat
from tests.cases import CASES
from tests.interpreter.programs import full
from tests.laws import subjects
from tests.laws.sample import cases, seeds
from tests.laws.subjects import SCALES, WRAPPERS, Knobs

KNOBS = Knobs(scales=(None,) * SCALES)


def leaves(layer, x, n):
    return sparselap.laplacian(lambda xs: jnp.sin(sum(map(layer, xs))).sum()), [x] * n


def layers(layer, x, n):
    def f(x):
        for _ in range(n):
            x = layer(x)
        return x

    return sparselap.laplacian(f), x


def steps(layer, x, n):
    return sparselap.laplacian(partial(lax.fori_loop, 0, n, lambda _, x: layer(x))), x


def nested_wrappers(layer, x, n):
    for i in range(n):
        wrapper = list(WRAPPERS.values())[-1 - i % len(WRAPPERS)]
        layer = partial(wrapper, layer, KNOBS._replace(true=jnp.array(True)))
    return sparselap.laplacian(layer), x


def nested_loops(layer, x, n):
    return steps(partial(lax.fori_loop, 0, 3, lambda _, x: layer(x)), x, n)


def walkers(layer, x, n):
    return jax.vmap(sparselap.laplacian(layer)), np.tile(x, (10 * n, 1))


GROWTHS = [leaves, layers, steps, nested_wrappers, nested_loops, walkers]


def cost(fn, x):
    with cProfile.Profile() as profile:
        lowered = jax.jit(fn).lower(x)
    return np.array([sum(entry.callcount for entry in profile.getstats()), len(lowered.as_text())])


def grows_no_faster_than_its_job(subject, dtype, seed):
    grow = GROWTHS[np.random.default_rng(seed).integers(len(GROWTHS))]
    print(subject.text, grow.__name__)
    with compat.x64(dtype == np.float64):
        x, unravel = ravel_pytree(subject.args)

        def layer(x):
            outputs = jax.tree.leaves(subject.plain(KNOBS, *unravel(x)))
            return x + full(jnp.concatenate([jnp.ravel(y).real for y in outputs]), x.shape)

        try:
            jax.eval_shape(layer, x)
        except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
            pytest.skip(f"JAX refuses it: {error}")  # As it does some empty arrays.
        small, large = (cost(*grow(layer, x, n)) for n in (2, 20))
    assert (large <= 15 * small).all(), f"calls and size grow by {large / small}"


@pytest.mark.parametrize(("name", "seed", "dtype"), cases(CASES, one_in=4))
def test_a_conformance_case(name, seed, dtype):
    grows_no_faster_than_its_job(subjects.case(name, seed), dtype, seed)


@pytest.mark.parametrize(("seed", "dtype"), seeds(one_in=9))
def test_a_random_program(seed, dtype):
    grows_no_faster_than_its_job(subjects.program(seed), dtype, seed)
