"""Temporary memory on each device when `axis_name` splits one walker's directions.

The programs are compiled for that many CPU devices, and never run.
"""

import argparse
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import sparselap
from benchmarks import models
from benchmarks.tables import short


def temporary_bytes(workload: models.Workload, devices: int, chunk_size: int | None) -> int:
    energy = sparselap.kinetic_energy(
        workload.fn, argnums=1, chunk_size=chunk_size, axis_name="directions"
    )
    mesh, everywhere = Mesh(np.array(jax.devices("cpu")[:devices]), "directions"), PartitionSpec()
    shared = jax.shard_map(energy, mesh=mesh, in_specs=everywhere, out_specs=everywhere)
    program: Any = jax.jit(shared).lower(workload.params, workload.walkers[0]).compile()
    return program.memory_analysis().temp_size_in_bytes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--electrons", nargs="+", type=int, default=[100, 300, 1000])
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--atoms", type=int, default=8, help="default: 8")
    parser.add_argument("--chunk-size", type=int, default=8, help="for the last column; default: 8")
    options = parser.parse_args(argv)
    if min(options.chunk_size, options.atoms, *options.devices) < 1 or any(
        n < 2 or n % 2 for n in options.electrons
    ):
        parser.error("counts must be positive, and those of electrons even")
    if jax.config.values["jax_num_cpu_devices"] < max(options.devices):
        jax.config.update("jax_num_cpu_devices", max(options.devices))
    columns = [*((n, None) for n in options.devices), (max(options.devices), options.chunk_size)]
    titles = (f"{n}, `chunk_size={size}`" if size else str(n) for n, size in columns)
    print(f"GB on each device\n\n| Electrons | {' | '.join(titles)} |")
    print("|--:" * (len(columns) + 1) + "|")
    for n in options.electrons:
        workload = models.psiformer(n, 1, atoms=options.atoms)
        cells = (short(temporary_bytes(workload, *column) / 1e9) for column in columns)
        print(f"| {n} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
