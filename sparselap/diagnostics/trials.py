"""Compiling and timing one candidate of `tune`."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from sparselap.sparsity import Threshold

_SHORTEST_SAMPLE = 0.02  # Seconds. A faster program is repeated, to outlast the timer's jitter.
_RESOLUTION = 0.05  # Smaller differences don't survive a change of process, however steady.


class Setting(NamedTuple):
    sparsity_threshold: Threshold
    chunk_size: int | None
    max_batch_size: int | None
    kernels: bool

    @property
    def options(self) -> dict[str, Any]:
        """Those of `forward_laplacian`."""
        return {name: x for name, x in self._asdict().items() if name != "max_batch_size"}


@dataclass(eq=False)
class Trial:
    """A compiled program, with its `samples` of seconds per call."""

    program: Callable[..., Any]
    args: Sequence[Any]
    bytes: int
    compile_seconds: float
    samples: list[float] = field(default_factory=list)
    _repeats: int = 1

    @classmethod
    def of(cls, lowered: Any, args: Sequence[Any]) -> "Trial":
        start = time.perf_counter()
        program = lowered.compile()
        memory = program.memory_analysis()
        size = memory.temp_size_in_bytes + memory.output_size_in_bytes
        return cls(program, args, size, time.perf_counter() - start)

    def warm_up(self) -> Any:
        """Runs the program, returns its results, and takes two first samples."""
        results = jax.block_until_ready(self.program(*self.args))
        self.sample()
        self._repeats = math.ceil(_SHORTEST_SAMPLE / self.samples[0])
        self.sample()
        return results

    def sample(self) -> None:
        start = time.perf_counter()
        for _ in range(self._repeats):
            jax.block_until_ready(self.program(*self.args))
        self.samples.append((time.perf_counter() - start) / self._repeats)

    @property
    def seconds(self) -> float:
        return float(np.percentile(self.samples, 50, method="lower"))

    @property
    def noise(self) -> float:
        """Half the interquartile range: about one and a half standard errors of the median."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2

    def ties_with(self, fastest: "Trial") -> bool:
        gap = self.seconds - fastest.seconds
        # One that takes twice as long has only its first samples, which say little of noise.
        noise = min(self.noise + fastest.noise, fastest.seconds)
        return gap < max(_RESOLUTION * fastest.seconds, noise)


def interleave(trials: Sequence[Trial], rounds: int, report: Callable[[str], None]) -> None:
    """Replaces the samples by ones taken in turns, so that a drift in speed hits all alike."""
    for trial in trials:
        trial.samples.clear()
    for n in range(rounds):
        report(f"round {n + 1} of {rounds}")
        for trial in trials[:: -1 if n % 2 else 1]:
            trial.sample()
