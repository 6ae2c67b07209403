"""Multiplying out a few labelled arrays, as `einsum` would, without expanding a broadcast."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sparselap.sparsity.hints import in_order, stored
from sparselap.sparsity.policy import FEW

Labels = tuple[Hashable, ...]
SLOT = "slot"


@dataclass(frozen=True)
class Contraction:
    """An einsum `left,right->out`. Dots that stand for a user's dot copy its options."""

    left: Labels
    right: Labels
    out: Labels
    precision: Any = lax.Precision.HIGHEST
    dtype: np.dtype | None = None
    operands: DTypeLike | None = (
        None  # A dot's operands are rounded to this, and summed in float32.
    )

    @classmethod
    def of(cls, spec: str, batch: int = 0) -> "Contraction":
        """From a string such as `ij,jk->ik`, with `batch` leading axes shared by all three."""
        left, right, out = ((*range(batch), *part) for part in spec.replace("->", ",").split(","))
        return cls(left, right, out)

    def swapped(self) -> "Contraction":
        return replace(self.turned(), left=self.right, right=self.left)

    def turned(self) -> "Contraction":
        """With a precision that is given for each operand the other way round."""
        precision = self.precision
        if isinstance(precision, lax.DotAlgorithm):
            left, right = precision.lhs_precision_type, precision.rhs_precision_type
            precision = precision._replace(
                lhs_precision_type=right,
                rhs_precision_type=left,
                lhs_component_count=precision.rhs_component_count,
                rhs_component_count=precision.lhs_component_count,
            )
        elif isinstance(precision, tuple):
            precision = precision[::-1]
        return replace(self, precision=precision)


