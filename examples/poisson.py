"""This example trains a network to solve Poisson's equation in ten dimensions, and plots it.

The problem is -Δu = f in the unit ball, with u = 0 on its surface. The network meets the boundary
condition by construction, and learns from the equation's residual alone.
"""

import argparse
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.example_libraries import optimizers
from matplotlib.figure import Figure
from tqdm import trange

import sparselap

DIMENSIONS = 10
HIDDEN = (48, 48, 48)
BATCH, TEST_POINTS = 128, 20_000
LEARNING_RATE = 0.015
REPORTS = 100

Params = list[tuple[Array, Array]]


def exact(x: Array) -> Array:
    """Return the exact solution, which couples each coordinate to the next, around a ring."""
    return (1 - x @ x) * (jnp.sin(2 * x) * jnp.exp(jnp.roll(x, -1))).sum()


def source(x: Array) -> Array:
    """Return f = -Δ `exact`, in closed form so that it does not rely on sparselap."""
    y = jnp.roll(x, -1)
    sin, cos = jnp.sin(2 * x), jnp.cos(2 * x)
    return jnp.exp(y) @ ((2 * DIMENSIONS + 4 * y + 3 * (1 - x @ x)) * sin + 8 * x * cos)


def initial_params(rng: np.random.Generator) -> Params:
    return [
        (
            jnp.asarray(rng.normal(0, rows**-0.5, (rows, cols))),
            jnp.asarray(rng.normal(0, 0.5, cols)),
        )
        for rows, cols in pairwise((DIMENSIONS, *HIDDEN, 1))
    ]


def network(params: Params, x: Array) -> Array:
    h = x
    for w, b in params[:-1]:
        h = jax.nn.silu(h @ w + b)
    w, b = params[-1]
    return (1 - x @ x) * (h @ w + b)[0]


def loss(params: Params, points: Array) -> Array:
    laplacians = jax.vmap(sparselap.laplacian(network, argnums=1), (None, 0))(params, points)
    return jnp.mean((laplacians + jax.vmap(source)(points)) ** 2)


def sample(rng: np.random.Generator, count: int) -> Array:
    """Sample the ball uniformly: take a sphere in two more dimensions, and drop those two."""
    normal = rng.normal(size=(count, DIMENSIONS + 2))
    return jnp.asarray(normal[:, :DIMENSIONS] / np.linalg.norm(normal, axis=1, keepdims=True))


@jax.jit
def relative_error(params: Params, points: Array) -> Array:
    ours, truth = jax.vmap(lambda x: (network(params, x), exact(x)))(points)
    return jnp.linalg.norm(ours - truth) / jnp.linalg.norm(truth)


def train(rng: np.random.Generator, steps: int) -> tuple[Params, dict[int, float]]:
    """Run Adam on new points at every step. The errors are for display, and steer nothing."""
    schedule = optimizers.polynomial_decay(LEARNING_RATE, steps, 0.0, power=2)
    initial_state, update, params_of = optimizers.adam(schedule, b2=0.99)

    @jax.jit
    def advance(
        step: int, state: optimizers.OptimizerState, points: Array
    ) -> optimizers.OptimizerState:
        return update(step, jax.grad(loss)(params_of(state), points), state)

    state, held_out = initial_state(initial_params(rng)), sample(rng, TEST_POINTS)
    errors = {0: float(relative_error(params_of(state), held_out))}
    for step in (progress := trange(1, steps + 1, desc="Training")):
        state = advance(step - 1, state, sample(rng, BATCH))
        if step % max(steps // REPORTS, 1) == 0 or step == steps:
            errors[step] = float(relative_error(params_of(state), held_out))
            progress.set_postfix(error=f"{errors[step]:.2%}", refresh=False)
    return params_of(state), errors


def plot(params: Params, errors: dict[int, float]) -> Figure:
    figure = Figure(figsize=(9, 3.8), dpi=120, layout="constrained")
    figure.suptitle(f"Poisson's equation in the {DIMENSIONS}-dimensional unit ball")
    left, right = figure.subplots(1, 2)
    left.semilogy(list(errors), [100 * error for error in errors.values()])
    left.set(xlabel="Step", ylabel="Relative L² error (%)")
    left.locator_params("x", nbins=5)
    left.yaxis.set_major_formatter("{x:g}")
    left.grid(which="both", alpha=0.3)

    t = np.linspace(-1, 1, 201)
    line = np.outer(t, np.full(DIMENSIONS, DIMENSIONS**-0.5))
    ours, truth = jax.jit(jax.vmap(lambda x: (network(params, x), exact(x))))(line)
    right.plot(t, ours, linewidth=3, label="Network")
    right.plot(t, truth, color="black", linestyle="--", linewidth=1, label="Exact")
    right.set(xlabel="Position along the diagonal", ylabel="u", xticks=np.linspace(-1, 1, 5))
    right.legend()
    return figure


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.poisson", description=__doc__)
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    parser.add_argument("--steps", type=int, default=20_000, help="optimisation steps")
    parser.add_argument("--seed", type=int, default=0, help="of the parameters and the points")
    parser.add_argument("--plot", type=Path, default="poisson.png", help="where the plot goes")
    args = parser.parse_args(argv)
    for name, minimum in {"steps": 1, "seed": 0}.items():
        if not minimum <= getattr(args, name) < 2**31:
            parser.error(f"argument --{name}: must be at least {minimum} and below 2**31")
    if args.plot.suffix not in (".png", ".pdf", ".svg") or not args.plot.parent.is_dir():
        parser.error("argument --plot: must be a .png, .pdf or .svg file in an existing directory")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    start, args = time.perf_counter(), parse(argv)
    rng = np.random.default_rng(args.seed)
    params, errors = train(rng, args.steps)
    error = relative_error(params, sample(rng, TEST_POINTS))
    print(f"Error      {error:.3%} (relative L2, on {TEST_POINTS} fresh points)")
    plot(params, errors).savefig(args.plot)
    print(f"Plot       {args.plot}")
    print(f"Wall time  {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
