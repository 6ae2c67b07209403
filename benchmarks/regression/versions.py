"""Time workloads on several JAX releases or commits, in interleaved rounds."""

import argparse
import os
import platform
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import cpuinfo
import psutil
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from benchmarks.regression import environments, ratios, report, results, rounds
from benchmarks.regression.environments import Environment
from benchmarks.regression.results import Failure, Measurement, Release, Results
from benchmarks.tables import short
from benchmarks.workloads import ALL_CASES

DEFAULT = ("psiformer-14", "lapnet-14", "tied-attention-84")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "releases",
        nargs="+",
        metavar="RELEASE",
        help="such as 0.8.3, 0.8 (its last patch), latest, or installed (this environment's); "
        "RELEASE@REF takes sparselap from a git commit",
    )
    add(
        "--workload",
        action="extend",
        nargs="+",
        help="a built-in name, or FILE.py:FUNCTION, where FUNCTION() returns (fn, params, walkers) "
        f"(default: {', '.join(DEFAULT)})",
    )
    add(
        "--with", action="append", default=[], dest="packages", metavar="PACKAGE", help="install it"
    )
    add("--cuda", nargs="?", const="12", choices=("12", "13"), help="install JAX's CUDA build")
    add("--output", type=Path, default=Path("versions.json"), help="default: versions.json")
    add("--rounds", type=int, default=5, help="fresh processes for each release (default: 5)")
    add("--runs", type=int, default=10, help="timed runs in each round (default: 10)")
    add("--memory-limit", type=float, default=8, metavar="GB", help="skip above it (default: 8)")
    add("--cache", type=Path, default=environments.ROOT / ".venvs", help="default: .venvs")
    add("--small", action="store_true", help="tiny built-in workloads, to check the set-up")


def run(options: argparse.Namespace) -> int:
    names = list(dict.fromkeys(options.workload or DEFAULT))
    _check(options, names)
    limit = options.memory_limit * 1e9
    plan = rounds.Plan(options.rounds, options.runs, options.small, limit, bool(options.cuda))
    found = Results(results.FORMAT, datetime.now(UTC).isoformat(), {})
    ready: dict[str, Environment] = {}
    # No thread redraws the display while a program is timed.
    log = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=log, transient=True, auto_refresh=False) as progress:
        task, machine = progress.add_task(""), hardware()

        def show(*step: str) -> None:
            progress.update(task, description=", ".join(step), refresh=True)

        for spec in options.releases:
            show(f"preparing {spec}")
            try:
                made = environments.prepare(
                    spec, options.cache.resolve(), options.cuda, options.packages
                )
            except Failure as failure:
                failed = {name: Measurement(error=str(failure)) for name in names}
                found.releases[_unused(spec, found)] = Release(workloads=failed)
                log.print(f"{spec} {failure}")
                continue
            ready[label := _unused(made.label, found)] = made
            found.releases[label] = Release({"sparselap": made.commit}, dict(machine))
        for number, name in enumerate(names, 1):
            title = f"{number}/{len(names)} {name}"
            rounds.measure(name, ready, found.releases, plan, partial(show, title))
            results.save(found, options.output)
            outcomes = (f"{x}: {_outcome(found.releases[x].workloads[name])}" for x in ready)
            log.print("; ".join((title, *outcomes)))
    print(report.table(found))
    log.print(f"The results are in {options.output}.")
    return int(not any(m.program for r in found.releases.values() for m in r.workloads.values()))


def _check(options: argparse.Namespace, names: list[str]) -> None:
    for spec in options.releases:
        if not environments.SPEC.fullmatch(spec):
            raise Failure(
                f"{spec} is no release. Pass a number such as 0.8.3, `latest` or `installed`, and "
                "name workloads with --workload."
            )
    for name in names:
        if name not in ALL_CASES and not Path(name.rpartition(":")[0]).is_file():
            raise Failure(
                f"{name} is neither FILE.py:FUNCTION with a file that exists, nor one of "
                f"{', '.join(ALL_CASES)}."
            )
    if min(options.rounds, options.runs) < 1:
        raise Failure("--rounds and --runs must be at least 1.")
    if not options.memory_limit > 0:
        raise Failure("--memory-limit must be a positive number of GB.")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        raise Failure(f"--output: {options.output} cannot be written. Name a file in a folder.")


def hardware() -> dict[str, str]:
    cpu = cpuinfo.get_cpu_info()
    # A virtual machine may give all generations of a processor one name.
    model = f"family {cpu.get('family', '?')}, model {cpu.get('model', '?')}"
    return {
        "processor": f"{cpu.get('brand_raw', platform.machine())} ({model})",
        "cores": str(os.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    }


def _unused(label: str, found: Results) -> str:
    """A release may be named twice, to see the noise."""
    while label in found.releases:
        label += "+"
    return label


def _outcome(measurement: Measurement) -> str:
    return measurement.error or f"{short(1e3 * ratios.typical(measurement, 'time'))} ms"
