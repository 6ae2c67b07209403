"""A term is one summand of a Jacobian. Nothing outside `sparselap.sparsity` opens one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import AnyArray, Shape, laid_along
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.aliases import Aliases
from sparselap.sparsity.storage.alignment import into_first_slots, realign, to_dense
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.patterns import Pattern, cover, sharing_aliases
from sparselap.sparsity.storage.windowed import in_window


def fits(small: AnyArray, large: Array) -> bool:
    """Say whether broadcasting `small` against `large` leaves the size of `large` alone."""
    return all(a in (1, b) for a, b in zip(small.shape, large.shape, strict=True))


class Term(ABC):
    """A term is J[d, s] = Σₖ (slot k of element s holds direction d) · data[k, s] · scale[0, s].

    `data`, `scale` and the pattern's index have a slot axis and then the element axes, with size 1
    wherever they are constant. A broadcast therefore copies nothing. Elementwise rules multiply
    `scale` and leave `data` alone. `data` is zero in unused slots, so reading it needs no select.
    """

    pattern: Pattern | None
    data: Array
    scale: Array | None

    @staticmethod
    def of(pattern: Pattern | None, data: Array, scale: Array | None = None) -> "Term":
        """Make a term of the class that `pattern` calls for. None means dense."""
        if pattern is None:
            return DenseTerm(data, scale)
        return (AliasedTerm if pattern.aliases else IndexedTerm)(pattern, data, scale)

    @property
    def compact_shape(self) -> Shape:
        """This is the element shape, with size 1 where index, data and scale are all constant."""
        parts = (self.data, self.scale, self.pattern.index if self.pattern else None)
        return np.broadcast_shapes(*(part.shape[1:] for part in parts if part is not None))

    def product(self) -> Array:
        """Return `data` times `scale`."""
        return self.data if self.scale is None else self.data * self.scale

    def premultiplied(self) -> "Term":
        """Return the same term with its scale multiplied into `data`."""
        return self if self.scale is None else Term.of(self.pattern, self.product())

    def normalised(self) -> "Term":
        """Move the size of `data` into the scale, so that `data` is at most 1."""
        assert self.scale is not None
        size = lax.stop_gradient(jnp.abs(self.data).max(0, keepdims=True))
        size = jnp.where(size > 0, size, 1).astype(self.data.dtype)
        return Term.of(self.pattern, self.data / size, self.scale * size)

    def mapped(self, pattern: Pattern | None, fn: Callable[[Array], Array]) -> "Term":
        """Return a term of `pattern`, with `fn` applied to both `data` and `scale`."""
        return Term.of(pattern, fn(self.data), None if self.scale is None else fn(self.scale))

    def scaled(self, factor: Array) -> "Term":
        """Return the term times `factor`, which has the same axes as a scale."""
        if self.scale is None:
            return Term.of(self.pattern, self.data, factor)
        # A factor that is small beside the other goes into `data`, where it is cheaper.
        old_fits, new_fits = fits(self.scale, self.data), fits(factor, self.data)
        if old_fits and not new_fits:
            return Term.of(self.pattern, self.product(), factor)
        return Term.of(self.pattern, self.data, self.scale * factor)

    def weighted(self, directions: Directions) -> "Term":
        """Return the term times the diagonal or full metric of `directions`, if there is one."""
        if directions.metric is None:
            return self
        index = self.pattern.resolved(self.pattern.filled) if self.pattern else None
        data = directions.metric.applied(self.data, index, directions.window)
        return Term.of(self.pattern, data, self.scale)

    def deduplicated(self, directions: Directions) -> "Term":
        """Return the same term with at most one non-zero slot for each direction of an element."""
        return self

    @abstractmethod
    def aligned(self, pattern: Pattern | None, directions: Directions) -> "Term":
        """Return the same term in the slots of `pattern`, which must cover it. None means dense."""

    @abstractmethod
    def simplified(self, directions: Directions) -> "Term | None":
        """Drop needless slots, and turn dense if the policy asks. Return None if none is used."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DenseTerm(Term):
    """A dense term stores a derivative for each direction in order, or for each in one chunk."""

    data: Array
    scale: Array | None = None
    pattern = None

    def premultiplied(self) -> Term:
        """Multiply the scale into `data`, unless that would enlarge it for every direction."""
        small = self.scale is not None and fits(self.scale, self.data)
        return super().premultiplied() if small else self

    def aligned(self, pattern: Pattern | None, directions: Directions) -> Term:
        """Return this term, which already has a slot for every direction."""
        assert pattern is None
        return self

    def simplified(self, directions: Directions) -> Term | None:
        """Return this term, or with no threshold a sparse term that names every direction."""
        if directions.threshold is not None:
            return self
        index = laid_along(np.arange(len(self.data), dtype=np.int32), 0, self.data.ndim)
        term = IndexedTerm(Pattern(index, directions.count), self.data, self.scale)
        return term.simplified(directions)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class IndexedTerm(Term):
    """An indexed term holds the direction `pattern.index[k, s]` in slot `k` of element `s`."""

    pattern: Pattern = field(metadata={"static": True})
    data: Array
    scale: Array | None = None

    def aligned(self, pattern: Pattern | None, directions: Directions) -> Term:
        """Move the data to the slots of `pattern`, or to dense ones. Aliases are looked up."""
        if self.pattern is pattern:
            return self
        if pattern and pattern.aliases and directions.for_matrix:  # Equal aliases are enough.
            own = sharing_aliases([pattern, self.pattern])[1].filled
            return Term.of(pattern, realign(self.data, own, pattern, pattern.count), self.scale)
        source = self.pattern.resolved(self.pattern.filled)
        if pattern and pattern.aliases:
            data = into_first_slots(self.data, source, pattern.resolved(pattern.index))
        elif not isinstance(source, np.ndarray):
            data = to_dense(self.data, source, directions)
        elif pattern is None and directions.window:
            data = in_window(source, self.data, directions)
        else:
            data = realign(self.data, source, pattern, self.pattern.count, directions.for_matrix)
        return Term.of(pattern, data, self.scale)

    def simplified(self, directions: Directions) -> Term | None:
        """Drop unused slots, and turn dense if too many are left. Return None if none is."""
        if not self.pattern.used.any():
            return None
        pattern = self.pattern.compacted()
        dense = policy.too_wide(directions, pattern.width)
        return self.aligned(None if dense else pattern, directions)


