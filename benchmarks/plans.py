"""What `python -m benchmarks` measures on each platform, and in which order."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.methods import FOLX_THRESHOLDS, WHOLE, Setting, Variant
from benchmarks.models import Workload
from benchmarks.workloads import ALL_CASES, CASES

_HOST_BYTES = 8e9
_DEVICE_SHARE = 0.8  # The rest is for arguments, results and the libraries' workspaces.


class Job(NamedTuple):
    """The programs that are timed in turns: one workload at one matmul precision."""

    name: str
    matmul: str | None = None  # None leaves JAX's setting alone.
    variants: Sequence[Variant] = (None,)

    def __str__(self) -> str:
        return f"{self.name} at {self.matmul}" if self.matmul else self.name


class Plan(NamedTuple):
    gpu: bool
    goals: Mapping[str, float]  # The least speed-up over folx; on a GPU, with kernels.
    peers: Sequence[str]
    thresholds: Sequence[int]
    precisions: Mapping[str | None, Sequence[Variant]]  # By matmul precision.
    walkers: int | None = None  # None keeps each workload's own batch.
    deadline: float = math.inf  # Minutes.
    first: Sequence[str] = ()  # These go ahead of the others, at every precision.
    own_loops: bool = True  # On a CPU, hand-made loops around sparselap are timed too.

    def jobs(self, names: Sequence[str]) -> list[Job]:
        """Put the most important first, so that a deadline cuts the others."""
        names = names or list(dict.fromkeys((*self.first, *CASES)))
        jobs = [Job(name, *precision) for precision in self.precisions.items() for name in names]
        return sorted(
            jobs, key=lambda job: (job.name not in self.first[:1], job.name not in self.first)
        )

    def candidates(self, job: Job, methods: Sequence[str]) -> list[list[Setting]]:
        """Return the settings among which each method and variant finds its best."""
        return [
            [
                setting._replace(threshold=threshold, variant=variant)
                for threshold in (self.thresholds if method == "folx" else (None,))
                for setting in [
                    Setting(method, "vmap"),
                    *(_by_hand(job, method) if self._loops(method) else []),
                ]
            ]
            for method in methods
            for variant in (job.variants if method == "sparselap" else (None,))
        ]

    def _loops(self, method: str) -> bool:
        return not self.gpu and (self.own_loops or method != "sparselap")

    def workload(self, name: str, small: bool) -> Workload:
        fn, params, walkers = ALL_CASES[name].small() if small else ALL_CASES[name].full()
        # Copies suit any model. They are shaken, so that no two results agree.
        if count := self.walkers or (None if small else ALL_CASES[name].walkers):
            copy, original = np.divmod(np.arange(count), len(walkers))
            noise = np.random.default_rng(0).normal(size=(count, *walkers.shape[1:]))
            walkers = walkers[original] + (0.01 * (noise.T * (copy > 0)).T).astype(walkers.dtype)
        return Workload(fn, params, walkers)

    def memory_limit(self, gigabytes: float | None = None) -> float:
        if gigabytes:
            return gigabytes * 1e9
        stats = (jax.devices()[0].memory_stats() if self.gpu else None) or {}
        return _DEVICE_SHARE * stats["bytes_limit"] if "bytes_limit" in stats else _HOST_BYTES


def _by_hand(job: Job, method: str) -> list[Setting]:
    """Return the loops over walkers that a user of `method` might write for a CPU."""
    chunks = ALL_CASES[job.name].chunks if job.name in ALL_CASES else ()
    if method != "sparselap":
        return [Setting(method, "map"), *(Setting(method, "loop", chunk=n) for n in chunks)]
    return [
        *(Setting(method, "map", window=window) for window in (None, WHOLE)),
        *(Setting(method, "loop", chunk=n, window=w) for n in chunks for w in (12, WHOLE)),
    ]


CPU = Plan(
    gpu=False,
    goals={name: case.goal for name, case in ALL_CASES.items()},
    peers=("folx", "loop"),
    thresholds=FOLX_THRESHOLDS,
    precisions={None: (None,)},
)
GPU = Plan(
    gpu=True,
    goals={"psiformer-42": 2.5, "lapnet-42": 2.5, "ferminet-42": 2.0},
    peers=("folx",),
    thresholds=(8,),  # Each costs half a minute a job, and 8 keeps the most sparsity.
    precisions={"default": (None, "kernels"), "highest": (None, "kernels")},
    walkers=256,
    deadline=8.5,
    first=("psiformer-42", "lapnet-42", "ferminet-42", "solid-32"),
)
PLANS = {"cpu": CPU, "gpu": GPU}
