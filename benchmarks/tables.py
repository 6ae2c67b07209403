"""Results as tables that read well in a terminal and paste into Markdown."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from rich import box
from rich.table import Table

from benchmarks.measure import Measurement, Result
from benchmarks.plans import Plan

# The goals for a plain `vmap` on a CPU: its time over the best hand-made loop's, and its memory.
_MOST_SLOWER, _MOST_BYTES = 1.1, 200e6


def run_times(results: Sequence[Result], peers: Sequence[str], gpu: bool) -> Table:
    """Milliseconds of our plain `vmap` and of each peer's best setting, and the first speed-up."""
    columns = ["sparselap ms", *(f"{peer} ms" for peer in peers), *(f"vs {x}" for x in peers[:1])]
    columns += [] if gpu else ["our best loop ms", "floor ms"]
    table = _table(*columns)
    for result in results:
        times = [_cell(result.plain(method), _time) for method in ("sparselap", *peers)]
        ratios = [_speed_up(result, peer) for peer in peers[:1]]
        speed_ups = ("-" if r is None else f"{r:.2f}x" for r in ratios)
        cells = [
            *times,
            *speed_ups,
            _cell(result.best_loop(), _time),
            short(result.floor_seconds * 1e3),
        ]
        table.add_row(_title(result), *cells[: len(columns)])
    return table


# A cost's value, and the goal for its mean ratio to folx's.
_COSTS: dict[str, tuple[Callable[[Measurement], float], float | None]] = {
    # With lowering, since that is when sparselap applies `vmap`.
    "tracing s": (lambda m: m.tracing_seconds + m.lowering_seconds, 3),
    "compile s": (lambda m: m.compile_seconds, 1),
    "MB": (lambda m: m.temporary_bytes / 1e6, 2),
}


def costs(results: Sequence[Result], peers: Sequence[str]) -> Table:
    """Cold tracing time, compile time and temporary memory, at the settings that were timed."""
    methods = ("sparselap", *peers[:1])
    table = _table(*(f"{method} {name}" for name in _COSTS for method in methods))
    for result in results:
        found = ((result.plain(m), cost) for cost, _ in _COSTS.values() for m in methods)
        table.add_row(_title(result), *(short(cost(m)) if m else "-" for m, cost in found))
    return table


def headline(results: Sequence[Result], plan: Plan) -> str | None:
    """The one figure of a run on a CPU: our plain `vmap` against folx at its best."""
    ratios = [ratio for result in results if (ratio := _speed_up(result, "folx"))]
    if plan.gpu or not ratios:
        return None
    return (
        f"A plain vmap of sparselap is {geometric_mean(ratios):.2f}x as fast as folx at its best "
        f"batching and its best threshold of {list(plan.thresholds)}, in the geometric mean of "
        f"{len(ratios)} workload{'s' * (len(ratios) > 1)}.\n"
    )


def means(results: Sequence[Result]) -> list[str]:
    """How many times less than folx, in the geometric mean over the workloads that both run."""
    lines = []
    for name, (cost, goal) in _COSTS.items():
        pairs = ((r.plain("sparselap"), r.plain("folx")) for r in results)
        ratios = [cost(theirs) / cost(ours) for ours, theirs in pairs if ours and theirs]
        if len(ratios) > 1:
            aim = f" (goal over all workloads: {goal}x)" if goal else ""
            lines.append(
                f"geometric mean, {name}: {geometric_mean(ratios):.2f}x less than folx{aim}"
            )
    return lines


def goals(results: Sequence[Result], plan: Plan) -> list[str]:
    lines = []
    for result in results:
        goal, ratio = plan.goals.get(result.job.name), _speed_up(result, "folx")
        if goal and ratio and any(result.job.variants) == plan.gpu:
            verdict = "met" if ratio >= goal else "MISSED"
            lines.append(f"{_title(result)}: goal of {goal}x over folx {verdict} ({ratio:.2f}x)")
        if (ours := result.plain("sparselap")) and (loop := result.best_loop()):
            slower, size = ours.best / loop.best, ours.temporary_bytes
            verdict = "met" if slower <= _MOST_SLOWER and size < _MOST_BYTES else "MISSED"
            lines.append(
                f"{_title(result)}: goal of {_MOST_SLOWER}x the best loop's time in "
                f"{_MOST_BYTES / 1e6:.0f} MB {verdict} ({slower:.2f}x, {short(size / 1e6)} MB)"
            )
    return lines


def _title(result: Result) -> str:
    return " + ".join([str(result.job), *filter(None, result.job.variants)])


def _time(measurement: Measurement) -> str:
    return f"{short(measurement.best * 1e3)} ({measurement.setting})"


def _speed_up(result: Result, peer: str) -> float | None:
    ours, theirs = map(result.plain, ("sparselap", peer))
    return theirs.best / ours.best if ours and theirs else None


def short(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"


def _cell(measurement: Measurement | None, text: Callable[[Measurement], str]) -> str:
    return text(measurement) if measurement else "-"


def _table(*columns: str) -> Table:
    table = Table(box=box.MARKDOWN)
    table.add_column("workload", no_wrap=True)
    for column in columns:
        table.add_column(column, justify="right")
    return table
