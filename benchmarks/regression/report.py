"""Print results files as one Markdown table, and plot them."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.regression import merged, ratios, results
from benchmarks.regression.results import Failure, Key, Measurement, Results
from benchmarks.tables import short


def _time(quantity: str, unit: float) -> Callable[[Measurement], float]:
    return lambda measurement: ratios.typical(measurement, quantity) / unit


_QUANTITIES: dict[str, Callable[[Measurement], float]] = {
    "Laplacian, ms": _time("time", 1e-3),
    "Plain, ms": _time("plain", 1e-3),
    "Tracing, s": _time("tracing", 1),
    "Compiling, s": _time("compiling", 1),
    "Memory, MB": lambda m: m.program.temporary_bytes / 1e6 if m.program else math.nan,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument(
        "--plot", type=Path, metavar="IMAGE", help="default: the first FILE, as .png"
    )


def run(options: argparse.Namespace) -> int:
    runs = {file: results.load(file) for file in options.files}
    first, image = runs[options.files[0]], options.plot or options.files[0].with_suffix(".png")
    # matplotlib adds a suffix to a name that has none.
    written = image if image.suffix else image.with_suffix(".png")
    if written.exists() and any(map(written.samefile, runs)):
        raise Failure(f"the plot would overwrite the results in {written}; name another --plot")
    if len(runs) > 1 or any(Key.parse(name).walkers for name in _workloads(first)):
        print(merged_table(runs))
        draw, caption = partial(merged.plot, merged.entries(runs)), "Speed-ups"
    else:
        print(table(first))
        draw, caption = partial(plot, first), "Each quantity by release"
    try:
        draw(image)
    except (OSError, ValueError) as error:
        raise Failure(f"the plot cannot be written to {image}: {error}") from error
    print(f"\n![{caption}]({image})")
    return 0


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Padded, so that it reads in a terminal too. All but the `left` columns align right."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (n - 1) + "-:"[i >= left] for i, n in enumerate(widths)])
    padded = ((f"{x:{'<>'[i >= left]}{widths[i]}}" for i, x in enumerate(row)) for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _workloads(found: Results) -> list[str]:
    return list(dict.fromkeys(n for release in found.releases.values() for n in release.workloads))


def table(found: Results) -> str:
    """A row for each workload and release. The ratio is to the first release that ran."""
    rows, reasons = [], []
    for name in _workloads(found):
        first = None
        for label, release in found.releases.items():
            if (m := release.workloads.get(name)) and m.program:
                ratio = str(ratios.timed(first, m, "time", interleaved=True)) if first else ""
                time, *rest = (short(quantity(m)) for quantity in _QUANTITIES.values())
                rows.append([name, label, time, ratio, *rest])
                first = first or m
            elif m:
                reasons.append(m.error)
                note = f"failed [{list(dict.fromkeys(reasons)).index(reasons[-1]) + 1}]"
                rows.append([name, label, note, *[""] * len(_QUANTITIES)])
    time, *rest = _QUANTITIES
    notes = [f"[{n}] {reason}" for n, reason in enumerate(dict.fromkeys(reasons), 1)]
    body = markdown(["Workload", "Release", time, "Ratio", *rest], rows, left=2)
    return "\n\n".join([body, *notes, *(f"Hardware: {machine}" for machine in _machines(found))])


def merged_table(runs: Mapping[Path, Results]) -> str:
    """A row for each workload, machine, batch, precision and method."""
    rows, notes = [], []
    for e in merged.entries(runs):
        workload, walkers, matmul, method = e.key
        method += f" ({e.setting})" if e.setting else ""
        if e.measurement.program:
            time, *rest = (short(quantity(e.measurement)) for quantity in _QUANTITIES.values())
        else:
            time, *rest = "failed", *[""] * (len(_QUANTITIES) - 1)
            notes.append(f"{e.key}, on {e.hardware}: {e.measurement.error}")
        ratio = f"{e.speed_up:.2f}x {e.baseline}" if e.speed_up else ""
        rows.append([workload, e.hardware, e.release, walkers, matmul, method, time, ratio, *rest])
    for number, (file, found) in enumerate(runs.items(), 1):
        notes.append(f"[{number}] {file}: {'; '.join(_machines(found))}")
    time, *rest = _QUANTITIES
    header = ["Workload", "Hardware", "Release", "Walkers", "Matmul", "Method", time, "Speed-up"]
    caution = "Times are for a whole batch. Compare them only at the same walkers and precision."
    return "\n\n".join([markdown([*header, *rest], rows, left=6), caution, *notes])


def _machines(found: Results) -> list[str]:
    each = (release.hardware for release in found.releases.values() if release.hardware)
    return list(dict.fromkeys(", ".join(map(" ".join, hardware.items())) for hardware in each))


def plot(found: Results, path: Path) -> None:
    """Each quantity over that of the first release that ran, with intervals on the run times."""
    from matplotlib.figure import Figure

    panels = {"Laplacian": "time", "plain function": "plain", "compiling": "compiling"}
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True).ravel()
    names = _workloads(found)
    for number, name in enumerate(names):
        each = (release.workloads.get(name) for release in found.releases.values())
        ran = {i: m for i, m in enumerate(each) if m and m.program}
        if not ran:
            continue
        first, places = ran[min(ran)], [i + 0.2 * ((number + 0.5) / len(names) - 0.5) for i in ran]
        memory = _QUANTITIES["Memory, MB"]
        series = [[ratios.timed(first, m, q, True) for m in ran.values()] for q in panels.values()]
        series.append([ratios.exact(memory(first), memory(m)) for m in ran.values()])
        for axes, points in zip(grid, series, strict=True):
            values, lows, highs = zip(*points, strict=True)
            colour = f"C{number % 10}"
            axes.plot(places, values, "o-", color=colour, markersize=4, label=name)
            if len(first.rounds) > 1:
                axes.vlines(places, lows, highs, color=colour, alpha=0.5)
    for axes, title in zip(grid, (*panels, "temporary memory"), strict=True):
        axes.set_title(title)
        axes.set_xticks(range(len(found.releases)), list(found.releases))
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_ylim(bottom=0)
    figure.supylabel("relative to the first release")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=100)
