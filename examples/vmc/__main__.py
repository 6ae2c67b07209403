"""Train a neural wave function by variational Monte Carlo, then measure and plot its energy."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .molecules import MOLECULES
from .monte_carlo import Simulation, initial_walkers
from .network import NETWORKS, initial_params, wave_function


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.vmc", description=__doc__)
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    parser.add_argument("molecule", choices=MOLECULES)
    parser.add_argument("--network", choices=NETWORKS, default="psiformer", help="the architecture")
    parser.add_argument("--steps", type=int, default=1000, help="optimisation steps")
    parser.add_argument("--measurements", type=int, default=1000, help="per walker, after training")
    parser.add_argument("--walkers", type=int, default=512, help="independent Markov chains")
    parser.add_argument("--seed", type=int, default=0, help="of the parameters and the walkers")
    parser.add_argument("--plot", type=Path, default="energy.png", help="where the plot goes")
    args = parser.parse_args(argv)
    for name, minimum in {"steps": 1, "measurements": 1, "walkers": 2, "seed": 0}.items():
        if not minimum <= getattr(args, name) < 2**32:
            parser.error(f"argument --{name}: must be at least {minimum} and below 2**32")
    if args.plot.suffix not in (".png", ".pdf", ".svg") or not args.plot.parent.is_dir():
        parser.error("argument --plot: must be a .png, .pdf or .svg file in an existing directory")
    return args


def plot(title: str, history: list[float], energy: float, error: float, exact: float) -> Figure:
    figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    blocks = np.array_split(list(enumerate(history)), min(len(history), 40))
    steps, means = np.transpose([block.mean(axis=0) for block in blocks])
    axes.plot(history, color="C0", alpha=0.3, linewidth=0.6, label="Training, each step")
    axes.plot(steps, means, color="C0", label="Training, block means")
    axes.axhline(exact, color="black", linestyle="--", label=f"Exact: {exact:.6f}")
    label = f"Final: {energy:.6f} ± {error:.6f}"
    axes.errorbar(1.03 * len(history), energy, error, fmt="o", color="C3", capsize=4, label=label)
    # The first steps lie so far above the rest that they would flatten it.
    span = max(np.abs(np.array(history[len(history) // 4 :]) - exact).max(), abs(energy - exact))
    axes.set_ylim(exact - span, exact + 3 * span)
    axes.set(title=title, xlabel="Step", ylabel="Energy (Ha)")
    axes.ticklabel_format(useOffset=False)
    axes.legend(loc="upper right")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    start, args = time.perf_counter(), parse(argv)
    molecule = MOLECULES[args.molecule]
    psi = partial(wave_function, molecule, args.network)
    params = initial_params(molecule, args.network, args.seed)
    walkers = initial_walkers(molecule, args.walkers, args.seed)
    simulation = Simulation(psi, molecule, params, walkers)
    try:
        history = simulation.train(args.steps)
        energy, error = simulation.evaluate(args.measurements)
    except FloatingPointError as failure:
        raise SystemExit(f"Stopped: {failure}") from None

    exact = molecule.exact_energy
    print(f"Energy      {energy:.6f} ± {error:.6f} Ha")
    print(f"Exact       {exact:.6f} Ha")
    print(f"Difference  {1e3 * (energy - exact):+.3f} ± {1e3 * error:.3f} mHa")
    plot(f"{args.molecule}, {args.network}", history, energy, error, exact).savefig(args.plot)
    print(f"Plot        {args.plot}")
    print(f"Wall time   {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
