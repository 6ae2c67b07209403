"""Results as tables that read well in a terminal and paste into Markdown."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from rich import box
from rich.table import Table

from benchmarks.measure import Measurement, Result
from benchmarks.plans import Plan


def run_times(results: Sequence[Result], peers: Sequence[str], gpu: bool) -> Table:
    """Milliseconds at each method's best setting, and the speed-ups over the first peer."""
    columns = ["sparselap ms", *(f"{peer} ms" for peer in peers), *(f"vs {x}" for x in peers[:1])]
    columns += [] if gpu else ["both vmap", "floor ms"]
    table = _table(*columns)
    for result in results:
        times = [
            _cell(result.best(method), lambda m: f"{short(m.best * 1e3)} ({m.setting})")
            for method in ("sparselap", *peers)
        ]
        ratios = [_speed_up(result, x, batching) for x in peers[:1] for batching in (None, "vmap")]
        speed_ups = ("-" if r is None else f"{r:.2f}x" for r in ratios)
        cells = [*times, *speed_ups, short(result.floor_seconds * 1e3)]
        table.add_row(_title(result), *cells[: len(columns)])
    return table


# A cost's value, and the goal for its mean ratio to folx's.
_COSTS: dict[str, tuple[Callable[[Measurement], float], float | None]] = {
    "tracing s": (lambda m: m.tracing_seconds, 3),
    "compile s": (lambda m: m.compile_seconds, None),
    "MB": (lambda m: m.temporary_bytes / 1e6, 2),
}


def costs(results: Sequence[Result], peers: Sequence[str]) -> Table:
    """Cold tracing time, compile time and temporary memory, all under `vmap`."""
    methods = ("sparselap", *peers[:1])
    table = _table(*(f"{method} {name}" for name in _COSTS for method in methods))
    for result in results:
        found = ((result.best(m, "vmap"), cost) for cost, _ in _COSTS.values() for m in methods)
        table.add_row(_title(result), *(short(cost(m)) if m else "-" for m, cost in found))
    return table


def means(results: Sequence[Result]) -> list[str]:
    """How many times less than folx, in the geometric mean over the workloads that both run."""
    lines = []
    time = (lambda m: m.best, 2)
    under_vmap = {f"{name} under vmap": x for name, x in ({"run time": time} | _COSTS).items()}
    for name, (cost, goal) in ({"run time at the best batching": time} | under_vmap).items():
        batching = "vmap" if name in under_vmap else None
        pairs = ((r.best("sparselap", batching), r.best("folx", batching)) for r in results)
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
    return lines


def _title(result: Result) -> str:
    return " + ".join([str(result.job), *filter(None, result.job.variants)])


def _speed_up(result: Result, peer: str, batching: str | None = None) -> float | None:
    ours, theirs = (result.best(method, batching) for method in ("sparselap", peer))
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
