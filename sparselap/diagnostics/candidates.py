"""The values of each option that are worth a trial."""

import math
from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np

from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.walk import Interpreter
from sparselap.sparsity import Directions

_MOST_THRESHOLDS, _MOST_WINDOWS, _SMALLEST_WINDOW = 7, 4, 4


def thresholds(subject: Subject) -> tuple[int, list[int]]:
    """`D`, and the thresholds at which the program changes."""
    counts, widths = [], set[int]()

    def adapt(interpreter: Interpreter) -> Interpreter:
        counts.append(interpreter.directions.count)
        return replace(interpreter, directions=Directions(counts[0], 1.0, listen=widths.add))

    subject.trace(adapt)
    count = counts[0]
    found = sorted({0, *(width for width in widths if width < count)})
    while len(found) > _MOST_THRESHOLDS:  # Drop the one whose neighbours are closest in ratio.
        del found[min(range(2, len(found) - 1), key=lambda i: found[i + 1] / found[i - 1])]
    return count, found


def kernels() -> list[bool]:
    """Anywhere but on a GPU, a region runs as plain JAX."""
    return [True] if jax.default_backend() == "gpu" and find_spec("triton") else []


def chunk_sizes(count: int) -> list[int]:
    """One window, and then ever smaller ones, each as even a split of `count` as can be."""
    most = max(count / _SMALLEST_WINDOW, 1)
    windows = np.geomspace(1, most, min(_MOST_WINDOWS, math.floor(math.log2(most))) + 1)
    return list(dict.fromkeys(max(math.ceil(count / round(n)), 1) for n in windows))


def batch_sizes(count: int) -> list[int]:
    """Rising by factors of about 4, from 1 to `count`."""
    sizes = np.geomspace(1, count, math.ceil(math.log(count, 4)) + 1)
    return list(dict.fromkeys(evened(round(size), count) for size in sizes))


def evened(size: int, count: int) -> int:
    """The size that `batched_vmap` makes its chunks."""
    return math.ceil(count / math.ceil(count / size))
