"""This file records for `explain` how wide each rule's Jacobian is, and why it turned dense.

The recorder wraps each rule. It names the rule's equations with a scope, so that the FLOPs of the
traced program can be counted by line. A rule that widens a Jacobian for lack of knowledge says why
in its result's `loss`. Where any other rule gives a dense Jacobian, the recorder applies it again
without a threshold. If `x.sum(1)` then has 8 directions of 64 for each element, the threshold was
the cause. If it still has 64, the result is truly dense.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import jax

from sparselap import sparsity
from sparselap.diagnostics.attribution import Origin, Place, name_stack, origin
from sparselap.frontend import call
from sparselap.interpreter.jet import Jet, Loss, Result, is_jet
from sparselap.interpreter.walk import Apply, Interpreter, Site
from sparselap.sparsity import Directions, Jacobian

SCOPE = re.compile(r"sparselap\.step(\d+)")


class End(NamedTuple):
    """An end is a loss of sparsity, from `before` directions for each element to `after`."""

    cause: Loss | Literal["dense", "threshold", "loop", "off", "seed"]
    before: int
    after: int
    needed: int = 0  # The threshold that would have prevented it, if that is the cause.
    since: Place | None = None  # The earlier line that `cause` belongs to.


@dataclass(eq=False)
class Step:
    """A step is one application of a rule. Its equations carry its number as a name scope."""

    origin: Origin
    width: int = 0
    bytes: int = 0
    end: End | None = None
    nested: list["Step"] = field(default_factory=list)
    inflation: End | None = None  # What made its Jacobians far wider than the true ones.


class Recorder:
    """A recorder collects the `steps` of a walk, including those of traces that were discarded."""

    def __init__(self, seeded: bool) -> None:
        self.steps: list[Step] = []
        self.count = 0
        self.nested = False  # The function calls one of our transforms.
        self._seeded = seeded  # The input is a `Triple`, which is dense from the start.
        self._open: list[Step] = []
        self._inflation: WeakKeyDictionary[Jacobian, End] = WeakKeyDictionary()

    def __call__(self, interpreter: Interpreter) -> Interpreter:
        """Return `interpreter`, changed to report to this recorder."""
        self.count = interpreter.directions.count
        return replace(interpreter, observe=self._observe, lines_in_rules=True)

    def _observe(self, apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
        """Apply a rule, and record its step with any loss of sparsity."""
        self.nested = self.nested or call.SCOPE in name_stack(site.node)
        given = _jacobians(operands)
        earlier = *map(self._inflation.get, given), *(outer.inflation for outer in self._open)
        step = Step(origin(site.node), inflation=next(filter(None, earlier), None))
        for outer in self._open:
            outer.nested.append(step)
        with jax.named_scope(f"sparselap.step{len(self.steps)}"):
            self.steps.append(step)
            self._open.append(step)
            results = apply(site, operands)
            self._open.pop()
        made = _jacobians(results)
        step.width, step.bytes = _width(made), sum(map(sparsity.stored_bytes, made))
        before, loss = _width(given), next((y.loss for y in results if is_jet(y)), None)
        if step is self.steps[0] and before == self.count > 1:
            step.end = End("seed" if self._seeded else "off", before, before)
        elif loss and step.width > before:
            step.end = End(loss, before, step.width)
            # If what is left to widen is the smaller factor, a later dense Jacobian is likely
            # this step's doing: the norm of gathered neighbours is not truly dense.
            if step.width**2 >= self.count * before:
                step.inflation = step.end._replace(since=step.origin.place)
        elif before < step.width == self.count:
            step.end = end = self._why_dense(step, apply, site, operands, _any_dense(made))
            if end and end.cause == "dense" and step.inflation and any(j.shape for j in made):
                step.end = step.inflation._replace(before=before, after=self.count)
        if inflation := next(filter(None, (s.inflation for s in (step, *step.nested))), None):
            self._inflation.update(dict.fromkeys(made, inflation))
        return results

    def _why_dense(
        self, step: Step, apply: Apply, site: Site, operands: Sequence[Jet], stored_dense: bool
    ) -> End | None:
        """Return why a rule's result is dense, by applying the rule again without a threshold.

        Return None if a step inside this one already has the cause.
        """
        ended = [(nested, nested.end.cause) for nested in step.nested if nested.end]
        here = step.origin.place
        if any(s.origin.place != here or why not in ("dense", "threshold") for s, why in ended):
            return None
        for nested, _ in ended:  # They are this rule's own workings.
            nested.end = None

        def again(directions: Directions) -> list[Jacobian]:
            """Trace the rule with the settings `directions`, and return its Jacobians."""
            jets = [
                replace(x, jacobian=sparsity.with_directions(x.jacobian, directions))
                for x in operands
            ]
            other = Interpreter(site.interpreter.rules, directions, second_order=False)
            made: list[Result] = []
            jax.make_jaxpr(lambda: made.extend(apply(replace(site, interpreter=other), jets)))()
            return _jacobians(made)

        widths: set[int] = set()
        exact = Directions(self.count, threshold=None, listen=widths.add)
        before, after = _width(_jacobians(operands)), _width(again(exact))
        needed = max(widths, default=after)
        if stored_dense and not _any_dense(again(Directions(self.count, needed))):
            return End("threshold", before, after, needed)
        if site.node.name in ("scan", "while") and not ended:
            return End("loop", before, self.count)
        return End("dense", before, self.count)


def _jacobians(items: Sequence[Result]) -> list[Jacobian]:
    return [item.jacobian for item in items if isinstance(item, Jet)]


def _width(jacobians: Sequence[Jacobian]) -> int:
    """Return the most directions that an element of any of `jacobians` has."""
    return max(map(sparsity.width, jacobians), default=0)


def _any_dense(jacobians: Sequence[Jacobian]) -> bool:
    return any(map(sparsity.is_dense, jacobians))
