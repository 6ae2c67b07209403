"""Compare results of `versions`. The exit status is 1 if something regressed."""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from benchmarks.regression import changes, results
from benchmarks.regression.changes import Change
from benchmarks.regression.ratios import CONFIDENCE
from benchmarks.regression.report import markdown
from benchmarks.regression.results import Failure, Release, Results

_COLUMNS = ("time", "plain", "tracing", "compiling", "memory", "FLOPs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old_file", type=Path, metavar="OLD")
    parser.add_argument(
        "new_file",
        type=Path,
        nargs="?",
        metavar="NEW",
        help="without it, each release in OLD is compared with the one before",
    )
    parser.add_argument("--old", metavar="RELEASE", help="which release of OLD to take")
    parser.add_argument("--new", metavar="RELEASE", help="which release of NEW, or of OLD")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.1,
        help="the least relative change in time or memory to flag (default: 0.1)",
    )


def run(options: argparse.Namespace) -> int:
    if not 0 <= options.tolerance < 1:
        raise Failure("--tolerance is a fraction, such as 0.1 for 10%.")
    old, new = results.load(options.old_file), results.load(options.new_file or options.old_file)
    pairs = _pairs(old, new, options)
    found: list[Change] = []
    for before, after in pairs:
        print(f"## {before} -> {after}\n")
        a, b = old.releases[before], new.releases[after]
        found += _compare(a, b, old.started == new.started, options.tolerance)
    if options.new_file and not (options.old or options.new):
        for label in sorted({*old.releases, *new.releases}.difference(*pairs)):
            print(f"WARNING: {label} is in one file only, and was not compared.")
    regressions = sum(len(change.regressions) for change in found)
    if not regressions and not any(change.ratios for change in found):
        raise Failure("nothing could be compared, since no workload ran on both sides.")
    print(f"Ratios are new over old, with {CONFIDENCE:.0%} confidence intervals.")
    print(f"{regressions} regression(s)." if regressions else "No regression.")
    return int(regressions > 0)


def _pairs(old: Results, new: Results, options: argparse.Namespace) -> list[tuple[str, str]]:
    def chosen(label: str | None, among: Results) -> list[str]:
        if label and label not in among.releases:
            raise Failure(
                f"no release is called {label}. The file has {', '.join(among.releases)}."
            )
        return [label] if label else list(among.releases)

    befores, afters = chosen(options.old, old), chosen(options.new, new)
    if options.old or options.new:
        pairs = [(a, b) for a in befores for b in afters if options.new_file or a != b]
    elif options.new_file:
        pairs = [(label, label) for label in befores if label in afters]
        gone, added = set(befores) - set(afters), set(afters) - set(befores)
        if len(gone) == len(added) == 1:  # As when `latest` has moved on.
            pairs.append((gone.pop(), added.pop()))
    else:
        pairs = list(dict.fromkeys(_successive(old)))
    if not pairs:
        raise Failure(
            f"no two releases pair up: OLD has {', '.join(befores)}"
            + (f", and NEW has {', '.join(afters)}. " if options.new_file else ". Pass NEW too. ")
            + "--old and --new choose a pair."
        )
    return pairs


def _successive(found: Results) -> Iterator[tuple[str, str]]:
    """Each release, after the last one that ran each of its workloads."""
    last: dict[str, str] = {}
    for (before, earlier), (label, release) in pairwise(found.releases.items()):
        last |= {name: before for name, m in earlier.workloads.items() if m.program}
        baselines = [last[name] for name in release.workloads if name in last]
        yield from ((baseline, label) for baseline in baselines or [before])


def _compare(old: Release, new: Release, interleaved: bool, tolerance: float) -> list[Change]:
    """Prints a table and the findings."""
    names = [name for name in old.workloads if name in new.workloads]
    if not names:
        raise Failure(
            f"no workload is in both: one has {', '.join(old.workloads)}, and the other "
            f"{', '.join(new.workloads)}. Measure the same ones."
        )
    found = {
        name: changes.between(old.workloads[name], new.workloads[name], interleaved, tolerance)
        for name in names
    }
    rows = [
        [name, *(str(change.ratios.get(column, "-")) for column in _COLUMNS)]
        for name, change in found.items()
    ]
    print(markdown(["Workload", *(x[0].upper() + x[1:] for x in _COLUMNS)], rows), end="\n\n")
    lines = [
        f"WARNING: different {kind}, {text}"
        for kind in ("hardware", "flags")
        for text in _differences(getattr(old, kind), getattr(new, kind))
    ]
    for name, change in found.items():
        lines += [f"REGRESSION in {name}: {text}" for text in change.regressions]
        lines += [f"IMPROVED {name}: {text}" for text in change.improvements]
    lines += [f"Version of {text}" for text in _differences(old.versions, new.versions)]
    lines += [f"{name}: {text}" for name, change in found.items() for text in change.remarks]
    lines += [f"{name}: in only one of the two" for name in old.workloads.keys() ^ new.workloads]
    print("".join(f"- {line}\n" for line in lines))
    return list(found.values())


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if not (old and new):  # A release that never started.
        return []
    pairs = ((key, old.get(key, "none"), new.get(key, "none")) for key in old | new)
    return [f"{key}: {a} -> {b}" for key, a, b in pairs if a != b]
