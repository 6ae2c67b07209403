"""The inner product of two Jacobians is their product, summed over the directions.

Every second derivative of a sparse rule goes through it. Each term of one Jacobian meets each term
of the other, and only directions that both hold count. With the indices `[2, 5]` and `[5, 7]`, the
result is the first term's slot 1 times the second's slot 0.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import cast

import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import ArrayT, place, shrink
from sparselap.sparsity.arrays.einsum import SLOT, Contraction, Factor, Sizes, multiply_out
from sparselap.sparsity.arrays.gathers import keep, total
from sparselap.sparsity.arrays.slots import (
    common_slots,
    take_common_slots,
    take_slots,
)
from sparselap.sparsity.operations.addition import made_dense
from sparselap.sparsity.operations.blocks import times_metric, without_metric
from sparselap.sparsity.operations.forms import of_one_class
from sparselap.sparsity.operations.measures import has_only_static_patterns, width
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.alignment import into_every_slot
from sparselap.sparsity.storage.directions import Directions, Metric
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import Matches
from sparselap.sparsity.storage.terms import DenseTerm, Term
from sparselap.sparsity.storage.windowed import multiply_in_window

# A scale that would make `data` this many times larger is applied after the sum.
_WORTH_NORMALISING = 2


def inner(left: Jacobian, right: Jacobian, form: Contraction | None = None) -> Array | None:
    """Return Σ_d form(left[d], right[d]), or with a metric Σ_de a[d, e] form(left[d], right[e]).

    The form is by default the elementwise product, and nothing is conjugated. The result
    broadcasts to the form's output, and is None if it is known to be zero.
    """
    labels, metric = tuple(range(len(left.shape))), left.directions.metric
    if metric and any(_has_zero_weight(x, metric) for x in (left, right)):
        return None
    if metric and metric.columns is not None:
        if width(left) <= width(right):
            left, right = times_metric(left, metric), without_metric(right)
        else:
            left, right = without_metric(left), times_metric(right, metric)
    return sum_of_products(left, right, form or Contraction(labels, labels, labels))


def _has_zero_weight(jacobian: Jacobian, metric: Metric) -> bool:
    """Say whether `metric` is known to be zero along every direction that the Jacobian holds."""
    if metric.known_zero is None or not has_only_static_patterns(jacobian):
        return False
    return all(np.append(metric.known_zero, True)[p.index].all() for p in jacobian._patterns)


def sum_of_products(left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
    """Return `inner(left, right, spec)`, for directions whose metric, if any, has no blocks."""
    if left.is_zero or right.is_zero:
        return None
    uneven, (left, right) = of_one_class([left, right])
    if uneven:
        return uneven.inner(left, right, spec)
    sizes = dict(zip((*spec.left, *spec.right), (*left.shape, *right.shape), strict=True))
    if (left._has_aliases or right._has_aliases) and _is_better_dense(left, right, spec):
        left, right = made_dense(left), made_dense(right)
    if left is right and spec.left == spec.right:
        # Symmetric, and distinct indexed terms have nothing in common.
        pairs = [
            (a, b, 1 if a is b else 2)
            for a, b in combinations_with_replacement(left._terms, 2)
            if a is b or not (a.pattern and b.pattern)
        ]
    else:
        pairs = [(a, b, 1) for a, b in product(left._terms, right._terms)]
    indexed: list[Array] = []
    dense: list[Array] = []
    for a, b, times in pairs:
        if (part := _inner_of_terms(a, b, spec, sizes, left.directions)) is not None:
            (indexed if a.pattern and b.pattern else dense).append(
                part if times == 1 else times * part
            )
    if (in_window := total(*dense)) is not None:
        indexed.append(left.directions.over_all_windows(in_window))
    return total(*indexed)


def _is_better_dense(left: Jacobian, right: Jacobian, spec: Contraction) -> bool:
    """Say whether terms with traced sparsity patterns should turn dense before their product.

    In q[i] · k[j], dense terms spare the work for each pair of rows. In a determinant, `data` has
    a number for each pair already, so they would gain nothing.
    """
    sides = (left, spec.left), (right, spec.right)
    terms = [
        (t.pattern, t.data, labels) for side, labels in sides for t in side._terms if t.pattern
    ]
    patterns = [(p.width, {labels[a] for a in p.axes}) for p, _, labels in terms]
    changing = set[Hashable]().union(*(axes for _, axes in patterns))
    spans = ({x for x, n in zip(own, a.shape[1:], strict=True) if n > 1} for _, a, own in terms)
    costly = policy.dense_beats_matching_aliases(left.directions, patterns)
    return costly and not all(changing <= span for span in spans)


def _inner_of_terms(
    a: Term, b: Term, spec: Contraction, sizes: Sizes, directions: Directions
) -> Array | None:
    """Sum the product of two terms over the directions. Return None if they share none."""
    if a is b and spec.left == spec.right:
        growth = math.prod(a.compact_shape) / math.prod(a.data.shape[1:])
        grows = a.scale is not None and growth >= _WORTH_NORMALISING
        a = a.normalised() if grows else Term.of(a.pattern, a.product())
        return _sum_over_slots(a.weighted(directions), a, spec, sizes)
    # One number goes into a dense term only after the few directions of an indexed one are picked.
    picked = bool(a.pattern) != bool(b.pattern)
    late = [picked and not t.pattern and t.scale is not None and t.scale.size == 1 for t in (a, b)]
    a, b = (t if waits else t.premultiplied() for t, waits in zip((a, b), late, strict=True))
    first, second = ((not t.pattern, len(t.data), t.scale is None) for t in (a, b))
    if second < first:
        a, b, spec = b, a, spec.swapped()  # The narrower term, or the one with a scale, is first.
    a = a.weighted(directions)
    if a.pattern and b.pattern:
        aliased = a.pattern.aliases or b.pattern.aliases
        return (_matched_at_run_time if aliased else _both_indexed)(a, b, spec, sizes)
    if a.pattern:
        return _indexed_and_dense(a, b, spec, sizes, directions)
    if a.scale is not None and b.scale is not None:
        a, b = a.normalised(), b.normalised()
    return _sum_over_slots(a, b, spec, sizes)


class _JointAxes:
    """These are the axes of both operands, with the right one's first so that its data stays put.

    `left` and `right` lay an operand's part out along them. `spec` is the einsum for a right
    operand that has them all.
    """

    def __init__(self, spec: Contraction) -> None:
        self.labels = (*spec.right, *(label for label in spec.left if label not in spec.right))
        self.spec, self._right_rank = replace(spec, right=self.labels), len(spec.right)

    def left(self, part: ArrayT) -> ArrayT:
        """Lay out a part of the left operand's term along the joint axes."""
        return place(part, [self.labels.index(x) for x in self.spec.left], len(self.labels))

    def right(self, part: ArrayT) -> ArrayT:
        """Lay out a part of the right operand's term along the joint axes."""
        return place(part, range(self._right_rank), len(self.labels))


