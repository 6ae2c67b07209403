"""Time sparselap beside folx and a plain autodiff loop. docs/performance.md gives the method."""

import argparse
import importlib.metadata
import importlib.util
import logging
import os
import sys

import jax
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from benchmarks import tables
from benchmarks.measure import measure
from benchmarks.regression import commands
from benchmarks.workloads import ALL_CASES, CASES, DEEPQMC_CASES

_INSTALL = 'run `pip install ".[bench]"` in the checkout'


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"Other commands, each with its own --help: {', '.join(commands.NAMES)}.",
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"default: {', '.join(CASES)}; with DeepQMC, also {', '.join(DEEPQMC_CASES)}",
    )
    parser.add_argument(
        "--against",
        nargs="+",
        choices=("folx", "loop"),
        default=["folx", "loop"],
        help="default: both",
    )
    parser.add_argument(
        "--runs", type=int, default=5, help="timed runs of each setting (default: 5)"
    )
    parser.add_argument(
        "--memory-limit",
        type=float,
        default=8,
        metavar="GB",
        help="skip a setting that needs more temporary memory (default: 8)",
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the set-up")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.workloads if name not in ALL_CASES]:
        parser.error(f"no workload is called {unknown[0]}; choose from {', '.join(ALL_CASES)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    for package in set(options.against) - {"loop"}:
        if not importlib.util.find_spec(package):
            parser.error(f"{package} is not installed: {_INSTALL}")
    if DEEPQMC_CASES.keys() & options.workloads and not importlib.util.find_spec("deepqmc"):
        parser.error("DeepQMC is not installed: run `pip install deepqmc==1.3.0`")
    return options


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in commands.NAMES:
        return commands.main(argv[0], argv[1:])
    options = parse(argv)
    peers, names = sorted(set(options.against)), options.workloads or list(CASES)
    results, log = [], Console(stderr=True, highlight=False)
    with Progress(
        "{task.description}", TimeElapsedColumn(), console=log, transient=True
    ) as progress:
        task = progress.add_task("")
        for number, name in enumerate(names, 1):
            label = f"{number}/{len(names)} {name}"

            def report(step: str, label: str = label) -> None:
                progress.update(task, description=f"{label}: {step}")

            make = ALL_CASES[name].small if options.small else ALL_CASES[name].full
            result = measure(
                name, make, ["sparselap", *peers], options.runs, options.memory_limit * 1e9, report
            )
            results.append(result)
            best = ((method, result.best(method)) for method in ("sparselap", *peers))
            log.print(
                f"{label}: "
                + ", ".join(f"{method} {m.best * 1e3:.1f} ms" for method, m in best if m)
            )

    out = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 120)
    versions = [f"{p} {importlib.metadata.version(p)}" for p in ("jax", *peers) if p != "loop"]
    out.print(
        f"{', '.join(versions)}; {jax.devices()[0].device_kind}, {os.cpu_count()} cores; "
        f"minimum of {options.runs} runs; best setting in brackets"
    )
    out.print(tables.run_times(results, peers), tables.costs(results, peers))
    notes = [f"{result.name}: {note}" for result in results for note in result.notes]
    for line in notes + ([] if options.small else tables.goals(results) + tables.means(results)):
        out.print(line)
    return int(any(result.disagrees for result in results))


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs its slow paths and failures at length.
    sys.exit(main())