_AliasedArrays = tuple[Aliases, Array, Array | None]
_AliasedStatics = tuple[bytes, Shape, int]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class AliasedTerm(IndexedTerm):
    """An aliased term is an indexed term with aliases in some slots, and the tables for them.

    Two aliases may turn out to mean the same direction. So wherever such terms are added or summed
    they become one term, and each direction's numbers move into its first slot. `inner(J, J)` is
    then a plain sum of squares, and a self-edge cancels before it is squared. A matrix has no
    squares, so there that is done only where two aliases first meet.
    """

    def deduplicated(self, directions: Directions) -> Term:
        """Move the numbers of aliases that mean one direction into the first such slot."""
        return self if directions.for_matrix else self.aligned(cover([self.pattern]), directions)

    def tree_flatten(self) -> tuple[_AliasedArrays, _AliasedStatics]:
        """Make the alias tables leaves of the pytree, and the NumPy index static."""
        index = self.pattern.index.astype(np.int32)
        statics = index.tobytes(), index.shape, self.pattern.count
        return (self.pattern.aliases, self.data, self.scale), statics

    @classmethod
    def tree_unflatten(cls, statics: _AliasedStatics, arrays: _AliasedArrays) -> Self:
        """Rebuild the term from what `tree_flatten` returned."""
        (index, shape, count), (aliases, data, scale) = statics, arrays
        return cls(
            Pattern(np.frombuffer(index, np.int32).reshape(shape), count, aliases), data, scale
        )
