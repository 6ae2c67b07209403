"""These are the dots of a Jacobian with a constant, and the sums over its elements.

An axis along which a term's index is constant is summed. One along which it varies has other
directions at each position, so it joins the slots, and nothing is summed. In `r @ w`, where each
element of the n x 3 input `r` is its own direction, the index `(1, n, 3)` becomes `(3, n, 1)`, and
the new `data` is just `w`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import expand, place
from sparselap.sparsity.arrays.einsum import SLOT, Contraction, Factor, Labels, Sizes, multiply_out
from sparselap.sparsity.operations.addition import made_dense, sum_terms
from sparselap.sparsity.operations.forms import as_terms
from sparselap.sparsity.operations.measures import coo_axis, is_dense
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.alignment import realign
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Jacobian, UnevenRows
from sparselap.sparsity.storage.patterns import cover, into_slots, repeats
from sparselap.sparsity.storage.terms import DenseTerm, Term
from sparselap.sparsity.storage.windowed import multiply_in_window


def contract(jacobian: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
    """Apply the einsum `spec` to each direction's derivatives (left) and `constant` (right)."""
    if uneven := jacobian._uneven:
        if (label := spec.left[uneven.axis]) not in spec.out:
            return uneven.contract(jacobian._even, constant, spec)
        data = contract(uneven.data, constant_for(uneven, constant, spec), spec)
        terms = contract(jacobian._even, constant, spec)
        return uneven.holding(data, spec.out.index(label)).beside(terms)
    sizes = dict(zip(spec.left, jacobian.shape, strict=True))
    if constant is not None:
        sizes |= dict(zip(spec.right, constant.shape, strict=True))
    dtype = jacobian.dtype if spec.dtype is None else spec.dtype
    like = Jacobian(jacobian.directions, tuple(sizes[label] for label in spec.out), dtype)
    if jacobian.is_zero or 0 in sizes.values():
        return like
    constants = [] if constant is None else [Factor.of(jnp.asarray(constant), spec.right, True)]
    spec = replace(spec, dtype=dtype)
    return sum_terms(
        like, (_contract_term(t, constants, spec, sizes, like.directions) for t in jacobian._terms)
    )


def constant_for(uneven: UnevenRows, constant: Array | None, spec: Contraction) -> Array | None:
    """Return the right operand of `spec` as `uneven.data` needs it: one row for each position."""
    if constant is None or (label := spec.left[uneven.axis]) not in spec.right:
        return constant
    axis = spec.right.index(label)
    return expand(uneven.read(constant, axis), uneven.data_shape(constant.shape, axis))


def sum_over(jacobian: Jacobian, axes: Sequence[int], weights: Array | None = None) -> Jacobian:
    """Return Σ weights · Jacobian over `axes`, where `weights` has the Jacobian's shape.

    Summing a vector with the index `[[5, 6]]` gives a scalar with the index `[5, 6]`. Its data
    only moves, since the two elements have no direction in common.
    """
    labels = tuple(range(len(jacobian.shape)))
    out = tuple(axis for axis in labels if axis not in axes)
    return contract(jacobian, weights, Contraction(labels, labels, out))


def sums_narrowly(jacobian: Jacobian, axes: Sequence[int], copies: int) -> bool:
    """Say whether the sum over `axes` is so narrow that `copies` such arrays beat a dense one."""
    jacobian = as_terms(jacobian)
    if is_dense(jacobian):
        return False
    slots = 0 if jacobian.is_zero else cover(jacobian._patterns, axes).width
    return not policy.dense_beats_copies(jacobian.directions, slots, copies)


def for_product(left: Jacobian, right: Jacobian, spec: Contraction) -> tuple[Jacobian, Jacobian]:
    """Return the Jacobians of a dot's two operands, in the form in which that dot costs least.

    In q[i] · k[j], sparse terms need their slots matched for each pair, and dense ones are a dot.
    """

    def on_both(fn: Callable[[Jacobian], Jacobian]) -> tuple[Jacobian, Jacobian]:
        first = fn(left)
        return first, first if left is right else fn(right)

    # For each operand, the axes that the other lacks.
    sides = (left, spec.left, spec.right), (right, spec.right, spec.left)
    free = [(j, {a for a, x in enumerate(own) if x not in other}) for j, own, other in sides]
    if any(coo_axis(j) in axes for j, axes in free) and not (left.is_zero or right.is_zero):
        return for_product(*on_both(as_terms), spec)  # Each entry would meet all of the other.
    if left._uneven or right._uneven:
        return left, right
    a, b = ([p.width for p in j._patterns if p.axes & axes] for j, axes in free)
    aliased = left._has_aliases or right._has_aliases
    if a and b and policy.dense_beats_matching(left.directions, a + b, aliased):
        return on_both(made_dense)
    return left, right


