"""Operators on a plain network, beside `jax.hessian`, `jax.experimental.jet` and folx."""

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.jet import jet
from jax.flatten_util import ravel_pytree

import sparselap
from benchmarks import models
from benchmarks.measure import float64
from benchmarks.tables import short
from benchmarks.workloads import CASES

Function = Callable[[Array], Array]
Operator = Callable[[Function], Function]
Program = Callable[[Any, Array], Any]


def by_hessian(f: Function) -> Function:
    return lambda x: jnp.trace(jax.hessian(f)(x))


def by_jet(f: Function) -> Function:
    def along(x: Array, v: Array) -> Array:
        return jet(f, (x,), ([v, jnp.zeros_like(v)],))[1][1]

    return lambda x: jax.vmap(partial(along, x))(jnp.eye(len(x))).sum()


def by_folx(f: Function) -> Function:
    import folx

    return lambda x: folx.forward_laplacian(f)(x).laplacian


def one_window(f: Function) -> Function:
    """XLA's count of FLOPs would take a loop's body only once."""
    return lambda x: sparselap.laplacian(f, chunk_size=x.size)(x)


LAPLACIANS: dict[str, Operator] = {
    "sparselap": sparselap.laplacian,
    "`jax.hessian`": by_hessian,
    "`jet`": by_jet,
    "folx": by_folx,
}


def tasks(fn: Callable[[Any, Array], Array], n: int) -> dict[str, dict[str, Program]]:
    """For each task, each method's function of the parameters and the points."""
    random = np.random.default_rng(0)
    shapes = (n, n), (n,), (n, max(n // 10, 1))
    a, b, sigma = (random.integers(1, 9, shape).astype(np.float32) - 4.5 for shape in shapes)

    def batched(operator: Operator, share: int = 1) -> Program:
        return lambda p, xs: jax.vmap(operator(partial(fn, p)))(xs[::share])

    def general(a: np.ndarray) -> Operator:
        return lambda f: lambda x: (a * jax.hessian(f)(x)).sum() + b @ jax.grad(f)(x) + f(x)

    def beside_hessian(matrix: np.ndarray, **given: Any) -> dict[str, Program]:
        ours = partial(sparselap.second_order, b=b, c=1, **given)
        return {"sparselap": batched(ours), "`jax.hessian`": batched(general(matrix))}

    def training(operator: Operator) -> Program:
        return jax.grad(lambda p, xs: (batched(operator)(p, xs) ** 2).mean())

    def twice(operator: Operator) -> Program:
        return batched(lambda f: operator(operator(f)), 64)

    return {
        "Laplacian": {name: batched(op) for name, op in LAPLACIANS.items()},
        "Diagonal `a`, `b`, `c`": beside_hessian(np.diag(a[0]), a=a[0]),
        "Full `a`, `b`, `c`": beside_hessian(a, a=a),
        f"`sigma` of rank {sigma.shape[1]}, `b`, `c`": beside_hessian(sigma @ sigma.T, sigma=sigma),
        "Training step": {name: training(op) for name, op in LAPLACIANS.items()},
        "Biharmonic, 1/64 of the points": {
            n: twice(op) for n, op in LAPLACIANS.items() if n != "`jet`"
        },
    }


def flops(operator: Operator, workload: models.Workload) -> float:
    batched = jax.vmap(lambda p, x: operator(partial(workload.fn, p))(x), (None, 0))
    program: Any = jax.jit(batched).lower(workload.params, workload.walkers).compile()
    return program.cost_analysis()["flops"]


def milliseconds(
    programs: dict[str, Program], make: Callable[[], Any], runs: int
) -> dict[str, str]:
    """The minimum of interleaved runs, for each method that agrees with ours in float64."""
    cells, results = {}, {}
    with float64():
        _, params, points = make()
        for name, program in programs.items():
            try:
                results[name] = jax.device_get(
                    ravel_pytree(jax.jit(program)(params, points[:2]))[0]
                )
            except Exception as error:
                if name == "sparselap":
                    raise
                cells[name] = f"raises `{type(error).__name__}`"
    ours = results["sparselap"]
    cells |= {
        n: "differs" for n, y in results.items() if not abs(y - ours).max() < 1e-8 * abs(ours).max()
    }
    _, params, points = make()
    compiled = {name: jax.jit(program) for name, program in programs.items() if name not in cells}
    seconds: dict[str, list[float]] = {name: [] for name in compiled}
    for _ in range(runs + 1):
        for name, program in compiled.items():
            start = time.perf_counter()
            jax.block_until_ready(program(params, points))
            seconds[name].append(time.perf_counter() - start)
    return cells | {name: short(1e3 * min(times[1:])) for name, times in seconds.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each (default: 5)")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the set-up")
    options = parser.parse_args(argv)
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    make = CASES["pinn-50"].small if options.small else CASES["pinn-50"].full
    workload = make()
    ours, theirs = flops(one_window, workload), flops(by_hessian, workload)
    print(
        f"Laplacian: {short(ours / 1e9)} GFLOP, {theirs / ours:.2f}x fewer than the trace of "
        f"jax.hessian (goal: 1.9x)\n\n| ms | {' | '.join(LAPLACIANS)} |\n|---|--:|--:|--:|--:|"
    )
    for task, programs in tasks(workload.fn, workload.walkers.shape[1]).items():
        cells = milliseconds(programs, make, options.runs)
        print(f"| {task} | {' | '.join(cells.get(name, '') for name in LAPLACIANS)} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs its slow paths and failures at length.
    main()
