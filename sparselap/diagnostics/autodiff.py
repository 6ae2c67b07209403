"""The reference for `check` takes two nested derivatives, along one direction at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from sparselap.diagnostics.subject import Subject
from sparselap.frontend import arguments
from sparselap.frontend.seeds import Seed, like_inputs
from sparselap.interpreter.pushforwards import Pushforward, by_rows, forward, replaced
from sparselap.triple import PyTreeDef, Triple, flatten_to_triples, is_triple


def reference(subject: Subject) -> Callable[[Sequence[Array], Sequence[Array]], PyTree]:
    """Return a compiled function that gives the outputs of `subject.transformed` by autodiff."""
    refusals = []
    for push in (forward, by_rows):  # A `custom_vjp` has no forward mode.
        compiled = jax.jit(partial(_triples, subject, push))
        try:
            compiled.lower(*subject.arrays())
            return compiled
        except (NotImplementedError, TypeError, ValueError) as error:
            refusals.append(error)
    raise arguments.error(
        NotImplementedError,
        f"plain autodiff cannot differentiate `{subject.name}` twice ({refusals[0]}), so there is "
        "no reference. Check smaller parts: a `custom_vjp` apart from any `while_loop`, and a "
        "custom_laplacian function only if JAX can differentiate its body.",
    ) from refusals[0]


def _triples(
    subject: Subject, push: Pushforward, inputs: Sequence[Array], constants: Sequence[Array]
) -> PyTree:
    """Compute a `Triple` for each floating output, by applying `push` twice in each direction.

    `push(fn, xs, tangents)` is the directional derivative of `fn`.
    """
    call = subject.call(inputs, constants)
    leaves, structure = flatten_to_triples(call.inputs)
    seeds = {i: leaf for i, leaf in enumerate(leaves) if is_triple(leaf)}
    moving = {i: seed.x for i, seed in seeds.items()} or dict(enumerate(leaves))
    xs = tuple(moving.values())
    start = subject.seed(call)
    weights: Sequence[Array | int] = call.weights or start.weights or [1] * len(xs)
    rows = [seed.jacobian.dense_array for seed in seeds.values()]
    count = len(rows[0]) if rows else sum(x.size for x in xs)

    def direction(d: Array) -> tuple[Array, ...]:
        if rows:
            return tuple(row[d] for row in rows)
        return tuple(map(jnp.multiply, weights, like_inputs(jax.nn.one_hot(d, count), xs)))

    def outputs(*at: Array) -> tuple[list[Array], PyTreeDef]:
        found = call.fn(structure.unflatten(replaced(leaves, moving, at)))[0]
        return jax.tree.flatten(jax.tree.map(jnp.asarray, found))

    values, out_structure = outputs(*xs)
    floating = [k for k, y in enumerate(values) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def fn(*at: Array) -> list[Array]:
        ys, _ = outputs(*at)
        return [ys[k] for k in floating]

    def along(d: Array) -> tuple[list[Array], list[Array]]:
        v = direction(d)
        w = v if matrix is None else tuple(like_inputs(matrix[d], xs))
        return push(fn, xs, v), push(lambda *at: push(fn, at, v), xs, w)

    matrix = _coefficient_matrix(start)

    jacobians, seconds = lax.map(along, jnp.arange(count))
    laplacians = [second.sum(0) for second in seconds]
    if seeds:
        carried = push(fn, xs, tuple(seed.laplacian for seed in seeds.values()))
        laplacians = list(map(jnp.add, laplacians, carried))
    if start.drift is not None:
        drift = start.drift
        if (imaginary := start.imaginary_drift) is not None:
            drift = drift + 1j * (imaginary if start.index is None else imaginary[start.index])
        pairs = zip(laplacians, jacobians, strict=True)
        laplacians = [y + jnp.tensordot(drift, jacobian, 1) for y, jacobian in pairs]
    triples = map(Triple, (values[k] for k in floating), jacobians, laplacians)
    return jax.tree.unflatten(out_structure, replaced(values, floating, triples))


def _coefficient_matrix(seed: Seed) -> Array | None:
    """Return the seed's coefficient `a` as a dense `(D, D)` matrix, or None if it has none."""
    if not (metric := seed.metric) or metric.is_full:
        return metric.a if metric else None
    count = metric.a.shape[-1]
    rows = np.arange(count)
    columns = rows if metric.columns is None else metric.columns
    matrix = jnp.zeros((count, count + 1), metric.a.dtype).at[rows, columns].add(metric.a)
    return matrix[seed.index][:, seed.index]
