"""This file finds out for `explain` which lines run in fused kernels, and why others do not."""

import linecache
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax

from sparselap.diagnostics.attribution import Origin, Place, costs, name_stack, origin
from sparselap.diagnostics.steps import SCOPE
from sparselap.diagnostics.subject import Subject
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.walk import Apply, Site


class Fusion(NamedTuple):
    """A fusion says what `kernels=True` does with a line. A line that runs often may have several.

    Attributes:
        file: The file's path.
        line: The line's number.
        function: The function that the line is in.
        source: The line's text, if the file can be read.
        kernel: `"rows"`, `"attention"` or `"determinant"`; None if it runs as plain JAX.
        reason: Why it runs as plain JAX, if it does.
    """

    file: str
    line: int
    function: str
    source: str
    kernel: str | None
    reason: str | None


def fusions(
    subject: Subject, line_of: Callable[[Origin], Place]
) -> tuple[tuple[Fusion, ...], Counter[tuple[str, int]]]:
    """Return what `kernels=True` does with each line, and each line's FLOPs outside the kernels.

    `line_of` gives the line that an operation is listed under. The pass that fuses sees only the
    equations that our rules make, so a named scope ties each to the line of its rule's node.
    """
    from sparselap.kernels.hook import has_kernel, walk_with_kernels  # It imports Triton.

    places: list[Place] = []
    found: set[Fusion] = set()

    def observe(apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
        places.append(line_of(origin(site.node)))
        with jax.named_scope(f"sparselap.step{len(places) - 1}"):
            return apply(site, operands)

    def report(node: Node, fused: bool, text: str) -> None:
        steps = SCOPE.findall(name_stack(node))
        place = places[int(steps[-1])] if steps else line_of(origin(node))
        source = linecache.getline(place.file, place.line).strip()
        found.add(Fusion(*place, source, *((text, None) if fused else (None, text))))

    hook = partial(walk_with_kernels, report=report)
    jaxpr = subject.trace(lambda x: replace(x, observe=observe, hook=hook))
    unfused = Counter[tuple[str, int]]()
    for scopes, count in costs(jaxpr, skip=has_kernel):
        if steps := SCOPE.findall(scopes):
            unfused[places[int(steps[-1])][:2]] += count
    ordered = sorted(found, key=lambda row: (*row[:2], row.kernel or "", row.reason or ""))
    return tuple(ordered), unfused
