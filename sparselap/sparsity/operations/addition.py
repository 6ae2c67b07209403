"""Adding Jacobians collects their terms, merges some, and keeps the rest from overlapping.

Terms that share their `data` add their scales. Sparse terms whose directions change along the same
axes merge. A dense term takes in whatever does not make it larger. Past four terms, the pair that
is cheapest to merge does so.

In h[:, None] + h, one term's directions change with the row and the other's with the column, so
both stay. The diagonal, where both hold the same directions, moves into the first.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, combinations

import jax.numpy as jnp
import numpy as np

from sparselap.sparsity.arrays.axes import shrink
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.gathers import keep
from sparselap.sparsity.arrays.slots import FEW, take_slots
from sparselap.sparsity.operations.cancelling import (
    are_outer_dense_terms,
    are_outer_shapes,
    rounded,
    terms_to_add,
)
from sparselap.sparsity.operations.forms import of_one_class, sum_in_slots
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.alignment import realign
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import Matches, Pattern, cover, sharing_aliases
from sparselap.sparsity.storage.terms import Term

# Each term costs equations in every later rule, and `inner` visits every pair.
_MOST_TERMS = 4


def add(*jacobians: Jacobian, cancelling: bool = False) -> Jacobian:
    """Return the sum of Jacobians of one shape.

    With `cancelling`, the dense terms of an outer sum such as x[:, None] - x are merged, for the
    reason in `cancelling.py`. A subtraction asks for that, and so does a rule about to square them.
    """
    uneven, present = of_one_class([jacobian for jacobian in jacobians if not jacobian.is_zero])
    if uneven and (cancelling or len(present) > 1):
        return uneven.add(present, cancelling)
    terms = terms_to_add(present)
    cancelling = cancelling and any(are_outer_dense_terms(*pair) for pair in combinations(terms, 2))
    if len(present) <= 1 and not cancelling:
        return (present or jacobians)[0]
    return sum_terms(present[0], terms, cancelling)


def made_dense(jacobian: Jacobian) -> Jacobian:
    """Turn every term dense. Unlike `densify`, this keeps the terms' broadcasts and scales."""
    assert jacobian._uneven is None
    return sum_terms(
        jacobian, (term.aligned(None, jacobian.directions) for term in jacobian._terms)
    )


def sum_terms(like: Jacobian, terms: Iterable[Term], cancelling: bool = False) -> Jacobian:
    """Return the sum of `terms`, which may overlap, with the shape and directions of `like`."""
    directions = like.directions
    pending = _share_data(like._with(terms)._terms)
    if len(pending) > 1 and (apart := [t for t in pending if _stays_apart(t, like)]):
        rest = sum_terms(like, (term for term in pending if term not in apart), cancelling)
        return replace(rest, _terms=(*rest._terms, *_merge_pairs(apart, directions, cancelling)))
    narrowest = min((term.pattern.width for term in pending if term.pattern), default=0)
    for i, term in enumerate(pending):
        broadcast = term.pattern if term.data.shape[1:] != like.shape else None
        if broadcast and policy.dense_beats_expanding(directions, broadcast.width, narrowest):
            pending[i] = term.aligned(None, directions)
    patterns = [term.pattern for term in pending if term.pattern]
    if any(pattern.aliases for pattern in patterns):  # Their overlap shows only at run time.
        if policy.dense_beats_matching_aliases(
            directions, [(p.width, {*p.axes}) for p in patterns]
        ):
            return made_dense(replace(like, _terms=tuple(pending)))
        merged = _merge(directions, *(term for term in pending if term.pattern))
        pending = [*(term for term in pending if not term.pattern), merged]
    kept = _merge_pairs(pending, directions, cancelling)
    widths = [term.pattern.width for term in kept if term.pattern and term.pattern.axes]
    if policy.dense_beats_several(directions, widths):
        return made_dense(replace(like, _terms=tuple(kept)))
    for i, j in combinations(range(len(kept)), 2):
        kept[i], kept[j] = _separate(kept[i], kept[j])
    return like._with(kept)


def _stays_apart(term: Term, like: Jacobian) -> bool:
    """Say whether `term` is a wide one that all elements of a large Jacobian for a matrix share.

    The mean in `x - x.mean()` is. Matching it with the other terms would expand it.
    """
    if not (like.directions.for_matrix and term.pattern and term.pattern.index[0].size == 1):
        return False
    return policy.too_wide_to_expand(term.pattern.width, math.prod(like.shape))


def _share_data(terms: Iterable[Term]) -> list[Term]:
    """Combine terms that differ only in their scales, by adding the scales."""
    kept: list[Term] = []
    for term in terms:
        for position, other in enumerate(kept):
            if other.data is term.data and _same_slots(other, term):
                one = np.ones((1,) * term.data.ndim, term.data.dtype)
                first, second = (one if t.scale is None else t.scale for t in (other, term))
                kept[position] = Term.of(term.pattern, term.data, jnp.add(first, second))
                break
        else:
            kept.append(term)
    return kept


def _same_slots(a: Term, b: Term) -> bool:
    """Say whether both terms are dense, or both have the same sparsity pattern."""
    return a.pattern.same(b.pattern) if a.pattern and b.pattern else a.pattern is b.pattern


