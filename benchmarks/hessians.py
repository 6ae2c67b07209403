"""Sparse Hessians of several energies, beside asdex's graph colouring and `jax.hessian`."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import sparselap
from benchmarks.energies import ENERGIES, Energy
from benchmarks.tables import short


def by_asdex(energy: Energy) -> Callable[..., Any]:
    import asdex

    return asdex.hessian(energy.fn, *energy.args)


METHODS: dict[str, Callable[[Energy], Callable[..., Any]]] = {
    "sparselap": lambda energy: sparselap.hessian(energy.fn, sparse=True),
    "asdex": by_asdex,
    "jax.hessian": lambda energy: jax.hessian(energy.fn),
}


@dataclass
class Built:
    """A compiled Hessian, with what it took to build and its run times so far."""

    program: Any
    build_seconds: float
    megabytes: float  # Temporary arrays and the result.
    seconds: list[float] = field(default_factory=list)


def build(method: str, energy: Energy, memory_limit: float) -> Built | str:
    """Return the compiled Hessian, or the reason why there is none."""
    if method == "asdex":
        shapes = jax.eval_shape(METHODS["sparselap"](energy), *energy.args)
        if not shapes.indices_sorted:
            return "no static pattern"  # It would colour a dense one, and run out of memory.
    start = time.perf_counter()
    try:
        program: Any = jax.jit(METHODS[method](energy)).lower(*energy.args).compile()
    except ImportError:
        return "cannot be imported"
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Built(program, seconds, size / 1e6) if size < memory_limit else f"{size / 1e9:.0f} GB"


def agrees(matrix: Any, energy: Energy) -> bool:
    """Compare the matrix's product with a random vector against autodiff's."""
    x, *rest = energy.args
    v = np.random.default_rng(0).standard_normal(x.shape).astype(x.dtype)
    gradient = jax.grad(lambda x: energy.fn(x, *rest))
    want = jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,))[1])(x, v).ravel()
    got = matrix.reshape((x.size, x.size)) @ v.ravel()
    return bool(abs(got - want).max() <= 1e-4 * abs(want).max())


def row(energy: Energy, methods: Sequence[str], runs: int, memory_limit: float) -> list[str]:
    """Return a cell for each method: the minimum of interleaved runs, the build and the memory."""
    cells = [build(method, energy, memory_limit) for method in methods]
    cells = [
        "differs" if isinstance(x, Built) and not agrees(x.program(*energy.args), energy) else x
        for x in cells
    ]
    for _ in range(runs):
        for built in (x for x in cells if isinstance(x, Built) and sum(x.seconds) < runs):
            start = time.perf_counter()
            jax.block_until_ready(built.program(*energy.args))
            built.seconds.append(time.perf_counter() - start)
    return [
        f"{short(1e3 * min(x.seconds))} ms, {short(x.build_seconds)} s, {short(x.megabytes)} MB"
        if isinstance(x, Built)
        else x
        for x in cells
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hessians", description=__doc__)
    parser.add_argument("--energies", nargs="+", choices=ENERGIES, default=list(ENERGIES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--sides", nargs="+", type=int, help="of the lattice, in place of its own")
    parser.add_argument("--runs", type=int, default=7, help="timed runs of each (default: 7)")
    parser.add_argument("--memory-limit", type=float, default=8, metavar="GB", help="default: 8")
    options = parser.parse_args(argv)
    if options.runs < 1 or min(options.sides or [3]) < 3:
        parser.error("--runs must be at least 1, and --sides at least 3")
    print(f"| Run, build, memory | Unknowns | {' | '.join(options.methods)} |")
    print("|---|--:|" + "--:|" * len(options.methods))
    for name in options.energies:
        make, own, _ = ENERGIES[name]
        for energy in map(make, options.sides or [own]):
            cells = row(energy, options.methods, options.runs, options.memory_limit * 1e9)
            print(f"| `{name}` | {energy.args[0].size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
