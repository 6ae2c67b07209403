"""Where a Laplacian's cost comes from, by line of the user's source."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise
from typing import Any

import jax

from sparselap.diagnostics.attribution import Origin, Place, costs
from sparselap.diagnostics.fusions import Fusion, fusions
from sparselap.diagnostics.reasons import explanation
from sparselap.diagnostics.report import Report, Row
from sparselap.diagnostics.steps import SCOPE, End, Recorder, Step
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter import compat
from sparselap.sparsity import Threshold
from sparselap.triple import is_triple

_HELPER_LINES = 2  # With derivatives: a dense layer has a product and a bias.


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
    for scopes, count in costs(jaxpr):
        if numbers := SCOPE.findall(scopes):
            work[steps[int(numbers[-1])]] += count
    # A loop's body is traced again each time that its carry widens. Only the last trace is kept.
    kept = {
        steps[int(number)]
        for outer in jaxpr.eqns
        for eqn in compat.equations(outer)
        for number in SCOPE.findall(str(eqn.source_info.name_stack))
    }
    book = _bookkeeper(steps)
    booked = {step: book(step.origin) for step in steps}
    lines: dict[tuple[str, int], tuple[Place, list[Step]]] = {}
    for step in steps:  # Sparsity ends at its own line, wherever the work is booked.
        for place in dict.fromkeys([*[step.origin.place] * bool(step.end), booked[step]]):
            lines.setdefault(place[:2], (place, []))[1].append(step)
    threshold = subject.options["sparsity_threshold"]
    rows = [
        _row(place, found, sum(work[x] for x in found if booked[x][:2] == line), threshold)
        for line, (place, found) in lines.items()
    ]
    number = {line: i for i, line in enumerate(lines)}
    # A step that holds others, such as a loop, would show its result's width ahead of them.
    course = [
        (
            number[(step.origin.place if step.end else booked[step])[:2]],
            step.width,
            step.end is not None,
        )
        for step in steps
        if step.end or (step in kept and not step.nested)
    ]
    fused = None
    if subject.options["kernels"]:
        fused, unfused = fusions(subject, book)
        rows = [_with_kernels(row, fused, unfused[row[:2]], recorder.count) for row in rows]
    return Report(
        subject.name, recorder.count, tuple(rows), fused, threshold, tuple(course), recorder.nested
    )


def _bookkeeper(steps: Sequence[Step]) -> Callable[[Origin], Place]:
    """Return the function that gives the line to list an operation under: its own, or its caller's
    if it is in a short function that several lines call."""
    lines, callers = defaultdict(set), defaultdict(set)
    for step in steps:
        for place, caller in pairwise((step.origin.place, *step.origin.callers)):
            lines[place.file, place.function].add(place.line)
            callers[place.file, place.function].add(caller)

    def is_helper(place: Place) -> bool:
        function = place.file, place.function
        return len(lines[function]) <= _HELPER_LINES and len(callers[function]) > 1

    def book(origin: Origin) -> Place:
        stack = origin.place, *origin.callers
        return next(dropwhile(is_helper, stack), stack[-1])

    return book


def _with_kernels(row: Row, decisions: Sequence[Fusion], unfused: int, inputs: int) -> Row:
    own = [x for x in decisions if x[:2] == row[:2]]
    kernels = tuple(x.kernel for x in own if x.kernel)
    if reasons := [x.reason for x in own if x.reason]:
        reason = "; ".join(reasons)
    elif row.width < inputs:
        reason = "its Jacobian is sparse"
    elif kernels:
        reason = "what lies around a kernel, such as values and Laplacians"
    else:
        reason = "it follows no dot of a dense Jacobian with weights, or leaves that dot's row"
    fused = max(row.flops - unfused, 0) if kernels else 0
    return row._replace(kernels=kernels, fused_flops=fused, unfused=reason)


def _row(place: Place, steps: Sequence[Step], flops: int, threshold: Threshold) -> Row:
    source = linecache.getline(place.file, place.line).strip()
    width, size = max(step.width for step in steps), max(step.bytes for step in steps)
    row = Row(*place, source, width, size, flops)
    ends = [
        (step.end, step.origin) for step in steps if step.end and step.origin.place[:2] == place[:2]
    ]
    if not ends:
        return row

    def rank(end: End) -> tuple[bool, bool, int]:
        """Of several on one line: one that can be helped, here, and then what widens most."""
        return end.cause == "dense", bool(end.since), end.before - end.after

    end, origin = min(ends, key=lambda pair: rank(pair[0]))
    return row._replace(**explanation(end, origin, threshold)._asdict())
