"""This module traces a function whose derivative rules read its local variables.

    for k in (1.0, 2.0):
        layer = jax.custom_jvp(lambda x: jnp.sin(k * x))
        layer.defjvp(lambda x, t: (jnp.sin(k * x[0]), k * jnp.cos(k * x[0]) * t[0]))
        x = layer(x)

`jax.grad` runs each of these rules when `layer` is called. A jaxpr keeps a rule as Python code,
which runs after the tracing has ended, and so it does for `custom_vjp` and `custom_laplacian`. By
then `k` has moved on, and a local array belongs to a finished trace.

So each rule is traced as early as we can see it, and again at the end, and one that has changed is
refused. For `custom_laplacian` that is at the call. For JAX's two it is when the call reaches our
trace, alone or inside a `jit`, a loop, a branch or a `shard_map`, which is when JAX would run it.
If a rule reads a local array, the function is traced once more with its constants computed at once.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax.core import AbstractValue

from sparselap import compat
from sparselap.interpreter.flattening import AnyJaxpr, flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Value, is_inexact
from sparselap.interpreter.jet import Result
from sparselap.interpreter.location import users_fault
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.pushforwards import restricted
from sparselap.interpreter.static import freeze_rounded
from sparselap.interpreter.walk import default_settings

_CALLS = named(Trait.CUSTOM_DERIVATIVE)


class Traced(NamedTuple):
    """This is a user's function as a graph, with what it reads from enclosing transforms."""

    graph: Graph  # Its inputs are the arguments, which are tracked, and then `captured`.
    captured: list[Result]  # The tracers that the function closes over.
    rules_capture: bool  # Some derivative rule closes over a tracer.


class LaplacianCall(Protocol):
    """This is what `custom_laplacian` records of one call."""

    @property
    def location(self) -> str: ...
    @property
    def avals(self) -> Sequence[AbstractValue]: ...
    def try_rule(self, args: Sequence[Array]) -> object: ...


class _Rule(NamedTuple):
    """This is a derivative rule, as it traced at one moment."""

    jaxpr: AnyJaxpr | None  # None if the rule fails. The walk reports that, if it needs the rule.
    tracers: list[object]  # Those that it closes over, or JAX's error about one of them.


# While a function is traced, this hears of each call that has a rule.
_listener: ContextVar[Callable[[Node | LaplacianCall], None] | None] = ContextVar(
    "calls", default=None
)


def announce(call: LaplacianCall) -> None:
    """Tell the transform that is tracing, if there is one, of a call of a `custom_laplacian`."""
    if listener := _listener.get():
        listener(call)


