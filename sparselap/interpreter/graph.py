"""A jaxpr as one flat graph, in which a rule can look at what produced its operands."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from sparselap.interpreter import compat
from sparselap.interpreter.location import line_of, our_fault

CONTROL_FLOW = ("cond", "remat2", "scan", "while")
_PIECEWISE_CONSTANT = frozenset({"stop_gradient", "floor", "ceil", "round"})
# Their results can differ between trace time and run time, although their operands do not.
_NEVER_STATIC = frozenset({"axis_index", "platform_index", "pure_callback", "rng_uniform", "psum"})
_WIDE = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    node: "Node | None" = None
    constant: Any = None  # A literal or a closed-over array, which may be a tracer.
    outer: "Value | None" = None  # The same value in the enclosing graph.
    tracked: bool = False  # It may have derivatives.
    static: bool = False  # It can be computed at trace time.
    known: np.ndarray | None = None  # Its static value, once a rule has asked.
    rounded: bool = False  # The compiled program might compute another than `known`.
    users: list["Node | None"] = field(default_factory=list)  # None stands for a graph output.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # A token has neither shape nor dtype.

    @property
    def dtype(self) -> np.dtype:
        return getattr(self.aval, "dtype", jax.dtypes.float0)

    def as_input(self, tracked: bool | None = None) -> "Value":
        """This value as an input of a nested graph."""
        tracked = self.tracked if tracked is None else tracked
        return Value(self.aval, outer=self, tracked=tracked, static=self.static)

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None


@dataclass(eq=False, repr=False)
class Node:
    eqn: core.JaxprEqn
    inputs: list[Value]
    position: int
    callers: tuple[core.JaxprEqn, ...]  # The equations around this one, innermost first.
    outputs: list[Value] = field(default_factory=list)
    derivatives: dict[Any, Any] = field(default_factory=dict)  # Its rule's jaxprs, once traced.

    @cached_property
    def name(self) -> str:
        return compat.name(self.eqn)

    @property
    def label(self) -> str:
        """The name, for messages."""
        return self.name.removeprefix("other:")

    @cached_property
    def params(self) -> dict[str, Any]:
        return compat.params(self.eqn)

    @property
    def location(self) -> str:
        """The user's `file:line`. Equations inside JAX's own functions have only their caller's."""
        return line_of((self.eqn, *self.callers))

    @property
    def has_reference(self) -> bool:
        """Whether it makes, reads or writes a mutable array."""
        return any(hasattr(value.aval, "inner_aval") for value in (*self.inputs, *self.outputs))

    @property
    def has_side_effect(self) -> bool:
        """Unlike JAX, this does not count naming a mesh axis as one."""
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self.eqn.effects)

    def bind(self, *args: Any) -> list[Any]:
        with self.eqn.ctx.manager, holding((*self.inputs, *self.outputs)):
            return compat.bind(self.eqn, args)

    def blamed(self) -> AbstractContextManager[None]:
        return our_fault(lambda: self.location, f"on `{self.label}`")

    @contextmanager
    def source(self) -> Iterator[None]:
        """Inside, new equations carry this one's line and name, for profiles and for errors, and
        may have its types."""
        info = self.eqn.source_info
        stack = source_info_util.current_name_stack() + info.name_stack
        with (
            source_info_util.user_context(info.traceback, name_stack=stack),
            holding((*self.inputs, *self.outputs)),
        ):
            yield


def holding(arrays: Iterable[Any]) -> AbstractContextManager[Any]:
    """Inside, JAX does not narrow the types of `arrays`: a function may turn on 64 bits for a few
    of its steps."""
    narrows = not jax.config.read("jax_enable_x64")
    return compat.x64(True) if narrows and any(x.dtype in _WIDE for x in arrays) else nullcontext()


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def traced_constants(self) -> list[Value]:
        """What it reads of an enclosing trace."""
        read = (*(value for node in self.nodes for value in node.inputs), *self.outputs)
        return list(dict.fromkeys(v for v in read if v.constant is not None and not v.static))

    def largest(self) -> int:
        """The size of the largest array that the nodes with derivatives make, inside loops too."""
        tracked = (node.eqn for node in self.nodes if any(v.tracked for v in node.outputs))
        made = (var.aval for outer in tracked for e in compat.equations(outer) for var in e.outvars)
        sizes = (math.prod(getattr(aval, "shape", ())) for aval in made)
        return max((size for size in sizes if isinstance(size, int)), default=1)


