"""Watching a walk: the Jacobian after each rule, and why it turned dense where it did."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import jax

from sparselap import sparsity
from sparselap.diagnostics.listening import Listening
from sparselap.diagnostics.places import Origin, origin
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.walk import Apply, Interpreter, Loss, Site
from sparselap.sparsity import Jacobian

SCOPE = re.compile(r"sparselap\.step(\d+)")


class End(NamedTuple):
    """A loss of sparsity, from `before` inputs for each element to `after`."""

    cause: Loss | Literal["dense", "threshold", "loop"]
    before: int
    after: int
    needed: int = 1  # The threshold that would have prevented it, if that is the cause.


@dataclass(eq=False)
class Step:
    """One application of a rule. Its equations carry its position among all steps as a scope."""

    origin: Origin
    width: int = 0
    bytes: int = 0
    end: End | None = None
    nested: list["Step"] = field(default_factory=list)
    inflated: bool = False  # Its Jacobians are far wider than the true ones, for a known cause.


class Recorder:
    """Adapts an interpreter to record its `steps`, those of discarded trial traces too."""

    def __init__(self, seeded: bool) -> None:
        self.steps: list[Step] = []
        self.count = 0
        self._seeded = seeded  # The input is a `Triple`, which is dense from the start.
        self._open: list[Step] = []
        self._inflated: WeakSet[Jacobian] = WeakSet()

    def __call__(self, interpreter: Interpreter) -> Interpreter:
        self.count = interpreter.directions.count
        return replace(interpreter, observe=self._observe)

    def _observe(self, apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Jet | Any]:
        given = _jacobians(operands)
        inflated = any(j in self._inflated for j in given) or any(s.inflated for s in self._open)
        step = Step(origin(site.node), inflated=inflated)
        for outer in self._open:
            outer.nested.append(step)
        with jax.named_scope(f"sparselap.step{len(self.steps)}"):
            self.steps.append(step)
            self._open.append(step)
            results = apply(site, operands)
            self._open.pop()
        made = _jacobians(results)
        step.width, step.bytes = _width(made), sum(map(sparsity.stored_bytes, made))
        before = _width(given)
        if step is self.steps[0] and _any_dense(given):
            given_dense = self._seeded or self.count == 1
            step.end = End("dense", before, before) if given_dense else End("threshold", 1, 1)
        elif site.loss and step.width > before:
            step.end = End(site.loss, before, step.width)
            # If what is left to widen is the smaller factor, a later dense Jacobian is this
            # step's doing: the norm of gathered neighbours is not truly dense.
            step.inflated |= step.width**2 >= self.count * before
        elif _any_dense(made) and not _any_dense(given) and not step.inflated:
            step.end = self._why_dense(step, apply, site, operands)
        if step.inflated or any(inner.inflated for inner in step.nested):
            self._inflated.update(made)
        return results

    def _why_dense(
        self, step: Step, apply: Apply, site: Site, operands: Sequence[Jet]
    ) -> End | None:
        """Applies the rule again without a threshold, to see how wide the result really is."""
        ended = [(inner, inner.end.cause) for inner in step.nested if inner.end]
        here = step.origin.place
        if any(s.origin.place != here or why not in ("dense", "threshold") for s, why in ended):
            return None
        for inner, _ in ended:  # They are this rule's own workings.
            inner.end = None
        directions, widths = Listening(self.count, threshold=None), []
        jets = [
            replace(jet, jacobian=replace(jet.jacobian, directions=directions)) for jet in operands
        ]
        exact = Interpreter(site.interpreter.rules, directions, second_order=False)
        again = replace(site, interpreter=exact)
        jax.make_jaxpr(lambda: widths.append(_width(_jacobians(apply(again, jets)))))()
        before, (after,) = _width(_jacobians(operands)), widths
        if (needed := max(directions.widths, default=after)) < self.count:
            return End("threshold", before, after, needed)
        looping = site.node.name in ("scan", "while") and not ended
        return End("loop" if looping else "dense", before, after)


def _jacobians(items: Sequence[Jet | Any]) -> list[Jacobian]:
    return [item.jacobian for item in items if isinstance(item, Jet)]


def _width(jacobians: Sequence[Jacobian]) -> int:
    return max(map(sparsity.width, jacobians), default=0)


def _any_dense(jacobians: Sequence[Jacobian]) -> bool:
    return any(map(sparsity.is_dense, jacobians))
