"""Run time, memory and tracing time against the size of the system, for one walker."""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks import models
from benchmarks.measure import Measurement, contenders, time_tracing
from benchmarks.methods import Setting
from benchmarks.models import Workload
from benchmarks.tables import short

ELECTRONS = 10, 24, 50, 100, 200
ROWS: tuple[int, ...] = 100, 300, 1000
NODES: tuple[int, ...] = 300, 1000, 3000
CHAIN = 64, 128, 256, 512
SERIES: dict[str, tuple[Callable[[int, int], Workload], tuple[int, ...]]] = {
    "psiformer": (models.psiformer, ELECTRONS),
    "lapnet": (models.lapnet, ELECTRONS),
    "node-mlp": (models.node_mlp, ROWS),
    "slater-jastrow": (models.slater_jastrow, ROWS),
    "graph-attention": (models.graph_attention, NODES),
    "pair-list": (models.pair_list, CHAIN),
}
# 8 is folx's best threshold on most workloads, and the one that keeps the most sparsity.
SETTINGS = (Setting("sparselap", "map"), Setting("folx", "map", 8))
QUANTITIES: dict[str, Callable[[Measurement], float]] = {
    "run time, ms": lambda m: m.best * 1e3,
    "temporary memory, MB": lambda m: m.temporary_bytes / 1e6,
    "tracing, s": lambda m: m.tracing_seconds or 0,
}
Curves = dict[tuple[str, str], dict[int, list[float]]]  # (model, method) -> size -> quantities


def run(names: Sequence[str], largest: int, memory_limit: float) -> Curves:
    curves: Curves = {(name, s.method): {} for name in names for s in SETTINGS}
    print(f"| model | size | method | {' | '.join(QUANTITIES)} |\n|---|--:|---|--:|--:|--:|")
    notes = []
    for name in names:
        model, sizes = SERIES[name]
        for size in (size for size in sizes if size <= largest):
            workload = model(size, 1)
            for setting in SETTINGS:
                skipped: list[str] = []
                for m in contenders([setting], workload, memory_limit, skipped, lambda _: None):
                    m.tracing_seconds = time_tracing(setting, workload)
                    m.seconds = [m.run(workload) for _ in range(1 if m.trial > 2 else 5)] + [
                        m.trial
                    ]
                    row = [quantity(m) for quantity in QUANTITIES.values()]
                    curves[name, setting.method][size] = row
                    cells = " | ".join(map(short, row))
                    print(f"| {name} | {size} | {setting.method} | {cells} |", flush=True)
                notes += [f"{name}-{size}: {note}" for note in skipped]
    print("", *notes, sep="\n")
    return curves


def plot(curves: Curves, path: Path) -> None:
    names = list(dict.fromkeys(name for name, _ in curves))
    figure = Figure(figsize=(2.7 * len(names) + 0.5, 6.5), layout="constrained")
    grid = figure.subplots(len(QUANTITIES), len(names), sharex="col", squeeze=False)
    for (name, method), points in curves.items():
        sizes = SERIES[name][1]
        for row, label in enumerate(QUANTITIES):
            axes = grid[row, names.index(name)]
            axes.loglog(list(points), [point[row] for point in points.values()], "o-", label=method)
            axes.set_xticks(sizes, map(str, sizes))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.yaxis.set_major_formatter("{x:g}")
            axes.grid(True, alpha=0.3)
            grid[row, 0].set_ylabel(label)
        grid[0, names.index(name)].set_title(name)
        grid[-1, names.index(name)].set_xlabel(
            {ROWS: "rows", NODES: "nodes"}.get(sizes, "electrons")
        )
    grid[0, 0].legend()
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=SERIES,
        default=list(SERIES)[:-2],
        help="default: all but the two graphs",
    )
    parser.add_argument("--largest", type=int, default=max(NODES), help="leave out larger sizes")
    parser.add_argument("--memory-limit", type=float, default=8, metavar="GB", help="default: 8")
    parser.add_argument("--plot", type=Path, default=Path("scaling.png"), metavar="FILE")
    options = parser.parse_args(argv)
    if not options.memory_limit > 0:
        parser.error("--memory-limit must be a positive number of GB")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: the folder {options.plot.parent} does not exist")
    plot(run(options.models, options.largest, options.memory_limit * 1e9), options.plot)


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs its slow paths and failures at length.
    main()
