"""The sum over directions, which every second derivative of a sparse rule goes through."""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import combinations_with_replacement, product

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity import policy
from sparselap.sparsity.addition import made_dense
from sparselap.sparsity.blocks import mixed
from sparselap.sparsity.directions import Directions, Metric
from sparselap.sparsity.einsum import SLOT, Contraction, Factor, Labels, multiply_out
from sparselap.sparsity.forms import under
from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import Matches, shrink
from sparselap.sparsity.measures import is_dense, is_indexed_at_run_time, width
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.runtime_index import matched
from sparselap.sparsity.slots import (
    Part,
    common_slots,
    gather_slots,
    keep,
    place,
    take_rows,
    take_slots,
)
from sparselap.sparsity.terms import AliasedTerm, DenseTerm, Term
from sparselap.sparsity.windowed import multiply_in_window

# A scale that would make `data` this many times larger is applied after the sum.
_WORTH_NORMALISING = 2

Sizes = dict[Hashable, int]


def inner(left: Jacobian, right: Jacobian, form: Contraction | None = None) -> Array | None:
    """Σ_d form(left[d], right[d]), or with a metric Σ_de a[d, e] form(left[d], right[e]).

    The form is by default the elementwise product, and nothing is conjugated. The result
    broadcasts to the form's output, and is None if it is known to be zero.
    """
    labels, metric = tuple(range(len(left.shape))), left.directions.metric
    if metric and any(_is_silent(x, metric) for x in (left, right)):
        return None
    if metric and metric.partners is not None:
        left, right = (under(x, replace(x.directions, metric=None)) for x in (left, right))
        if width(left) <= width(right):
            left = mixed(left, metric)
        else:
            right = mixed(right, metric)
    return sum_of_products(left, right, form or Contraction(labels, labels, labels))


def _is_silent(jacobian: Jacobian, metric: Metric) -> bool:
    """Whether all its directions have a weight that is known to be zero."""
    if metric.silent is None or jacobian._annex is not None:
        return False
    if is_dense(jacobian) or is_indexed_at_run_time(jacobian):
        return False
    return all(np.append(metric.silent, True)[mask.index].all() for mask in jacobian._masks)


