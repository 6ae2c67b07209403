"""Tracing a function whose derivative rules read its local variables.

`jax.grad` runs a `custom_jvp` rule when the function is called. A jaxpr keeps the rule as Python
code, which runs after the tracing has ended, and so it does for `custom_vjp` and
`custom_laplacian`. By then a loop variable has moved on, and a local array belongs to a finished
trace. So each rule is traced when its call reaches our trace, alone or inside a `jit`, a loop or a
branch, and again at the end.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph, Node, Value, flatten, is_inexact, new_inputs
from sparselap.interpreter.location import users_fault
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.pushforwards import restricted
from sparselap.interpreter.static import freeze_rounded
from sparselap.interpreter.walk import default_settings

# `_Watch` is on the stack of every equation, and must not pass for the user's line.
source_info_util.register_exclusion(__file__)

_CALLS = named(Trait.CUSTOM_DERIVATIVE)


class Traced(NamedTuple):
    graph: Graph  # Its inputs are the arguments, which are tracked, and then `captured`.
    captured: list[Any]  # The tracers that the function closes over.
    rules_capture: bool  # Some derivative rule closes over a tracer.


class _Rule(NamedTuple):
    jaxpr: Any  # None if the rule fails. The walk will report that, where it needs the rule.
    tracers: list[Any]  # Those that it closes over, or JAX's error about one of them.


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """Return the graph of `fn`, whose rules mean what they did at their calls."""
    graph, rules_capture = _watched(fn, args, nullcontext)
    if rules_capture and (first := _read_by_rules_alone(graph)):
        # A local constant is no tracer now. Of the others, only an enclosing trace's are the same.
        concrete, _ = _watched(fn, args, jax.ensure_compile_time_eval)
        second = _read_by_rules_alone(concrete)
        for key in second.keys() - first.keys():
            raise NotImplementedError(
                f"{_location(second[key][1])}: this function's custom derivative rule closes over "
                "an array that was computed around the call, and the rule runs later. Pass the "
                "array to the function as an argument."
            )
        graph = graph if first.keys() == second.keys() else concrete
    _refuse_one_rule_for_two_bodies(graph)
    graph = freeze_rounded(graph)
    captured = {value: value.constant for value in graph.traced_constants()}
    for value in captured:
        value.constant = None
    graph.inputs += captured
    return Traced(graph, list(captured.values()), rules_capture)


def _watched(
    fn: Callable[..., Any],
    args: Sequence[Any],
    constants: Callable[[], AbstractContextManager[Any]],
) -> tuple[Graph, bool]:
    """Return the graph, and whether any rule reads a tracer. A rule that changes is refused."""
    capturing: list[bool] = []

    def run(*args: Any) -> Any:
        with constants():
            with compat.take_current_trace() as staging:
                watch = _Watch(staging)
                with compat.set_current_trace(watch):
                    result = fn(*args)
            for call, first in watch.rules:
                capturing.append(bool(first.tracers))
                last = first.jaxpr and watch.rule(call).jaxpr
                if last and _content(first.jaxpr) != _content(last):
                    raise _changed(call)
        return result

    with users_fault():
        jaxpr = jax.make_jaxpr(run)(*args)
    return flatten(jaxpr, new_inputs(jaxpr, tracked=True)), any(capturing)


class _Watch:
    """A trace that hands everything to `trace`, and traces the derivative rules that pass by."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace
        self._seen: dict[int, Any] = {}  # Jaxprs, by their identity.
        self._wide = jax.config.read("jax_enable_x64")
        self._precision = jax.config.values["jax_default_matmul_precision"]
        self.rules: list[tuple[Node, _Rule]] = []  # Each call, with its rule at the time.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def rule(self, call: Node) -> _Rule:
        """Trace the rule under our caller's settings, since others may hold around the call."""
        with compat.x64(self._wide), jax.default_matmul_precision(self._precision):
            return _rule(call)

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._process(lambda t: t.process_custom_jvp_call(*args, **params), args[1:-1])

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._process(lambda t: t.process_custom_vjp_call(*args, **params), args[1:-1])

    def process_primitive(self, primitive: core.Primitive, operands: Any, params: Any) -> Any:
        if compat.successor(params) in _CALLS:
            return self._process(lambda t: t.process_primitive(primitive, operands, params), ())
        for jaxpr in compat.jaxprs(params):
            if id(jaxpr) not in self._seen:
                self._seen[id(jaxpr)] = jaxpr
                self._note(jaxpr)
        return self._trace.process_primitive(primitive, operands, params)

    def _process(self, apply: Callable[[Any], Any], functions: Sequence[Any]) -> Any:
        """`apply(trace)` makes a call, first in a trace of its own to give us its equation."""

        def alone() -> Any:
            with compat.take_current_trace() as trace:
                return apply(trace)

        with compat.set_current_trace(self._trace):
            jaxpr = jax.make_jaxpr(alone)()
        self._note(jaxpr)
        compat.forget_runs(functions)
        return apply(self._trace)

    def _note(self, jaxpr: Any) -> None:
        for call in _calls(flatten(jaxpr)):
            with compat.set_current_trace(self._trace):
                self.rules.append((call, self.rule(call)))


def _calls(graph: Graph) -> Iterator[Node]:
    """Find the calls that have a derivative rule, inside loops and branches too. A `shard_map`
    stands for those in it, whose rules can run only on its mesh."""
    for node in graph.nodes:
        inside = compat.equations(node.eqn) if node.label == "shard_map" else [node.eqn]
        if any(compat.name(eqn) in _CALLS for eqn in inside):
            yield node
            continue
        for jaxpr in compat.jaxprs(node.eqn.params):
            inputs = new_inputs(jaxpr, tracked=any(value.tracked for value in node.inputs))
            if node.has(Trait.CONTROL_FLOW):  # The body takes the last operands.
                for inner, outer in zip(inputs[::-1], node.inputs[::-1], strict=False):
                    inner.outer = outer
                    inner.tracked &= outer.tracked or node.name in ("scan", "while")
            yield from _calls(flatten(jaxpr, inputs, node))


