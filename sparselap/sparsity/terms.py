"""One summand of a Jacobian. Nothing outside `sparselap.sparsity` opens a term."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax import Array

from sparselap.sparsity.directions import Directions
from sparselap.sparsity.masks import Mask, cover
from sparselap.sparsity.picks import in_window
from sparselap.sparsity.slots import collect, realign, spread


def fits(small: Array | np.ndarray, large: Array) -> bool:
    """Whether broadcasting `small` against `large` leaves the size of `large` alone."""
    return all(a in (1, b) for a, b in zip(small.shape, large.shape, strict=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Term:
    """J[d, s] = Σₖ (index[k, s] == d) · data[k, s] · scale[0, s].

    All three have a slot axis and then the element axes, with size 1 wherever they are constant.
    `data` is zero in unused slots. A term without a mask is dense: slot `d` is direction `d`.
    """

    mask: Mask | None = field(metadata={"static": True})
    data: Array
    scale: Array | None = None

    @property
    def extent(self) -> tuple[int, ...]:
        """The element shape that the three parts broadcast to."""
        parts = (self.data, self.scale, self.mask.index if self.mask else None)
        return np.broadcast_shapes(*(part.shape[1:] for part in parts if part is not None))

    @property
    def has_aliases(self) -> bool:
        return self.mask is not None and self.mask.has_aliases

    def product(self) -> Array:
        return self.data if self.scale is None else self.data * self.scale

    def folded(self) -> "Term":
        """Multiply the scale in, unless that would blow up a dense term's small `data`."""
        if self.scale is None or (self.mask is None and not fits(self.scale, self.data)):
            return self
        return Term(self.mask, self.product())

    def scaled(self, factor: Array) -> "Term":
        if self.scale is None:
            return replace(self, scale=factor)
        # A factor that is small beside the other goes into `data`, where it is cheaper.
        old_fits, new_fits = fits(self.scale, self.data), fits(factor, self.data)
        if old_fits and not new_fits:
            return Term(self.mask, self.product(), factor)
        if new_fits and not old_fits:
            return replace(self, data=self.data * factor)
        return replace(self, scale=self.scale * factor)

    def weighted(self, directions: Directions) -> "Term":
        """With the metric applied."""
        if directions.metric is None:
            return self
        index = directions.resolved(self.mask.outline) if self.mask else None
        return replace(self, data=directions.metric.applied(self.data, index, directions.window))

    def aligned(self, mask: Mask | None, directions: Directions) -> "Term":
        """The same term in the slots of `mask` (None: dense), which covers it."""
        if self.mask is mask:
            return self
        assert self.mask is not None
        if mask and mask.has_aliases:
            data = collect(self.data, self.mask.outline, mask.index, directions)
        elif mask is None and self.mask.has_aliases:
            data = spread(self.data, self.mask.outline, directions)
        elif mask is None and directions.window:
            data = in_window(self.mask.outline, self.data, directions)
        else:
            data = realign(self.data, self.mask.outline, mask, self.mask.count)
        return Term(mask, data, self.scale)

    def settled(self, directions: Directions) -> "Term":
        """With the entries of aliases that mean the same direction added up in one slot."""
        return (
            self.aligned(cover([self.mask]), directions) if self.mask and self.has_aliases else self
        )

    def tidied(self, directions: Directions) -> "Term | None":
        """Without needless slots, and dense if it is too wide. None if nothing is left."""
        if self.mask is None:
            if directions.threshold is not None:
                return self
            index = np.arange(len(self.data), dtype=np.int32).reshape(-1, *(1,) * len(self.extent))
            return replace(self, mask=Mask(index, directions.count)).tidied(directions)
        if not self.mask.used.any():
            return None
        mask = self.mask.packed()
        return self.aligned(None if directions.too_wide(mask.width) else mask, directions)
