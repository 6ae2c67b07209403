"""Time `sparsity_threshold="auto"` against each fixed threshold at which the program changes."""

import argparse
import math
from functools import partial
from typing import Any

import jax

import sparselap
from benchmarks.models import Workload
from benchmarks.tables import short
from benchmarks.workloads import AWKWARD, CASES
from sparselap.diagnostics import candidates
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.timing import TimedProgram, interleave
from sparselap.sparsity import Threshold

WORKLOADS = {name: case.full for name, case in CASES.items()} | AWKWARD
GOAL = 1.1
_HOPELESS = 2  # A threshold this many times slower than the fastest keeps its first samples.


def sweep(
    workload: Workload, runs: int, memory_limit: float, **options: Any
) -> dict[Threshold, float]:
    """The least seconds at each threshold, under `vmap`; inf if it would not fit."""
    fn, params, walkers = workload
    _, fixed = candidates.thresholds(Subject("tune", fn, (params, walkers[0]), {"argnums": 1}))
    programs: dict[str, TimedProgram] = {}
    trials: dict[Threshold, TimedProgram] = {}
    thresholds: list[Threshold] = ["auto", *fixed]
    for threshold in thresholds:
        one = sparselap.value_grad_and_laplacian(fn, threshold, argnums=1, **options)
        lowered = jax.jit(jax.vmap(one, (None, 0))).lower(params, walkers)
        if (text := lowered.as_text()) not in programs:
            programs[text] = trial = TimedProgram.of(lowered, (params, walkers))
            if trial.bytes <= memory_limit:
                trial.warm_up()
        trials[threshold] = programs[text]
    least = partial(min, default=math.inf)
    bound = _HOPELESS * min(least(trial.samples) for trial in programs.values())
    interleave([t for t in programs.values() if least(t.samples) < bound], runs)
    return {threshold: least(trial.samples) for threshold, trial in trials.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.thresholds", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--runs", type=int, default=11, help="default: 11")
    parser.add_argument("--chunk-size", type=int, help="for all thresholds; default: none")
    parser.add_argument("--memory-limit", type=float, default=4, metavar="GB", help="default: 4")
    options = parser.parse_args(argv)
    if not options.memory_limit > 0:
        parser.error("--memory-limit must be a positive number of GB")
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}; goal: at most {GOAL}x the best")
    print('| Workload | `"auto"` ms | Against the best | Threshold: ms |\n|---|--:|--:|---|')
    for name in options.workloads or WORKLOADS:
        limit = options.memory_limit * 1e9
        times = sweep(WORKLOADS[name](), options.runs, limit, chunk_size=options.chunk_size)
        auto = times.pop("auto")
        ratio = auto / min(times.values())
        cells = (
            f"{t}: {short(s * 1e3) if s < math.inf else 'too large'}" for t, s in times.items()
        )
        print(
            f"| `{name}` | {short(auto * 1e3)} | {ratio:.2f}x{' MISSED' * (ratio > GOAL)} "
            f"| {', '.join(cells)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
