"""Model each workload on an H100, beside folx.

docs/reference/performance.md says what the model assumes.
"""

import argparse
import importlib.util
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax

from benchmarks.h100 import device
from benchmarks.h100.launches import Launch, launches
from benchmarks.h100.trial import cpu_seconds, modelled_trials
from benchmarks.methods import Setting
from benchmarks.plans import GPU
from benchmarks.regression.worker import load
from benchmarks.workloads import ALL_CASES

SETTINGS = {
    "folx": Setting("folx", "vmap", GPU.thresholds[0]),
    "sparselap": Setting("sparselap", "vmap"),
    "kernels": Setting("sparselap", "vmap", variant="kernels"),
}
_COLUMNS = "Workload|Precision|Method|GB moved|GB from cache|TFLOP|ms|Temporary GB|Build, s"


class Modelled(NamedTuple):
    """This is what the model finds for one workload and one method."""

    launches: list[Launch]
    temporary_bytes: int
    build_seconds: float


def model(setting: Setting, name: str, walkers: int, small: bool) -> Modelled:
    """Compile the workload `name` for an H100, and return its launches, its memory and its build
    time.

    Building starts from cold caches, and counts the CPU time of all threads and compilers.
    """
    fn, params, xs = load(name, small)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((walkers, *x.shape[1:]), x.dtype), xs)
    jax.clear_caches()
    start = cpu_seconds()
    trials: Any = modelled_trials() if setting.variant else nullcontext([])
    with trials as comparing:
        program = device.lower(setting.batched(fn), params, batch).compile()
    seconds = cpu_seconds() - start - sum(comparing)
    temporary = program.memory_analysis().temp_size_in_bytes
    return Modelled(launches(program.as_text()), temporary, seconds)


def cells(modelled: Modelled) -> list[str]:
    """Return the figures for one row of the printed table."""

    def total(field: str) -> float:
        return sum(getattr(launch, field) * launch.repeats for launch in modelled.launches)

    return [
        f"{total('bytes') / 1e9:.1f}",
        f"{total('cached_bytes') / 1e9:.0f}",
        f"{total('flops') / 1e12:.1f}",
        f"{sum(launch.seconds for launch in modelled.launches) * 1e3:.1f}",
        f"{modelled.temporary_bytes / 1e9:.1f}",
        f"{modelled.build_seconds:.0f}",
    ]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    add, precisions = parser.add_argument, [x for x in GPU.precisions if x]
    add(
        "workloads",
        nargs="*",
        default=list(GPU.first),
        metavar="WORKLOAD",
        help="a workload's name, or FILE.py:FUNCTION for a function that returns (fn, params, "
        f"walkers) (default: {', '.join(GPU.first)})",
    )
    add("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--precisions", nargs="+", choices=precisions, default=precisions)
    add("--walkers", type=int, default=GPU.walkers, metavar="N")
    add("--top", type=int, default=0, metavar="N", help="list the N costliest launches")
    add("--small", action="store_true", help="tiny sizes, to check the set-up")
    options = parser.parse_args(argv)
    for name in set(options.workloads) - ALL_CASES.keys():
        if not os.path.isfile(name.rpartition(":")[0]):
            parser.error(
                f"{name} is neither a workload nor FILE.py:FUNCTION with a file that exists; "
                f"the workloads are {', '.join(ALL_CASES)}"
            )
    if options.walkers < 1:
        parser.error("--walkers must be at least 1")
    packages = {"folx": "folx", "kernels": "triton", "sparselap": "jax"}
    for package in ("jax_plugins", *map(packages.__getitem__, options.methods)):
        if not importlib.util.find_spec(package):
            parser.error(
                f'{package} is missing: run `pip install ".[bench,kernels]" "jax[cuda13]"`'
            )
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    print(
        f"A model of an H100, not a measurement; its times are lower bounds. "
        f"{options.walkers} walkers, jax {jax.__version__}\n"
    )
    print(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|---|---|{'--:|' * 6}", flush=True)
    for precision in options.precisions:
        for name in options.workloads:
            for method in options.methods:
                with jax.default_matmul_precision(precision):
                    found = model(SETTINGS[method], name, options.walkers, options.small)
                print(
                    f"| `{name}` | {' | '.join([precision, method, *cells(found)])} |", flush=True
                )
                for x in sorted(found.launches, key=lambda x: -x.seconds)[: options.top]:
                    cost = f"{1e3 * x.seconds:7.2f} ms {x.bytes / 1e9:6.2f} GB"
                    print(f"  {cost}  {x.kind:22}{x.shape[:60]:62}{x.source[-40:]}")


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs its slow paths at length.
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        main()