def _contract_term(
    term: Term, constants: list[Factor], spec: Contraction, sizes: Sizes, directions: Directions
) -> Term:
    """Contract one term with `constants`, which are none or one. `sizes` has each label's size."""
    axes = [axis for axis, label in enumerate(spec.left) if label not in spec.out]

    def to_output(index: np.ndarray) -> np.ndarray:
        """Drop the summed axes of `index`, and put the others in the output's order."""
        kept = [spec.out.index(label) for label in spec.left if label in spec.out]
        return place(index.squeeze(tuple(axis + 1 for axis in axes)), kept, len(spec.out))

    multiply = partial(_multiply_parts, constants, spec, sizes)
    if term.pattern is None:
        return DenseTerm(*multiply(term))
    pattern, count = term.pattern.collapse(axes), directions.count
    index = pattern.index
    moved = [axis for axis in axes if index.shape[axis + 1] > 1]
    covering = cover([pattern], moved, directions.for_matrix) if moved else pattern
    # Where the positions share directions, each slot of the result is looked up among theirs.
    shared = covering.width < pattern.width * math.prod(index.shape[a + 1] for a in moved)
    dense = policy.too_wide(directions, covering.width, covering.filled[0].size if shared else 0)
    if not moved:
        summed = Term.of(pattern.with_index(to_output(index)), *multiply(term))
        return summed if pattern is term.pattern else summed.deduplicated(directions)

    result = None if dense else covering.with_index(to_output(covering.index))
    lengths = [index.shape[a] if a - 1 in moved else n for a, n in enumerate(pattern.filled.shape)]
    source = into_slots(np.broadcast_to(pattern.filled, lengths), moved)
    columns = math.prod(sizes[label] for label in spec.out if label not in spec.left)
    small = (count if dense else covering.width) <= pattern.width * columns
    if small and (repeats(source, count) or (dense and pattern.aliases)):
        # Give all positions the same slots and take a plain dot: that array is the smaller one.
        aligned = term.premultiplied().aligned(None if dense else covering, directions)
        return Term.of(result, *multiply(aligned))
    if dense and directions.window and not pattern.aliases:
        varying = tuple(spec.left[axis] for axis in sorted(term.pattern.axes))
        return DenseTerm(*multiply(term, varying, directions))
    data, scale = multiply(term, tuple(spec.left[axis] for axis in moved))
    if not pattern.aliases:
        return Term.of(result, realign(data, to_output(source), result, count), scale)
    return Term.of(pattern.with_index(to_output(source)), data, scale).aligned(result, directions)


def _multiply_parts(
    constants: list[Factor],
    spec: Contraction,
    sizes: Sizes,
    term: Term,
    moved: Labels = (),
    windowed: Directions | None = None,
) -> tuple[Array, Array | None]:
    """Return the `data` and the `scale` of the product of `term` with `constants`.

    The axes `moved` are merged into the slots instead of being summed. With `windowed`, `data`
    comes out dense, for the window of those directions. A factor that shares no summed axis with
    `data` ends up in the scale, so that `data` stays small.
    """
    labels = (SLOT, *spec.left)
    sizes = sizes | {SLOT: len(term.data)}
    gone = {label for label in spec.left if label not in spec.out}

    def along(array: Array | None) -> set[Hashable]:
        """Return the labels along which `array` varies."""
        return set() if array is None else {x for i, x in enumerate(labels) if array.shape[i] > 1}

    tied = set(moved) | (gone & along(term.data))
    if constants and tied & along(term.scale):
        term = term.premultiplied()  # Leaves one plain dot with the constant.
    inside = [Factor.of(term.data, labels)]
    outside = ([] if term.scale is None else [Factor.of(term.scale, labels)]) + constants
    while joining := [factor for factor in outside if tied.intersection(factor.labels)]:
        inside += joining
        outside = [factor for factor in outside if not tied.intersection(factor.labels)]
        tied |= gone.intersection(label for factor in joining for label in factor.labels)

    def without(dropped: set[Hashable]) -> Sizes:
        return {label: size for label, size in sizes.items() if label not in dropped}

    scale = None
    if outside:
        scale = multiply_out(outside, spec.out, without(tied | {SLOT}), spec)[None]
        sizes = without(gone - tied)
    if windowed and term.pattern:
        spec = replace(spec, out=(SLOT, *spec.out))
        data = multiply_in_window(term.pattern.filled, inside[0], inside[1:], spec, sizes, windowed)
        return expand(data, (windowed.slots, *data.shape[1:])), scale
    slots = (*moved, SLOT)
    data = multiply_out(inside, (*slots, *spec.out), sizes, spec)
    rest = data.shape[len(slots) :]
    return expand(data, (*(sizes[label] for label in slots), *rest)).reshape(-1, *rest), scale
