"""The functions that the laws are tried on: conformance cases and random programs, each with some
of its parts wrapped and some of its arrays scaled."""

import runpy
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from sparselap import compat
from tests import cases
from tests.interpreter.programs import GUARDED, STEPS, Draws, pick, small
from tests.laws.hard_steps import HARD, WITH_A_GUARD, WITH_RULES

SCALES = 5  # Of the inputs, of three intermediate arrays, and of the outputs.


class Knobs(NamedTuple):
    """What can be changed in a subject without compiling it again."""

    scales: Any = (1.0,) * SCALES
    jitter: Any = 1.0  # At 0, a random program does nothing to avoid ties.
    true: Any = True  # A condition that the compiler cannot decide.


class Subject(NamedTuple):
    wrapped: Callable[..., Any]  # (knobs, *args), for sparselap.
    plain: Callable[..., Any]  # The same function without wrappers, for autodiff.
    args: tuple[Any, ...]
    text: str
    reverse: bool = False  # Autodiff needs reverse mode.
    may_be_refused: bool = False


def _in_a_branch(part, knobs, operands):
    def zeros(operands):
        return jax.tree.map(jnp.zeros_like, part(operands))

    return lax.cond(knobs.true, part, zeros, operands)


def _first(stacked):
    return jax.tree.map(lambda y: y[0], stacked)


def _in_a_map(part, _, operands):
    rows = jax.tree.map(lambda x: jnp.asarray(x)[None], (operands, 0))
    return _first(lax.map(lambda row: part(row[0]), rows))


WRAPPERS = {
    "jit": lambda part, _, operands: jax.jit(part)(operands),
    "checkpoint": lambda part, _, operands: jax.checkpoint(part)(operands),
    "cond": _in_a_branch,
    "map": _in_a_map,
    "scan": lambda part, _, xs: _first(lax.scan(lambda c, _: (c, part(c)), xs, length=1)[1]),
}


def scaled(tree, factor):
    """Multiply the floats of a tree. The factor None stands for no multiplication at all."""

    def one(x):
        inexact = factor is not None and jnp.issubdtype(jnp.result_type(x), jnp.inexact)
        return x * jnp.asarray(factor, jnp.result_type(x)) if inexact else x

    return jax.tree.map(one, tree)


def _run(steps, knobs, values, wraps):
    """Apply `steps`, each of which adds to the list `values`. Each of `wraps` names a wrapper and
    a range of steps, and lies inside the one before it."""
    if not wraps:
        for step in steps:
            values = [*values, *step(knobs, values)]
        return values
    (name, start, stop), *inner = wraps
    before = _run(steps[:start], knobs, values, ())
    inner = [(kind, a - start, b - start) for kind, a, b in inner]

    def part(values):
        return _run(steps[start:stop], knobs, values, inner)[len(values) :]

    return _run(steps[stop:], knobs, [*before, *WRAPPERS[name](part, knobs, before)], ())


def _wraps(rng, count):
    wraps, start, stop = [], 0, count
    for _ in range(pick(rng, 1, 1, 2) if count else 0):
        start, last = sorted(map(int, rng.integers(start, stop, 2)))
        stop = last + 1
        wraps.append((pick(rng, *WRAPPERS), start, stop))
    return wraps


def _by_equations(fn, seed, knobs, *args, wrap, scale):
    """Run `fn` one equation at a time, so that a wrapper may cut through a softmax or a norm."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, constants = compat.opened(closed)
    known = dict(zip(jaxpr.constvars, constants, strict=True))
    made = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    places, rng = {id(var): i for i, var in enumerate(made)}, np.random.default_rng(seed)
    chosen = rng.integers(max(len(jaxpr.eqns), 1), size=SCALES - 2).tolist() if scale else []

    def read(values, atom):
        if isinstance(atom, Literal):
            return atom.val
        return known[atom] if atom in known else values[places[id(atom)]]

    def step(i, knobs, values):
        outputs = compat.bind(jaxpr.eqns[i], [read(values, x) for x in jaxpr.eqns[i].invars])
        return scaled(outputs, knobs.scales[1 + chosen.index(i)] if i in chosen else None)

    steps = [partial(step, i) for i in range(len(jaxpr.eqns))]
    values = _run(steps, knobs, jax.tree.leaves(args), _wraps(rng, len(steps)) if wrap else ())
    return jax.tree.unflatten(jax.tree.structure(shapes), [read(values, y) for y in jaxpr.outvars])


@cache
def _cases(wide):
    """Return a copy of the cases for each setting of `jax_enable_x64`. JAX remembers the type that
    it first gave to a NumPy constant."""
    return runpy.run_path(cases.__file__)["CASES"]


def case(name, seed):
    def run(*args, wrap):
        fn = _cases(jax.config.read("jax_enable_x64"))[name].fn
        return _by_equations(fn, seed, *args, wrap=wrap, scale=True)

    args = cases.CASES[name].args
    return Subject(partial(run, wrap=True), partial(run, wrap=False), args, name, "vjp" in name)


def program(seed):
    """Return a random program. Half of its steps are hard ones, and it scales their operands."""
    rng = np.random.default_rng([seed, 1])
    shapes = [(3,), (5,), (4, 3), (2, 2, 2), (3, 1, 2), (16,), (), (2, 0)]
    args = [rng.standard_normal(pick(rng, *shapes[:6]))]
    args += [rng.standard_normal(pick(rng, *shapes)) for _ in range(rng.integers(2))]
    kinds = [STEPS] * 6 + [HARD] * 5 + [WITH_RULES]
    names = [pick(rng, *pick(rng, *kinds)) for _ in range(rng.integers(1, 5))]
    specs = [(name, pick(rng, 0, 0, 0, 1), *map(int, rng.integers([5, 10**4]))) for name in names]
    chosen = sorted(range(len(names)), key=lambda i: (names[i] not in HARD, rng.random()))[:2]
    factors = dict(zip(chosen, [(1, pick(rng, 1, 2)), (3, None)], strict=False))
    for i in chosen:  # JAX's LU underflows on a matrix whose rows differ by float32's whole range.
        factors[i] = factors[i][:1] * 2 if names[i] == "determinants" else factors[i]
    # A jaxpr of our own making would lose what a rule reads, so those are wrapped in Python.
    cut = rng.random() < 0.4 and WITH_RULES.keys().isdisjoint(names)
    wraps = _wraps(rng, len(names))

    def step(i, guard, knobs, values):
        name, *backs, seed = specs[i]
        a, b = (
            scaled(values[-1 - back % len(values)], k and knobs.scales[k])
            for back, k in zip(backs, factors.get(i, (None, None)), strict=True)
        )
        fn = (STEPS | HARD | WITH_RULES | (GUARDED if guard else {}))[name]
        fn = partial(fn, guard=guard) if name in WITH_A_GUARD else fn
        return [small(fn(Draws(seed, knobs.jitter), a, b))]

    def run(knobs, *args, guard=False, wraps=()):
        steps = [partial(step, i, guard) for i in range(len(specs))]
        return _run(steps, knobs, list(args), wraps)[-2:]

    def wrapped(knobs, *args):
        if cut:
            return _by_equations(partial(run, knobs), seed, knobs, *args, wrap=True, scale=False)
        return run(knobs, *args, wraps=wraps)

    text = f"{specs} of {[x.shape for x in args]}, {'cut' if cut else wraps}, scaled {factors}"
    refusable = "loop_variable" in names
    return Subject(wrapped, partial(run, guard=True), tuple(args), text, may_be_refused=refusable)
