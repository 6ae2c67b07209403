"""Dots of a Jacobian with a constant, and sums over its elements."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.addition import made_dense, summed
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.einsum import SLOT, Contraction, Factor, Labels, multiply_out
from sparselap.sparsity.forms import as_terms
from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import Mask, cover, into_slots, repeats
from sparselap.sparsity.measures import is_dense
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import expand, place, realign
from sparselap.sparsity.terms import DenseTerm, Term
from sparselap.sparsity.windowed import multiply_in_window


@Operation
def contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    """The einsum `spec` of each direction's derivatives (left) with `constant` (right)."""
    sizes = dict(zip(spec.left, jacobian.shape, strict=True))
    if constant is not None:
        sizes |= dict(zip(spec.right, constant.shape, strict=True))
    dtype = jacobian.dtype if spec.dtype is None else spec.dtype
    like = Jacobian(jacobian.directions, tuple(sizes[label] for label in spec.out), dtype)
    if jacobian.is_zero or 0 in sizes.values():
        return like
    constants = [] if constant is None else [Factor.of(jnp.asarray(constant), spec.right, True)]
    spec = replace(spec, dtype=dtype)
    terms = (_contract(term, constants, spec, sizes, like.directions) for term in jacobian._terms)
    return summed(like, terms)


def sum_over(jacobian: Jacobian, axes: Sequence[int], weights: Array | None = None) -> Jacobian:
    """Σ weights · Jacobian over `axes`; `weights` has the Jacobian's shape.

    Summing a vector with the index `[[5, 6]]` gives a scalar with the index `[5, 6]`. Its data
    only moves, since the two elements have no direction in common.
    """
    labels = tuple(range(len(jacobian.shape)))
    out = tuple(axis for axis in labels if axis not in axes)
    return contract(jacobian, weights, Contraction(labels, labels, out))


def sums_narrowly(jacobian: Jacobian, axes: Sequence[int], copies: int) -> bool:
    """Whether the sum over `axes` stays sparse, and is worth `copies` arrays of its width."""
    jacobian = as_terms(jacobian)
    if is_dense(jacobian):
        return False
    slots = cover(jacobian._masks, axes).width if jacobian._masks else 0
    return not policy.dense_beats_copies(jacobian.directions, slots, copies)


@Operation
def for_product(left: Jacobian, right: Jacobian, spec: Contraction) -> tuple[Jacobian, Jacobian]:
    """The Jacobians of a dot's operands, in the form in which the dot costs least.

    In q[i] · k[j], indexed terms need their slots matched for each pair, and dense ones are a dot.
    """

    def crossing(jacobian: Jacobian, own: Labels, other: Labels) -> list[int]:
        masks = (term.mask for term in jacobian._terms if term.mask)
        return [mask.width for mask in masks if any(own[axis] not in other for axis in mask.axes)]

    a, b = crossing(left, spec.left, spec.right), crossing(right, spec.right, spec.left)
    aliased = bool(left.directions.aliases + right.directions.aliases)
    if a and b and policy.dense_beats_matching(left.directions, a + b, aliased):
        return (made_dense(left),) * 2 if left is right else (made_dense(left), made_dense(right))
    return left, right


