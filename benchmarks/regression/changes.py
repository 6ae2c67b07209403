"""What changed in a workload between two releases."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.regression import ratios
from benchmarks.regression.ratios import Ratio
from benchmarks.regression.results import Fingerprint, Measurement, Program

# Tracing and compiling are timed once in a round, and paid once in a calculation.
_SETUP_TOLERANCE = 0.5
_LEAST_BYTES, _MOST_OPS = 2**16, 8


@dataclass
class Change:
    ratios: dict[str, Ratio] = field(default_factory=dict)
    regressions: list[str] = field(default_factory=list)
    improvements: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def between(old: Measurement, new: Measurement, interleaved: bool, tolerance: float) -> Change:
    if not (old.program and new.program):
        if old.program:
            return Change(regressions=[f"now fails: {new.error}"])
        if new.program:
            return Change(improvements=[f"used to fail: {old.error}"])
        return Change(remarks=[f"fails in both: {new.error}"])
    a, b = old.program, new.program
    change = Change({name: ratios.timed(old, new, name, interleaved) for name in ratios.TIMES})
    change.ratios["memory"] = ratios.exact(a.temporary_bytes, b.temporary_bytes)
    change.ratios["FLOPs"] = ratios.exact(a.flops, b.flops)
    limits = {"time": tolerance} | dict.fromkeys(
        ("tracing", "compiling"), max(tolerance, _SETUP_TOLERANCE)
    )
    if abs(a.temporary_bytes - b.temporary_bytes) > _LEAST_BYTES:
        limits["memory"] = tolerance
    for name, limit in limits.items():
        if sign := (ratio := change.ratios[name]).change(limit):
            text = f"{name} is {ratio.value:.2f}x"
            if name == "time":
                text += f", and the plain function's {change.ratios['plain']}"
            (change.regressions if sign > 0 else change.improvements).append(text)
    if (time := change.ratios["time"]).value > 1 + tolerance and time.low <= 1:
        why = "one round gives no interval" if time.high == math.inf else "that is within noise"
        how = "with more --rounds" if interleaved else "both in one run of `versions`"
        change.remarks.append(f"time is {time.value:.2f}x, but {why}. To tell, measure {how}")
    if _difference(a.fingerprints["inputs"], b.fingerprints["inputs"]):
        change.remarks.append(
            "WARNING: the parameters or walkers differ, so results are not compared, and the times "
            "may be those of different problems"
        )
    else:
        change.regressions += _changed_results(a, b)
    change.remarks += _moved_ops(a.hlo_ops, b.hlo_ops)
    return change


def _changed_results(old: Program, new: Program) -> Iterator[str]:
    for name, fingerprint in old.fingerprints.items():
        if difference := _difference(fingerprint, new.fingerprints[name]):
            yield f"the {name} changed: {difference}"


def _difference(old: Fingerprint, new: Fingerprint) -> str | None:
    if len(old.numbers) != len(new.numbers):
        return f"{len(old.numbers)} numbers became {len(new.numbers)}"
    for a, b, *allowed in zip(
        old.numbers, new.numbers, old.tolerances, new.tolerances, strict=True
    ):
        if (a is None) != (b is None) or abs((a or 0) - (b or 0)) > max(allowed):
            return " became ".join("not finite" if x is None else str(x) for x in (a, b))
    return None


def _moved_ops(old: dict[str, int], new: dict[str, int]) -> Iterator[str]:
    counts = [(op, old.get(op, 0), new.get(op, 0)) for op in old | new]
    # A count that appears, vanishes or doubles says more than a large one that shifts a little.
    moved = sorted(
        (count for count in counts if count[1] != count[2]),
        key=lambda count: -((count[1] - count[2]) ** 2) / (count[1] + count[2]),
    )
    if moved:
        shown = ", ".join(f"{op} {a} -> {b}" for op, a, b in moved[:_MOST_OPS])
        rest = f", and {len(moved) - _MOST_OPS} more" if len(moved) > _MOST_OPS else ""
        yield f"HLO ops: {shown}{rest}"
