"""This module compiles and times the candidates of `tune`."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered
from jaxtyping import PyTree

from sparselap.sparsity import Threshold

_SHORTEST_SAMPLE = 0.02  # Seconds. A faster program is repeated, to outlast the timer's jitter.
_RESOLUTION = 0.05  # Smaller differences don't survive a change of process, however steady.


class Setting(NamedTuple):
    """A `Setting` is one choice of the options that `tune` varies."""

    sparsity_threshold: Threshold
    chunk_size: int | None
    max_batch_size: int | None
    kernels: bool

    @property
    def options(self) -> dict[str, Any]:
        """Return the fields that are options of `forward_laplacian`."""
        return {name: x for name, x in self._asdict().items() if name != "max_batch_size"}

    def __str__(self) -> str:
        given = ((k, x) for k, x in self._asdict().items() if x is not None and x is not False)
        return ", ".join(f"{name}={value!r}" for name, value in given)


@dataclass(eq=False)
class TimedProgram:
    """A `TimedProgram` is a compiled program, with its `samples` of seconds per call."""

    compiled: Compiled
    args: Sequence[PyTree]
    bytes: int
    compile_seconds: float
    samples: list[float] = field(default_factory=list)
    _repeats: int = 1

    @classmethod
    def of(cls, lowered: Lowered, args: Sequence[PyTree]) -> "TimedProgram":
        """Compile `lowered`, and note its compile time and the memory that it needs."""
        start = time.perf_counter()
        compiled = lowered.compile()
        memory: Any = compiled.memory_analysis()
        size = memory.temp_size_in_bytes + memory.output_size_in_bytes
        return cls(compiled, args, size, time.perf_counter() - start)

    def warm_up(self) -> PyTree:
        """Run the program, take two first samples, and return its results."""
        results = jax.block_until_ready(self.compiled(*self.args))
        self.sample()
        self._repeats = math.ceil(_SHORTEST_SAMPLE / self.samples[0])
        self.sample()
        return results

    def sample(self) -> None:
        """Time the program, and add the seconds per call to `samples`."""
        start = time.perf_counter()
        for _ in range(self._repeats):
            jax.block_until_ready(self.compiled(*self.args))
        self.samples.append((time.perf_counter() - start) / self._repeats)

    @property
    def seconds(self) -> float:
        """Return the median time of a call."""
        return float(np.percentile(self.samples, 50, method="lower"))

    @property
    def noise(self) -> float:
        """Return half the interquartile range: about 1.5 standard errors of the median."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2

    def ties_with(self, fastest: "TimedProgram") -> bool:
        """Say whether this is within 5% of `fastest`, or within their summed noise."""
        gap = self.seconds - fastest.seconds
        # One that takes twice as long has only its first samples, which say little of noise.
        noise = min(self.noise + fastest.noise, fastest.seconds)
        return gap < max(_RESOLUTION * fastest.seconds, noise)


def interleave(programs: Sequence[TimedProgram], rounds: int) -> None:
    """Replace the samples by ones taken in turns, so that a drift in speed hits all alike."""
    for program in programs:
        program.samples.clear()
    for n in range(rounds):
        for program in programs[:: -1 if n % 2 else 1]:
            program.sample()