@contextmanager
def _listening(listener: Callable[[Node | LaplacianCall], None] | None) -> Iterator[None]:
    """Inside, `listener` hears of each call of a `custom_laplacian` function."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def trace(fn: Callable[..., object], *args: Array) -> Traced:
    """Return the graph of `fn`, whose rules mean what they did at their calls."""
    graph, rules_capture = _watched(fn, args, nullcontext)
    if rules_capture and (first := _read_by_rules_alone(graph)):
        try:
            concrete = _watched(fn, args, jax.ensure_compile_time_eval)
        except Exception as error:  # In a `shard_map`, JAX cannot compute every constant at once.
            raise _closes_over(next(iter(first.values()))[1]) from error
        # A local constant is no tracer now. Of the others, only an enclosing trace's are the same.
        second = _read_by_rules_alone(concrete[0])
        for key in second.keys() - first.keys():
            raise _closes_over(second[key][1])
        if first.keys() != second.keys():
            graph, rules_capture = concrete
    _refuse_one_rule_for_two_bodies(graph)
    graph = freeze_rounded(graph)
    captured: dict[Value, Any] = {value: value.constant for value in graph.traced_constants()}
    for value in captured:
        value.constant = None
    graph.inputs += captured
    return Traced(graph, list(captured.values()), rules_capture)


def _watched(
    fn: Callable[..., object],
    args: Sequence[Array],
    constants: Callable[[], AbstractContextManager[object]],
) -> tuple[Graph, bool]:
    """Trace `fn`, and refuse it if a derivative rule changes between its call and the end.

    Return the graph, and whether any rule reads a tracer.
    """
    wide = jax.config.read("jax_enable_x64")
    precision = jax.config.values["jax_default_matmul_precision"]
    at_the_call: dict[Node | LaplacianCall, _Rule] = {}
    changed: list[Node | LaplacianCall] = []
    captures = False

    def rule(call: Node | LaplacianCall) -> _Rule:
        """Trace the rule under our caller's settings, since others may hold around the call."""
        with compat.x64(wide), jax.default_matmul_precision(precision):
            return _rule(call)

    def remember(call: Node | LaplacianCall) -> None:
        if call not in at_the_call:
            at_the_call[call] = rule(call)

    def remember_all(jaxpr: AnyJaxpr) -> None:
        for call in _calls(flatten(jaxpr)):
            remember(_mark(call) or call)

    def has_changed(call: Node | LaplacianCall) -> bool:
        first = at_the_call[call].jaxpr
        return bool(first and (last := rule(call).jaxpr) and _content(first) != _content(last))

    def run(*args: Array) -> object:
        nonlocal captures
        with constants():
            with _listening(remember), compat.watching_jaxprs(remember_all):
                result = fn(*args)
            changed.extend(filter(has_changed, at_the_call))
        captures = any(first.tracers for first in at_the_call.values())
        at_the_call.clear()  # It holds tracers, which must not outlive their trace.
        return result

    with users_fault():
        jaxpr = jax.make_jaxpr(run)(*args)
    graph = flatten(jaxpr, new_inputs(jaxpr, tracked=True))
    for call in changed:
        # Under an inner `grad`, a `custom_laplacian` is its body, and its rule is never used.
        eqns = (eqn for node in graph.nodes for eqn in compat.equations(node.eqn))
        if isinstance(call, Node) or any(eqn.params.get("mark") is call for eqn in eqns):
            raise _changed(call)
    return graph, captures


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
    """Find the calls whose derivative rule the walk may need."""
    return (call for call in _calls(graph) if any(value.tracked for value in call.inputs))


def _mark(call: Node) -> LaplacianCall | None:
    """Return what `custom_laplacian` has recorded of the call, if the call is its own."""
    eqns = compat.opened(call.params["call_jaxpr"])[0].eqns if call.name in _CALLS else ()
    return next((e.params["mark"] for e in eqns if compat.name(e) == "custom_laplacian"), None)


def _location(call: Node | LaplacianCall) -> str:
    """Return the user's line of a call."""
    return ((isinstance(call, Node) and _mark(call)) or call).location


def _rule(call: Node | LaplacianCall) -> _Rule:
    """Trace a call's derivative rule as it is now."""
    if not isinstance(call, Node):
        return _traced(call.try_rule, call.avals)
    if mark := _mark(call):
        return _rule(mark)
    first = call.params.get("num_consts", 0)
    moving = [i for i, value in enumerate(call.inputs) if i >= first and is_inexact(value.aval)]

    def derivative(operands: Sequence[Array], moving: Sequence[int]) -> object:
        fn, xs = restricted(call, moving, operands), [operands[i] for i in moving]
        compat.forget_traces(call.eqn)
        try:
            if call.name != "custom_vjp_call":
                return jax.jvp(fn, xs, xs)
            ys, pullback = jax.vjp(fn, *xs)
            return ys, pullback(ys)
        except Exception as error:
            # After a `vmap`, `num_consts` does not count what the function closes over.
            if not compat.is_about_a_closure(error) or len(moving) == 1:
                raise
            return derivative(operands, moving[1:])
        finally:
            compat.forget_traces(call.eqn)

    return _traced(partial(derivative, moving=moving), [value.aval for value in call.inputs])


