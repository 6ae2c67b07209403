"""Adding Jacobians: which terms merge, and how the rest are kept from overlapping."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, combinations

import jax.numpy as jnp
import numpy as np

from sparselap.sparsity import policy
from sparselap.sparsity.cancelling import dense_terms_cross, extents_cross, prepared, rounded
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.jacobian import Jacobian, together
from sparselap.sparsity.masks import Matches, cover, shrink
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import keep, take_slots
from sparselap.sparsity.terms import AliasedTerm, Term

# Each term costs equations in every later rule, and `inner` visits every pair.
_MOST_TERMS = 4


@Operation
def add(*jacobians: Jacobian, cancelling: bool = False) -> Jacobian:
    """The sum of Jacobians of one shape: all their terms, of which some merge.

    With `cancelling`, dense terms that cross are merged, for the reason in `cancelling.py`.
    """
    present = [jacobian for jacobian in jacobians if not jacobian.is_zero]
    terms = prepared(present)
    cancelling = cancelling and any(dense_terms_cross(*pair) for pair in combinations(terms, 2))
    if len(present) <= 1 and not cancelling:
        return (present or jacobians)[0]
    return summed(together(present), terms, cancelling)


def made_dense(jacobian: Jacobian) -> Jacobian:
    """With dense terms alone. Unlike `densify`, it keeps their broadcasts and their scales."""
    return summed(jacobian, (term.aligned(None, jacobian.directions) for term in jacobian._terms))


def summed(like: Jacobian, terms: Iterable[Term], cancelling: bool = False) -> Jacobian:
    """A Jacobian of terms that may overlap."""
    directions = like.directions
    pending = _share_data(like._with(terms)._terms)
    narrowest = min((term.mask.width for term in pending if term.mask), default=0)
    for i, term in enumerate(pending):
        broadcast = term.data.shape[1:] != like.shape
        if (
            term.mask
            and broadcast
            and policy.dense_beats_expanding(directions, term.mask.width, narrowest)
        ):
            pending[i] = term.aligned(None, directions)
    if any(
        isinstance(term, AliasedTerm) for term in pending
    ):  # What they share shows only at run time.
        indexed = [term for term in pending if term.mask]
        if policy.dense_beats_matching_aliases(
            directions, [(t.mask.width, set(t.mask.axes)) for t in indexed if t.mask]
        ):
            return made_dense(replace(like, _terms=tuple(pending)))
        pending = [term for term in pending if not term.mask] + [_merge(directions, *indexed)]
    # Small terms meet first, so that a large one absorbs them in a single pass.
    pending.sort(key=lambda term: term.data.size if term.mask is None else 0)
    kept: list[Term] = []
    while pending:
        term = pending.pop(0)
        crossing = (other for other in kept if cancelling and dense_terms_cross(other, term))
        fitting = (other for other in kept if _worth_merging(other, term, directions))
        if partner := next(chain(crossing, fitting), None):
            kept.remove(partner)
            pending.insert(0, _merged_pair(directions, partner, term, cancelling))
        else:
            kept.append(term)
        if not pending and len(kept) > _MOST_TERMS:
            pair = min(
                combinations(kept, 2), key=lambda pair: _growth(pair[0], pair[1], directions)
            )
            kept = [other for other in kept if other not in pair]
            pending.append(_merged_pair(directions, *pair, cancelling))
    if policy.dense_beats_several(
        directions, [term.mask.width for term in kept if term.mask and term.mask.axes]
    ):
        return made_dense(replace(like, _terms=tuple(kept)))
    for i, j in combinations(range(len(kept)), 2):
        kept[i], kept[j] = _separate(kept[i], kept[j])
    return like._with(kept)


def _share_data(terms: Iterable[Term]) -> list[Term]:
    """Terms that differ only in scale become one, and `data` is left alone."""
    kept: list[Term] = []
    for term in terms:
        for position, other in enumerate(kept):
            if other.data is term.data and _same_slots(other, term):
                one = np.ones((1,) * term.data.ndim, term.data.dtype)
                first, second = (one if t.scale is None else t.scale for t in (other, term))
                kept[position] = Term.of(term.mask, term.data, jnp.add(first, second))
                break
        else:
            kept.append(term)
    return kept


def _same_slots(a: Term, b: Term) -> bool:
    return a.mask.same(b.mask) if a.mask and b.mask else a.mask is b.mask


def _growth(a: Term, b: Term, directions: Directions) -> int:
    """How many more numbers one merged term holds than the two do."""
    width = cover([a.mask, b.mask]).width if a.mask and b.mask else directions.count
    held = (
        (t.mask.width if t.mask else directions.count) * math.prod(t.data.shape[1:]) for t in (a, b)
    )
    return width * math.prod(np.broadcast_shapes(a.extent, b.extent)) - sum(held)


def _merged_pair(directions: Directions, a: Term, b: Term, cancelling: bool) -> Term:
    """Terms that cross may cancel where they meet, as on the diagonal of x[:, None] - x."""
    if cancelling:
        a, b = rounded(a), rounded(b)
    elif a.mask and b.mask and extents_cross(a.extent, b.extent):
        a, b = (term if term.scale is None else rounded(term) for term in (a, b))
    return _merge(directions, a, b)


def _worth_merging(a: Term, b: Term, directions: Directions) -> bool:
    if not (a.mask and b.mask):
        return _growth(a, b, directions) <= 0
    if a.mask.axes == b.mask.axes:
        return True
    # Terms that follow different axes (i and j of a pair) stay apart, since a sum over either
    # axis is then a plain sum for one and a reshape for the other.
    nested = a.mask.axes < b.mask.axes or b.mask.axes < a.mask.axes
    return nested and cover([a.mask, b.mask]).width <= max(a.mask.width, b.mask.width)


def _merge(directions: Directions, first: Term, *rest: Term) -> Term:
    if not rest:
        return first
    mask, masks = None, [term.mask for term in (first, *rest) if term.mask]
    if len(masks) > len(rest):
        if all(masks[0].same(other) for other in masks):
            return Term.of(masks[0], sum(map(Term.product, rest), first.product())).deduplicated(
                directions
            )
        mask = cover(masks)
        mask = None if policy.too_wide(directions, mask.width, mask.filled[0].size) else mask
    head, *tail = (term.folded().aligned(mask, directions).product() for term in (first, *rest))
    return Term.of(mask, sum(tail, head))


def _separate(a: Term, b: Term) -> tuple[Term, Term]:
    """Move into `a` what both hold, such as the diagonal of r[i] - r[j].

    Left apart, two large entries of opposite sign would cancel only after being squared.
    """
    if not (a.mask and b.mask):
        return a, b
    matches = Matches(b.mask.index, a.mask.index, a.mask.count)
    if not matches.counts.any():
        return a, b
    slots = shrink(matches.slots())
    shared = Matches(a.mask.index, b.mask.index, a.mask.count).counts > 0
    first, data = (t.data if t.scale is None else rounded(t).data for t in (a, b))
    return (
        Term.of(a.mask, first + take_slots(data, slots)),
        Term.of(b.mask.without(shared), keep(data, ~shared)),
    )
