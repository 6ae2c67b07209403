"""Where a Laplacian's cost comes from, by line of the user's source."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sparselap.diagnostics import flops
from sparselap.diagnostics.fusions import fusions
from sparselap.diagnostics.places import Place
from sparselap.diagnostics.reasons import explanation
from sparselap.diagnostics.report import Report, Row
from sparselap.diagnostics.steps import SCOPE, End, Recorder, Step
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter import compat
from sparselap.sparsity import Threshold
from sparselap.triple import is_triple


def explain(f: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """Report, by line of `f`'s source, what its Laplacian costs and where sparsity ends.

    >>> report = explain(lambda x: jnp.sin(x.sum()), jnp.zeros(4))
    >>> print(report.rows[0].width, report.rows[0].reason)
    4 truly dense

    Nothing is compiled or run. The arrays in `args` are traced as under `jax.jit`, and may be
    `jax.ShapeDtypeStruct`s. Print the report, read its `rows`, or call its `plot`.

    Args:
        f: The function.
        *args: Its positional arguments, for one walker.
        **options: Those of `forward_laplacian`, such as `argnums=1` for `f(params, x)`.
    """
    subject = Subject("explain", f, args, options)
    recorder = Recorder(seeded=any(map(is_triple, jax.tree.leaves(args, is_triple))))
    jaxpr = subject.trace(recorder)
    steps, work = recorder.steps, Counter[Step]()
    for scopes, count in flops.costs(jaxpr):
        if numbers := SCOPE.findall(scopes):
            work[steps[int(numbers[-1])]] += count
    # A loop's body is traced again each time that its carry widens. Only the last trace is kept.
    kept = {
        steps[int(number)]
        for outer in jaxpr.eqns
        for eqn in compat.equations(outer)
        for number in SCOPE.findall(str(eqn.source_info.name_stack))
    }
    lines: dict[tuple[str, int], list[Step]] = defaultdict(list)
    for step in steps:
        lines[step.origin.place[:2]].append(step)
    threshold = subject.options["sparsity_threshold"]
    rows = [_row(found, sum(work[step] for step in found), threshold) for found in lines.values()]
    number = {line: i for i, line in enumerate(lines)}
    # A step that holds others, such as a loop, would show its result's width ahead of them.
    course = [
        (number[step.origin.place[:2]], step.width, step.end is not None)
        for step in steps
        if step.end or (step in kept and not step.nested)
    ]
    fused = fusions(subject) if subject.options["kernels"] else None
    return Report(subject.name, recorder.count, tuple(rows), fused, threshold, tuple(course))


def _row(steps: Sequence[Step], flops: int, threshold: Threshold) -> Row:
    place: Place = steps[0].origin.place
    source = linecache.getline(place.file, place.line).strip()
    width, size = max(step.width for step in steps), max(step.bytes for step in steps)
    row = Row(*place, source, width, size, flops)
    ends = [(step.end, step.origin) for step in steps if step.end]
    if not ends:
        return row

    def rank(end: End) -> tuple[bool, bool, int]:
        """Of several on one line: one that can be helped, here, and then what widens most."""
        return end.cause == "dense", bool(end.since), end.before - end.after

    end, origin = min(ends, key=lambda pair: rank(pair[0]))
    return row._replace(**explanation(end, origin, threshold)._asdict())
