"""Whether two programs agree on every walker in float32, where no exact result is at hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.models import Workload

_NUDGES, _MARGIN = 3, 20


class Agreement(NamedTuple):
    """A walker's error is the largest of its value's, gradient's and Laplacian's relative ones."""

    median: float
    worst: float
    wrong: int  # The walkers whose error rounding does not explain.
    compared: int  # Those near which the reference is finite.
    walkers: int

    def __str__(self) -> str:
        verdict = f"DIFFERS on {self.wrong}" if self.wrong else f"agrees on {self.compared}"
        errors = f"median {self.median:.1e}, worst {self.worst:.1e}"
        return f"{verdict} of {self.walkers} walkers (relative error: {errors})"


def comparer(
    reference: Callable[..., Any], workload: Workload, eps: float
) -> Callable[[Callable[..., Any]], Agreement]:
    """Return the function that compares a program with `reference`.

    Near a singular determinant, two correct programs differ by percents. So each walker's tolerance
    includes the reference's own rounding error: its second difference over a small nudge.
    """
    params, walkers = workload.params, np.asarray(workload.walkers)
    random = np.random.default_rng(0)

    def run(program: Callable[..., Any], xs: np.ndarray = walkers) -> list[np.ndarray]:
        outputs = jax.device_get(program(params, xs))
        return [np.asarray(y, complex).reshape(len(xs), -1) for y in outputs]

    def norms(parts: Any) -> np.ndarray:
        return np.array([np.linalg.norm(x, axis=1) for x in parts])

    def roughness() -> np.ndarray:
        step = (eps**0.6 * random.uniform(-1, 1, walkers.shape)).astype(walkers.dtype)
        both = zip(
            run(reference, walkers + step), run(reference, walkers - step), want, strict=True
        )
        return norms(up + down - 2 * centre for up, down, centre in both)

    want = run(reference)
    # A sum that cancels is only as accurate as its terms, which are as large as in other walkers.
    size = norms(want) + np.nanmedian(norms(want), 1, keepdims=True) + np.finfo(float).tiny
    tolerance = eps**0.5 * size + _MARGIN * np.max([roughness() for _ in range(_NUDGES)], 0)

    def compare(program: Callable[..., Any]) -> Agreement:
        errors = norms(a - b for a, b in zip(run(program), want, strict=True))
        finite = np.isfinite(tolerance)
        wrong, relative = ~(errors <= tolerance) & finite, (errors / size).max(0)
        counts = wrong.any(0).sum(), finite.all(0).sum(), len(walkers)
        return Agreement(np.nanmedian(relative), np.nanmax(relative), *counts)

    return compare
