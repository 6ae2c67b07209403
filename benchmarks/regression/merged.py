"""Several runs side by side. Only times of one run, batch and matmul precision make a ratio."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.regression import ratios
from benchmarks.regression.results import Key, Measurement, Results


class Entry(NamedTuple):
    hardware: str
    release: str
    key: Key
    setting: str
    measurement: Measurement
    speed_up: float | None = None
    baseline: str = ""


def entries(runs: Mapping[Path, Results]) -> list[Entry]:
    """By workload. The number beside the hardware is that of the file."""
    groups: dict[str, dict[tuple[object, ...], list[Entry]]] = {}
    for number, found in enumerate(runs.values(), 1):
        for label, release in found.releases.items():
            hardware = f"{release.hardware.get('device', 'unknown')} [{number}]"
            for name, measurement in release.workloads.items():
                key = Key.parse(name)
                entry = Entry(hardware, label, key, release.flags.get(name, ""), measurement)
                alike = hardware, key.walkers, key.matmul
                groups.setdefault(key.workload, {}).setdefault(alike, []).append(entry)
    return [e for each in groups.values() for group in each.values() for e in _compared(group)]


def _compared(group: list[Entry]) -> list[Entry]:
    """Against folx, or else the loop, or else the first that ran."""
    ran = [entry for entry in group if entry.measurement.program]
    if not ran:
        return group
    base = min(ran, key=lambda e: (e.key.method != "folx", e.key.method != "loop"))

    def against_base(entry: Entry) -> Entry:
        theirs, ours = (ratios.typical(e.measurement, "time") for e in (base, entry))
        name = base.key.method if base.release == entry.release else base.release
        return entry._replace(speed_up=theirs / ours, baseline=name)

    return [against_base(e) if e.measurement.program and e is not base else e for e in group]


def plot(found: list[Entry], path: Path) -> None:
    """Speed-ups only: on one axis, times would invite comparisons across batches."""
    from matplotlib.figure import Figure

    bars = [entry for entry in found if entry.speed_up]
    figure = Figure(figsize=(11, 1.5 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for hardware in dict.fromkeys(entry.hardware for entry in bars):
        own = {i: entry for i, entry in enumerate(bars) if entry.hardware == hardware}
        drawn = axes.barh(list(own), [e.speed_up or 0 for e in own.values()], label=hardware)
        axes.bar_label(drawn, [f" {e.speed_up:.2f}x {e.baseline}" for e in own.values()])
    axes.set_yticks(range(len(bars)), [f"{e.key}, jax {e.release}" for e in bars])
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("speed-up at the same hardware, walkers and matmul precision")
    if bars:
        figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=100)
