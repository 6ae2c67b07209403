"""The directions that Jacobians are taken along, and the policy for when a term turns dense."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

Threshold = Literal["auto"] | int | float


def is_threshold(value: object) -> bool:
    if isinstance(value, str):
        return value == "auto"
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return float(value) >= 0 if isinstance(value, Integral) else 0 <= float(value) <= 1


@dataclass(frozen=True)
class Directions:
    """`count` directions. It is the input's size only when the seed is the identity."""

    count: int
    threshold: Threshold = "auto"

    def too_wide(self, width: int) -> bool:
        """Whether an indexed term with `width` slots should be stored dense."""
        if width >= self.count:
            return True
        if isinstance(self.threshold, str):
            return 2 * width > self.count  # Indexing is worth it while it halves the size.
        if isinstance(self.threshold, Integral):
            return width > self.threshold
        return width > self.threshold * self.count
