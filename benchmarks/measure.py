"""Timing one workload: compile every setting, drop the clear losers, interleave the rest."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from benchmarks.floor import floor_seconds
from benchmarks.methods import Setting
from benchmarks.models import Workload
from benchmarks.plans import CPU, Job, Plan
from sparselap.kernels.verdicts import Verdict

# After its trials, a method keeps its best `vmap` and its best loop, and its fastest few unless
# they are hopelessly behind the first.
_FINALISTS, _HOPELESS = 2, 1.5
_LONG = 2.0  # Seconds. A first run that takes longer has no warm-up to speak of, and is the trial.
_TOLERANCE = 1e-6


@dataclass(eq=False)
class Measurement:
    setting: Setting
    program: Callable[..., Any]
    temporary_bytes: int
    tracing_seconds: float
    compile_seconds: float
    trial: float = math.inf  # The time that decides whether it is timed further.
    seconds: list[float] = field(default_factory=list)
    lowering_seconds: float = 0

    @property
    def best(self) -> float:
        return min(self.seconds)

    def run(self, workload: Workload) -> float:
        start = time.perf_counter()
        jax.block_until_ready(self.program(workload.params, workload.walkers))
        return time.perf_counter() - start


@dataclass
class Result:
    job: Job
    measurements: list[Measurement]
    notes: list[str]
    floor_seconds: float = math.inf
    failed: bool = False  # A method disagrees, or the job has crashed.
    trials: Sequence[Verdict] = ()
    entries: dict[str, Any] = field(default_factory=dict)  # For the results file.

    def best(self, method: str, batching: str | None = None) -> Measurement | None:
        found = [
            m
            for m in self.measurements
            if m.setting.method == method and batching in (None, m.setting.batching)
        ]
        return min(found, key=lambda m: m.best, default=None)

    def plain(self, method: str) -> Measurement | None:
        """Return what stands for `method`: sparselap's plain `vmap`, or a peer's best setting."""
        return self.best(method, "vmap" if method == "sparselap" else None)

    def best_loop(self) -> Measurement | None:
        """Return sparselap's fastest hand-made loop over the walkers."""
        loops = filter(None, (self.best("sparselap", batching) for batching in ("map", "loop")))
        return min(loops, key=lambda m: m.best, default=None)

    def rows(self) -> list["Result"]:
        """One for each variant, with the same peers in all."""
        return [
            replace(
                self,
                job=self.job._replace(variants=(variant,)),
                measurements=[
                    m
                    for m in self.measurements
                    if m.setting.method != "sparselap" or m.setting.variant == variant
                ],
            )
            for variant in self.job.variants
        ]


@dataclass
class _TooLarge(Exception):
    reason: str
    excess: float  # How many times too large.


class Stages:
    """One setting on its way from tracing to a compiled program. If it fails on the way, the
    error waits until the program is asked for."""

    def __init__(self, setting: Setting, workload: Workload) -> None:
        self.setting = setting
        self._stage: Any = jax.jit(setting.batched(workload.fn))
        self.tracing_seconds = self._advance("trace", workload.params, workload.walkers)

    def lower(self) -> "Stages":
        # Kernels are built and tried while the program is lowered, which counts as compiling.
        seconds = self._advance("lower")
        self._building = seconds if self.setting.variant else 0
        self.lowering_seconds = seconds - self._building
        return self

    def compiled(self) -> Measurement:
        seconds, program = self._building + self._advance("compile"), self._stage
        if isinstance(program, Exception):
            raise program
        size = program.memory_analysis().temp_size_in_bytes
        found = Measurement(self.setting, program, size, self.tracing_seconds, seconds)
        return replace(found, lowering_seconds=self.lowering_seconds)

    def _advance(self, step: str, *args: Any) -> float:
        start = time.perf_counter()
        if not isinstance(self._stage, Exception):
            try:
                self._stage = getattr(self._stage, step)(*args)
            except Exception as error:
                self._stage = error
        return time.perf_counter() - start


def build(setting: Setting, workload: Workload) -> Measurement:
    return Stages(setting, workload).lower().compiled()


Build = Callable[[Setting, Workload], Measurement]


def measure(
    job: Job,
    make: Callable[[], Workload],
    methods: Sequence[str],
    runs: int,
    memory_limit: float,
    report: Callable[[str], None],
    plan: Plan = CPU,
) -> Result:
    """Time a job in this process, and compare the methods in float64."""
    workload, result = make(), Result(job, [], [])
    race(result, workload, methods, runs, memory_limit, report, plan)
    winners = list(filter(None, map(result.plain, methods)))
    result.floor_seconds = floor_seconds(workload)
    for timed in winners:
        report(f"tracing {timed.setting.method} from cold caches")
        timed.tracing_seconds = time_tracing(timed.setting, workload)
    report("comparing in float64")
    for method, error in _disagreements(make, [winner.setting for winner in winners]):
        result.notes.append(f"{method} differs from sparselap by {error:.1e} in float64; not timed")
        result.measurements = [m for m in result.measurements if m.setting.method != method]
        result.failed = True
    return result


