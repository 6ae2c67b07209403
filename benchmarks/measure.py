"""Timing one workload: compile every setting, drop the clear losers, interleave the rest."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from benchmarks.floor import floor_seconds
from benchmarks.methods import Setting, settings
from benchmarks.models import Workload

# After two trial runs, a method keeps its best `vmap` setting, and its fastest few unless they are
# hopelessly behind the first.
_FINALISTS, _HOPELESS = 2, 1.5
_TOLERANCE = 1e-6


@dataclass(eq=False)
class Measurement:
    setting: Setting
    program: Callable[..., Any]
    temporary_bytes: int
    compile_seconds: float
    trial: float = math.inf  # The better of two runs that decide whether it is timed.
    seconds: list[float] = field(default_factory=list)
    tracing_seconds: float | None = None

    @property
    def best(self) -> float:
        return min(self.seconds)

    def run(self, workload: Workload) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self.program(workload.params, workload.walkers))
        return time.perf_counter() - start


@dataclass
class Result:
    name: str
    measurements: list[Measurement]
    notes: list[str]
    floor_seconds: float = math.inf
    disagrees: bool = False

    def best(self, method: str, batching: str | None = None) -> Measurement | None:
        found = [
            m
            for m in self.measurements
            if m.setting.method == method and batching in (None, m.setting.batching)
        ]
        return min(found, key=lambda m: m.best, default=None)


def measure(
    name: str,
    make: Callable[[], Workload],
    methods: Sequence[str],
    runs: int,
    memory_limit: float,
    report: Callable[[str], None],
) -> Result:
    workload, result = make(), Result(name, [], [])
    for method in methods:
        result.measurements += contenders(
            settings(method), workload, memory_limit, result.notes, report
        )
    for round_ in range(runs):
        report(f"round {round_ + 1} of {runs}")
        for measurement in result.measurements:
            measurement.seconds.append(measurement.run(workload))
    result.floor_seconds = floor_seconds(workload)
    winners = list(filter(None, map(result.best, methods)))
    for winner in winners:
        report(f"tracing {winner.setting.method} from cold caches")
        winner.tracing_seconds = time_tracing(winner.setting, workload)
    report("comparing in float64")
    for method, error in _disagreements(make, [winner.setting for winner in winners]):
        result.notes.append(f"{method} differs from sparselap by {error:.1e} in float64; not timed")
        result.measurements = [m for m in result.measurements if m.setting.method != method]
        result.disagrees = True
    return result


def time_tracing(setting: Setting, workload: Workload) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(setting.batched(workload.fn)).trace(workload.params, workload.walkers)
    return time.perf_counter() - start


def contenders(
    candidates: Sequence[Setting],
    workload: Workload,
    memory_limit: float,
    notes: list[str],
    report: Callable[[str], None],
) -> list[Measurement]:
    method, trials = candidates[0].method, []
    skipped: dict[str, list[Setting]] = {}
    for setting in candidates:
        report(f"compiling {method} ({setting})")
        try:
            lowered = jax.jit(setting.batched(workload.fn)).lower(workload.params, workload.walkers)
            start = time.perf_counter()
            program: Any = lowered.compile()
        except Exception as error:
            if method == "sparselap":
                raise
            skipped.setdefault(f"raises {type(error).__name__}", []).append(setting)
            continue
        size = program.memory_analysis().temp_size_in_bytes
        if size > memory_limit:
            skipped.setdefault(f"needs {size / 1e9:.1f} GB", []).append(setting)
            continue
        trials.append(trial := Measurement(setting, program, size, time.perf_counter() - start))
        trial.trial = min(trial.run(workload) for _ in range(2))
    for reason, which in skipped.items():
        where = "every setting" if which == list(candidates) else "; ".join(map(str, which))
        notes.append(f"{method} {reason} ({where})")
    ranked = sorted(trials, key=lambda m: m.trial)
    finalists = [m for m in ranked[:_FINALISTS] if m.trial <= _HOPELESS * ranked[0].trial]
    vmapped = [m for m in ranked if m.setting.batching == "vmap"][:1]
    return finalists + [m for m in vmapped if m not in finalists]


def _disagreements(
    make: Callable[[], Workload], winners: Sequence[Setting]
) -> Iterator[tuple[str, float]]:
    """Compare one walker with the first setting's. In float32, a nearly singular determinant
    makes any two methods differ by percents."""
    with float64():
        fn, params, walkers = make()
        results = [
            jax.device_get(jax.jit(setting.batched(fn))(params, walkers[:1])) for setting in winners
        ]
    for setting, result in zip(winners[1:], results[1:], strict=True):
        pairs = zip(results[0], result, strict=True)
        error = np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1) for a, b in pairs])
        if not error < _TOLERANCE:
            yield setting.method, error


@contextmanager
def float64() -> Iterator[None]:
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
