"""Laws that every program obeys, under `jit` and with XLA's optimisations on.

1. Wrapping any part in `jit`, `checkpoint`, `cond`, `lax.map` or a one-step `scan` changes nothing.
2. Scaling arrays by powers of two, over float32's range, is right wherever float32 autodiff is.
3. At zeros, ties and singular matrices, a finite answer agrees with autodiff or with its limit.
4. A clean program stays clean under `jax_debug_nans`.

A subject is compiled once, wrapped, and is then run at many points and scales. The fifth law, on
cost, is in `test_cost.py`.
"""

import itertools
import os
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from sparselap import compat
from tests.cases import CASES
from tests.interpreter.programs import pick
from tests.laws import subjects
from tests.laws.luck import shaken
from tests.laws.sample import cases, seeds
from tests.laws.subjects import SCALES, Knobs, scaled
from tests.oracle import autodiff

PARTS = "value", "Jacobian", "Laplacian"
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-9}
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
if "fusion_emitters" in os.environ.get("XLA_FLAGS", ""):  # `conftest.py` turns all these off.
    OPTIMISED["xla_cpu_use_fusion_emitters"] = True
compiled = itertools.count(1)


class Bench:
    """A subject, compiled for sparselap and for autodiff. Each returns a list of arrays, with a
    value, a Jacobian and a Laplacian for each output."""

    def __init__(self, subject, dtype, rng):
        self.subject, self.dtype = subject, dtype
        # Rules treat a factor that they know apart from one that they do not.
        self.fixed = pick(rng, None, None, (None,) * SCALES, tuple(some_scales(rng, dtype)))
        self.options = pick(rng, *[{}] * 4, {"sparsity_threshold": 0}, {"chunk_size": 3})
        ours = pick(rng, self._ours, self._ours, self._ours_in_a_batch)
        self.ours = self._compiled(ours, dtype, optimised=True)
        self.unoptimised = self._compiled(ours, dtype)
        self.exact = self._compiled(self._autodiff, np.float64)
        self.plain = self.exact if dtype == np.float64 else self._compiled(self._autodiff, dtype)
        self.shaken = self._compiled(self._shaken, dtype, optimised=True)

    def _function(self, fn, knobs, *args):
        knobs = knobs._replace(scales=self.fixed) if self.fixed else knobs
        first, *_, last = knobs.scales
        return scaled(fn(knobs, *scaled(args, None if first is None else 1 / first)), last)

    def _ours(self, knobs, args):
        fn = partial(self._function, self.subject.wrapped, knobs)
        outputs = sparselap.forward_laplacian(fn, **self.options)(*args)
        is_triple = lambda y: isinstance(y, sparselap.Triple)  # noqa: E731
        triples = jax.tree.leaves(outputs, is_triple)
        return [jax.tree.leaves(y) if is_triple(y) else (y, 0.0, 0.0) for y in triples]

    def _ours_in_a_batch(self, knobs, args):
        batch = jax.tree.map(lambda x: x[None].repeat(2, 0), args)
        return jax.tree.map(lambda y: y[1], jax.vmap(partial(self._ours, knobs))(batch))

    def _autodiff(self, knobs, args):
        fn = partial(self._function, self.subject.plain, knobs)
        return autodiff(fn, *args, reverse=self.subject.reverse)

    def _shaken(self, knobs, args, phase, unit):
        fn = partial(shaken, partial(self._function, self.subject.plain, knobs), phase, unit)
        return autodiff(fn, *args, reverse=self.subject.reverse)

    def _compiled(self, fn, dtype, optimised=False):
        fn = jax.jit(fn, compiler_options=OPTIMISED if optimised else None)

        def run(knobs, args, *more):
            first = self.scales(knobs)[0]
            floats = np.array(knobs.scales), knobs.jitter, jax.tree.map(lambda x: x * first, args)
            scales, jitter, args = jax.tree.map(lambda x: np.asarray(x, dtype), floats)
            with compat.x64(dtype == np.float64):
                outputs = fn(Knobs(scales, jitter), args, *map(dtype, more))
            return jax.tree.map(lambda y: np.asarray(y) + np.float64(0), outputs)

        return run

    def scales(self, knobs):
        return [scale or 1 for scale in self.fixed or knobs.scales]