def _merge_pairs(terms: Iterable[Term], directions: Directions, cancelling: bool) -> list[Term]:
    """Merge pairs of terms for as long as that is worth it, or too many terms are left."""
    # Small terms meet first, so that a large one takes them in with a single pass.
    pending = sorted(terms, key=lambda term: 0 if term.pattern else term.data.size)
    kept: list[Term] = []
    while pending:
        term = pending.pop(0)
        outer = (other for other in kept if cancelling and are_outer_dense_terms(other, term))
        fitting = (other for other in kept if _worth_merging(other, term, directions))
        if match := next(chain(outer, fitting), None):
            kept.remove(match)
            pending.insert(0, _merge_rounded(directions, match, term, cancelling))
        else:
            kept.append(term)
        if not pending and len(kept) > _MOST_TERMS:
            pair = min(combinations(kept, 2), key=lambda two: _growth(two[0], two[1], directions))
            kept = [other for other in kept if other not in pair]
            pending.append(_merge_rounded(directions, *pair, cancelling))
    return kept


def _growth(a: Term, b: Term, directions: Directions) -> int:
    """Return how many more numbers the merged term would hold than the two terms do."""
    count = directions.count
    width = cover([a.pattern, b.pattern]).width if a.pattern and b.pattern else count
    held = ((t.pattern.width if t.pattern else count) * math.prod(t.data.shape[1:]) for t in (a, b))
    return width * math.prod(np.broadcast_shapes(a.compact_shape, b.compact_shape)) - sum(held)


def _worth_merging(a: Term, b: Term, directions: Directions) -> bool:
    """Say whether one merged term would cost no more than the two do."""
    if not ((first := a.pattern) and (second := b.pattern)):
        return _growth(a, b, directions) <= 0
    if first.axes == second.axes:
        return True
    # Terms whose directions change along different axes (i and j of a pair) both stay, since a sum
    # over either axis is then a plain sum for one and a reshape for the other.
    nested = first.axes < second.axes or second.axes < first.axes
    return nested and cover([first, second]).width <= max(first.width, second.width)


def _merge_rounded(directions: Directions, a: Term, b: Term, cancelling: bool) -> Term:
    """Merge two terms, and first round both alike if they may cancel, as in x[:, None] - x."""
    if cancelling:
        a, b = rounded(a), rounded(b)
    elif a.pattern and b.pattern and are_outer_shapes(a.compact_shape, b.compact_shape):
        a, b = (term if term.scale is None else rounded(term) for term in (a, b))
    return _merge(directions, a, b)


def _merge(directions: Directions, *terms: Term) -> Term:
    """Add `terms` into one term, whose sparsity pattern covers theirs or which is dense."""
    if len(terms) == 1:
        return terms[0]
    pattern, patterns = None, [term.pattern for term in terms if term.pattern]
    if len(patterns) == len(terms):
        if all(_align_statically(patterns[0], other) for other in patterns[1:]):
            pattern, patterns = patterns[0], list(sharing_aliases(patterns))
            pairs = zip(terms, patterns, strict=True)
            first, *rest = (realign(t.product(), p.filled, pattern, p.count) for t, p in pairs)
            return Term.of(pattern, sum(rest, first)).deduplicated(directions)
        pattern = cover(patterns, in_order=directions.for_matrix)
        if policy.too_wide(directions, pattern.width, pattern.filled[0].size):
            pattern = None
        elif pattern.aliases and max(p.width for p in patterns) < pattern.width <= FEW:
            directions = replace(directions, for_matrix=False)  # A self-edge must cancel here.
    data = sum_in_slots(terms, pattern, directions)
    # Where a full dense term takes in whole rows, XLA would repeat the selects in each reader, and
    # in those of all later sums along a residual stream. Only a window is cheap enough to store.
    rows = directions.window and patterns and all(p.index.shape[-1] == 1 for p in patterns)
    stored = rows and any(not t.pattern and t.data.shape == data.shape for t in terms)
    return Term.of(pattern, cpu_barrier(data) if stored else data)


def _align_statically(a: Pattern, b: Pattern) -> bool:
    """Say whether a term of `b` can join one of `a` without widening it or adding a gather.

    That holds if they are the same. Those of x[i] - x[j] and h[j] + h[i] have the same aliases in
    another order, which is as good.
    """
    return a.same(b) or (bool(a.aliases) and a.index.shape == b.index.shape and a.covers(b))


def _separate(a: Term, b: Term) -> tuple[Term, Term]:
    """Move into `a` the directions that both terms hold, as on the diagonal of r[i] - r[j].

    Otherwise two large numbers of opposite sign would cancel only after being squared.
    """
    if not (a.pattern and b.pattern):
        return a, b
    matches = Matches(b.pattern.index, a.pattern.index, a.pattern.count)
    if not matches.counts.any():
        return a, b
    slots = shrink(matches.slots())
    shared = Matches(a.pattern.index, b.pattern.index, a.pattern.count).counts > 0
    first, data = (t.data if t.scale is None else rounded(t).data for t in (a, b))
    return (
        Term.of(a.pattern, first + take_slots(data, slots)),
        Term.of(b.pattern.without(shared), keep(data, ~shared)),
    )
