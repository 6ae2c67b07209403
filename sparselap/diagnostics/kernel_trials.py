"""This file shows which kernels run, and what autotuning measured for each."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparselap.diagnostics import display
from sparselap.diagnostics.display import amount

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sparselap.kernels.verdicts import Verdict


@dataclass(frozen=True, repr=False)
class KernelTrials(display.Printable):
    """This report prints each kernel's verdict, with the error and the time of each tiling.

    Attributes:
        verdicts: A `Verdict` for each kernel, line and batch size, in the order of compiling.
    """

    verdicts: tuple["Verdict", ...]

    def __rich__(self) -> "RenderableType":
        from rich.console import Group

        if not self.verdicts:
            return "No kernel has been compiled for a GPU in this process."
        return Group(*(part for verdict in self.verdicts for part in _shown(verdict)))


def kernel_trials() -> KernelTrials:
    """Return the verdict on each kernel that this process has compiled for a GPU.

    >>> trials = kernel_trials()
    >>> unfused = [x.location for x in trials.verdicts if x.chosen is None]

    Print the result to see each tiling's error and time.

    Call it after the first call of a function with `kernels=True`. A verdict that an earlier
    process stored is shown with the figures that it measured.
    """
    from sparselap.kernels.verdicts import REACHED

    return KernelTrials(tuple(REACHED))


def _shown(verdict: "Verdict") -> Iterator["RenderableType"]:
    """Yield a title and a table of the tilings for one verdict."""
    from rich.text import Text

    def time(seconds: float | None) -> str:
        return "" if seconds is None else amount(seconds, "s")

    result = "plain JAX runs" if verdict.chosen is None else "the kernel runs"
    line = os.path.basename(verdict.location)
    yield Text(f"{line}: {verdict.kernel}, {verdict.walkers} walkers: {result}", "bold")
    table = display.table("", "Tiling", ">Error", ">Time", "Outcome")
    table.columns[1].no_wrap = table.columns[-1].no_wrap = False
    table.add_row("*" * (verdict.chosen is None), "plain JAX", "", time(verdict.plain_seconds))
    for i, x in enumerate(verdict.attempts):
        error = "" if x.error is None else f"{x.error:.1e}"
        outcome = Text(f"{x.outcome}: {x.detail}" if x.detail else x.outcome)
        table.add_row("*" * (verdict.chosen == i), x.tiling, error, time(x.seconds), outcome)
    yield table