def _needed(graph: Graph) -> Iterator[Node]:
    return (call for call in _calls(graph) if any(value.tracked for value in call.inputs))


def _mark(call: Node) -> Any:
    """Return what `custom_laplacian` has recorded of the call, if the call is its own."""
    eqns = compat.opened(call.params["call_jaxpr"])[0].eqns if call.name in _CALLS else ()
    return next((e.params["mark"] for e in eqns if compat.name(e) == "custom_laplacian"), None)


def _location(call: Node) -> str:
    return mark.location if (mark := _mark(call)) else call.location


def _rule(call: Node, closed: int = 0) -> _Rule:
    """Trace the rule as it is now. The first `closed` operands get no derivatives."""
    closed, mark = max(closed, call.params.get("num_consts", 0)), _mark(call)
    moving = [i for i, v in enumerate(call.inputs) if i >= closed and is_inexact(v.aval)]

    def derivative(operands: list[Any]) -> Any:
        if mark:
            return mark.try_rule(operands)
        fn, xs = restricted(call, moving, operands), [operands[i] for i in moving]
        if call.name != "custom_vjp_call":
            return jax.jvp(fn, xs, xs)
        ys, pullback = jax.vjp(fn, *xs)
        return ys, pullback(ys)

    avals = mark.avals if mark else [value.aval for value in call.inputs]
    compat.forget_traces(call.eqn)
    try:
        with default_settings(), compat.keeping_matmul_precision():
            jaxpr = jax.make_jaxpr(derivative)(avals)
    except jax.errors.UnexpectedTracerError as error:
        return _Rule(None, [error.with_traceback(None)])
    except Exception as error:
        # After a `vmap`, `num_consts` no longer counts what the function closes over.
        again = type(error).__name__ == "CustomVJPException" and len(moving) > 1
        return _rule(call, moving[1]) if again else _Rule(None, [])
    finally:
        compat.forget_traces(call.eqn)
    return _Rule(jaxpr, [x for x in jaxpr.consts if isinstance(x, jax.core.Tracer)])


def _read_by_rules_alone(graph: Graph) -> dict[int, tuple[Any, Node]]:
    """Find the tracers that a needed rule reads and that are no constants of the graph. Return
    each with its call, by its identity."""
    own = {id(value.constant) for value in graph.traced_constants()}
    read = ((x, call) for call in _needed(graph) for x in _rule(call).tracers)
    return {id(x): (x, call) for x, call in read if id(x) not in own}


def _refuse_one_rule_for_two_bodies(graph: Graph) -> None:
    """A Python loop inside a `jit` has ended before any of its calls reaches our trace, and a
    `shard_map` passes unseen. Such a loop shows all the same: its steps have different bodies,
    and their rules all compute the last one."""
    lines = defaultdict(list)
    for call in _needed(graph):
        if call.callers or call.name not in _CALLS:
            lines[_location(call), *((value.shape, value.dtype) for value in call.inputs)].append(
                call
            )
    for alike in lines.values():
        distinct = {_body(call): call for call in alike} if len(alike) > 1 else {}
        bodies: dict[Hashable, Hashable] = {}
        for call in distinct.values() if len(distinct) > 1 else ():
            if rule := _rule(call).jaxpr:
                body = _body(call, given=_read(rule))
                if bodies.setdefault(_content(rule), body) != body:
                    raise _changed(call)


def _changed(call: Node) -> ValueError:
    return ValueError(
        f"{_location(call)}: this function's custom derivative rule reads a variable that changes "
        "after the call, such as a loop variable, and the rule runs later. Define the function and "
        "its rule inside a helper that takes the variable as an argument."
    )


def _body(call: Node, given: Collection[int] = ()) -> Hashable:
    """Return a key for the call's function and for the constant operands that it reads, except
    those `given`. What a function closes over is among its operands."""

    def constant(value: Value) -> Any:
        source = node.inputs[0] if (node := value.made_by("copy")) else value.outer
        return constant(source) if source else value.constant

    body = call.params.get("call_jaxpr") or call.params["jaxpr"]
    operands = (call.inputs[i] for i in _read(body) if i not in given)
    return _content(body), *(_bytes(constant(value)) for value in operands)


def _read(jaxpr: Any) -> list[int]:
    """Return the positions of the inputs that a jaxpr reads, counted from the end."""
    inputs = flatten(jaxpr).inputs
    return [i for i in range(-len(inputs), 0) if inputs[i].users]


def _content(jaxpr: Any) -> Hashable:
    """Return a key that is equal for jaxprs with equal equations and constants, nested ones too."""
    eqns = (eqn for outer in compat.opened(jaxpr)[0].eqns for eqn in compat.equations(outer))
    jaxprs = jaxpr, *(nested for eqn in eqns for nested in compat.jaxprs(eqn.params))
    constants = (x for each in jaxprs for x in compat.opened(each)[1])
    return re.sub(r"0x[0-9a-f]+", "", str(jaxpr)), *map(_bytes, constants)


def _bytes(x: Any) -> Hashable:
    if (
        x is None
        or isinstance(x, jax.core.Tracer)
        or type(jax.typeof(x)) is not jax.core.ShapedArray
    ):
        return id(x)
    key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if key else x).tobytes()
