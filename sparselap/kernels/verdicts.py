"""A verdict is the result of autotuning a kernel, which the manual calls its trial."""

from typing import Literal, NamedTuple

Outcome = Literal["agrees", "differs", "fails", "skipped"]


class Attempt(NamedTuple):
    """An attempt records how one tiling of a kernel fared.

    Attributes:
        tiling: The sides of its tiles, and its options for Triton.
        outcome: `"agrees"` or `"differs"` if it was compared with plain JAX, `"fails"` if it could
            not be built or run, and otherwise `"skipped"`.
        detail: Why it failed or was skipped.
        error: Its largest difference from plain JAX, over the largest element.
        seconds: Its time for the trial's walkers, with the operations that prepare its inputs.
    """

    tiling: str
    outcome: Outcome
    detail: str = ""
    error: float | None = None
    seconds: float | None = None


class Verdict(NamedTuple):
    """A verdict says whether a kernel runs in place of plain JAX, and in which tiling.

    Attributes:
        kernel: `"rows"`, `"attention"` or `"determinant"`.
        location: The line of your source at which its work starts.
        walkers: How many walkers the trial ran on.
        plain_seconds: The time of plain JAX for the same work; None if nothing was timed.
        attempts: An `Attempt` for each tiling.
        chosen: The position in `attempts` of the tiling that runs; None if plain JAX does.
    """

    kernel: str
    location: str
    walkers: int
    plain_seconds: float | None
    attempts: tuple[Attempt, ...]
    chosen: int | None

    @property
    def faults(self) -> list[Attempt]:
        """Return the attempts that failed or gave wrong numbers."""
        return [x for x in self.attempts if x.outcome in ("differs", "fails")]


REACHED: dict[Verdict, None] = {}  # This process's verdicts, in order and each once.