def _contract(
    term: Term,
    constants: list[Factor],
    spec: Contraction,
    sizes: dict[Hashable, int],
    directions: Directions,
) -> Term:
    """An axis along which the index is constant is summed. One along which it varies has other
    directions at each position, so it joins the slots, and nothing is summed."""
    axes = [axis for axis, label in enumerate(spec.left) if label not in spec.out]

    def to_output(index: np.ndarray) -> np.ndarray:
        kept = [spec.out.index(label) for label in spec.left if label in spec.out]
        return place(index.squeeze(tuple(axis + 1 for axis in axes)), kept, len(spec.out))

    if term.mask is None:
        return DenseTerm(*_multiply(term, constants, spec, sizes, ()))
    mask = term.mask.collapse(axes)
    moved = [axis for axis in axes if mask.index.shape[axis + 1] > 1]
    covering = cover([mask], moved) if moved else mask
    # Where the positions share directions, each slot of the result is looked up among theirs.
    shared = covering.width < mask.width * math.prod(mask.index.shape[a + 1] for a in moved)
    dense = policy.too_wide(directions, covering.width, covering.filled[0].size if shared else 0)
    result = None if dense else Mask(to_output(covering.index), mask.count)
    if not moved:
        total = Term.of(
            Mask(to_output(mask.index), mask.count), *_multiply(term, constants, spec, sizes, ())
        )
        return total if mask is term.mask else total.deduplicated(directions)

    filled = mask.filled
    lengths = [mask.index.shape[a] if a - 1 in moved else n for a, n in enumerate(filled.shape)]
    source = into_slots(np.broadcast_to(filled, lengths), moved)
    columns = math.prod(sizes[label] for label in spec.out if label not in spec.left)
    width = mask.count if dense else covering.width
    if width <= mask.width * columns and (
        repeats(source, mask.count) or (dense and mask.has_aliases)
    ):
        # Give all positions the same slots and take a plain dot: that array is the smaller one.
        aligned = term.folded().aligned(None if dense else covering, directions)
        return Term.of(result, *_multiply(aligned, constants, spec, sizes, ()))
    if dense and directions.window and not mask.has_aliases:
        varying = tuple(spec.left[axis] for axis in sorted(term.mask.axes))
        return DenseTerm(*_multiply(term, constants, spec, sizes, varying, directions))
    data, scale = _multiply(term, constants, spec, sizes, tuple(spec.left[axis] for axis in moved))
    if not mask.has_aliases:
        return Term.of(result, realign(data, to_output(source), result, mask.count), scale)
    return Term.of(Mask(to_output(source), mask.count), data, scale).aligned(result, directions)


def _multiply(
    term: Term,
    constants: list[Factor],
    spec: Contraction,
    sizes: dict[Hashable, int],
    moved: tuple[Hashable, ...],
    windowed: Directions | None = None,
) -> tuple[Array, Array | None]:
    """The new `data`, with the `moved` axes in its slots or `windowed`, and the new `scale`.

    A factor that shares no summed axis with `data` ends up in the scale, so `data` stays small.
    """
    labels = (SLOT, *spec.left)
    sizes = sizes | {SLOT: len(term.data)}
    gone = {label for label in spec.left if label not in spec.out}

    def along(array: Array | None) -> set[Hashable]:
        return set() if array is None else {x for i, x in enumerate(labels) if array.shape[i] > 1}

    tied = set(moved) | (gone & along(term.data))
    if constants and tied & along(term.scale):
        term = term.folded()  # Leaves one plain dot with the constant.
    inside = [Factor.of(term.data, labels)]
    outside = ([] if term.scale is None else [Factor.of(term.scale, labels)]) + constants
    while joining := [factor for factor in outside if tied.intersection(factor.labels)]:
        inside += joining
        outside = [factor for factor in outside if not tied.intersection(factor.labels)]
        tied |= gone.intersection(label for factor in joining for label in factor.labels)

    def without(dropped: set[Hashable]) -> dict[Hashable, int]:
        return {label: size for label, size in sizes.items() if label not in dropped}

    scale = None
    if outside:
        scale = multiply_out(outside, spec.out, without(tied | {SLOT}), spec)[None]
        sizes = without(gone - tied)
    if windowed and term.mask:
        spec = replace(spec, out=(SLOT, *spec.out))
        data = multiply_in_window(term.mask.filled, inside[0], inside[1:], spec, sizes, windowed)
        return expand(data, (windowed.slots, *data.shape[1:])), scale
    slots = (*moved, SLOT)
    data = multiply_out(inside, (*slots, *spec.out), sizes, spec)
    rest = data.shape[len(slots) :]
    return expand(data, (*(sizes[label] for label in slots), *rest)).reshape(-1, *rest), scale
