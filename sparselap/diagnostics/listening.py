"""Learning the widths that a walk compares with the threshold."""

from dataclasses import dataclass, field

from sparselap.sparsity import Directions


@dataclass(frozen=True)
class Listening(Directions):
    """Collects `widths`: only at one of those can a threshold change the program."""

    widths: set[int] = field(default_factory=set, compare=False)

    def too_wide(self, width: int, lookups: int = 0) -> bool:
        self.widths.add(width)
        return super().too_wide(width, lookups)