def _traced(rule: Callable[[Sequence[Array]], object], avals: Sequence[AbstractValue]) -> _Rule:
    """Trace a function of a list of operands, and tolerate its failure."""
    try:
        with _listening(None), default_settings(), compat.keeping_matmul_precision():
            jaxpr = jax.make_jaxpr(lambda operands: rule(operands))(list(avals))
    except jax.errors.UnexpectedTracerError as error:
        return _Rule(None, [error.with_traceback(None)])
    except Exception:
        return _Rule(None, [])
    return _Rule(jaxpr, [x for x in jaxpr.consts if isinstance(x, jax.core.Tracer)])


def _read_by_rules_alone(graph: Graph) -> dict[int, tuple[object, Node]]:
    """Find the tracers that a needed rule reads and that are no constants of the graph. Return
    each with its call, by its identity."""
    own = {id(value.constant) for value in graph.traced_constants()}
    read = ((x, call) for call in _needed(graph) for x in _rule(call).tracers)
    return {id(x): (x, call) for x, call in read if id(x) not in own}


def _refuse_one_rule_for_two_bodies(graph: Graph) -> None:
    """Refuse calls from one line whose functions differ, while their rules have become the same.

    That is how a Python loop shows if it lies inside a `jit`, and so has ended before any of its
    calls reaches our trace: all its rules compute the last step.
    """
    lines = defaultdict(list)
    for call in _needed(graph):
        if call.callers:
            types = ((value.shape, value.dtype) for value in call.inputs)
            lines[_location(call), *types].append(call)
    for alike in lines.values():
        distinct = {_body(call): call for call in alike} if len(alike) > 1 else {}
        bodies: dict[Hashable, Hashable] = {}
        for call in distinct.values() if len(distinct) > 1 else ():
            if rule := _rule(call).jaxpr:
                body = _body(call, given=_read(rule))
                if bodies.setdefault(_content(rule), body) != body:
                    raise _changed(call)


def _closes_over(call: Node) -> NotImplementedError:
    """Return the error for a rule that reads a tracer of a finished trace."""
    return NotImplementedError(
        f"{_location(call)}: this function's custom derivative rule closes over an array that was "
        "computed around the call, and the rule runs later. Pass the array to the function as an "
        "argument."
    )


def _changed(call: Node | LaplacianCall) -> ValueError:
    """Return the error for a rule that has changed since its call."""
    return ValueError(
        f"{_location(call)}: this function's custom derivative rule reads a variable that changes "
        "after the call, such as a loop variable, and the rule runs later. Define the function and "
        "its rule inside a helper that takes the variable as an argument."
    )


def _body(call: Node, given: Collection[int] = ()) -> Hashable:
    """Return a key for the call's function and for the constant operands that it reads, except
    those `given`. What a function closes over is among its operands."""

    def constant(value: Value) -> object:
        source = node.inputs[0] if (node := value.made_by("copy")) else value.outer
        return constant(source) if source else value.constant

    body = call.params.get("call_jaxpr") or call.params["jaxpr"]
    operands = (call.inputs[i] for i in _read(body) if i not in given)
    return _content(body), *(_bytes(constant(value)) for value in operands)


def _read(jaxpr: AnyJaxpr) -> list[int]:
    """Return the positions of the inputs that a jaxpr reads, counted from the end."""
    inputs = flatten(jaxpr).inputs
    return [i for i in range(-len(inputs), 0) if inputs[i].users]


def _content(jaxpr: AnyJaxpr) -> Hashable:
    """Return a key that is equal for jaxprs with equal equations and constants, nested ones too."""
    eqns = (eqn for outer in compat.opened(jaxpr)[0].eqns for eqn in compat.equations(outer))
    jaxprs = jaxpr, *(nested for eqn in eqns for nested in compat.jaxprs(eqn.params))
    constants = (x for each in jaxprs for x in compat.opened(each)[1])
    return re.sub(r"0x[0-9a-f]+", "", str(jaxpr)), *map(_bytes, constants)


def _bytes(x: Any) -> Hashable:
    """Return a key for a constant: its bytes, or its identity if it has none to read."""
    if (
        x is None
        or isinstance(x, jax.core.Tracer)
        or type(jax.typeof(x)) is not jax.core.ShapedArray
    ):
        return id(x)
    key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if key else x).tobytes()
