"""A `Report` is what `explain` returns."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from sparselap.diagnostics import display
from sparselap.diagnostics.attribution import Place
from sparselap.diagnostics.display import amount
from sparselap.diagnostics.fusions import Fusion
from sparselap.diagnostics.reasons import Reason
from sparselap.interpreter.execution.primitive import Blocks
from sparselap.sparsity import Threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType

_MOST_LINES, _MOST_LABELS = 6, 8


class Row(NamedTuple):
    """A `Row` describes one line of source, over all the times that it runs.

    Attributes:
        file: The file's path.
        line: The line's number.
        function: The function that the line is in.
        source: The line's text, if the file can be read.
        width: The most inputs that an element's Jacobian is stored for.
        bytes: The size of the line's largest Jacobian; with a `chunk_size`, of one chunk.
        flops: Estimated operations for values, Jacobians and Laplacians together.
        reason: If sparsity ends here: `"over the threshold"`, `"truly dense"`, `"run-time index"`
            or `"no sparse rule"`. Otherwise this and the next two are None.
        detail: The operation, the widths before and after it, and the calling line.
        remedy: What to do about it.
        kernels: With `kernels=True`, the kernels that take some of the line's work.
        fused_flops: The part of `flops` that they take.
        unfused: With `kernels=True`, why the rest runs as plain JAX.
    """

    file: str
    line: int
    function: str
    source: str
    width: int
    bytes: int
    flops: int
    reason: Reason | None = None
    detail: str | None = None
    remedy: str | None = None
    kernels: tuple[str, ...] = ()
    fused_flops: int = 0
    unfused: str | None = None


@dataclass(frozen=True, repr=False)
class Report(display.Printable):
    """A `Report` prints the most expensive lines, and each line at which sparsity ends.

    Attributes:
        name: The function's name.
        inputs: `D`, the number of differentiated scalars.
        rows: A `Row` for each line that derivatives pass through, in the order of first use.
        fusions: With `kernels=True`, a `Fusion` for each line that a kernel might take.
        blocks: How many walkers a `vmap` takes at a time, as `cpu` and `accelerator`, and a CPU's
            `window` of directions. It is None if a `vmap` takes the whole batch.
    """

    name: str
    inputs: int
    rows: tuple[Row, ...]
    fusions: tuple[Fusion, ...] | None
    blocks: Blocks | None
    _threshold: Threshold
    # For each operation in turn: its row, its width, and whether sparsity ends there.
    _profile: tuple[tuple[int, int, bool], ...]
    _nested: bool  # The function itself calls a sparselap transform.

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        title = f"{self.name}: D = {self.inputs}, sparsity_threshold={self._threshold!r}"
        if self._nested:
            title += (
                "\nThis function already calls a sparselap transform, so the report is of a "
                "Laplacian of that result. For the transform's own cost, pass the plain function."
            )
        if not self.rows:
            return Text(f"{title}\nNo operation has derivatives.")
        total, largest = sum(row.flops for row in self.rows), max(row.bytes for row in self.rows)
        sizes = f"About {amount(total, 'FLOP')} a call; largest Jacobian {amount(largest, 'B')}"
        parts = (
            *self._cost_table(total),
            "",
            *self._sparsity_section(),
            *self._kernel_section(total),
        )
        return Group(Text(title, "bold"), Text(sizes), Text(self._batching()), "", *parts)

    def _batching(self) -> str:
        """Return the line that says how a `vmap` runs the function."""
        if not self.blocks:
            return "A vmap takes all walkers at once"
        cpu, window, accelerator = self.blocks
        windows = f" (in windows of {window} directions)" if window else ""
        return f"Walkers at a time under vmap: {cpu:,} on a CPU{windows}, {accelerator:,} on a GPU"

    def _kernel_section(self, total: int) -> Iterator["RenderableType"]:
        """Yield the share of `total` FLOPs that is fused, and the reasons for the rest."""
        from rich.text import Text

        if self.fusions is None:
            return
        share = sum(row.fused_flops for row in self.rows) / (total or 1)
        yield Text(f"\nKernels take {share:.0%} of the FLOPs, if each passes its trial", "bold")
        work: dict[str, Counter[str]] = defaultdict(Counter)
        for row in self.rows:
            if row.kernels:
                work[f"fused ({', '.join(row.kernels)})"][_file_and_line(row)] += row.fused_flops
            if row.flops > row.fused_flops:
                work[f"plain JAX: {row.unfused}"][_file_and_line(row)] += (
                    row.flops - row.fused_flops
                )
        for verdict, lines in sorted(work.items(), key=lambda item: -item[1].total()):
            shown = ", ".join(line for line, _ in lines.most_common(_MOST_LINES))
            more = f" and {len(lines) - _MOST_LINES} more" * (len(lines) > _MOST_LINES)
            yield Text(f"{lines.total() / (total or 1):6.1%}  {verdict}")
            yield Text(f"{'':8}{shown}{more}", "dim")

    def _cost_table(self, total: int) -> Iterator["RenderableType"]:
        """Yield the table of the costliest lines, with their shares of the `total` FLOPs."""
        from rich.text import Text

        ranked = sorted(self.rows, key=lambda row: -row.flops)
        shown, rest = ranked[:_MOST_LINES], ranked[_MOST_LINES:]
        fused = self.fusions is not None
        columns = ">FLOPs", ">Share", *[">Fused"] * fused, ">Width/D", ">Jacobian"
        table = display.table("Line", *columns, "Source")
        table.expand, table.columns[-1].ratio = True, 1
        for row in shown:
            table.add_row(
                Text(_file_and_line(row)),
                amount(row.flops, "").strip(),
                f"{row.flops / (total or 1):.0%}",
                *[f"{row.fused_flops / (row.flops or 1):.0%}"] * fused,
                f"{row.width}/{self.inputs}",
                amount(row.bytes, "B"),
                Text(row.source),
            )
        yield table
        if rest:
            share = sum(row.flops for row in rest) / (total or 1)
            yield Text(f"{len(rest)} more in .rows: {share:.0%} of the FLOPs", "dim")

    def _sparsity_section(self) -> Iterator["RenderableType"]:
        """Yield the lines at which sparsity ends, grouped by their remedy."""
        from rich.padding import Padding
        from rich.text import Text

        ends = [row for row in self.rows if row.reason]
        remedies = [row.remedy for row in ends]
        ends.sort(key=lambda row: (row.reason == "truly dense", remedies.index(row.remedy)))
        yield Text("Where sparsity ends" if ends else "Sparsity never ends.", "bold")
        for remedy, rows in groupby(ends, lambda row: row.remedy):
            for row in rows:
                style = "bold" if row.reason == "truly dense" else "bold red"
                yield Text.assemble(
                    f"{_file_and_line(row)}  ", (f"{row.reason}:", style), f" {row.detail}"
                )
                if row.source:
                    yield Text(f"  > {row.source}", "dim", no_wrap=True, overflow="ellipsis")
            yield Padding(Text(remedy or ""), (0, 0, 0, 2))

    def plot(self) -> "Figure":
        """Draw the Jacobian's width along the program, with a mark where sparsity ends."""
        figure, axes = display.subplots(figsize=(8, 3.6))
        widths = [max(width, 1) for _, width, _ in self._profile]
        axes.stairs(widths, [i - 0.5 for i in range(len(widths) + 1)], baseline=None, linewidth=1.5)
        axes.axhline(max(self.inputs, 1), color="grey", linestyle=":", label=f"D = {self.inputs}")
        marks: dict[int, list[int]] = {}
        for position, (row, _, ended) in enumerate(self._profile):
            if ended:
                marks.setdefault(row, []).append(position)
        for n, (row, positions) in enumerate(marks.items()):
            label = f"{_file_and_line(self.rows[row])}: {self.rows[row].reason}" * (
                n < _MOST_LABELS
            )
            axes.plot(positions, [widths[i] for i in positions], f"C{n % 9 + 1}o", label=label)
        axes.set(yscale="log", ylim=(0.8, 1.5 * max(self.inputs, 1)))
        axes.set(xlabel="operation", ylabel="width: inputs per element")
        axes.locator_params("x", integer=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.set_title(self.name, parse_math=False)
        # Named one by one, since matplotlib would drop a label that starts with an underscore.
        lines = [line for line in axes.lines if not line.get_label().startswith("_child")]
        legend = figure.legend(
            lines, [" " + line.get_label() for line in lines], loc="outside right center"
        )
        for text in legend.texts:
            text.set_parse_math(False)
        return figure


def _file_and_line(row: Row) -> str:
    return str(Place(row.file, row.line, row.function))