def some_scales(rng, dtype):
    """Draw powers of two for one or two arrays. Often the second repeats or undoes the first. They
    are mild for float64, whose autodiff has nothing more precise to vouch for it."""
    exponents = np.zeros(SCALES)
    first, second = rng.choice(SCALES, 2, replace=False, p=[0.15, 0.35, 0.15, 0.15, 0.2])
    exponent = exponents[first] = rng.integers(-124, 125) // pick(rng, 1, 1, 2, 3)
    exponents[second] = pick(rng, 0, 0, exponent, -exponent, rng.integers(-124, 125))
    exponents[0] = exponents[0].clip(-56, 56)  # Beyond that, most Laplacians are out of range.
    return (2.0 ** (exponents if dtype == np.float32 else exponents // 24)).tolist()


def moved(rng, args, relative=0.0, absolute=0.0):
    def one(x):
        return x * (1 + relative * rng.choice([-1, 1], x.shape)) + absolute * rng.normal(
            size=x.shape
        )

    return jax.tree.map(one, args)


def near_zero(rng, args):
    """Make some inputs tiny. Unlike a scale, that leaves their derivatives ordinary."""
    share, factor = pick(rng, 0.3, 1), 2.0 ** -rng.integers(120)
    return jax.tree.map(lambda x: np.where(rng.random(x.shape) < share, factor * x, x), args)


def summed(outputs):
    """Turn the diagonals of autodiff's Hessians into Laplacians."""
    return [(value, jacobian, diagonal.sum(0)) for value, jacobian, diagonal in outputs]


def largest(array):
    return np.abs(array).max(initial=0)


def sizes(output, unit):
    """Return what an error in each part of an output is measured against. A derivative may be the
    small difference of terms that are as large as the parts before it suggest."""
    value, jacobian, diagonal = output
    slope = max(largest(jacobian), largest(value) / unit / 100)
    return largest(value), slope, max(largest(np.abs(diagonal).sum(0)), slope / unit)


def errors(output, want):
    return np.array([largest(a - b) for a, b in zip(output, want, strict=True)])


def errors_without_luck(bench, rng, knobs, args, i, want):
    """Return the largest errors of a shaken autodiff in the parts of output `i`."""
    found = []
    for unit in (1, 1, 1, 16, 1 / 16):
        parts = summed(bench.shaken(knobs, args, rng.normal(), unit))[i]
        found.append(errors([y / unit**order for order, y in enumerate(parts)], want))
    return np.nan_to_num(np.max(found, 0), nan=np.inf, posinf=np.inf)


def assert_right_where_autodiff_is(bench, rng, knobs, args):
    """Return how many outputs autodiff got right, and so could be compared."""
    exact, nudge = bench.exact(knobs, args), 2 * np.finfo(bench.dtype).eps
    others = [bench.plain(knobs, moved(rng, args, step)) for step in (0, nudge, nudge, nudge)]
    count = 0
    for i, (got, want) in enumerate(zip(bench.ours(knobs, args), summed(exact), strict=True)):
        size = np.array(sizes(exact[i], bench.scales(knobs)[0]))
        noise = np.max([errors(summed(y)[i], want) for y in others], 0)
        # Scaled, autodiff counts as right only if it is so against each part's own size.
        own = size if set(bench.scales(knobs)) == {1} else np.array(list(map(largest, exact[i])))
        if (size < np.finfo(bench.dtype).max).all() and (noise <= 1e-3 * own).all():
            count += 1
            allowed = 30 * noise + TOLERANCE[bench.dtype] * size + 10 * np.finfo(bench.dtype).tiny
            where = f"output {i}, scaled by 2^{np.log2(bench.scales(knobs))}"
            if not (errors(got, want) <= allowed).all():
                allowed += 30 * errors_without_luck(bench, rng, knobs, args, i, want)
                warnings.warn(f"Only a shaken autodiff can excuse {where}.", stacklevel=1)
            for part, a, b, most in zip(PARTS, got, want, allowed, strict=True):
                a, message = np.broadcast_to(a, b.shape), f"{part} of {where}"
                if most < np.inf:
                    np.testing.assert_allclose(a, b, 0, most, False, message)
    return count


def assert_finite_answers_are_right(bench, rng, args, every_way=False):
    """Where several limits meet, as at a tie, anything between them is right. With `every_way`,
    autodiff runs eagerly and optimised, since it may round in a different way each time."""
    at = Knobs(jitter=0.0)
    with jax.disable_jit(every_way):
        there = [summed(run(at, args)) for run in (bench.exact, bench.plain)]
    there += [summed(bench.shaken(at, args, 0, 1))] if every_way else []
    points = [(Knobs(jitter=1e-7), moved(rng, args, absolute=1e-6)) for _ in range(24)]
    points += [(at, jax.tree.map(lambda x, d=d: x + d, args)) for d in (-1e-6, 1e-6)]  # Ties stay.
    nearby = [summed(run(*point)) for point in points for run in {bench.exact, bench.plain}]
    for (i, got), k in itertools.product(enumerate(bench.ours(at, args)), (1, 2)):
        limits = np.stack([outputs[i][k] for outputs in nearby]).real
        ranges = [(y[i][k].real,) * 2 for y in there]
        ranges.append((np.fmin.reduce(limits), np.fmax.reduce(limits)))
        ours = np.real(got[k])
        slack = 1e-3 * (1 + largest(np.nan_to_num(ours, posinf=0, neginf=0)))
        right = np.any([(low - slack <= ours) & (ours <= high + slack) for low, high in ranges], 0)
        unknown = ~np.isfinite(limits).any(0) & ~np.isfinite(there[0][i][k])
        # Rounding may give a value where there is none, as for the inverse of a singular matrix.
        unknown |= ~np.isclose(got[0], there[0][i][0], 1e-3, 1e-3) | ~np.isfinite(got[0])
        unknown |= ~np.isfinite(np.broadcast_to(got[1], there[0][i][1].shape)).all(0)  # Singular.
        assert (right | unknown | ~np.isfinite(ours)).all(), (
            f"{PARTS[k]} of output {i} at {args}:\n{got[k]}\nautodiff:\n{there[0][i][k]}\n"
            f"nearby, from:\n{ranges[-1][0]}\nto:\n{ranges[-1][1]}"
        )


def is_finite(outputs):
    return all(np.isfinite(y).all() for y in jax.tree.leaves(outputs))


def obeys_the_laws(subject, dtype, seed):
    if next(compiled) % 50 == 0:
        jax.clear_caches()
    rng = np.random.default_rng([seed, 2])
    bench = Bench(subject, dtype, rng)
    print(subject.text, bench.options, "fixed scales:", bench.fixed)
    args = jax.tree.map(lambda x: np.asarray(x, dtype).astype(float), subject.args)
    try:
        clean = is_finite(bench.plain(Knobs(), args))
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        pytest.skip(f"JAX refuses it: {error}")  # As it does some empty arrays.
    try:
        with jax.debug_nans(clean):
            bench.ours(Knobs(), args)
    except ValueError as error:
        assert subject.may_be_refused and "loop variable" in str(error)
        return
    with np.errstate(all="ignore"):
        compared = assert_right_where_autodiff_is(bench, rng, Knobs(), args)
        for _ in range(0 if bench.fixed else 60 if dtype == np.float32 else 4):
            knobs = Knobs(some_scales(rng, dtype))
            compared += assert_right_where_autodiff_is(bench, rng, knobs, args)
        if not (bench.fixed and any(bench.fixed)):
            for levels in ([0.0], [0.5], [0.0, 1.0], [0.0, 0.0, 1.0], [-1.0, 0.0, 1.0]):
                special = jax.tree.map(lambda x: rng.choice(levels, np.shape(x)), args)  # noqa: B023
                try:
                    assert_finite_answers_are_right(bench, rng, special)
                except AssertionError:  # Compiled, autodiff itself may lose a tie to rounding.
                    assert_finite_answers_are_right(bench, rng, special, every_way=True)
        for _ in range(12 if dtype == np.float32 else 0):
            assert_right_where_autodiff_is(bench, rng, Knobs(), near_zero(rng, args))
        if seed % 3 == 0:  # On some CPUs, XLA rounds two copies of a float apart only then.
            bench.ours = bench.unoptimised
            assert_right_where_autodiff_is(bench, rng, Knobs(), args)
    if not compared:
        pytest.skip("Autodiff is never right on it.")


@pytest.mark.parametrize(("name", "seed", "dtype"), cases(CASES))
def test_a_conformance_case(name, seed, dtype):
    obeys_the_laws(subjects.case(name, seed), dtype, seed)


@pytest.mark.parametrize(("seed", "dtype"), seeds())
def test_a_random_program(seed, dtype):
    obeys_the_laws(subjects.program(seed), dtype, seed)


@pytest.mark.parametrize("fn", [jnp.var, jnp.median])
def test_an_eager_call_ignores_the_nans_inside_jaxs_own_functions(fn):
    x = np.array([0.3, -0.5, 0.9])
    with jax.debug_nans(True):
        got = sparselap.laplacian(lambda x: fn(jnp.sin(x)))(x)
        with pytest.raises(FloatingPointError):
            sparselap.laplacian(lambda x: fn(jnp.log(x)))(x)
    np.testing.assert_allclose(got, autodiff(lambda x: fn(jnp.sin(x)), x)[0][2].sum(0))
