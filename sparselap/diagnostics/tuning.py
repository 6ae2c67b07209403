"""A `Tuning` is what `tune` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sparselap.diagnostics import display
from sparselap.diagnostics.display import amount
from sparselap.sparsity import Threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType

_COLOURS = {"best": "C2", "within noise": "C0", "": "C7"}


class Candidate(NamedTuple):
    """A `Candidate` is one program that `tune` compiled.

    Attributes:
        sparsity_threshold: Its option of that name.
        chunk_size: Its option of that name.
        max_batch_size: Its argument of `batched_vmap`, or None without a `batch_size`.
        seconds: The median time of a call, for all walkers. None if it was not timed.
        noise: Half the interquartile range of that time.
        bytes: The memory for its temporaries and results.
        compile_seconds: XLA's compile time.
        note: `"best"`, `"within noise"` of the fastest, why it was not timed, or empty.
        kernels: Its option of that name.
    """

    sparsity_threshold: Threshold
    chunk_size: int | None
    max_batch_size: int | None
    seconds: float | None
    noise: float | None
    bytes: int
    compile_seconds: float
    note: str
    kernels: bool


@dataclass(frozen=True, repr=False)
class Tuning(display.Printable):
    """A `Tuning` prints a table of the candidates, and says if their differences are noise.

    Attributes:
        best: The options for `forward_laplacian`, with those that were given to `tune`.
        max_batch_size: The argument for `batched_vmap`, or None without a `batch_size`.
        rows: Each `Candidate`, the fastest first.
    """

    best: dict[str, Any]
    max_batch_size: int | None
    rows: tuple[Candidate, ...]
    _title: str
    _remarks: tuple[str, ...]

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        table = display.table(
            ">Threshold", ">Chunk", ">Batch", ">Time", ">Noise", ">Memory", ">Compile", "Note"
        )
        for row in self.rows:
            table.add_row(
                *("-" if value is None else str(value) for value in row[:3]),
                amount(row.seconds, "s") if row.seconds else "-",
                f"{(row.noise or 0) / row.seconds:.0%}" if row.seconds else "-",
                amount(row.bytes, "B"),
                f"{row.compile_seconds:.1f} s",
                ", ".join(filter(None, ["kernels" * row.kernels, row.note])),
                style="bold" if row.note == "best" else None,
            )
        chosen = f"best = {self.best}"
        chosen += f"\nmax_batch_size = {self.max_batch_size}" if self.max_batch_size else ""
        remarks = Text("\n".join(self._remarks))
        return Group(Text(self._title, "bold"), table, "", remarks, Text(chosen))

    def plot(self) -> "Figure":
        """Draw each candidate's time and memory."""
        size = 8, 1.3 + 0.28 * len(self.rows)
        figure, (times, memory) = display.subplots(1, 2, sharey=True, figsize=size)
        positions, names = range(len(self.rows)), ("threshold", "chunk", "batch")
        colours = [_COLOURS.get(row.note, "C3") for row in self.rows]
        bars = times.barh(
            positions,
            [1e3 * (row.seconds or 0) for row in self.rows],
            xerr=[1e3 * (row.noise or 0) for row in self.rows],
            color=colours,
        )
        times.bar_label(bars, [row.note for row in self.rows], padding=4, fontsize="small")
        memory.barh(positions, [row.bytes / 1e6 for row in self.rows], color=colours)
        labels = [
            ", ".join(f"{n} {v}" for n, v in zip(names, row, strict=False) if v is not None)
            + ", kernels" * row.kernels
            for row in self.rows
        ]
        times.set_yticks(positions, labels)
        times.set(xlabel="time, ms", ylim=(len(labels) - 0.4, -0.6), xmargin=0.35)
        memory.set(xlabel="memory, MB", xscale="log")
        figure.suptitle(self._title, parse_math=False)
        return figure
