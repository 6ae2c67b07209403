"""The GPU plan of `python -m benchmarks`. Without a GPU, Triton's interpreter runs the kernels."""

import importlib.util
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from benchmarks import gpu, measure, methods, tables
from benchmarks.__main__ import main, parse
from benchmarks.measure import Measurement, Result
from benchmarks.methods import Setting
from benchmarks.plans import CPU, GPU, Job
from benchmarks.recording import Recording
from benchmarks.regression import results
from benchmarks.workloads import CASES
from sparselap import compat
from sparselap.kernels.verdicts import Attempt, Verdict

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

QUICK = ["--plan", "gpu", "--small", "--runs", "1"]


def run(*flags, matmul="highest"):
    """What a job's process does."""
    options = parse([*QUICK, "--against", "loop", *flags])
    result = Result(Job("pinn-50", matmul, (None, "kernels")), [], [])
    with compat.x64(False), jax.default_matmul_precision(matmul):
        list(gpu.steps(result, options, lambda: None, print))
    return result


def test_the_back_end_chooses_the_plan(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    for backend, plan in (("cpu", CPU), ("gpu", GPU)):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        chosen = parse([]).plan
        assert chosen == plan._replace(peers=list(plan.peers), thresholds=list(plan.thresholds))
    assert not parse(["--plan", "cpu"]).plan.gpu


def test_the_most_important_jobs_go_first():
    jobs, both = [job[:2] for job in GPU.jobs([])], ("default", "highest")
    assert jobs[:2] == [("psiformer-42", matmul) for matmul in both]
    assert jobs[2:8] == [(x, y) for y in both for x in ("lapnet-42", "ferminet-42", "solid-32")]
    assert len(jobs) == 2 * len(CASES) and CPU.jobs([]) == [Job(name) for name in CASES]
    assert len(np.unique(GPU.workload("pinn-50", small=True).walkers, axis=0)) == 256


def test_the_memory_limit_is_a_share_of_the_device(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 50e9})
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert (GPU.memory_limit(), CPU.memory_limit(), GPU.memory_limit(2)) == (40e9, 8e9, 2e9)


def test_goals_are_judged_with_kernels():
    def timed(method, variant, seconds):
        return Measurement(Setting(method, "vmap", None, variant), print, 0, 0, 0, 0, [seconds])

    times = [timed("sparselap", None, 2), timed("sparselap", "kernels", 1), timed("folx", None, 2)]
    rows = [row for job in GPU.jobs([])[2:4] for row in Result(job, times, []).rows()]
    assert tables.goals(rows, GPU) == [
        "lapnet-42 at default + kernels: goal of 2.5x over folx MISSED (2.00x)",
        "ferminet-42 at default + kernels: goal of 2.0x over folx met (2.00x)",
    ]


def test_a_kernel_that_is_wrong_on_one_walker_is_not_timed(monkeypatch):
    batched = Setting.batched

    def spoilt(setting, fn):
        def wrong(params, walkers):
            value, gradient, laplacian = batched(setting, fn)(params, walkers)
            laplacian = laplacian.at[0].set(np.nan)  # It must not excuse the others.
            return value, gradient, laplacian.at[-1].multiply(1.05 if setting.variant else 1)

        return wrong

    monkeypatch.setattr(Setting, "batched", spoilt)
    result = run("--walkers", "9")
    assert result.failed and [x.setting.label for x in result.measurements] == ["sparselap", "loop"]
    assert "kernels against sparselap: DIFFERS on 1 of 9" in result.notes[0]
    assert "loop against sparselap: agrees on 8 of 9" in result.notes[1]


def test_a_peer_that_raises_is_a_note(monkeypatch):
    monkeypatch.setattr(methods, "with_loop", lambda f, x: 1 / 0)
    result = run("--walkers", "2")
    assert not result.failed and "loop raises ZeroDivisionError" in result.notes[0]


def test_walkers_are_chunked_to_fit(monkeypatch):
    def fitted(limit):
        result, workload = Result(Job("pinn"), [], []), GPU.workload("pinn-50", small=True)
        measure.race(result, workload, ["sparselap", "loop"], 1, limit, print, GPU)
        return result

    limit = min(x.temporary_bytes for x in fitted(1e9).measurements) / 2
    found = fitted(limit).measurements
    assert [bool(x.setting.chunk) and x.temporary_bytes <= limit for x in found] == [True] * 2

    def exhausted(measurement, workload, run=Measurement.run):
        if not measurement.setting.chunk:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")
        return run(measurement, workload)

    monkeypatch.setattr(Measurement, "run", exhausted)
    result = fitted(1e9)
    assert (
        result.best("sparselap").setting.chunk == 64 and "out of device memory" in result.notes[0]
    )


def test_it_runs_without_folx_and_a_crash_loses_only_its_job(monkeypatch, capsys, tmp_path):
    find_spec, in_processes, file = importlib.util.find_spec, gpu.results, tmp_path / "out.json"

    def with_a_crash(jobs, options, end, report):
        def watch(job, step):
            if job == jobs[0] and step == "compiling":
                first = min(gpu.multiprocessing.active_children(), key=lambda child: child.name)
                os.kill(first.pid, 9)

        return in_processes(jobs, options, end, watch)

    monkeypatch.setattr(importlib.util, "find_spec", lambda x: x != "folx" and find_spec(x))
    monkeypatch.setattr(gpu, "results", with_a_crash)
    assert main([*QUICK, "--walkers", "2", "--output", str(file), "pinn-50"]) == 1
    out = capsys.readouterr().out
    assert "pinn-50 at default: its process ended with the code -9" in out
    assert "at highest: sparselap + kernels against sparselap: agrees" in out
    assert "folx is not installed" in out and "| pinn-50 at highest + kernels" in out
    (release,) = results.load(file).releases.values()
    assert [results.Key.parse(name).matmul for name in release.workloads] == ["highest"] * 2


def test_the_deadline_stops_a_job_and_names_the_rest(capsys):
    assert main([*QUICK, "--against", "loop", "--deadline", "0.005", "pinn-50"]) == 0
    out = capsys.readouterr().out
    assert "pinn-50 at default: stopped at the deadline" in out
    assert "--deadline of 0.005 minutes: pinn-50 at highest\n" in out


def test_every_tilings_error_and_time_is_saved(tmp_path):
    attempts = Attempt("d=64", "agrees", "", 1e-4, 2e-3), Attempt("d=32", "differs", "", 0.5)
    result = Result(
        Job("pinn", "default"), [], [], trials=[Verdict("rows", "a/b.py:1", 8, 3e-3, attempts, 0)]
    )
    Recording(tmp_path / "out.json").add(result)
    (release,) = results.load(tmp_path / "out.json").releases.values()
    (verdict,) = release.trials["pinn at default"]
    assert [(x["error"], x["seconds"]) for x in verdict["attempts"]] == [(1e-4, 2e-3), (0.5, None)]
    assert (verdict["location"], verdict["chosen"]) == ("b.py:1", 0)
