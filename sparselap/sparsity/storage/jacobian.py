"""A Jacobian is a short sum of terms. After a sum over a graph's edges, it may store rows apart."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import AnyArray, ArrayT, Shape, resized
from sparselap.sparsity.arrays.einsum import Contraction
from sparselap.sparsity.arrays.gathers import Coordinates, keep
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.patterns import Pattern
from sparselap.sparsity.storage.terms import DenseTerm, Term


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Jacobian:
    """A Jacobian holds the derivatives of an array of `shape` along all `directions`.

    It is the sum of its terms and its uneven rows, and zero if it has neither.

    No two sparse terms hold the same direction for the same element, and no two slots that mean
    the same direction are both non-zero. Otherwise large numbers of opposite sign, as on the
    diagonal of `d / sqrt(|d|² + ε)`, would cancel only after being squared.
    """

    directions: Directions = field(metadata={"static": True})
    shape: Shape = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    _terms: tuple[Term, ...] = ()
    _uneven: "UnevenRows | None" = None

    @property
    def is_zero(self) -> bool:
        """A Jacobian is zero if that is known at trace time, and so it holds no arrays."""
        return not self._terms and self._uneven is None

    @property
    def _patterns(self) -> list[Pattern]:
        """These are the sparsity patterns of the sparse terms."""
        return [term.pattern for term in self._terms if term.pattern]

    @property
    def _has_aliases(self) -> bool:
        """This says whether some term holds directions that are known only at run time."""
        return any(pattern.aliases for pattern in self._patterns)

    @property
    def _hubs(self) -> "UnevenRows | None":
        """Return the wide rows that are stored apart, if they are known at trace time.

        Their `data` then has the same directions as this Jacobian.
        """
        return None if self._uneven and self._uneven.rows_are_traced else self._uneven

    @property
    def _even(self) -> "Jacobian":
        """Return the Jacobian of the terms alone, without any rows that are stored apart."""
        return self if self._uneven is None else replace(self, _uneven=None)

    def _with(self, terms: Iterable[Term], shape: Shape | None = None) -> "Jacobian":
        """Return the sum of `terms`, simplified, with this Jacobian's directions.

        It has this Jacobian's shape too, unless `shape` is given. No two sparse terms may hold the
        derivative of the same element along the same direction.
        """
        shape, directions = self.shape if shape is None else tuple(shape), self.directions
        terms = () if 0 in shape or not directions.count else terms
        kept = tuple(filter(None, (term.simplified(directions) for term in terms)))
        return Jacobian(directions, shape, self.dtype, kept)


def seed(directions: Directions, like: Array, index: np.ndarray, weight: Array | None) -> Jacobian:
    """Return the Jacobian of an input whose element `s` has the derivative `weight[s]`, or 1, along
    the direction `index[s]`. The index `directions.count` means that it has none."""
    ones = (1,) * (like.ndim + 1)
    if weight is None:
        data = jnp.ones_like(like, like.dtype, ones)
    else:
        data = weight.reshape((1, *weight.shape) if weight.ndim else ones)
    pattern = Pattern(index.astype(np.int32).reshape(1, *like.shape), directions.count)
    term = Term.of(pattern, keep(data, pattern.used))
    return Jacobian(directions, like.shape, like.dtype)._with([term])


def from_dense(directions: Directions, array: Array) -> Jacobian:
    """Return the Jacobian whose numbers are `array`, of the shape `(directions.slots, *shape)`."""
    return Jacobian(directions, array.shape[1:], array.dtype)._with([DenseTerm(array)])


@dataclass(frozen=True, eq=False)
class UnevenRows(ABC):
    """Uneven rows hold those derivatives of a graph's nodes that would make every term too wide.

    An array's *rows* are its positions along `axis`. `data` has the array's shape but for that
    axis, where each of its positions belongs to one row. An operation that leaves the rows where
    they are applies to `data` as to any Jacobian. The others call these methods, whose argument
    `terms` is the rest of the Jacobian. `sparselap.sparsity.uneven` has the two subclasses.
    """

    axis: int = field(metadata={"static": True})
    data: Jacobian
    rows_are_traced: ClassVar[bool]

    def holding(self, data: Jacobian, axis: int | None = None) -> Self:
        """Return the same rows with other `data`, in which they lie along `axis`."""
        return replace(self, data=data, axis=self.axis if axis is None else axis)

    def data_shape(self, shape: Shape, axis: int) -> Shape:
        """Return the shape of `data` for an array of `shape` that has these rows along `axis`."""
        return resized(shape, axis, self.data.shape[self.axis])

    @abstractmethod
    def read(self, array: ArrayT, axis: int) -> ArrayT:
        """Take `array`'s row for each position of `data`, unless it broadcasts along `axis`."""

    @abstractmethod
    def only(self, chosen: np.ndarray, size: int) -> Self:
        """Keep the distinct rows `chosen` out of `size`, and number them in that order."""

    @abstractmethod
    def beside(self, terms: Jacobian) -> Jacobian:
        """Return the Jacobian of these rows and `terms`, which must not overlap them."""

    @abstractmethod
    def merged(self, terms: Jacobian) -> Jacobian:
        """Return the sum of these rows and `terms`, as a Jacobian that stores no rows apart."""

    @abstractmethod
    def densify(self, terms: Jacobian) -> Array:
        """Return the whole Jacobian as a plain array."""

    @abstractmethod
    def entries(self, rows: np.ndarray) -> Iterator["Entries"]:
        """List these rows' entries for a matrix, in which each element has its one of `rows`."""

    @abstractmethod
    def as_list(self, terms: Jacobian) -> Jacobian:
        """Return the whole Jacobian with these rows as a COO list, in a walk for a matrix."""

    @abstractmethod
    def width(self, terms: Jacobian) -> int:
        """Return the width that diagnostics report for the whole Jacobian."""

    def dependencies(self, terms: Jacobian) -> np.ndarray:
        """Say where the whole Jacobian can be non-zero. For all that is known here, anywhere."""
        return np.ones((terms.directions.count, *terms.shape), bool)

    @abstractmethod
    def reshape(self, terms: Jacobian, shape: Shape) -> Jacobian:
        """Reshape the whole Jacobian, in a way that splits or merges the axis of the rows."""

    @abstractmethod
    def take(self, terms: Jacobian, gather: "Gather") -> Jacobian:
        """Gather from the whole Jacobian, by coordinates that index the axis of the rows."""

    @abstractmethod
    def contract(self, terms: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
        """Contract the whole Jacobian with `constant`, by an einsum that sums over the rows."""

    @abstractmethod
    def times_blocks(self, terms: Jacobian, columns: np.ndarray, weights: Array) -> Jacobian:
        """Multiply the whole Jacobian by a metric of blocks, as `blocks.times_blocks` does."""

    @classmethod
    @abstractmethod
    def add(cls, jacobians: Sequence[Jacobian], cancelling: bool) -> Jacobian:
        """Add non-zero Jacobians, of which some store rows apart in this class's format.

        With `cancelling`, terms are merged so that equal and opposite derivatives cancel exactly.
        """

    @classmethod
    @abstractmethod
    def concatenate(cls, pieces: Sequence[Jacobian], axis: int) -> Jacobian:
        """Concatenate Jacobians, of which some store rows apart in this class's format."""

    @classmethod
    @abstractmethod
    def inner(cls, left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
        """Sum the einsum of two non-zero Jacobians over the directions. One has such rows."""


class Gather(NamedTuple):
    """A gather holds the arguments of `take` that follow the Jacobian."""

    shape: Shape
    coordinates: Coordinates
    kept: Mapping[int, int]
    where: AnyArray | None = None
    names: Mapping[int, Hashable] | None = None


class Entries(NamedTuple):
    """These are entries of a matrix, as vectors. One whose column is past the last is unused."""

    rows: AnyArray
    columns: AnyArray
    numbers: Array
    positions: np.ndarray  # Where each entry's number lies in `numbers`.
