"""Jacobians are concatenated term by term."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import ArrayT, inverse, resized, shrink, stretch
from sparselap.sparsity.arrays.slots import take_common_slots
from sparselap.sparsity.operations.addition import sum_terms
from sparselap.sparsity.operations.forms import of_one_class
from sparselap.sparsity.storage.aliases import keys_of
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.patterns import sharing_aliases
from sparselap.sparsity.storage.terms import DenseTerm, Term

_LARGEST_INDEX = 2**20


def concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    """Join Jacobians along `axis`. A narrower piece gets unused slots.

    With 9 directions, the indices `[[5, 6]]` and `[[1], [2]]` give `[[5, 6, 1], [9, 9, 2]]`.
    """
    uneven, pieces = of_one_class(pieces)
    if uneven:
        return uneven.concatenate(pieces, axis)
    shape = resized(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    like = pieces[0]._with([], shape)
    pieces = [piece for piece in pieces if piece.shape[axis]]
    if len(pieces) == 1:
        return pieces[0]
    # Terms join if their directions change along the same axes. So the terms for the i and the j of
    # a pair remain two.
    groups: dict[Hashable, dict[int, Term]] = defaultdict(dict)
    for position, piece in enumerate(pieces):
        seen: Counter[Hashable] = Counter()
        for term in piece._terms:
            kind = term.pattern and term.pattern.axes - {axis}
            seen[kind] += 1
            groups[kind, seen[kind]][position] = term.premultiplied()
    lengths = [piece.shape[axis] for piece in pieces]
    joined = (_join_terms(group, lengths, axis) for group in groups.values())
    return sum_terms(like, (term.deduplicated(like.directions) for term in joined))


def concatenation_key(jacobian: Jacobian, axis: int) -> Hashable:
    """Return a key that is equal for Jacobians which do not grow when joined along `axis`."""
    patterns = jacobian._patterns
    # Joined, different indices are repeated along `axis`, and then compared element by element.
    elements = math.prod(np.broadcast_shapes(*(p.index.shape[1:] for p in patterns)))
    large = sum(p.width for p in patterns) * elements * jacobian.shape[axis] > _LARGEST_INDEX
    kinds = frozenset(
        (term.pattern and term.pattern.axes - {axis}, resized(term.compact_shape, axis, 1))
        for term in jacobian._terms
    )
    indices = ((p.index.shape, hash(p.index.tobytes()), keys_of(p.aliases)) for p in patterns)
    return kinds, tuple(indices) if large else ()


def _join_terms(terms: dict[int, Term], lengths: Sequence[int], axis: int) -> Term:
    """Concatenate `terms[i]`, which belongs to piece `i`. A piece without one gets unused slots."""
    width = max(len(term.data) for term in terms.values())
    first = next(iter(terms.values()))
    ones = (1,) * first.data.ndim

    def join(parts: Mapping[int, ArrayT], filler: ArrayT) -> ArrayT:
        """Concatenate the pieces' `parts`, with `filler` for a piece that has none."""
        shape = np.broadcast_shapes(*(resized(part.shape[1:], axis, 1) for part in parts.values()))
        sizes = dict(enumerate(shape))
        stretched = [
            stretch(parts.get(i, filler), sizes | {axis: n}) for i, n in enumerate(lengths)
        ]
        xp: ModuleType = np if isinstance(filler, np.ndarray) else jnp
        return xp.concatenate(stretched, axis + 1)

    def widened(data: Array) -> Array:
        return take_common_slots(data, inverse(np.arange(len(data)), width))

    data = {i: widened(term.data) for i, term in terms.items()}
    joined = join(data, jnp.zeros((width, *ones[1:]), first.data.dtype))
    if first.pattern is None:
        scales = {i: term.scale for i, term in terms.items() if term.scale is not None}
        return DenseTerm(joined, join(scales, jnp.ones(ones, joined.dtype)) if scales else None)
    patterns = sharing_aliases([term.pattern for term in terms.values() if term.pattern])
    unused = np.full((width, *ones[1:]), first.pattern.count, np.int32)
    padded = (np.insert(p.index, [p.width] * (width - p.width), p.count, 0) for p in patterns)
    indices = dict(zip(terms, padded, strict=True))
    return Term.of(patterns[0].with_index(shrink(join(indices, unused))), joined)
