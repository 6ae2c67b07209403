"""A Jacobian as a short, lazy sum of terms, and the ways into that form."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.masks import Mask
from sparselap.sparsity.slots import keep
from sparselap.sparsity.terms import AliasedTerm, DenseTerm, IndexedTerm, Term

Shape = tuple[int, ...]


class Annex(ABC):
    """Derivatives of some rows that terms would hold badly: `annex/` has the two kinds."""

    axis: int  # The array's rows are its positions along this axis.
    data: "Jacobian"  # It has `len(self)` positions along `axis`, each of which belongs to a row.
    precedence: ClassVar[int]  # Of two kinds that meet in an operation, the higher takes it.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, array: Any, axis: int) -> Any:
        """`array`'s row for each position of `data`, unless it only broadcasts along `axis`."""

    @abstractmethod
    def beside(self, terms: "Jacobian") -> "Jacobian":
        """The sum of this annex and a Jacobian of `terms`, which must not overlap it."""

    def holding(self, data: "Jacobian", axis: int | None = None) -> Self:
        own: Any = self
        return replace(own, data=data, axis=self.axis if axis is None else axis)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Jacobian:
    """The derivatives of an array of `shape` along all `directions`: the sum of its terms and, for
    a graph, of an annex.

    No two indexed terms hold the same direction for the same element, and no two slots that mean
    the same direction are both non-zero.
    """

    directions: Directions
    shape: Shape
    dtype: np.dtype
    _terms: tuple[Term, ...] = ()
    _annex: Annex | None = None

    @property
    def is_zero(self) -> bool:
        return not self._terms and self._annex is None

    @property
    def _masks(self) -> list[Mask]:
        """Those of the indexed terms."""
        return [term.mask for term in self._terms if isinstance(term, IndexedTerm)]

    @property
    def _without_annex(self) -> "Jacobian":
        return self if self._annex is None else replace(self, _annex=None)

    def tree_flatten(self) -> tuple[Any, Any]:
        arrays = self._terms, self.directions.aliases, self._annex
        return arrays, (replace(self.directions, aliases=()), self.shape, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Jacobian":
        (directions, shape, dtype), (terms, aliases, annex) = static, arrays
        return cls(replace(directions, aliases=aliases), shape, dtype, terms, annex)

    def _with(self, terms: Iterable[Term], shape: Shape | None = None) -> "Jacobian":
        """A Jacobian of `terms` that are known not to overlap."""
        assert self._annex is None
        shape, directions = self.shape if shape is None else tuple(shape), self.directions
        terms = () if 0 in shape or not directions.count else terms
        kept = tuple(filter(None, (term.tidied(directions) for term in terms)))
        if directions.aliases and not any(isinstance(term, AliasedTerm) for term in kept):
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
    term = Term.of(mask, keep(data, mask.used))
    return Jacobian(directions, like.shape, like.dtype)._with([term])


def from_dense(directions: Directions, array: Array) -> Jacobian:
    """From an array `(directions.slots, *shape)`."""
    return Jacobian(directions, array.shape[1:], array.dtype)._with([DenseTerm(array)])
