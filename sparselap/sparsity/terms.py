"""The summands of a Jacobian. Nothing outside `sparselap.sparsity` opens a term."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.runtime_index import collect
from sparselap.sparsity.slots import realign, to_dense
from sparselap.sparsity.windowed import in_window


def fits(small: Array | np.ndarray, large: Array) -> bool:
    """Whether broadcasting `small` against `large` leaves the size of `large` alone."""
    return all(a in (1, b) for a, b in zip(small.shape, large.shape, strict=True))


class Term(ABC):
    """J[d, s] = Σₖ (slot k of element s holds direction d) · data[k, s] · scale[0, s].

    `data`, `scale` and the mask's index have a slot axis and then the element axes, with size 1
    wherever they are constant. `data` is zero in unused slots.
    """

    mask: Mask | None
    data: Array
    scale: Array | None

    @staticmethod
    def of(mask: Mask | None, data: Array, scale: Array | None = None) -> "Term":
        """A term of the kind that `mask` calls for."""
        if mask is None:
            return DenseTerm(data, scale)
        return (AliasedTerm if mask.has_aliases else IndexedTerm)(mask, data, scale)

    @property
    def extent(self) -> tuple[int, ...]:
        """The element shape that the three parts broadcast to."""
        parts = (self.data, self.scale, self.mask.index if self.mask else None)
        return np.broadcast_shapes(*(part.shape[1:] for part in parts if part is not None))

    def product(self) -> Array:
        return self.data if self.scale is None else self.data * self.scale

    def folded(self) -> "Term":
        """With the scale multiplied into `data`."""
        return self if self.scale is None else Term.of(self.mask, self.product())

    def scaled(self, factor: Array) -> "Term":
        if self.scale is None:
            return Term.of(self.mask, self.data, factor)
        # A factor that is small beside the other goes into `data`, where it is cheaper.
        old_fits, new_fits = fits(self.scale, self.data), fits(factor, self.data)
        if old_fits and not new_fits:
            return Term.of(self.mask, self.product(), factor)
        if new_fits and not old_fits:
            return Term.of(self.mask, self.data * factor, self.scale)
        return Term.of(self.mask, self.data, self.scale * factor)

    def weighted(self, directions: Directions) -> "Term":
        """With the metric applied."""
        if directions.metric is None:
            return self
        index = directions.resolved(self.mask.filled) if self.mask else None
        data = directions.metric.applied(self.data, index, directions.window)
        return Term.of(self.mask, data, self.scale)

    def deduplicated(self, directions: Directions) -> "Term":
        """With at most one non-zero slot for each direction of an element."""
        return self

    @abstractmethod
    def aligned(self, mask: Mask | None, directions: Directions) -> "Term":
        """The same term in the slots of `mask` (None: dense), which covers it."""

    @abstractmethod
    def tidied(self, directions: Directions) -> "Term | None":
        """In the form that the policy asks for. None if nothing is left of it."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DenseTerm(Term):
    """Slot `d` holds direction `d`, or in a window that window's `d`-th."""

    data: Array
    scale: Array | None = None
    mask = None

    def folded(self) -> Term:
        """`data` has a slot for each direction, so a scale that would enlarge it stays apart."""
        return super().folded() if self.scale is not None and fits(self.scale, self.data) else self

    def aligned(self, mask: Mask | None, directions: Directions) -> Term:
        assert mask is None
        return self

    def tidied(self, directions: Directions) -> Term | None:
        if directions.threshold is not None:
            return self
        index = np.arange(len(self.data), dtype=np.int32).reshape(-1, *(1,) * len(self.extent))
        return IndexedTerm(Mask(index, directions.count), self.data, self.scale).tidied(directions)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class IndexedTerm(Term):
    """Slot `k` of element `s` holds the direction `mask.index[k, s]`."""

    mask: Mask = field(metadata={"static": True})
    data: Array
    scale: Array | None = None

    def aligned(self, mask: Mask | None, directions: Directions) -> Term:
        if self.mask is mask:
            return self
        if mask is None:
            data = self._dense_data(directions)
        elif mask.has_aliases:
            data = collect(self.data, self.mask.filled, mask.index, directions)
        else:
            data = realign(self.data, self.mask.filled, mask, self.mask.count)
        return Term.of(mask, data, self.scale)

    def _dense_data(self, directions: Directions) -> Array:
        if directions.window:
            return in_window(self.mask.filled, self.data, directions)
        return realign(self.data, self.mask.filled, None, self.mask.count)

    def tidied(self, directions: Directions) -> Term | None:
        if not self.mask.used.any():
            return None
        mask = self.mask.packed()
        return self.aligned(None if policy.too_wide(directions, mask.width) else mask, directions)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class AliasedTerm(IndexedTerm):
    """Some slots hold aliases. Two of them may turn out to mean the same direction."""

    def _dense_data(self, directions: Directions) -> Array:
        return to_dense(self.data, self.mask.filled, directions)

    def deduplicated(self, directions: Directions) -> Term:
        return self.aligned(cover([self.mask]), directions)