def _indexed_and_dense(
    a: Term, b: Term, spec: Contraction, sizes: Sizes, directions: Directions
) -> Array:
    """Return the inner product of a sparse term `a` and a dense term `b`.

    The directions that `a` holds are picked from `b`, unless making `a` dense is smaller.
    """
    assert a.pattern
    if directions.window and not a.pattern.aliases:
        dense = [
            Factor.of(x, (SLOT, *spec.right), True) for x in (b.data, b.scale) if x is not None
        ]
        own = Factor.of(a.data, (SLOT, *spec.left))
        return multiply_in_window(a.pattern.filled, own, dense, spec, sizes, directions)
    joint = _JointAxes(spec)
    wanted, data = joint.left(a.pattern.filled), joint.right(b.data)
    picked = len(wanted) * math.prod(np.broadcast_shapes(wanted.shape[1:], data.shape[1:]))
    if picked > data.size + len(data) * math.prod(a.compact_shape):
        return _sum_over_slots(a.aligned(None, directions), b, spec, sizes)
    slots = directions.dense_slots(a.pattern.resolved(wanted))
    data = take_slots(data, slots)
    scale = None if b.scale is None else joint.right(b.scale)
    return _sum_over_slots(a, DenseTerm(data, scale).premultiplied(), joint.spec, sizes)


def _both_indexed(a: Term, b: Term, spec: Contraction, sizes: Sizes) -> Array | None:
    """Return the inner product of two static sparse terms, or None if they share no direction.

    `b` is brought into the slots of `a`, by a match at trace time.
    """
    assert a.pattern and b.pattern
    joint, count = _JointAxes(spec), a.pattern.count
    data = joint.right(b.data)
    if not Matches(joint.right(b.pattern.index), joint.left(a.pattern.index), count).counts.any():
        return None
    slots = Matches(joint.right(b.pattern.filled), joint.left(a.pattern.filled), count).slots()
    if (common := common_slots(slots)) is None:
        return _sum_over_slots(a, DenseTerm(take_slots(data, slots)), joint.spec, sizes)
    # The slots line up, and only whether they match varies, as in q[i] · k[j] where i == j.
    data = take_common_slots(data, common)
    match = shrink((slots >= 0)[common >= 0], 0)
    if len(match) > 1:
        match = shrink(slots >= 0)
    mask = Factor.of(cast(Array, match), (SLOT, *joint.labels))
    if set(mask.labels) <= set(spec.out):
        return keep(_sum_over_slots(a, DenseTerm(data), joint.spec, sizes), mask.arranged(spec.out))
    if set(mask.labels) <= {SLOT, *spec.left}:
        a = DenseTerm(keep(a.data, mask.arranged((SLOT, *spec.left))))
    else:
        data = keep(data, match)
    return _sum_over_slots(a, DenseTerm(data), joint.spec, sizes)


def _matched_at_run_time(a: Term, b: Term, spec: Contraction, sizes: Sizes) -> Array:
    """Return the inner product of two sparse terms, of which one or both have traced patterns.

    `b` is brought into the slots of `a`, by comparing their directions at run time.
    """
    assert a.pattern and b.pattern
    joint = _JointAxes(spec)
    held = b.pattern.resolved(joint.right(b.pattern.filled))
    wanted = a.pattern.resolved(joint.left(a.pattern.index))
    data = into_every_slot(
        joint.right(b.data), held, wanted, a.pattern.count, not b.pattern.aliases
    )
    return _sum_over_slots(a, DenseTerm(data), joint.spec, sizes)


def _sum_over_slots(a: Term, b: Term, spec: Contraction, sizes: Sizes) -> Array:
    """Sum the einsum `spec` of two terms over their slots, which must mean the same directions."""
    # A dot's rule has just contracted `a.scale` with `b.data`, and XLA will reuse that product.
    parts = ((a.scale, False), (b.data, True), (a.data, False), (b.scale, True))
    factors = [
        Factor.of(part, (SLOT, *(spec.right if is_right else spec.left)), is_right)
        for part, is_right in parts
        if part is not None
    ]
    return multiply_out(factors, spec.out, sizes | {SLOT: len(a.data)}, spec)
