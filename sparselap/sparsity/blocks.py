"""The product of a Jacobian with a metric of small blocks, such as one matrix for each particle.

Each direction has a few *partners* in its block, the first of which is itself. The product is the
sum over j of the Jacobian with every direction renamed to its j-th partner, and weighted.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.addition import summed
from sparselap.sparsity.aliases import Aliases
from sparselap.sparsity.directions import Directions, Metric
from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import Mask
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import gather, keep, laid_along
from sparselap.sparsity.terms import DenseTerm, Term


def mixed(jacobian: Jacobian, metric: Metric) -> Jacobian:
    """a J, for a Jacobian whose own directions have no metric."""
    assert metric.partners is not None
    # One more direction, for unused slots.
    partners = np.pad(metric.partners, [(0, 0), (0, 1)], constant_values=jacobian.directions.count)
    weights = jnp.pad(metric.a.astype(jnp.finfo(jacobian.dtype).dtype), [(0, 0), (0, 1)])
    return to_partners(jacobian, partners, weights)


@Operation
def to_partners(jacobian: Jacobian, partners: np.ndarray, weights: Array) -> Jacobian:
    """Direction `d` goes to each `partners[j, d]`, times `weights[j, d]`."""
    old = directions = jacobian.directions
    terms = [
        _dense(t, partners[:, :-1], weights[:, :-1], old) for t in jacobian._terms if not t.mask
    ]
    for j, partner in enumerate(partners):
        renamed = [_renamed(group, partner, j, old) for group in old.aliases]
        directions = replace(directions, aliases=(*directions.aliases, *renamed * bool(j)))
        starts = np.array(
            [[x for g in groups for x in g.starts] for groups in (old.aliases, renamed)]
        )
        for term in jacobian._terms:
            if term.mask:
                index = term.mask.index
                mask = Mask(_moved(index, partner, *starts), old.count) if j else term.mask
                data = term.data * weights[j][old.resolved(term.mask.filled)]
                terms.append(Term.of(mask, keep(data, mask.used) if j else data, term.scale))
    return summed(replace(jacobian, directions=directions), terms)


def _renamed(aliases: Aliases, partner: np.ndarray, j: int, directions: Directions) -> Aliases:
    assert directions.ledger
    length = aliases.table.shape[1]
    starts = (directions.ledger.start((("partner", j, x), b""), length) for x in aliases.starts)
    return Aliases(tuple(starts), jnp.asarray(partner)[aliases.table])


def _moved(index: np.ndarray, partner: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    moved = partner[index.clip(0)]
    if (index < 0).any():
        order = np.argsort(old)
        group = order[np.searchsorted(old[order], index, "right") - 1]
        moved = np.where(index < 0, index - old[group] + new[group], moved)
    return moved.astype(np.int32)


def _dense(term: Term, partners: np.ndarray, weights: Array, directions: Directions) -> Term:
    """A window holds whole blocks."""
    rank, window = term.data.ndim, directions.window
    steps = np.where(partners < directions.count, partners - np.arange(directions.count), 0)
    kept, total = {axis: axis for axis in range(1, rank)}, []
    for step, weight in zip(steps.astype(np.int32), weights, strict=True):
        slots = np.arange(directions.slots, dtype=np.int32) + (window.cut(step) if window else step)
        data = gather(term.data, {0: laid_along(slots, 0, rank)}, kept) if step.any() else term.data
        total.append(data * laid_along(window.cut(weight) if window else weight, 0, rank))
    return DenseTerm(sum(total[1:], total[0]), term.scale)
