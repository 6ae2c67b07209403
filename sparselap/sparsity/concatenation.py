"""Concatenating Jacobians, term by term."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sparselap.sparsity.addition import summed
from sparselap.sparsity.jacobian import Jacobian, together
from sparselap.sparsity.masks import Mask, shrink
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.rearrange import stretch
from sparselap.sparsity.slots import Part, take_rows
from sparselap.sparsity.terms import DenseTerm, Term

_LARGEST_INDEX = 2**20


@Operation
def concatenate(pieces: Sequence[Jacobian], axis: int) -> Jacobian:
    """Join along `axis`. A narrower piece gets unused slots.

    With 9 directions, the indices `[[5, 6]]` and `[[1], [2]]` give `[[5, 6, 1], [9, 9, 2]]`.
    """
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    like = replace(together(pieces), shape=tuple(shape), _terms=())
    pieces = [piece for piece in pieces if piece.shape[axis]]
    if len(pieces) == 1:
        return pieces[0]
    # Terms that follow the same axes join, so a pair's "i" term stays apart from its "j" term.
    groups: dict[Hashable, dict[int, Term]] = defaultdict(dict)
    for position, piece in enumerate(pieces):
        seen: Counter[Hashable] = Counter()
        for term in piece._terms:
            kind = term.mask and term.mask.axes - {axis}
            seen[kind] += 1
            groups[kind, seen[kind]][position] = term.folded()
    lengths = [piece.shape[axis] for piece in pieces]
    joined = (_join(group, lengths, axis) for group in groups.values())
    return summed(like, (term.deduplicated(like.directions) for term in joined))


def storage(jacobian: Jacobian, axis: int) -> Hashable:
    """Equal for Jacobians whose concatenation along `axis` is no larger than they are together."""
    indices = [term.mask.index for term in jacobian._terms if term.mask]
    # Joined, different indices are repeated along `axis`, and then compared element by element.
    elements = math.prod(np.broadcast_shapes(*(index.shape[1:] for index in indices)))
    large = sum(map(len, indices)) * elements * jacobian.shape[axis] > _LARGEST_INDEX
    kinds = frozenset(
        (term.mask and term.mask.axes - {axis}, term.extent[:axis], term.extent[axis + 1 :])
        for term in jacobian._terms
    )
    return kinds, tuple((index.shape, hash(index.tobytes())) for index in indices if large)


def _join(terms: dict[int, Term], lengths: Sequence[int], axis: int) -> Term:
    """One term from those of some of the pieces; the other pieces get unused slots."""
    width = max(len(term.data) for term in terms.values())
    first = next(iter(terms.values()))
    ones = (1,) * first.data.ndim

    def join(parts: dict[int, Part], filler: Part) -> Part:
        shape = np.broadcast_shapes(*(across(part) for part in parts.values()))
        sizes = dict(enumerate(shape))
        stretched = [
            stretch(parts.get(i, filler), sizes | {axis: n}) for i, n in enumerate(lengths)
        ]
        return (np if isinstance(filler, np.ndarray) else jnp).concatenate(stretched, axis + 1)

    def across(part: Part) -> tuple[int, ...]:
        return (*part.shape[1 : axis + 1], 1, *part.shape[axis + 2 :])

    slots = np.arange(width)
    data = {
        i: take_rows(t.data, np.where(slots < len(t.data), slots, -1)) for i, t in terms.items()
    }
    joined = join(data, jnp.zeros((width, *ones[1:]), first.data.dtype))
    if first.mask is None:
        scales = {i: term.scale for i, term in terms.items() if term.scale is not None}
        return DenseTerm(joined, join(scales, jnp.ones(ones, joined.dtype)) if scales else None)
    count = first.mask.count
    unused = np.full((width, *ones[1:]), count, np.int32)
    indices = {i: term.mask.padded(width) for i, term in terms.items() if term.mask}
    return Term.of(Mask(shrink(join(indices, unused)), count), joined)
