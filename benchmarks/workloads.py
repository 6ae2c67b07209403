"""The cases that speed goals are stated on, each with a small twin for checking values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import models
from benchmarks.models import Workload


class Case(NamedTuple):
    full: Callable[[], Workload]
    small: Callable[[], Workload]
    goal: float = 1.0  # The least speed-up over folx at its best.
    walkers: int = 32  # The batch that `python -m benchmarks` times on a CPU. `full` has fewer.
    chunks: tuple[int, ...] = (4,)  # The block sizes that hand-made loops try, besides one walker.


def _wave_function(model: Callable[..., Workload], n: int, batch: int, goal: float = 1.0) -> Case:
    return Case(partial(model, n, batch), partial(model, 6, 2, width=8, layers=2, dets=2), goal)


CASES: dict[str, Case] = {
    "psiformer-14": _wave_function(models.psiformer, 14, 16),
    "psiformer-42": _wave_function(models.psiformer, 42, 8, goal=1.3),
    "lapnet-14": _wave_function(models.lapnet, 14, 16),
    "lapnet-42": _wave_function(models.lapnet, 42, 8, goal=1.8),
    "ferminet-42": _wave_function(models.ferminet, 42, 8, goal=1.8),
    "solid-32": _wave_function(models.solid, 32, 8),
    "tied-attention-84": Case(
        partial(models.tied_attention, 84, 2),
        partial(models.tied_attention, 5, 2, width=8, dets=2),
        goal=1.8,
    ),
    "slater-jastrow-128": Case(
        partial(models.slater_jastrow, 128, 8),
        partial(models.slater_jastrow, 8, 2, width=8, dets=2),
        goal=3.0,
    ),
    "sparse-attention-64": Case(
        partial(models.sparse_attention, 64, 16),
        partial(models.sparse_attention, 7, 2, width=5),
        goal=6.0,
    ),
    "node-mlp-100": Case(partial(models.node_mlp, 100, 20), partial(models.node_mlp, 5, 2)),
    "mixed-mlp-100": Case(
        partial(models.mixed_mlp, 100, 4), partial(models.mixed_mlp, 5, 2, width=6)
    ),
    "pinn-50": Case(partial(models.pinn, 50, 256), partial(models.pinn, 5, 2, hidden=(9, 8, 7))),
    "neighbour-net-128": Case(
        partial(models.neighbour_net, 128, 8),
        partial(models.neighbour_net, 7, 2, width=5, neighbours=3),
    ),
    "pair-list-128": Case(
        partial(models.pair_list, 128, 2), partial(models.pair_list, 16, 2, width=5, dets=2)
    ),
    "hub-net-512": Case(
        partial(models.hub_net, 512, 2), partial(models.hub_net, 24, 2, width=4, degrees=(20,))
    ),
}

_BATCHES = {
    "psiformer-14": (128, (2, 4, 8)),
    "lapnet-14": (128, (2, 4, 8)),
    "ferminet-42": (64, (4,)),
    "tied-attention-84": (16, ()),
    "slater-jastrow-128": (128, (2, 4)),
    "sparse-attention-64": (512, (2, 4)),
    "node-mlp-100": (1024, (4, 16, 64)),
    "pinn-50": (2048, (8, 32, 128)),
    "neighbour-net-128": (256, (2, 4)),
}
CASES |= {name: CASES[name]._replace(walkers=n, chunks=c) for name, (n, c) in _BATCHES.items()}

# For the sweep over thresholds: awkward sizes, and models with widths between narrow and dense.
AWKWARD: dict[str, Callable[[], Workload]] = {
    "node-mlp-101x5": partial(models.node_mlp, 101, 20, features=5),
    "node-mlp-2x5": partial(models.node_mlp, 2, 512, features=5),
    "node-mlp-1x1": partial(models.node_mlp, 1, 2048, features=1),
    "mixed-mlp-101x5": partial(models.mixed_mlp, 101, 2, features=5),
    "sparse-attention-101x5": partial(models.sparse_attention, 101, 4, features=5),
    "sparse-attention-2": partial(models.sparse_attention, 2, 1024),
    "pinn-1": partial(models.pinn, 1, 512),
    "psiformer-2": partial(models.psiformer, 2, 128),
    "psiformer-4": partial(models.psiformer, 4, 32),
    "lapnet-2": partial(models.lapnet, 2, 128),
    "lapnet-4": partial(models.lapnet, 4, 32),
    "ferminet-2": partial(models.ferminet, 2, 128),
    "ferminet-4": partial(models.ferminet, 4, 64),
    "tied-attention-2": partial(models.tied_attention, 2, 256),
    "slater-jastrow-2": partial(models.slater_jastrow, 2, 2048),
    "slater-jastrow-6": partial(models.slater_jastrow, 6, 256),
    "neighbour-net-2": partial(models.neighbour_net, 2, 1024, neighbours=1),
    "patch-mlp-30": partial(models.patch_mlp, 30, 32, patch=20),
    "stencil-12": partial(models.stencil, 12, 32, steps=10),
    "stencil-12x16": partial(models.stencil, 12, 4, steps=10, channels=16),
    "graph-net-60": partial(models.graph_net, 60, 16),
    "graph-attention-60": partial(models.graph_net, 60, 4, layers=2, attention=True),
    "graph-attention-30": partial(models.graph_net, 30, 16, layers=3, attention=True),
}


def _deepqmc(ansatz: str, molecule: str, batch: int) -> Workload:
    from benchmarks import deepqmc  # Importing DeepQMC changes JAX's matmul precision.

    return deepqmc.workload(ansatz, molecule, batch)


# These need DeepQMC, and run only when they are named.
DEEPQMC_CASES: dict[str, Case] = {
    f"deepqmc-{ansatz}-28": Case(
        partial(_deepqmc, ansatz, "cyclobutadiene_square", 8),
        partial(_deepqmc, ansatz, "LiH", 2),
        goal,
    )
    for ansatz, goal in (("psiformer", 1.0), ("lapnet", 1.3))
}
ALL_CASES = CASES | DEEPQMC_CASES
