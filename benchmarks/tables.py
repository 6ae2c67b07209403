"""Results as tables that read well in a terminal and paste into Markdown."""

from collections.abc import Callable, Sequence

from rich import box
from rich.table import Table

from benchmarks.measure import Measurement, Result
from benchmarks.workloads import CASES


def run_times(results: Sequence[Result], peers: Sequence[str]) -> Table:
    """Milliseconds at each method's best setting, and the speed-ups over the first peer."""
    table = _table("sparselap ms", *(f"{peer} ms" for peer in peers), f"vs {peers[0]}", "both vmap")
    for result in results:
        times = [
            _cell(
                result.best(m),
                lambda m: (
                    f"{m.best * 1e3:.3g} ({m.setting})"
                    if m.best < 0.1
                    else f"{m.best * 1e3:.0f} ({m.setting})"
                ),
            )
            for m in ("sparselap", *peers)
        ]
        ratios = [_speed_up(result, peers[0], batching) for batching in (None, "vmap")]
        table.add_row(result.name, *times, *("-" if r is None else f"{r:.2f}x" for r in ratios))
    return table


def costs(results: Sequence[Result], peers: Sequence[str]) -> Table:
    """Cold tracing time at the best setting, and temporary memory under `vmap`."""
    methods = ("sparselap", peers[0])
    table = _table(*(f"{m} trace s" for m in methods), *(f"{m} MB" for m in methods))
    for result in results:
        table.add_row(
            result.name,
            *(_cell(result.best(m), lambda m: f"{m.tracing_seconds:.2f}") for m in methods),
            *(
                _cell(result.best(m, "vmap"), lambda m: f"{m.temporary_bytes / 1e6:.0f}")
                for m in methods
            ),
        )
    return table


def goals(results: Sequence[Result]) -> list[str]:
    lines = []
    for result in results:
        goal, ratio = CASES[result.name].goal, _speed_up(result, "folx")
        if goal and ratio:
            verdict = "met" if ratio >= goal else "MISSED"
            lines.append(f"{result.name}: goal of {goal}x over folx {verdict} ({ratio:.2f}x)")
    return lines


def _speed_up(result: Result, peer: str, batching: str | None = None) -> float | None:
    ours, theirs = (result.best(method, batching) for method in ("sparselap", peer))
    return theirs.best / ours.best if ours and theirs else None


def _cell(measurement: Measurement | None, text: Callable[[Measurement], str]) -> str:
    return text(measurement) if measurement else "-"


def _table(*columns: str) -> Table:
    table = Table(box=box.MARKDOWN)
    table.add_column("workload", no_wrap=True)
    for column in columns:
        table.add_column(column, justify="right")
    return table
