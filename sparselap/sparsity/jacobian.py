"""A Jacobian as a short, lazy sum of terms; the ways into that form, and the way out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.entries import Entries
from sparselap.sparsity.masks import Mask, cover, fold, repeats, union
from sparselap.sparsity.slots import expand, keep
from sparselap.sparsity.terms import Term

Shape = tuple[int, ...]


class Hubs(NamedTuple):
    """The positions `rows` along `axis`, which are kept apart since they are far wider."""

    axis: int
    rows: np.ndarray
    jacobian: "Jacobian"  # Of those positions alone.


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Jacobian:
    """The derivatives of an array of `shape` along all `directions`; zero if it has no terms.

    No two indexed terms hold the same direction for the same element, and no two slots that mean
    the same direction are both non-zero. Only `hubs.py` knows `_hubs`, where the terms are zero.
    `_entries` add to the terms, and a Jacobian has those or hubs, never both.
    """

    directions: Directions
    shape: Shape
    dtype: np.dtype
    _terms: tuple[Term, ...] = ()
    _hubs: Hubs | None = None
    _entries: Entries | None = None

    @property
    def is_zero(self) -> bool:
        return not (self._terms or self._hubs or self._entries)

    def tree_flatten(self) -> tuple[Any, Any]:
        hubs = self._hubs and (self._hubs.axis, tuple(self._hubs.rows.tolist()))
        arrays = (
            self._terms,
            self.directions.aliases,
            self._hubs and self._hubs.jacobian,
            self._entries,
        )
        return arrays, (replace(self.directions, aliases=()), self.shape, self.dtype, hubs)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Jacobian":
        (directions, shape, dtype, hubs), (terms, aliases, wide, entries) = static, arrays
        hubs = hubs and Hubs(hubs[0], np.array(hubs[1]), wide)
        return cls(replace(directions, aliases=aliases), shape, dtype, terms, hubs, entries)

    def _with(self, terms: Iterable[Term], shape: Shape | None = None) -> "Jacobian":
        """A Jacobian of `terms` that are known not to overlap."""
        assert self._hubs is None and self._entries is None
        shape, directions = self.shape if shape is None else tuple(shape), self.directions
        terms = () if 0 in shape or not directions.count else terms
        kept = tuple(filter(None, (term.tidied(directions) for term in terms)))
        if directions.aliases and not any(term.has_aliases for term in kept):
            directions = replace(directions, aliases=())
        return Jacobian(directions, shape, self.dtype, kept)


def together(jacobians: Sequence[Jacobian]) -> Jacobian:
    """The first of `jacobians`, able to take the terms of all."""
    first, *rest = jacobians
    return replace(first, directions=first.directions.knowing(*(j.directions for j in rest)))


def seed(directions: Directions, like: Array, index: np.ndarray, weight: Array | None) -> Jacobian:
    """diag(weight) for an input whose elements are the directions `index`; `count` means none."""
    ones = (1,) * (like.ndim + 1)
    if weight is None:
        data = jnp.ones_like(like, like.dtype, ones)
    else:
        data = weight.reshape((1, *weight.shape) if weight.ndim else ones)
    mask = Mask(index.astype(np.int32).reshape(1, *like.shape), directions.count)
    term = Term(mask, keep(data, mask.used))
    return Jacobian(directions, like.shape, like.dtype)._with([term])


def from_dense(directions: Directions, array: Array) -> Jacobian:
    """From an array `(directions.slots, *shape)`."""
    return Jacobian(directions, array.shape[1:], array.dtype)._with([Term(None, array)])


def pack(jacobian: Jacobian, mask: Mask | None) -> Array:
    """The full-size array of a Jacobian in the slots of `mask` (None: dense), which covers it."""
    shape = (mask.width if mask else jacobian.directions.slots, *jacobian.shape)
    if jacobian.is_zero:
        return jnp.zeros(shape, jacobian.dtype)
    first, *rest = (
        term.folded().aligned(mask, jacobian.directions).product() for term in jacobian._terms
    )
    return expand(sum(rest, first), shape)


def dense_bytes(jacobian: Jacobian) -> int:
    """The size of the dense terms' `data`."""
    return jacobian.dtype.itemsize * sum(t.data.size for t in jacobian._terms if t.mask is None)


def stored_bytes(jacobian: Jacobian) -> int:
    """The size of all terms' `data` and scales."""
    return jacobian.dtype.itemsize * sum(part.size for part in jax.tree.leaves(jacobian._terms))


def width(jacobian: Jacobian) -> int:
    """How many directions each element has slots for."""
    count = jacobian.directions.count
    return min(sum(t.mask.width if t.mask else count for t in jacobian._terms), count)


def dependencies(jacobian: Jacobian) -> np.ndarray:
    """Booleans `(directions, *shape)`: where the Jacobian can be non-zero."""
    count, size = jacobian.directions.count, math.prod(jacobian.shape)
    found = np.zeros((count + 1, size), bool)
    for term in jacobian._terms:
        if term.mask is None or term.has_aliases:
            found[:] = True
        else:
            index = np.broadcast_to(term.mask.index, (term.mask.width, *jacobian.shape))
            found[index.reshape(-1, size), np.arange(size)] = True
    return found[:count].reshape(count, *jacobian.shape)


def is_local(jacobian: Jacobian, axis: int, across: int) -> bool:
    """Whether no direction reaches two positions along `axis`, at any positions along `across`.

    For a matrix, `is_local(jacobian, 0, 1)` says that each direction moves one row at most.
    """
    masks = [term.mask for term in jacobian._terms if term.mask and not term.has_aliases]
    if len(masks) < len(jacobian._terms):
        return False
    if not masks:
        return True
    index = cover(masks, [across]).index
    if index.shape[axis + 1] < jacobian.shape[axis]:
        return False
    count, metric = jacobian.directions.count, jacobian.directions.metric
    if metric and metric.partners is not None:  # The directions of one block count as one.
        index = union([np.append(metric.partners.min(0), count)[index]], count)
        if index.shape[axis + 1] < jacobian.shape[axis]:
            return False
    return not repeats(fold(index, [axis]), count)