def is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def flatten(
    jaxpr: Any, inputs: Sequence[Value], caller: Node | None = None, effects: bool = True
) -> Graph:
    """Inline every `jit`, and drop dead code. Without `effects`, prints count as dead too."""
    nodes: list[Node] = []
    outputs = _inline(jaxpr, inputs, nodes, (caller.eqn, *caller.callers) if caller else ())
    live = ancestors(outputs, [n for n in nodes if n.has_reference or (effects and n.eqn.effects)])
    for node in live:
        for value in node.inputs:
            value.users.append(node)
    for value in outputs:
        value.users.append(None)
    return Graph(list(inputs), live, outputs)


def attached(jaxpr: Any, inputs: Sequence[Value], caller: Node) -> Graph:
    """Return the graph of a function of `inputs`, from which one can look upstream of them."""
    graph = flatten(jaxpr, [Value(x.aval) for x in inputs], caller)
    outer = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        node.inputs = [outer.get(x, x) for x in node.inputs]
    return Graph(list(inputs), graph.nodes, [outer.get(x, x) for x in graph.outputs])


def ancestors(
    values: Iterable[Value], nodes: Iterable[Node] = (), through: Callable[[Node], bool] = bool
) -> list[Node]:
    """`nodes`, and all that they and `values` are computed from, in program order. The search
    stops short of a node that fails `through`."""
    pending = [*nodes, *(value.node for value in values)]
    found: set[Node] = set()
    while pending:
        if (node := pending.pop()) and node not in found and through(node):
            found.add(node)
            pending += [value.node for value in node.inputs]
    return sorted(found, key=lambda node: node.position)


def replay(
    nodes: Iterable[Node],
    env: Mapping[Value, Any],
    outputs: Iterable[Value],
    bind: Callable[..., list[Any]] = Node.bind,
) -> list[Any]:
    """The plain values of `outputs`, from those in `env`. `bind(node, *args)` applies a node."""
    env = dict(env)

    def read(value: Value) -> Any:
        return env.get(value, value.constant)

    for node in nodes:
        with node.source():
            env.update(zip(node.outputs, bind(node, *map(read, node.inputs)), strict=True))
    return list(map(read, outputs))


def downstream(nodes: Iterable[Node], values: Iterable[Value]) -> set[Node]:
    """Those of `nodes`, given in program order, that depend on any of `values`."""
    reached, found = set(values), set()
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.add(node)
    return found


def _inline(
    closed: Any, inputs: Sequence[Value], nodes: list[Node], callers: tuple[core.JaxprEqn, ...]
) -> list[Value]:
    jaxpr, constants = compat.opened(closed)
    env = {var: _constant(var, c) for var, c in zip(jaxpr.constvars, constants, strict=True)}
    env.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return _constant(atom, atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if (body := compat.inlined_body(eqn)) is not None:
            outputs = _inline(body, operands, nodes, (eqn, *callers))
        else:
            nodes.append(node := Node(eqn, operands, len(nodes), callers))
            tracked = any(value.tracked for value in operands) and not _is_flat(node)
            static = all(v.static for v in operands) and not (
                eqn.effects or node.label in _NEVER_STATIC
            )
            node.outputs = outputs = [
                Value(var.aval, node, tracked=tracked and is_inexact(var.aval), static=static)
                for var in eqn.outvars
            ]
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(atom: Any, constant: Any) -> Value:
    static = isinstance(atom.aval, jax.core.ShapedArray) and not isinstance(
        constant, jax.core.Tracer
    )
    return Value(atom.aval, constant=constant, static=static)


def _is_flat(node: Node) -> bool:
    if node.name == "sign":
        return not jnp.issubdtype(node.inputs[0].dtype, jnp.complexfloating)
    return node.name in _PIECEWISE_CONSTANT


def named_axes(eqn: core.JaxprEqn) -> set[Hashable]:
    """The axes that a collective, such as `psum`, works along."""
    names = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    if eqn.primitive.name == "pvary" or not isinstance(names, tuple | str):
        return set()
    return {names} if isinstance(names, str) else {x for x in names if not hasattr(x, "__index__")}
