"""Time sparselap beside folx and plain autodiff. docs/reference/performance.md has the method."""

import argparse
import importlib.metadata
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

import sparselap
from benchmarks import gpu, tables
from benchmarks.measure import Result, measure
from benchmarks.plans import CPU, GPU, PLANS, Job, Plan
from benchmarks.regression import commands
from benchmarks.workloads import ALL_CASES, CASES, DEEPQMC_CASES
from sparselap.diagnostics.kernel_trials import KernelTrials

_INSTALL = 'run `pip install ".[bench,kernels]"` in the checkout'
_FOR_OUTPUT = ("cpuinfo", "msgspec", "scipy")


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
        help="default: both; in the GPU plan, folx if it is installed",
    )
    parser.add_argument(
        "--no-own-loops", action="store_true", help="time sparselap only under a plain vmap"
    )
    parser.add_argument(
        "--runs", type=int, default=5, help="timed runs of each setting (default: 5)"
    )
    parser.add_argument(
        "--memory-limit",
        type=float,
        metavar="GB",
        help="skip a setting that needs more temporary memory (default: 8); the GPU plan takes "
        "chunks of walkers instead (default: 80%% of what JAX may use on the device)",
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the set-up")
    parser.add_argument("--plan", choices=PLANS, help="default: gpu if JAX runs on one")
    parser.add_argument(
        "--walkers",
        type=int,
        metavar="N",
        help=f"default: each workload's own, and {GPU.walkers} in the GPU plan",
    )
    parser.add_argument(
        "--folx-thresholds",
        nargs="+",
        type=int,
        metavar="N",
        help=f"folx gets the best of these (default: {list(CPU.thresholds)}, and "
        f"{list(GPU.thresholds)} in the GPU plan)",
    )
    parser.add_argument(
        "--deadline",
        type=float,
        metavar="MINUTES",
        help="start no workload after it; the GPU plan also stops the running one (default: inf, "
        f"and {GPU.deadline} in the GPU plan)",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="save the results for `report` and `compare`"
    )
    options = parser.parse_args(argv)
    if unknown := [name for name in options.workloads if name not in ALL_CASES]:
        parser.error(f"no workload is called {unknown[0]}; choose from {', '.join(ALL_CASES)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.walkers is not None and options.walkers < 1:
        parser.error("--walkers must be at least 1")
    if options.memory_limit is not None and not options.memory_limit > 0:
        parser.error("--memory-limit must be a positive number of GB")
    if min(options.folx_thresholds or [0]) < 0:
        parser.error("--folx-thresholds must not be negative")
    if options.deadline is not None and not options.deadline > 0:
        parser.error("--deadline must be a positive number of minutes, or inf")
    if (file := options.output) and (
        file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK))
    ):
        parser.error(f"--output: {file} cannot be written; name a file in a folder that exists")
    options.plan = _plan(options)
    kernels = ["triton"] * options.plan.gpu
    for package in {*options.plan.peers, *kernels, *(_FOR_OUTPUT if file else ())} - {"loop"}:
        if not importlib.util.find_spec(package):
            parser.error(f"{package} is not installed: {_INSTALL}")
    if DEEPQMC_CASES.keys() & options.workloads and not importlib.util.find_spec("deepqmc"):
        parser.error("DeepQMC is not installed: run `pip install deepqmc==1.3.0`")
    return options


def _plan(options: argparse.Namespace) -> Plan:
    plan = PLANS[options.plan or ("gpu" if jax.default_backend() == "gpu" else "cpu")]
    peers = [x for x in plan.peers if not plan.gpu or importlib.util.find_spec(x)]
    return plan._replace(
        peers=sorted(set(options.against or peers)),
        thresholds=sorted(set(options.folx_thresholds or plan.thresholds)),
        walkers=options.walkers or (None if options.small else plan.walkers),
        deadline=options.deadline or plan.deadline,
        own_loops=not options.no_own_loops,
    )


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in commands.NAMES:
        return commands.main(argv[0], argv[1:])
    options = parse(argv)
    jobs = options.plan.jobs(options.workloads)
    results = _run(jobs, options)
    _print(results, jobs[len(results) :], options)
    return int(any(result.failed for result in results))


