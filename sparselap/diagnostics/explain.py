"""`explain` reports a Laplacian's cost by line of the user's source.

It traces the forward pass under a `Recorder`, which notes each application of a rule as a `Step`
and names its equations with a scope. The FLOPs of the traced program are then added up by scope.
For `h = tanh(r @ w)` there is a step for the dot and one for `tanh`. Both come from one line, so
they make one `Row`, with the sum of their FLOPs and the larger of their widths.
"""

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise
from typing import Any

import jax
from jaxtyping import PyTree

from sparselap import compat
from sparselap.diagnostics.attribution import Origin, Place, costs
from sparselap.diagnostics.fusions import Fusion, fusions
from sparselap.diagnostics.reasons import explanation
from sparselap.diagnostics.report import Report, Row
from sparselap.diagnostics.steps import SCOPE, End, Recorder, Step
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.execution.primitive import blocks_of
from sparselap.sparsity import Threshold
from sparselap.triple import is_triple

_HELPER_LINES = 2  # With derivatives: a dense layer has a product and a bias.


def explain(f: Callable[..., PyTree], *args: PyTree, **options: Any) -> Report:
    """Report, by line of `f`'s source, what its Laplacian costs and where sparsity ends.

    >>> report = explain(lambda x: jnp.sin(x.sum()), jnp.zeros(4))
    >>> print(report.rows[0].width, report.rows[0].reason)
    4 truly dense

    Nothing is compiled or run. The arrays in `args` are traced as under `jax.jit`, and may be
    `jax.ShapeDtypeStruct`s. Print the report, read its `rows`, or call its `plot`.

    - A line counts all the times that it runs, but a `while` loop's body and each branch count
      once. FLOPs are estimated from the traced program.
    - A function of one or two lines that several lines call counts towards those, as the layers of
      Flax, Equinox and Haiku do. Where sparsity ends, the line itself is named.
    - Bytes are those of one walker, without the windows that a CPU may choose by default. The
      report names those, and the walkers that a `vmap` would take at a time.
    - With `kernels=True`, it gives each line's fused share, and a reason for the rest. A kernel
      that it lists may still lose to plain JAX when it is autotuned.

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
    line_of = _line_assigner(steps)
    listed_at = {step: line_of(step.origin) for step in steps}
    lines: dict[tuple[str, int], tuple[Place, list[Step]]] = {}
    for step in steps:  # Sparsity ends at its own line, wherever the work is listed.
        for place in dict.fromkeys([*[step.origin.place] * bool(step.end), listed_at[step]]):
            lines.setdefault(place[:2], (place, []))[1].append(step)
    threshold = subject.options["sparsity_threshold"]
    rows = [
        _row(place, found, sum(work[x] for x in found if listed_at[x][:2] == line), threshold)
        for line, (place, found) in lines.items()
    ]
    number = {line: i for i, line in enumerate(lines)}
    # A step that holds others, such as a loop, would show its result's width ahead of them.
    profile = [
        (
            number[(step.origin.place if step.end else listed_at[step])[:2]],
            step.width,
            step.end is not None,
        )
        for step in steps
        if step.end or (step in kept and not step.nested)
    ]
    fused = None
    if subject.options["kernels"]:
        fused, unfused = fusions(subject, line_of)
        rows = [_with_kernels(row, fused, unfused[row[:2]], recorder.count) for row in rows]
    blocks = blocks_of(subject.trace(lambda x: x, scheduled=True), len(subject.inputs))
    return Report(
        subject.name,
        recorder.count,
        tuple(rows),
        fused,
        blocks,
        threshold,
        tuple(profile),
        recorder.nested,
    )


def _line_assigner(steps: Sequence[Step]) -> Callable[[Origin], Place]:
    """Return the function that gives the line to list an operation under.

    That is its own line, or its caller's if it is in a short function that several lines call.
    """
    lines, callers = defaultdict(set), defaultdict(set)
    for step in steps:
        for place, caller in pairwise((step.origin.place, *step.origin.callers)):
            lines[place.file, place.function].add(place.line)
            callers[place.file, place.function].add(caller)

    def is_helper(place: Place) -> bool:
        function = place.file, place.function
        return len(lines[function]) <= _HELPER_LINES and len(callers[function]) > 1

    def line_of(origin: Origin) -> Place:
        stack = origin.place, *origin.callers
        return next(dropwhile(is_helper, stack), stack[-1])

    return line_of


def _with_kernels(row: Row, decisions: Sequence[Fusion], unfused: int, inputs: int) -> Row:
    """Add to `row` the kernels that take its work, their FLOPs, and why the rest is not fused.

    `unfused` is the line's FLOPs outside any kernel, and `inputs` the number of directions.
    """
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
    """Summarise the `steps` of one source line, with the main reason if sparsity ends there."""
    source = linecache.getline(place.file, place.line).strip()
    width, size = max(step.width for step in steps), max(step.bytes for step in steps)
    row = Row(*place, source, width, size, flops)
    ends = [
        (step.end, step.origin) for step in steps if step.end and step.origin.place[:2] == place[:2]
    ]
    if not ends:
        return row

    def rank(end: End) -> tuple[bool, bool, int]:
        """Prefer a loss with a remedy, then one caused here, then the one that widens most."""
        return end.cause == "dense", bool(end.since), end.before - end.after

    end, origin = min(ends, key=lambda pair: rank(pair[0]))
    return row._replace(**explanation(end, origin, threshold)._asdict())
