"""This example shards the walkers of a small Psiformer over several processes.

By default this starts two processes on this machine's CPU. On a cluster, start one per GPU:

    srun --kill-on-bad-exit python -m examples.hosts --slurm
"""

import argparse
import multiprocessing
import os
import socket
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

import jax
import numpy as np
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import sparselap
from benchmarks import models

ELECTRONS = 4


def report_energies(count: int) -> None:
    """Compute and print the kinetic energies. Each process takes its own devices' walkers."""
    jax.config.update("jax_enable_x64", True)
    if count % jax.device_count():
        raise ValueError(f"{count} walkers do not divide among {jax.device_count()} devices")
    # The model is seeded, so all processes agree on the parameters and the walkers.
    log_psi, params, walkers = models.psiformer(ELECTRONS, count, width=16, layers=1, dets=2)
    mesh = Mesh(np.array(jax.devices()), "walkers")
    sharded, replicated = PartitionSpec("walkers"), PartitionSpec()
    own = np.split(np.asarray(walkers), jax.process_count())[jax.process_index()]
    walkers = jax.make_array_from_process_local_data(NamedSharding(mesh, sharded), own)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(replicated, sharded), out_specs=(sharded, replicated))
    def energies_and_mean(params: dict, walkers: Array) -> tuple[Array, Array]:
        kinetic_energy = sparselap.kinetic_energy(log_psi, argnums=1)
        energies = jax.vmap(kinetic_energy, (None, 0))(params, walkers)
        return energies, jax.lax.pmean(energies.mean(), "walkers")

    energies, mean = energies_and_mean(params, walkers)
    energies = process_allgather(energies, tiled=True)
    if jax.process_index() == 0:
        print(f"Processes  {jax.process_count()}")
        print(f"Devices    {jax.device_count()}")
        for i, energy in enumerate(energies):
            print(f"Walker {i:<3} {energy:.12g} Ha")
        print(f"Mean       {float(mean):.12g} Ha")


def report_or_exit(count: int) -> None:
    try:
        report_energies(count)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # On a normal exit, JAX would wait minutes for the other processes.


def join_locally(rank: int, processes: int, address: str, count: int) -> None:
    """Join the other local processes as number `rank`, and compute the energies."""
    jax.config.update("jax_platforms", "cpu")  # Each process would otherwise claim every GPU.
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,  # The default listens on every interface.
        num_processes=processes,
        process_id=rank,
        cluster_detection_method="deactivate",
    )
    report_or_exit(count)


def launch(target: Callable[..., None], processes: int, count: int) -> None:
    """Run `target` once for each rank, and stops all of them as soon as one fails."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    running = {}
    try:
        for rank in range(processes):
            child = context.Process(
                target=target, args=(rank, processes, address, count), name=f"process {rank}"
            )
            child.start()
            running[child.sentinel] = child
        while running:
            ended = wait(list(running))
            for child in [running.pop(key) for key in list(running) if key in ended]:
                child.join()
                if child.exitcode:
                    raise SystemExit(f"Stopped: {child.name} exited with status {child.exitcode}")
    finally:
        for child in running.values():
            child.kill()  # JAX takes SIGTERM for a notice of preemption, and carries on.
            child.join()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.hosts", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--processes", type=int, default=2, help="on this machine (default: 2)")
    where.add_argument("--slurm", action="store_true", help="be one task of an srun job")
    parser.add_argument("--walkers", type=int, default=16, help="over all devices (default: 16)")
    args = parser.parse_args(argv)
    for name in ("processes", "walkers"):
        if getattr(args, name) < 1:
            parser.error(f"argument --{name}: must be at least 1")
    if args.slurm and "SLURM_STEP_NODELIST" not in os.environ:
        parser.error("argument --slurm: must be started by srun")
    if not args.slurm and args.walkers % args.processes:
        parser.error("argument --walkers: must be a multiple of the number of processes")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.slurm:
        jax.distributed.initialize(cluster_detection_method="slurm")
        report_or_exit(args.walkers)
    elif args.processes == 1:
        report_energies(args.walkers)
    else:
        launch(join_locally, args.processes, args.walkers)


if __name__ == "__main__":
    main()