def _run(jobs: list[Job], options: argparse.Namespace) -> list[Result]:
    """Return the results of the jobs that start before the deadline, and save each as it comes."""
    plan: Plan = options.plan
    end, methods = time.monotonic() + 60 * plan.deadline, ["sparselap", *plan.peers]
    if options.output:
        from benchmarks.recording import Recording  # Only it needs the packages of `_FOR_OUTPUT`.

        recording = Recording(options.output)
    results, log = [], Console(stderr=True, highlight=False, markup=False)
    with Progress(
        "{task.description}", TimeElapsedColumn(), console=log, transient=True
    ) as progress:
        task = progress.add_task("")

        def label(job: Job) -> str:
            return f"{jobs.index(job) + 1}/{len(jobs)} {job}"

        def report(job: Job, step: str) -> None:
            progress.update(task, description=f"{label(job)}: {step}")

        for result in (gpu.results if plan.gpu else _here)(jobs, options, end, report):
            results.append(result)
            if options.output:
                recording.add(result)
            best = {
                m.setting.label: m.best for x in result.rows() for m in map(x.plain, methods) if m
            }
            times = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in best.items())
            log.print(f"{label(result.job)}: {times or 'not timed'}")
    return results


def _here(
    jobs: Sequence[Job], options: argparse.Namespace, end: float, report: Callable[[Job, str], None]
) -> Iterator[Result]:
    plan: Plan = options.plan
    methods, limit = ["sparselap", *plan.peers], plan.memory_limit(options.memory_limit)
    for job in takewhile(lambda _: time.monotonic() <= end, jobs):
        make = partial(plan.workload, job.name, options.small)
        result = measure(job, make, methods, options.runs, limit, partial(report, job), plan)
        if options.output:
            from benchmarks.recording import entries

            result.entries = entries(result, methods, make(), options.small)
        yield result


def _print(results: list[Result], skipped: list[Job], options: argparse.Namespace) -> None:
    plan: Plan = options.plan
    peers, rows = plan.peers, [row for result in results for row in result.rows()]
    width = None if sys.stdout.isatty() else 160 if plan.gpu else 120
    out = Console(highlight=False, markup=False, width=width)
    packages = ("jax", *["triton"] * plan.gpu, *(peer for peer in peers if peer != "loop"))
    versions = [f"sparselap {sparselap.__version__}"]
    versions += [f"{package} {importlib.metadata.version(package)}" for package in packages]
    versions += [" ".join(jax.devices()[0].client.platform_version.split())] * plan.gpu
    walkers = f"{plan.walkers} walkers; " if plan.walkers else ""
    if not options.small and (headline := tables.headline(rows, plan)):
        out.print(headline, soft_wrap=True)
    out.print(
        f"{', '.join(versions)}; {jax.devices()[0].device_kind}, {os.cpu_count()} cores; "
        f"{walkers}minimum of {options.runs} runs; best setting in brackets"
    )
    out.print(tables.run_times(rows, peers, plan.gpu), tables.costs(rows, peers))
    lines = [f"{result.job}: {note}" for result in results for note in result.notes]
    if not options.small:
        lines += tables.goals(rows, plan) + ([] if plan.gpu else tables.means(rows))
    if skipped:
        names = ", ".join(map(str, skipped))
        lines.append(f"Skipped after the --deadline of {plan.deadline:g} minutes: {names}")
    if not peers:
        lines.append(f"folx is not installed, so it was not timed: {_INSTALL}")
    for line in lines:
        out.print(f"- {line}", soft_wrap=True)
    for result in (result for result in results if result.trials):
        out.print(f"\nTrials of {result.job}\n```", KernelTrials(tuple(result.trials)), "```")


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs its slow paths and failures at length.
    sys.exit(main())
