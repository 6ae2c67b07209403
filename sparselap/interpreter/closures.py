"""Tracing a function whose derivative rules read its local variables.

`jax.grad` runs a `custom_jvp` rule when the function is called. A jaxpr keeps the rule as Python
code, which runs after the tracing has ended. By then a loop variable has moved on, and a local
array belongs to a finished trace. So each rule is traced at its call and again at the end.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph, Value, flatten, is_inexact
from sparselap.interpreter.location import user_line, users_fault
from sparselap.interpreter.pushforwards import replaced
from sparselap.interpreter.static import pin

# `_Watch` is on the stack of every equation, and must not pass for the user's line.
source_info_util.register_exclusion(__file__)


class Traced(NamedTuple):
    graph: Graph  # Its inputs are the arguments, which are tracked, and then `captured`.
    captured: list[Any]  # The tracers that the function closes over.
    rules_capture: bool  # Some derivative rule closes over a tracer.


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """The graph of `fn`, whose rules mean what they did at their calls."""

    def with_concrete_constants(*args: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return fn(*args)

    traced, stranded = _watched(fn, args)
    if stranded is not None:
        traced, stranded = _watched(with_concrete_constants, args)
    if stranded is None:
        return traced
    raise NotImplementedError(
        f"{stranded}: this function's custom derivative rule closes over an array that "
        "was computed around the call, and the rule runs later. Pass the array to the function as "
        "an argument."
    )


def _watched(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Traced, str | None]:
    """The graph, and the line of a call with derivatives whose rule reads one of its values."""
    lines: list[str] = []

    def run(*args: Any) -> Any:
        calls: list[_Call] = []
        with (
            compat.take_current_trace() as staging,
            compat.set_current_trace(_Watch(staging, calls)),
        ):
            result = fn(*args)
        for call in calls:
            call.refuse_a_changed_rule()
        calls = [call for call in calls if call.tracers]
        lines.extend(call.location for call in calls)
        # As outputs, a rule's tracers show whether they are of this trace or of an outer one.
        return result, [(call.operands, call.tracers) for call in calls]

    with users_fault():
        jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*args)
    graph = flatten(jaxpr, [Value(aval, tracked=True) for aval in jaxpr.in_avals])
    outputs, read = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    stranded = [
        line
        for line, (operands, tracers) in zip(lines, read, strict=True)
        if any(v.tracked for v in operands) and any(v.constant is None for v in tracers)
    ]
    graph = pin(Graph(graph.inputs, graph.nodes, jax.tree.leaves(outputs)))
    captured = {value: value.constant for value in graph.traced_constants()}
    for value in captured:
        value.constant = None
    graph.inputs += captured
    return Traced(graph, list(captured.values()), bool(read)), next(iter(stranded), None)


class _Watch:
    """A trace that hands everything to `trace`, and lists the calls that have a derivative rule."""

    def __init__(self, trace: Any, calls: list["_Call"]) -> None:
        self._trace, self._calls = trace, calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        *head, operands = args
        return self._process(
            lambda trace, xs: trace.process_custom_jvp_call(*head, xs, **params), operands, head[2:]
        )

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        *head, operands = args
        return self._process(
            lambda trace, xs: trace.process_custom_vjp_call(*head, xs, **params),
            operands,
            head[2:],
            reverse=True,
        )

    def process_primitive(self, primitive: core.Primitive, operands: Any, params: Any) -> Any:
        name = compat.successor(params)
        if name not in ("custom_jvp_call", "custom_vjp_call"):
            return self._trace.process_primitive(primitive, operands, params)
        return self._process(
            lambda trace, xs: trace.process_primitive(primitive, xs, params),
            operands,
            reverse=name == "custom_vjp_call",
            closed=compat.closed_over(params),
        )

    def _process(self, apply: Callable[..., Any], operands: Any, *args: Any, **kwargs: Any) -> Any:
        with compat.set_current_trace(self._trace):
            self._calls.append(_Call(apply, list(operands), *args, **kwargs))
        return apply(self._trace, operands)


class _Call:
    """`apply(trace, operands)` makes the call. Its first `closed` operands have no derivatives."""

    def __init__(
        self,
        apply: Callable[..., Any],
        operands: list[Any],
        rules: Sequence[Any] = (),
        reverse: bool = False,
        closed: int = 0,
    ) -> None:
        self._apply, self._rules, self._reverse = apply, rules, reverse
        self.operands, self._avals = operands, list(map(jax.typeof, operands))
        self._moving = [i for i, x in enumerate(self._avals) if i >= closed and is_inexact(x)]
        self.location, self._first = user_line(), self._traced()
        constants = getattr(self._first, "consts", ())
        self.tracers = [x for x in constants if isinstance(x, jax.core.Tracer)]

    def refuse_a_changed_rule(self) -> None:
        if not (isinstance(self._first, Exception) or _same(self._first, self._traced())):
            raise ValueError(
                f"{self.location}: this function's custom derivative rule reads a variable that "
                "changes after the call, such as a loop variable, and the rule runs later. Define "
                "the function and its rule inside a helper that takes the variable as an argument."
            )

    def _traced(self) -> Any:
        """The rule's jaxpr, or its error. If the rule is needed, the walk will report that."""

        def call(operands: list[Any], *xs: Any) -> list[Any]:
            with compat.take_current_trace() as trace:
                results = self._apply(trace, replaced(operands, self._moving, xs))
            return [y for y in results if is_inexact(jax.typeof(y))]

        def derivative(operands: list[Any]) -> Any:
            fn, xs = partial(call, operands), [operands[i] for i in self._moving]
            if not self._reverse:
                return jax.jvp(fn, xs, xs)
            ys, pullback = jax.vjp(fn, *xs)
            return pullback(ys)

        try:
            return jax.make_jaxpr(derivative)(self._avals)
        except Exception as error:
            return error
        finally:
            compat.forget_runs(self._rules)


def _same(a: Any, b: Any) -> bool:
    def text(jaxpr: Any) -> str:
        return re.sub(r"0x[0-9a-f]+", "", str(jaxpr))

    def equal(x: Any, y: Any) -> bool:
        if x is y or isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer):
            return x is y
        return _bytes(x) == _bytes(y)

    return text(a) == text(b) and all(map(equal, a.consts, b.consts))


def _bytes(x: Any) -> bytes:
    key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if key else x).tobytes()