@Operation
def sum_of_products(left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
    """`inner`, for a metric that has no blocks. Each term of one meets each term of the other."""
    sizes = dict(zip((*spec.left, *spec.right), (*left.shape, *right.shape), strict=True))
    directions = left.directions.knowing(right.directions)
    if directions.aliases and _is_better_dense(left, right, spec, directions):
        left, right = made_dense(left), made_dense(right)
    if left is right and spec.left == spec.right:
        # Symmetric, and distinct indexed terms have nothing in common.
        pairs = [
            (a, b, 1 if a is b else 2)
            for a, b in combinations_with_replacement(left._terms, 2)
            if a is b or not (a.mask and b.mask)
        ]
    else:
        pairs = [(a, b, 1) for a, b in product(left._terms, right._terms)]
    indexed: list[Array] = []
    dense: list[Array] = []
    for a, b, times in pairs:
        if (part := _pair(a, b, spec, sizes, directions)) is not None:
            (indexed if a.mask and b.mask else dense).append(part if times == 1 else times * part)
    if dense:
        indexed.append(left.directions.over_all_windows(sum(dense[1:], dense[0])))
    return sum(indexed[1:], indexed[0]) if indexed else None


def _is_better_dense(
    left: Jacobian, right: Jacobian, spec: Contraction, directions: Directions
) -> bool:
    """Whether terms with aliases should turn dense before they meet.

    In q[i] · k[j], dense terms spare the work for each pair of rows. In a determinant, `data` has
    an entry for each pair already, so they would gain nothing.
    """
    sides = (left, spec.left), (right, spec.right)
    terms = [(t.mask, t.data, labels) for side, labels in sides for t in side._terms if t.mask]
    masks = [(mask.width, {labels[a] for a in mask.axes}) for mask, _, labels in terms]
    followed = set[Hashable]().union(*(axes for _, axes in masks))
    spans = (
        {x for x, n in zip(own, data.shape[1:], strict=True) if n > 1} for _, data, own in terms
    )
    return policy.dense_beats_matching_aliases(directions, masks) and not all(
        followed <= span for span in spans
    )


def _pair(
    a: Term, b: Term, spec: Contraction, sizes: Sizes, directions: Directions
) -> Array | None:
    if a is b and spec.left == spec.right:
        growth = math.prod(a.extent) / math.prod(a.data.shape[1:])
        grows = a.scale is not None and growth >= _WORTH_NORMALISING
        a = _normalised(a) if grows else Term.of(a.mask, a.product())
        return _sum(a.weighted(directions), spec.left, a, spec.right, spec, sizes)
    # One number goes into a dense term only after the few directions of an indexed one are picked.
    picked = bool(a.mask) != bool(b.mask)
    late = [picked and not t.mask and t.scale is not None and t.scale.size == 1 for t in (a, b)]
    a, b = (t if waits else t.folded() for t, waits in zip((a, b), late, strict=True))
    if (not b.mask, len(b.data), b.scale is None) < (not a.mask, len(a.data), a.scale is None):
        a, b, spec = b, a, spec.swapped()  # The narrower term, or the one with a scale, is first.
    a = a.weighted(directions)
    if b.mask and (isinstance(a, AliasedTerm) or isinstance(b, AliasedTerm)):
        return _matched_at_run_time(a, b, spec, sizes, directions)
    if b.mask:
        return _both_indexed(a, b, spec, sizes)
    if a.mask:
        return _indexed_and_dense(a, b, spec, sizes, directions)
    if a.scale is not None and b.scale is not None:
        a, b = _normalised(a), _normalised(b)
    return _sum(a, spec.left, b, spec.right, spec, sizes)


class _Joint:
    """The axes of both operands together: the right one's first, so that its data stays put."""

    def __init__(self, spec: Contraction) -> None:
        self.labels = (*spec.right, *(label for label in spec.left if label not in spec.right))
        self._spec = spec

    def left(self, part: Part) -> Part:
        return place(part, [self.labels.index(x) for x in self._spec.left], len(self.labels))

    def right(self, part: Part) -> Part:
        return place(part, range(len(self._spec.right)), len(self.labels))


def _indexed_and_dense(
    a: Term, b: Term, spec: Contraction, sizes: Sizes, directions: Directions
) -> Array:
    """Pick from `b` the directions that `a` holds, unless making `a` dense is smaller."""
    assert a.mask
    if directions.window and not isinstance(a, AliasedTerm):
        dense = [
            Factor.of(x, (SLOT, *spec.right), True) for x in (b.data, b.scale) if x is not None
        ]
        own = Factor.of(a.data, (SLOT, *spec.left))
        return multiply_in_window(a.mask.filled, own, dense, spec, sizes, directions)
    joint = _Joint(spec)
    wanted, data = joint.left(a.mask.filled), joint.right(b.data)
    picked = len(wanted) * math.prod(np.broadcast_shapes(wanted.shape[1:], data.shape[1:]))
    if picked > data.size + len(data) * math.prod(a.extent):
        return _sum(a.aligned(None, directions), spec.left, b, spec.right, spec, sizes)
    slots = directions.dense_slots(wanted)
    data = (
        keep(gather_slots(data, slots.clip(0)), slots >= 0)
        if isinstance(a, AliasedTerm)
        else take_slots(data, slots)
    )
    scale = None if b.scale is None else joint.right(b.scale)
    return _sum(a, spec.left, DenseTerm(data, scale).folded(), joint.labels, spec, sizes)


def _both_indexed(a: Term, b: Term, spec: Contraction, sizes: Sizes) -> Array | None:
    """Bring `b` into the slots of `a`."""
    assert a.mask and b.mask
    joint, count = _Joint(spec), a.mask.count
    data = joint.right(b.data)
    if not Matches(joint.right(b.mask.index), joint.left(a.mask.index), count).counts.any():
        return None
    slots = Matches(joint.right(b.mask.filled), joint.left(a.mask.filled), count).slots()
    if (rows := common_slots(slots)) is None:
        return _sum(a, spec.left, DenseTerm(take_slots(data, slots)), joint.labels, spec, sizes)
    # The slots line up, and only whether they match varies, as in q[i] · k[j] where i == j.
    data = take_rows(data, rows)
    match = shrink((slots >= 0)[rows >= 0], 0)
    if len(match) > 1:
        match = shrink(slots >= 0)
    varying = [
        label for label, size in zip((SLOT, *joint.labels), match.shape, strict=True) if size > 1
    ]

    def arranged(labels: Labels) -> np.ndarray:
        squeezed = match.reshape(1, *(size for size in match.shape if size > 1))
        return place(squeezed, [labels.index(label) for label in varying], len(labels))[0]

    if set(varying) <= set(spec.out):
        return keep(
            _sum(a, spec.left, DenseTerm(data), joint.labels, spec, sizes), arranged(spec.out)
        )
    if set(varying) <= {SLOT, *spec.left}:
        a = DenseTerm(keep(a.data, arranged((SLOT, *spec.left))))
    else:
        data = keep(data, match)
    return _sum(a, spec.left, DenseTerm(data), joint.labels, spec, sizes)


def _matched_at_run_time(
    a: Term, b: Term, spec: Contraction, sizes: Sizes, directions: Directions
) -> Array:
    """Bring `b` into the slots of `a`."""
    assert a.mask and b.mask
    joint = _Joint(spec)
    held, wanted = joint.right(b.mask.filled), joint.left(a.mask.index)
    data = matched(joint.right(b.data), held, wanted, directions)
    return _sum(a, spec.left, DenseTerm(data), joint.labels, spec, sizes)


def _normalised(term: Term) -> Term:
    """Bring `data` near 1, so that it can be squared before the scale applies."""
    assert term.scale is not None
    size = lax.stop_gradient(jnp.abs(term.data).max(0, keepdims=True))
    size = jnp.where(size > 0, size, 1).astype(term.data.dtype)
    return Term.of(term.mask, term.data / size, term.scale * size)


def _sum(a: Term, left: Labels, b: Term, right: Labels, spec: Contraction, sizes: Sizes) -> Array:
    # A dot's rule has just contracted `a.scale` with `b.data`, and XLA will reuse that product.
    parts = ((a.scale, False), (b.data, True), (a.data, False), (b.scale, True))
    factors = [
        Factor.of(part, (SLOT, *(right if side else left)), side)
        for part, side in parts
        if part is not None
    ]
    return multiply_out(factors, spec.out, sizes | {SLOT: len(a.data)}, spec)
