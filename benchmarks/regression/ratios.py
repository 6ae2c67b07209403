"""How one measurement compares with another, with a confidence interval."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.regression.results import Measurement, Round

CONFIDENCE = 0.95
# Other work on a machine only ever adds time, so a round counts with its fastest run.
TIMES: dict[str, Callable[[Round], float]] = {
    "time": lambda r: min(r.laplacian),
    "plain": lambda r: min(r.plain),
    "tracing": lambda r: r.tracing,
    "compiling": lambda r: r.compiling,
}


class Ratio(NamedTuple):
    """New over old."""

    value: float
    low: float
    high: float

    def change(self, tolerance: float) -> int:
        """1 for a rise beyond both noise and the tolerance, -1 for such a fall, and otherwise 0."""
        if self.low > 1 and self.value > 1 + tolerance:
            return 1
        return -int(self.high < 1 and self.value < 1 / (1 + tolerance))

    def __str__(self) -> str:
        interval = f" ({self.low:.2f}-{self.high:.2f})" if self.low < self.high else ""
        return f"{self.value:.2f}{interval}"


def typical(measurement: Measurement, quantity: str) -> float:
    return float(stats.gmean([TIMES[quantity](r) for r in measurement.rounds]))


def exact(old: float, new: float) -> Ratio:
    value = new / old if old else (math.inf if new else 1.0)
    return Ratio(value, value, value)


def timed(old: Measurement, new: Measurement, quantity: str, interleaved: bool) -> Ratio:
    before, after = (np.log([TIMES[quantity](r) for r in m.rounds]) for m in (old, new))
    shift = after.mean() - before.mean()
    if min(len(before), len(after)) < 2:
        return Ratio(math.exp(shift), 0, math.inf)
    if interleaved and len(before) == len(after):
        half = _half_width([after - before])
        return Ratio(*np.exp([shift, shift - half, shift + half]).tolist())
    # Between two runs the machine itself may have changed speed. The interval reaches as far as
    # it would if all of the yardstick's change applied to the workload too.
    slow, fast = (np.log([min(r.yardstick) for r in m.rounds]).mean() for m in (new, old))
    half, ends = _half_width([before, after]), (shift, shift - (slow - fast))
    return Ratio(*np.exp([shift, min(ends) - half, max(ends) + half]).tolist())


def _half_width(samples: Sequence[np.ndarray]) -> float:
    """Student's, for the mean of one sample; Welch's, for the difference between two means."""
    variances = np.array([x.var(ddof=1) / len(x) for x in samples])
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(x) - 1 for x in samples]).sum()
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * variances.sum() ** 0.5)