def race(
    result: Result,
    workload: Workload,
    methods: Sequence[str],
    runs: int,
    memory_limit: float,
    report: Callable[[str], None],
    plan: Plan,
    build: Build = build,
) -> None:
    """Give `result` each method's contenders, timed in turns."""
    found: list[Measurement] = []
    for candidates in plan.candidates(result.job, methods):
        if (
            len(
                mapped := [x for x in candidates if x.batching == "map" and x.threshold is not None]
            )
            > 1
        ):
            # Under `lax.map` a few walkers tell the best threshold. A bad one may take minutes.
            few = workload._replace(walkers=workload.walkers[: max(len(workload.walkers) // 32, 2)])
            ranked = contenders(mapped, few, memory_limit, result.notes, report, build=build)
            if not ranked:
                continue
            candidates = [x for x in candidates if x.threshold == ranked[0].setting.threshold]
        found += contenders(
            candidates, workload, memory_limit, result.notes, report, plan.gpu, build
        )
    timed = [m for m in found if not m.seconds]
    for round_ in range(runs):
        report(f"round {round_ + 1} of {runs}")
        for measurement in timed:
            measurement.seconds.append(measurement.run(workload))
    result.measurements = found


def out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def matmul_precision(name: str | None) -> AbstractContextManager[Any]:
    return jax.default_matmul_precision(name) if name else nullcontext()


def time_tracing(setting: Setting, workload: Workload) -> float:
    jax.clear_caches()
    return Stages(setting, workload).tracing_seconds


def contenders(
    candidates: Sequence[Setting],
    workload: Workload,
    memory_limit: float,
    notes: list[str],
    report: Callable[[str], None],
    gpu: bool = False,
    build: Build = build,
) -> list[Measurement]:
    """Return the settings that are worth timing. With `gpu`, each takes chunks if it must."""
    label, trials, queue = candidates[0].label, [], list(candidates)
    skipped: dict[str, list[Setting]] = {}
    while queue:
        setting = queue.pop(0)
        report(f"compiling {label} ({setting})")
        try:
            trials.append(_trial(setting, workload, memory_limit, build))
        except _TooLarge as error:
            skipped.setdefault(error.reason, []).append(setting)
            if gpu and (walkers := setting.chunk or len(workload.walkers)) > 1:
                halvings = math.ceil(math.log2(max(error.excess, 2)))
                queue.append(setting._replace(chunk=max(walkers >> halvings, 1)))
        except Exception as error:
            if setting.method == "sparselap":
                raise
            skipped.setdefault(f"raises {type(error).__name__}", []).append(setting)
    for reason, which in skipped.items():
        everywhere = which == list(candidates) and not gpu
        notes.append(
            f"{label} {reason} ({'every setting' if everywhere else '; '.join(map(str, which))})"
        )
    ranked = sorted(trials, key=lambda m: m.trial)
    finalists = [m for m in ranked[:_FINALISTS] if m.trial <= _HOPELESS * ranked[0].trial]
    vmapped = [m for m in ranked if m.setting.batching == "vmap"][:1]
    looped = [m for m in ranked if m.setting.batching != "vmap"][:1]
    for m in vmapped + looped:
        if m not in finalists and m.setting.method != "sparselap":
            m.seconds.append(m.trial)  # It cannot win, and is kept for its memory.
    return list(dict.fromkeys(finalists + vmapped + looped))


def _trial(setting: Setting, workload: Workload, memory_limit: float, build: Build) -> Measurement:
    try:
        trial = build(setting, workload)
        if (size := trial.temporary_bytes) > memory_limit:
            raise _TooLarge(f"needs {size / 1e9:.1f} GB", size / max(memory_limit, 1))
        first = trial.run(workload)
        trial.trial = first if first > _LONG else min(first, trial.run(workload))
    except Exception as error:
        if out_of_memory(error):  # By how much is unknown, and each further guess compiles again.
            raise _TooLarge("runs out of device memory", excess=4) from error
        raise
    return trial


def _disagreements(
    make: Callable[[], Workload], winners: Sequence[Setting]
) -> Iterator[tuple[str, float]]:
    """Compare one walker with the first setting's. In float32, a nearly singular determinant
    makes any two methods differ by percents."""
    with float64():
        fn, params, walkers = make()
        exact = {x: jax.device_get(jax.jit(x.batched(fn))(params, walkers[:1])) for x in winners}
    for setting in winners[1:]:
        pairs = zip(exact[winners[0]], exact[setting], strict=True)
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
