"""Measuring one workload in several environments, in turns."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.regression.environments import ROOT, Environment
from benchmarks.regression.results import Failure, Measurement, Program, Release, Round

Ask = Callable[..., dict[str, Any]]
_SETTINGS = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The workers share one GPU.
}


class Plan(NamedTuple):
    rounds: int
    runs: int
    small: bool
    memory_limit: float
    cuda: bool


def measure(
    name: str,
    environments: Mapping[str, Environment],
    releases: Mapping[str, Release],
    plan: Plan,
    report: Callable[[str], None],
) -> None:
    """Adds the workload to each release. A round has fresh processes, since a program's speed
    differs more between processes than within one. Only one of them works at any moment."""
    found = {label: Measurement() for label in environments}

    @contextmanager
    def guarded(label: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            found[label] = Measurement(error=str(failure))

    def alive(turn: int) -> list[str]:
        return [label for label in found if not found[label].error][:: -1 if turn % 2 else 1]

    for number in range(plan.rounds):
        step, workers = f"round {number + 1} of {plan.rounds}", {}
        with ExitStack() as stack:
            for label in alive(number):
                report(f"{step}: compiling on {label}")
                workers[label] = ask = stack.enter_context(_worker(environments[label], name, plan))
                with guarded(label):
                    for key, entries in ask().items():
                        getattr(releases[label], key).update(entries)
                    found[label].rounds.append(Round(**ask(), laplacian=[], plain=[], yardstick=[]))
                    if not number:
                        found[label].program = msgspec.convert(ask("describe"), Program)
            for run in range(plan.runs):
                report(f"{step}: run {run + 1} of {plan.runs}")
                for label in alive(run):
                    with guarded(label):
                        times = workers[label]("run") | {"yardstick": yardstick()}
                        for key, seconds in times.items():
                            getattr(found[label].rounds[-1], key).append(seconds)
    for label, measurement in found.items():
        releases[label].workloads[name] = measurement


def yardstick() -> float:
    """The seconds of some arithmetic and memory traffic, on one thread."""
    array = np.ones(2**20, np.float32)
    start = time.perf_counter()
    for _ in range(16):
        np.tanh(array, out=array)
    return time.perf_counter() - start


@contextmanager
def _worker(environment: Environment, name: str, plan: Plan) -> Iterator[Ask]:
    """`ask(request)` returns the answer, and `ask()` the next one that needs no request."""
    # -P keeps the current folder from hiding the chosen commit of sparselap.
    command = [str(environment.python), "-P", "-m", "benchmarks.regression.worker"]
    paths = str(environment.source), str(ROOT), os.environ.get("PYTHONPATH")
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if plan.cuda:
        variables["JAX_PLATFORMS"] = "cuda,cpu"  # Without a GPU, fail instead of using the CPU.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, json.dumps([name, plan.small, plan.memory_limit])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env=os.environ | _SETTINGS | variables,
        )

        def ask(request: str = "") -> dict[str, Any]:
            assert process.stdin and process.stdout
            if request:
                with suppress(BrokenPipeError):  # The missing answer is reported next.
                    process.stdin.write(f"{request}\n".encode())
            if not (line := process.stdout.readline()):
                status = process.wait()
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                killed = "was killed, as when memory runs out" if status == -9 else ""
                raise Failure(killed or f"ended with status {status}: {last}")
            if "error" in (answer := json.loads(line)):
                raise Failure(answer["error"])
            return answer

        with process:
            try:
                yield ask
            finally:
                process.kill()
