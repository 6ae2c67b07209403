"""Saving what `python -m benchmarks` measures, for `report` and `compare`."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jax
import msgspec

from benchmarks.floor import fastest
from benchmarks.measure import Result
from benchmarks.methods import Setting
from benchmarks.models import Workload
from benchmarks.regression import results, rounds, versions, worker
from benchmarks.regression.results import Key, Measurement, Program, Release, Results, Round


class Recording:
    """One release with one round. Each method and precision is a
    workload of its own, so `compare` pairs only like with like."""

    def __init__(self, path: Path) -> None:
        found = worker.environment()
        hardware = versions.hardware() | found["hardware"]
        self.path = path
        self.notes: dict[str, list[str]] = {}
        self.trials: dict[str, list[dict[str, Any]]] = {}
        facts = found["versions"], hardware, found["flags"]
        self.release = Release(*facts, notes=self.notes, trials=self.trials)
        started = datetime.now(UTC).isoformat()
        self.results = Results(results.FORMAT, started, {jax.__version__: self.release})

    def add(self, result: Result) -> None:
        for key, (measurement, setting) in result.entries.items():
            self.release.workloads[key] = measurement
            self.release.flags |= {key: setting} if setting else {}
        self.notes[str(result.job)] = result.notes
        self.trials[str(result.job)] = [
            verdict._asdict()
            | {
                "location": os.path.basename(verdict.location),
                "attempts": [attempt._asdict() for attempt in verdict.attempts],
            }
            for verdict in result.trials
        ]
        results.save(self.results, self.path)


def entries(
    result: Result, methods: Sequence[str], workload: Workload, small: bool
) -> dict[str, tuple[Measurement, str | None]]:
    """Return each method's measurement and its setting, by their key in the file. It needs the
    compiled programs, and so runs in the process that has them."""
    fn, params, walkers = workload
    matmul = jax.config.values["jax_default_matmul_precision"] or "default"
    plain = jax.jit(jax.vmap(fn, (None, 0)))
    seconds = fastest(plain, params, walkers) if result.measurements else 0
    name, found = f"{result.job.name}{' (small)' * small}", {}
    for row in result.rows():
        (variant,) = row.job.variants
        for method in ["sparselap"] if variant else methods:
            label, best = Setting(method, "vmap", variant=variant).label, row.plain(method)
            key = str(Key(name, str(len(walkers)), matmul, label))
            setting = str(best.setting) if best else None
            found[key] = _measurement(row, method, workload, seconds), setting
    return found


def _measurement(result: Result, method: str, workload: Workload, plain: float) -> Measurement:
    if not (best := result.plain(method)):
        own = [note for note in result.notes if note.startswith(method)]
        return Measurement(error="; ".join(own or result.notes))
    program: Any = best.program
    text = program.as_text()
    described = {
        # Which batching wins for a peer may change between runs, and that is no change in memory.
        "temporary_bytes": (result.best(method, "vmap") or best).temporary_bytes,
        "flops": program.cost_analysis().get("flops", 0),
        "hlo_ops": worker.hlo_ops(text),
        "fingerprints": worker.fingerprints(program, *workload[1:], worker.epsilon(text)),
    }
    times = best.seconds, [plain], [rounds.yardstick()]
    round_ = Round(best.tracing_seconds, best.compile_seconds, *times)
    return Measurement(msgspec.convert(described, Program), [round_])