class Factor(NamedTuple):
    """An array with a label for each axis. It is constant along the labels that it lacks."""

    array: Array
    labels: Labels
    right: bool = False  # It holds a part of the right operand, and takes that one's precision.

    @classmethod
    def of(cls, array: Array, labels: Labels, right: bool = False) -> "Factor":
        long = [axis for axis, size in enumerate(array.shape) if size != 1]
        squeezed = array.reshape([array.shape[axis] for axis in long])
        return cls(squeezed, tuple(labels[axis] for axis in long), right)

    @property
    def is_wide(self) -> bool:
        return SLOT in self.labels and self.array.shape[self.labels.index(SLOT)] > FEW

    def axes(self, labels: Sequence[Hashable]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def arranged(self, labels: Labels) -> Array:
        """With its axes in the order of `labels`, and size 1 for those that it lacks."""
        order = self.axes([label for label in labels if label in self.labels])
        array = self.array if order == sorted(order) else self.array.transpose(order)
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        return array.reshape([sizes.get(label, 1) for label in labels])

    def summed(self, keep: set[Hashable]) -> "Factor":
        """Sum over the other labels."""
        dropped = tuple(axis for axis, label in enumerate(self.labels) if label not in keep)
        if not dropped:
            return self
        labels, (axis, *more) = tuple(x for x in self.labels if x in keep), dropped
        if more or self.labels[axis] != SLOT or not 1 < self.array.shape[axis] <= FEW:
            # With more axes, as for attention's logits, the dots on either side choose better.
            rows = self.is_wide and len(self.labels) <= 3
            return Factor(
                (in_order(self.array) if rows else self.array).sum(dropped), labels, self.right
            )
        return Factor(unrolled_sum(self.array, axis), labels, self.right)


def unrolled_sum(array: Array, axis: int) -> Array:
    """A sum as a chain of adds. It fuses with what makes `array`, which is then never stored."""
    first, *rest = jnp.split(array, array.shape[axis], axis)
    return sum(rest, first).squeeze(axis)


def multiply_out(
    factors: Sequence[Factor], out: Labels, sizes: Mapping[Hashable, int], options: Contraction
) -> Array:
    """Σ of the product of `factors` over the labels in `sizes` that are not in `out`.

    Pairs are multiplied in order, unless that makes an array larger than any factor: then smallest
    first. The result has size 1 where it is constant.
    """
    factors = list(factors)
    largest = max(factor.array.size for factor in factors)
    present = {label for factor in factors for label in factor.labels}
    copies = math.prod(n for label, n in sizes.items() if label not in present | set(out))

    def needed(*without: int) -> set[Hashable]:
        return set(out).union(*(f.labels for i, f in enumerate(factors) if i not in without))

    def size(pair: tuple[int, int]) -> int:
        labels = {*factors[pair[0]].labels, *factors[pair[1]].labels}
        return max(largest, math.prod(sizes[label] for label in labels & needed(*pair)))

    for i, factor in enumerate(factors):
        if set(factor.labels) - needed(i):
            factors[i] = _cast(factor, options.dtype).summed(needed(i))
    while len(factors) > 1:
        i, j = min(combinations(range(len(factors)), 2), key=size)
        made = _multiply(factors[i], factors[j], needed(i, j), options)
        factors[i] = made._replace(right=factors[i].right or factors[j].right)
        del factors[j]
    result = _cast(factors[0], options.dtype).arranged(out)
    return result if copies == 1 else result * copies


def _cast(factor: Factor, dtype: np.dtype | None) -> Factor:
    return factor if dtype is None else factor._replace(array=factor.array.astype(dtype))


def _multiply(a: Factor, b: Factor, keep: set[Hashable], options: Contraction) -> Factor:
    if a.array.size < b.array.size:
        a, b = b, a
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in keep]
    summed_over = [label for label in shared if label not in keep]
    free_a, free_b = (len(f.labels) > len(shared) for f in (a, b))
    # A product and a sum fuse with what makes the operands, which beats a batch of matrix-vector
    # dots. Over several axes, though, XLA's CPU reduction is many times slower than any dot.
    if not summed_over or (len(summed_over) == 1 and not (free_a and (free_b or not batch))):
        labels = (*a.labels, *(label for label in b.labels if label not in shared))
        a, b = _cast(a, options.dtype), _cast(b, options.dtype)
        if summed_over == [SLOT] and a.is_wide:
            if free_a:  # A broadcast that other products share would be stored at its full size.
                b = Factor(stored(b.array), b.labels)
            elif not free_b and a.labels[-1] != b.labels[-1]:
                return _summed_crosswise(a, b)
        return Factor(jnp.multiply(a.arranged(labels), b.arranged(labels)), labels).summed(keep)
    # XLA lays a dot out as (batch, free, inner) · (batch, inner, free). On the side where its last
    # axis stays last, the larger operand is copied in whole rows, if at all.
    if a.labels[-1] not in shared:
        a, b = b, a
        summed_over.sort(key=lambda label: label == SLOT)  # The layout that other dots on `b` need.
    stacked = bool(batch) and free_a and free_b
    if stacked and b.is_wide:
        b = _slots_inside(b, batch)
        summed_over = [label for label in b.labels if label in summed_over]
    if stacked and a.is_wide:
        rows = (label for label in a.labels if label not in shared)
        a = _laid_out(a, (*batch, *rows, *summed_over)) if b.is_wide else _slots_inside(a, batch)
    numbers = (a.axes(summed_over), b.axes(summed_over)), (a.axes(batch), b.axes(batch))
    options = options.turned() if a.right and not b.right else options
    if options.operands is None:
        dot = lax.dot_general(a.array, b.array, numbers, options.precision, options.dtype)
    else:
        left, right = (factor.array.astype(options.operands) for factor in (a, b))
        dot = lax.dot_general(left, right, numbers, options.precision, np.float32).astype(
            options.dtype
        )
    if stacked and a.is_wide and b.is_wide:
        dot = stored(dot)  # Or XLA would transpose both operands to spare transposing the result.
    return Factor(dot, (*batch, *(label for label in a.labels + b.labels if label not in shared)))


def _slots_inside(factor: Factor, batch: Sequence[Hashable]) -> Factor:
    """As (batch, rows, slots, columns), which serves a dot over the rows, the columns, or either
    of them with the slots. So all the dots on one Jacobian share one copy."""
    rest = [label for label in factor.labels if label not in (*batch, SLOT)]
    if SLOT in batch or not rest:
        return factor
    return _laid_out(factor, (*batch, *rest[:-1], SLOT, rest[-1]))


def _laid_out(factor: Factor, labels: Labels) -> Factor:
    """Stored with two axes merged, or XLA would put off the move and repeat it for each dot."""
    array = factor.arranged(labels)
    merged = lax.collapse(array, max(array.ndim - 3, 0), array.ndim - 1)
    return Factor(stored(merged).reshape(array.shape), labels, factor.right)


def _summed_crosswise(a: Factor, b: Factor) -> Factor:
    """Σ over the slots of a[i, j] b[j, i]. With the slots last in memory, a GPU reads both in
    whole rows, and needs no transposed copy."""
    rest = tuple(label for label in a.labels if label != SLOT)
    product = Factor(stored(a.array * b.arranged(a.labels)), a.labels)
    pinned = Factor(in_order(product.arranged((*rest, SLOT))), (*rest, SLOT))
    return Factor(pinned.arranged(a.labels).sum(a.axes([SLOT])), rest)
