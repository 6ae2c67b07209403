"""Model each workload on an H100, beside folx. docs/performance.md says what the model assumes."""

import argparse
import importlib.util
import logging
import os
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import jax

from benchmarks.h100 import device
from benchmarks.h100.launches import Launch, launches
from benchmarks.methods import Setting
from benchmarks.plans import GPU
from benchmarks.workloads import CASES

SETTINGS = {
    "folx": Setting("folx", "vmap", GPU.thresholds[0]),
    "sparselap": Setting("sparselap", "vmap", windows=False),
    "kernels": Setting("sparselap", "vmap", variant="kernels", windows=False),
}
_COLUMNS = "Workload|Precision|Method|GB moved|GB from cache|TFLOP|ms|Temporary GB|Build, s"


class Modelled(NamedTuple):
    launches: list[Launch]
    temporary_bytes: int
    build_seconds: float


def model(setting: Setting, name: str, walkers: int, small: bool) -> Modelled:
    """Building starts from cold caches, and counts the CPU time of all threads and compilers."""
    fn, params, xs = CASES[name].small() if small else CASES[name].full()
    batch = jax.ShapeDtypeStruct((walkers, *xs.shape[1:]), xs.dtype)
    jax.clear_caches()
    start = sum(os.times()[:4])
    program = device.lower(setting.batched(fn), params, batch).compile()
    seconds = sum(os.times()[:4]) - start
    temporary = program.memory_analysis().temp_size_in_bytes
    return Modelled(launches(program.as_text()), temporary, seconds)


def cells(modelled: Modelled) -> list[str]:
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
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(GPU.goals)}")
    add("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--precisions", nargs="+", choices=precisions, default=precisions)
    add("--walkers", type=int, default=GPU.walkers, metavar="N")
    add("--top", type=int, default=0, metavar="N", help="list the N costliest launches")
    add("--small", action="store_true", help="tiny sizes, to check the set-up")
    options = parser.parse_args(argv)
    if unknown := set(options.workloads) - CASES.keys():
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(CASES)}")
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
        f"A model of an H100, not a measurement: {options.walkers} walkers, jax {jax.__version__}\n"
    )
    print(f"| {_COLUMNS.replace('|', ' | ')} |\n|---|---|---|{'--:|' * 6}", flush=True)
    for precision in options.precisions:
        for name in options.workloads or GPU.goals:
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
