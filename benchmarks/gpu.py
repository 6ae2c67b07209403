"""This file runs the benchmarks' plan for a GPU.

Each job has a process of its own, since a bad kernel can take the device away from its process. The
next job is traced on the CPU while this one has the device.
"""

import logging
import multiprocessing
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection

import jax

import sparselap
from benchmarks import measure
from benchmarks.agreement import comparer
from benchmarks.measure import Measurement, Result
from benchmarks.methods import Setting
from benchmarks.models import Workload
from benchmarks.plans import Job, Plan


def results(
    jobs: Sequence[Job], options: Namespace, end: float, report: Callable[[Job, str], None]
) -> Iterator[Result]:
    """Yield a result for each job that starts. At the time `end`, the running one is stopped."""
    context = multiprocessing.get_context("spawn")

    def start(job: Job) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(job, options, theirs), daemon=True)
        process.start()
        return process, ours

    workers = list(map(start, jobs[:1]))
    try:
        for number, job in enumerate(jobs):
            if time.monotonic() > end:
                break
            workers += map(start, jobs[number + 1 : number + 2])
            (process, pipe), result = workers[number], Result(job, [], [])
            report(job, "tracing")
            try:
                pipe.send("go")
                while pipe.poll(max(min(end - time.monotonic(), 1e6), 0)):
                    if isinstance(message := pipe.recv(), Result):
                        result = message
                    else:
                        report(job, message)
                result.notes.append("stopped at the deadline")
                process.kill()
            except (EOFError, ConnectionError):
                process.join()
                if process.exitcode:
                    result.notes.append(f"its process ended with the code {process.exitcode}")
                    result.failed = True
            yield result
    finally:
        for process, _ in workers:
            process.kill()


def _serve(job: Job, options: Namespace, pipe: Connection) -> None:
    """Run one job in this process. Send each step's name, and the result whenever it has grown."""
    logging.disable(logging.ERROR)  # folx logs its slow paths and failures at length.
    result = Result(job, [], [])

    def send() -> None:
        result.trials = sparselap.kernel_trials().verdicts
        sendable = [replace(x, program=print) for x in result.measurements]
        pipe.send(replace(result, measurements=sendable))

    try:
        with measure.matmul_precision(job.matmul):
            for _ in steps(result, options, pipe.recv, pipe.send):
                send()
    except Exception as error:
        traceback.print_exc()
        result.notes.append(f"{type(error).__name__}: {str(error).strip()[:400]}")
        result.failed = True
        send()


def steps(
    result: Result, options: Namespace, wait: Callable[[], None], report: Callable[[str], None]
) -> Iterator[None]:
    """Trace, compile, time and compare a job's programs into `result`, and yield after each part.

    Nothing uses the device until `wait` returns.
    """
    plan: Plan = options.plan
    job, methods = result.job, ["sparselap", *plan.peers]
    with jax.default_device(jax.devices("cpu")[0]):
        fn, *arrays = plan.workload(job.name, options.small)
        workload = Workload(fn, *jax.device_get(arrays))
        stages = {}
        for setting in (x for group in plan.candidates(job, methods) for x in group):
            jax.clear_caches()
            stages[setting] = measure.Stages(setting, workload)
    wait()
    workload = Workload(fn, *jax.device_put(workload[1:]))
    report("trying the kernels")
    for stage in stages.values():
        stage.lower()
    yield
    report("compiling")
    with ThreadPoolExecutor(len(stages)) as pool:
        ready = {setting: pool.submit(stage.compiled) for setting, stage in stages.items()}

    def build(setting: Setting, workload: Workload) -> Measurement:
        return ready.pop(setting).result() if setting in ready else measure.build(setting, workload)

    limit = plan.memory_limit(options.memory_limit)
    measure.race(result, workload, methods, options.runs, limit, report, plan, build)
    report("comparing")
    _compare(result, workload)
    yield
    if options.output:
        from benchmarks.recording import entries

        report("saving")
        result.entries = entries(result, methods, workload, options.small)
        yield


def _compare(result: Result, workload: Workload) -> None:
    """Compare each timed program with sparselap without kernels, and drop those that differ."""
    programs = {x.setting.label: x for x in sorted(result.measurements, key=lambda x: -x.best)}
    if not (plain := programs.pop("sparselap", None)):
        result.notes.append("nothing was checked, since sparselap did not run without kernels")
        return
    tf32 = result.job.matmul == "default" and jax.default_backend() != "cpu"
    compare = comparer(plain.program, workload, 2.0 ** -(10 if tf32 else 23))
    for label, measurement in sorted(programs.items(), reverse=True):
        agreement = compare(measurement.program)
        result.notes.append(f"{label} against sparselap: {agreement}")
        if agreement.wrong or not agreement.compared:
            result.measurements = [x for x in result.measurements if x.setting.label != label]
            result.failed = True
    if any(x.setting.variant for x in result.measurements):
        verdicts = sparselap.kernel_trials().verdicts
        count = sum(x.chosen is not None for x in verdicts)
        result.notes.append(f"{count} of {len(verdicts)} kernels run")
