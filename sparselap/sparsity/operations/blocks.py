"""This multiplies a Jacobian by a metric of small blocks, such as one matrix for each particle.

Row `d` of the metric has its j-th entry in the column `columns[j, d]`, and its first on the
diagonal. The product is the sum over j of the Jacobian with every direction `d` renamed to
`columns[j, d]`, and weighted. With one block [[a, b], [b, c]], a slot that holds x for direction 0
becomes two slots: a x for direction 0, and b x for direction 1.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import laid_along, other_axes
from sparselap.sparsity.arrays.gathers import gather, keep
from sparselap.sparsity.operations.addition import sum_terms
from sparselap.sparsity.operations.forms import with_directions
from sparselap.sparsity.storage.aliases import AliasTable, Key
from sparselap.sparsity.storage.directions import Directions, Metric
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import Pattern
from sparselap.sparsity.storage.terms import DenseTerm, Term


def without_metric(jacobian: Jacobian) -> Jacobian:
    """Return the same Jacobian, with directions that have no metric."""
    return with_directions(jacobian, replace(jacobian.directions, metric=None))


def times_metric(jacobian: Jacobian, metric: Metric) -> Jacobian:
    """Return the product of a metric of blocks with the Jacobian. The result has no metric."""
    assert metric.columns is not None
    # One more direction, for unused slots.
    columns = np.pad(metric.columns, [(0, 0), (0, 1)], constant_values=jacobian.directions.count)
    weights = jnp.pad(metric.a.astype(jnp.finfo(jacobian.dtype).dtype), [(0, 0), (0, 1)])
    return times_blocks(without_metric(jacobian), columns, weights)


def times_blocks(jacobian: Jacobian, columns: np.ndarray, weights: Array) -> Jacobian:
    """Multiply the Jacobian by a block-diagonal matrix along its axis of directions.

    The derivative along `d`, times `weights[j, d]`, is added to that along `columns[j, d]`.
    """
    if uneven := jacobian._uneven:
        return uneven.times_blocks(jacobian._even, columns, weights)
    dense = (term for term in jacobian._terms if not term.pattern)
    terms = [
        _dense_times_blocks(t, columns[:, :-1], weights[:, :-1], jacobian.directions) for t in dense
    ]
    for j, column in enumerate(columns):
        for term in jacobian._terms:
            if term.pattern:
                pattern = _renamed(term.pattern, column, j) if j else term.pattern
                data = term.data * weights[j][term.pattern.resolved(term.pattern.filled)]
                terms.append(Term.of(pattern, keep(data, pattern.used) if j else data, term.scale))
    return sum_terms(jacobian, terms)


def _renamed(pattern: Pattern, column: np.ndarray, j: int) -> Pattern:
    """Replace each direction `d` by `column[d]`, both in the index and in the alias tables."""
    aliases = tuple(
        AliasTable(
            tuple(Key(("block column", j, key), key.length) for key in table.keys),
            jnp.asarray(column)[table.directions],
        )
        for table in pattern.aliases
    )
    index = np.where(pattern.index < 0, pattern.index, column[pattern.index.clip(0)])
    return Pattern(index.astype(np.int32), pattern.count, aliases)


def _dense_times_blocks(
    term: Term, columns: np.ndarray, weights: Array, directions: Directions
) -> Term:
    """Multiply a dense term by a block-diagonal metric. No chunk of directions splits a block."""
    rank, window = term.data.ndim, directions.window
    steps = np.where(columns < directions.count, columns - np.arange(directions.count), 0)
    kept, parts = other_axes(0, rank), []
    for step, weight in zip(steps.astype(np.int32), weights, strict=True):
        slots = np.arange(directions.slots, dtype=np.int32) + (window.cut(step) if window else step)
        data = gather(term.data, {0: laid_along(slots, 0, rank)}, kept) if step.any() else term.data
        parts.append(data * laid_along(window.cut(weight) if window else weight, 0, rank))
    return DenseTerm(sum(parts[1:], parts[0]), term.scale)
