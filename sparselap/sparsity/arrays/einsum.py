"""This multiplies out a few labelled arrays, as `einsum` would, without expanding a broadcast.

A term's `data` is always `(slots, ...)`, and its product with a weight matrix is one dot in that
order. For a stack of dots, as in attention or a determinant, a wide operand is moved to
`(stack, rows, slots, columns)`. That order serves a dot over the rows or the columns, with or
without the slots, so the dots share one copy.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sparselap.sparsity.arrays.barriers import cpu_barrier, cuda_row_major
from sparselap.sparsity.arrays.slots import FEW
from sparselap.sparsity.arrays.sums import fused_sum

Labels = tuple[Hashable, ...]
Sizes = dict[Hashable, int]  # Of each label.
SLOT = "slot"  # The label of the slot axis.


@dataclass(frozen=True)
class Contraction:
    """A contraction is an einsum `left,right->out`, with the options for its dots.

    One that is derived from a user's dot copies its precision and result type. All others use the
    highest precision.
    """

    left: Labels
    right: Labels
    out: Labels
    precision: lax.PrecisionLike = lax.Precision.HIGHEST
    dtype: np.dtype | None = None
    # A dot's operands are rounded to this type, and summed in float32.
    operands: DTypeLike | None = None

    @classmethod
    def of(cls, spec: str, batch: int = 0) -> "Contraction":
        """Parse a string such as `ij,jk->ik`, and give all three `batch` leading axes more."""
        left, right, out = ((*range(batch), *part) for part in spec.replace("->", ",").split(","))
        return cls(left, right, out)

    def swapped(self) -> "Contraction":
        """Return the same contraction with its two operands exchanged."""
        return replace(self.with_swapped_precision(), left=self.right, right=self.left)

    def with_swapped_precision(self) -> "Contraction":
        """Exchange the two operands' precisions, if each has its own."""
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
    """A factor is an array with a label for each axis. It is constant along all other labels."""

    array: Array
    labels: Labels
    right: bool = False  # It holds a part of the right operand, and takes that one's precision.

    @classmethod
    def of(cls, array: Array, labels: Labels, right: bool = False) -> "Factor":
        """Label the axes of `array`, and drop those of size 1."""
        long = [axis for axis, size in enumerate(array.shape) if size != 1]
        squeezed = array.reshape([array.shape[axis] for axis in long])
        return cls(squeezed, tuple(labels[axis] for axis in long), right)

    @property
    def is_wide(self) -> bool:
        """A factor is wide if it has more slots than selects and adds should handle."""
        return SLOT in self.labels and self.array.shape[self.labels.index(SLOT)] > FEW

    def axes(self, labels: Sequence[Hashable]) -> list[int]:
        """Return the axis that has each of `labels`."""
        return [self.labels.index(label) for label in labels]

    def arranged(self, labels: Labels) -> Array:
        """Return the array with an axis for each of `labels`, of size 1 where it lacks one."""
        order = self.axes([label for label in labels if label in self.labels])
        array = self.array if order == sorted(order) else self.array.transpose(order)
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        return array.reshape([sizes.get(label, 1) for label in labels])

    def summed(self, keep: set[Hashable]) -> "Factor":
        """Sum over all labels but those in `keep`."""
        dropped = tuple(axis for axis, label in enumerate(self.labels) if label not in keep)
        if not dropped:
            return self
        labels, (axis, *more) = tuple(x for x in self.labels if x in keep), dropped
        if more or self.labels[axis] != SLOT or not 1 < self.array.shape[axis] <= FEW:
            # With more axes, as for attention's logits, the dots on either side choose better.
            rows = self.is_wide and len(self.labels) <= 3
            array = cuda_row_major(self.array) if rows else self.array
            return Factor(array.sum(dropped), labels, self.right)
        return Factor(unrolled_sum(self.array, axis), labels, self.right)


def unrolled_sum(array: Array, axis: int) -> Array:
    """Sum over `axis` by a chain of adds, which XLA fuses with whatever makes `array`."""
    first, *rest = jnp.split(array, array.shape[axis], axis)
    return sum(rest, first).squeeze(axis)


def multiply_out(
    factors: Sequence[Factor], out: Labels, sizes: Mapping[Hashable, int], options: Contraction
) -> Array:
    """Sum the product of `factors` over the labels in `sizes` that are not in `out`.

    Pairs are multiplied in order, unless that makes an array larger than any factor: then smallest
    first. The result has size 1 where it is constant.
    """
    factors = list(factors)
    largest = max(factor.array.size for factor in factors)
    present = {label for factor in factors for label in factor.labels}
    copies = math.prod(n for label, n in sizes.items() if label not in present | set(out))

    def needed(*without: int) -> set[Hashable]:
        """Return the labels of the output and of all factors but those at `without`."""
        return set(out).union(*(f.labels for i, f in enumerate(factors) if i not in without))

    def size(pair: tuple[int, int]) -> int:
        """Return the size of the pair's product, counted as no less than the largest factor."""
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


def _cast(factor: Factor, dtype: DTypeLike | None) -> Factor:
    """Convert the factor to `dtype`, unless that is None."""
    return factor if dtype is None else factor._replace(array=factor.array.astype(dtype))


def _multiply(a: Factor, b: Factor, keep: set[Hashable], options: Contraction) -> Factor:
    """Multiply two factors, and sum over their shared labels that are not in `keep`."""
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
                b = Factor(cpu_barrier(b.array), b.labels)
            elif not free_b and a.labels[-1] != b.labels[-1]:
                return _sum_with_transpose(a, b)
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
    options = options.with_swapped_precision() if a.right and not b.right else options
    left, right = (_cast(factor, options.operands).array for factor in (a, b))
    summed_in = options.dtype if options.operands is None else np.float32
    dot = lax.dot_general(left, right, numbers, options.precision, summed_in)
    dot = dot if options.operands is None else dot.astype(options.dtype)
    if stacked and a.is_wide and b.is_wide:
        dot = cpu_barrier(dot)  # Or XLA would transpose both operands instead of the result.
    return Factor(dot, (*batch, *(label for label in a.labels + b.labels if label not in shared)))


def _slots_inside(factor: Factor, batch: Sequence[Hashable]) -> Factor:
    """Copy the factor into the order (batch, rows, slots, columns), which all its dots share."""
    rest = [label for label in factor.labels if label not in (*batch, SLOT)]
    if SLOT in batch or not rest:
        return factor
    return _laid_out(factor, (*batch, *rest[:-1], SLOT, rest[-1]))


def _laid_out(factor: Factor, labels: Labels) -> Factor:
    """Copy the factor into the order of `labels`, once for all its readers.

    Two axes are merged at the barrier, or XLA would put off the move and repeat it for each dot.
    """
    array = factor.arranged(labels)
    merged = lax.collapse(array, max(array.ndim - 3, 0), array.ndim - 1)
    return Factor(cpu_barrier(merged).reshape(array.shape), labels, factor.right)


def _sum_with_transpose(a: Factor, b: Factor) -> Factor:
    """Sum a[i, j] b[j, i] over the slots.

    With the slots last in memory, a GPU reads both in whole rows, and needs no transposed copy.
    A CPU reads both where they lie, in one loop.
    """
    rest = tuple(label for label in a.labels if label != SLOT)
    product = Factor(a.array * b.arranged(a.labels), a.labels)
    laid_out = Factor(cuda_row_major(product.arranged((*rest, SLOT))), (*rest, SLOT))
    return Factor(fused_sum(laid_out.arranged(a.labels), a.labels.index(SLOT)), rest)
