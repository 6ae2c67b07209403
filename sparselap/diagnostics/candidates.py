"""These functions list the values of each option that `tune` tries."""

import math
from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np

from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.execution.blocks import even_chunk_size
from sparselap.interpreter.walk import Interpreter
from sparselap.sparsity import Directions

_MOST_THRESHOLDS, _MOST_WINDOWS, _SMALLEST_WINDOW = 7, 4, 4


def thresholds(subject: Subject) -> tuple[int, list[int]]:
    """Return the number of directions, and the thresholds at which the program changes.

    Those are 0 and the widths that its Jacobians have when nothing is made dense early.
    """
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
    """Return `[True]` if kernels can run here, on a GPU with Triton, and otherwise `[]`."""
    return [True] if jax.default_backend() == "gpu" and find_spec("triton") else []


def chunk_sizes(count: int) -> list[int]:
    """Return falling chunk sizes, from `count` on, that each split `count` directions evenly."""
    most = max(count / _SMALLEST_WINDOW, 1)
    windows = np.geomspace(1, most, min(_MOST_WINDOWS, math.floor(math.log2(most))) + 1)
    return list(dict.fromkeys(max(math.ceil(count / round(n)), 1) for n in windows))


def batch_sizes(count: int) -> list[int]:
    """Return batch sizes from 1 to `count`, rising by factors of about 4."""
    sizes = np.geomspace(1, count, math.ceil(math.log(count, 4)) + 1)
    return list(dict.fromkeys(even_chunk_size(round(size), count) for size in sizes))
