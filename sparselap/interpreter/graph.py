"""This file defines the flat graph of a jaxpr, and searches, evaluates, edits and splits it.

A jaxpr only lists equations. In a graph each value also knows the node that made it and the nodes
that read it, and every `jit` is inlined, so a rule can look at what produced its operands.

>>> from sparselap.interpreter.flattening import flatten
>>> graph = flatten(jax.make_jaxpr(lambda x, y: jnp.sin(x) * jnp.exp(y))(0.0, 0.0))
>>> [node.name for node in graph.nodes]
['sin', 'exp', 'mul']
>>> on_y = downstream(graph.nodes, graph.inputs[1:])
>>> first, second = split(graph, lambda node: node in on_y)
>>> [node.name for node in first.nodes], [node.name for node in second.nodes]
(['sin'], ['exp', 'mul'])
>>> float(second.evaluate(0.0, 0.0, *first.evaluate(0.0, 0.0))[0])
0.0
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core, source_info_util
from jax.typing import ArrayLike

from sparselap import compat
from sparselap.interpreter.location import line_of, our_fault
from sparselap.interpreter.primitives import TRAITS, Trait

Params = dict[str, Any]  # An equation's parameters, whose types depend on its primitive.
_64_BIT_TYPES = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


@dataclass(eq=False, repr=False)
class Value:
    """A value is a variable of a graph: an input, a constant, or an output of a node."""

    aval: ShapedArray  # Or the type of a token or of a mutable array.
    node: "Node | None" = None  # The node that makes it.
    constant: Any = None  # A literal or a closed-over array, which may be a tracer.
    outer: "Value | None" = None  # For an input, the same value in the enclosing graph.
    stack: "Value | None" = None  # For an input of a scan's body, the value that it is a row of.
    tracked: bool = False  # It may have derivatives.
    static: bool = False  # It can be computed at trace time.
    known: np.ndarray | None = None  # Its array, once `static.py` has computed it.
    rounded: bool = False  # The compiled program might round it otherwise than `known` is.
    is_mask: bool | None = None  # For a result of control flow, once `activity.py` has found out.
    users: list["Node | None"] = field(default_factory=list)  # None stands for a graph output.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # A token has neither shape nor dtype.

    @property
    def dtype(self) -> np.dtype:
        return getattr(self.aval, "dtype", jax.dtypes.float0)

    def as_input(self, tracked: bool | None = None) -> "Value":
        """Return a new value that stands for this one as an input of a nested graph."""
        tracked = self.tracked if tracked is None else tracked
        return Value(self.aval, outer=self, tracked=tracked, static=self.static)

    def made_by(self, *names: str) -> "Node | None":
        """Return the node that makes this value, if its primitive has one of these names."""
        return self.node if self.node and self.node.name in names else None


@dataclass(eq=False, repr=False)
class Node:
    """A node is one equation of a graph, linked to the values that it reads and makes."""

    eqn: core.JaxprEqn
    inputs: list[Value]
    position: int  # It grows in program order.
    callers: tuple[core.JaxprEqn, ...]  # The equations around this one, innermost first.
    inlined: int = 0  # How many of the first `callers` are calls that its graph has dissolved.
    outputs: list[Value] = field(default_factory=list)

    @cached_property
    def name(self) -> str:
        """Return the primitive's name, prefixed with `other:` unless it is JAX's or ours."""
        return compat.name(self.eqn)

    @property
    def label(self) -> str:
        """Return the primitive's name without the prefix `other:`, for messages."""
        return self.name.removeprefix("other:")

    @cached_property
    def params(self) -> Params:
        return compat.params(self.eqn)

    def has(self, traits: Trait) -> bool:
        """Return whether the node's primitive has any of `traits`."""
        return self.name in TRAITS and bool(TRAITS[self.name] & traits)

    @property
    def location(self) -> str:
        """Return the user's `file:line`. Inside JAX's own functions, that is the caller's."""
        return line_of((self.eqn, *self.callers))

    @property
    def has_reference(self) -> bool:
        """Return whether the node makes, reads or writes a mutable array."""
        return any(compat.is_reference(value.aval) for value in (*self.inputs, *self.outputs))

    @property
    def has_side_effect(self) -> bool:
        """Return whether the node has an effect. Unlike JAX, this ignores naming a mesh axis."""
        return not all(map(compat.only_names_an_axis, self.eqn.effects))

    @property
    def must_run(self) -> bool:
        """Return whether the node has to run even if nothing reads its outputs."""
        return bool(self.eqn.effects) or self.has_reference

    def bind(self, *args: ArrayLike) -> list[Array]:
        """Apply the node's primitive, with its parameters, to `args`."""
        with self.eqn.ctx.manager, allowing_64_bits((*self.inputs, *self.outputs)):
            return compat.bind(self.eqn, args)

    def blamed(self) -> AbstractContextManager[None]:
        """Return a context that reports an unexplained error as our bug, at this node's line."""
        return our_fault(lambda: self.location, f"on `{self.label}`")

    @contextmanager
    def source(self, with_line: bool = True) -> Iterator[None]:
        """Return a context that gives new equations this node's source line and name scope.

        Profiles and errors show those. The equations may also use the node's 64-bit types.
        """
        info = self.eqn.source_info
        stack = source_info_util.current_name_stack()
        for eqn in (*reversed(self.callers[: self.inlined]), self.eqn):
            stack += eqn.source_info.name_stack
        with (
            source_info_util.user_context(info.traceback if with_line else None, name_stack=stack),
            allowing_64_bits((*self.inputs, *self.outputs)),
        ):
            yield


class _Typed(Protocol):
    """This is the type of anything that has a `dtype`."""

    @property
    def dtype(self) -> np.dtype: ...


def allowing_64_bits(arrays: Iterable[_Typed]) -> AbstractContextManager[object]:
    """Return a context that turns on 64-bit types if any of `arrays` has one.

    A function may turn them on for a few of its steps, and JAX would otherwise narrow those arrays.
    """
    narrows = not jax.config.read("jax_enable_x64")
    needed = narrows and any(x.dtype in _64_BIT_TYPES for x in arrays)
    return compat.x64(True) if needed else nullcontext()


@dataclass
class Graph:
    """A graph is a function from `inputs` to `outputs`, whose `nodes` are in program order.

    Any nodes of a larger graph make one too, given the values that they read from outside.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def evaluate(
        self, *args: ArrayLike, bind: Callable[..., Sequence[Array]] = Node.bind
    ) -> list[Array]:
        """Compute the outputs from an array for each input, without derivatives.

        `bind(node, *operands)` applies each node, so a caller can change what some nodes do.
        """
        env: dict[Value, Any] = dict(zip(self.inputs, args, strict=True))
        for node, expired in self.steps():
            with node.source():
                results = bind(node, *(env.get(x, x.constant) for x in node.inputs))
            env.update(zip(node.outputs, results, strict=True))
            for x in expired:
                env.pop(x, None)
        return [env.get(x, x.constant) for x in self.outputs]

    def steps(
        self, reads: Callable[[Node], Iterable[Value]] = lambda node: node.inputs
    ) -> list[tuple[Node, set[Value]]]:
        """Pair each node with the values, other than outputs, that it is the last to read.

        Dropping those after each step frees their arrays, which matters outside `jit`.
        """
        last: dict[Value, Node | None] = {x: node for node in self.nodes for x in reads(node)}
        last |= dict.fromkeys(self.outputs)
        return [(node, {x for x in reads(node) if last[x] is node}) for node in self.nodes]

    def substitute(self, new: Mapping[Value, Value]) -> None:
        """Edit the graph so that it reads `new[value]` wherever it read `value`.

        A new value may be a constant, another value of this graph, or an output of nodes that
        `attached` has made. Those nodes take the place of the first one that they replace, and
        whatever they read moves ahead of them. Nodes that are no longer needed are dropped.
        """
        placed: dict[Node, None] = {}
        made = ((node, [new.get(x, x).node for x in node.outputs]) for node in self.nodes)
        pending = [n for node, makers in made for n in makers or [node] if n][::-1]
        while pending:
            node = pending[-1]
            node.inputs = [new.get(x, x) for x in node.inputs]
            if missing := [x.node for x in node.inputs if x.node and x.node not in placed]:
                pending += reversed(missing)
            else:
                placed[pending.pop()] = None
        for position, node in enumerate(placed):
            node.position = position
        self.outputs = [new.get(x, x) for x in self.outputs]
        self.nodes = ancestors(self.outputs, (node for node in placed if node.must_run))
        self.list_users()

    def merge_equal(self, only: Callable[[Node], bool] = bool) -> None:
        """Edit the graph so that nodes with the same primitive, parameters and operands are one.

        That applies to the nodes that pass `only`, which must have no effects.
        """
        first: dict[Hashable, Node] = {}
        same: dict[Value, Value] = {}

        def key(x: Value) -> Hashable:
            if x.constant is None:
                return same.get(x, x)
            if x.static and not x.shape:
                return x.aval, np.asarray(x.constant, x.dtype).tobytes()
            return x.aval, id(x.constant)

        for node in filter(only, self.nodes):
            eqn = node.eqn
            with suppress(TypeError):  # A parameter cannot be hashed, or a constant is a PRNG key.
                kind = eqn.primitive, repr(eqn.ctx), *eqn.params.items()
                earlier = first.setdefault((*kind, *map(key, node.inputs)), node)
                same.update(zip(node.outputs, earlier.outputs, strict=True))
        self.substitute(same)

    def list_users(self) -> None:
        """Fill in the `users` of all the graph's values anew."""
        for value in (*self.inputs, *(x for n in self.nodes for x in (*n.inputs, *n.outputs))):
            value.users = []
        for user, values in (*((node, node.inputs) for node in self.nodes), (None, self.outputs)):
            for value in dict.fromkeys(values):
                value.users.append(user)

    def read(self) -> list[Value]:
        """Return each value that a node reads or that is an output, once."""
        read = (*(value for node in self.nodes for value in node.inputs), *self.outputs)
        return list(dict.fromkeys(read))

    def traced_constants(self) -> list[Value]:
        """Return the constants that are tracers of an enclosing trace."""
        return [value for value in self.read() if value.constant is not None and not value.static]

    def largest(self) -> int:
        """Return the size of the largest array that a node with derivatives makes, in loops too."""
        tracked = (node.eqn for node in self.nodes if any(v.tracked for v in node.outputs))
        made = (var.aval for outer in tracked for e in compat.equations(outer) for var in e.outvars)
        sizes = (math.prod(getattr(aval, "shape", ())) for aval in made)
        return max((size for size in sizes if isinstance(size, int)), default=1)


def is_inexact(aval: object) -> bool:
    """Return whether `aval` is the type of a floating or complex array."""
    return isinstance(aval, ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def ancestors(
    values: Iterable[Value], nodes: Iterable[Node] = (), through: Callable[[Node], bool] = bool
) -> list[Node]:
    """Return `nodes` and all the nodes that they and `values` are computed from, in program order.

    The search leaves out a node that fails `through`, and goes no further there.
    """
    pending = [*nodes, *(value.node for value in values)]
    found: set[Node] = set()
    while pending:
        if (node := pending.pop()) and node not in found and through(node):
            found.add(node)
            pending += [value.node for value in node.inputs]
    return sorted(found, key=lambda node: node.position)


def downstream(nodes: Iterable[Node], values: Iterable[Value]) -> set[Node]:
    """Return those of `nodes`, given in program order, that depend on any of `values`."""
    reached, found = set(values), set()
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.add(node)
    return found


def split(graph: Graph, late: Callable[[Node], bool]) -> tuple[Graph, Graph]:
    """Cut `graph` into two that run one after the other, with the `late` nodes in the second.

    The first takes the graph's inputs, and returns what the second needs from the other nodes. The
    second takes the graph's inputs and then those values, and returns the graph's outputs. A late
    node that the first part needs runs there as well.
    """
    nodes = set(graph.nodes)
    later = set(filter(late, nodes))
    earlier, kept = nodes - later, {node for node in nodes if node.must_run}
    second = Graph([], ancestors(graph.outputs, kept, later.__contains__), graph.outputs)
    crossing = [value for value in second.read() if value.node in earlier]
    second.inputs = graph.inputs + crossing
    first = ancestors(crossing, kept - later, nodes.__contains__)
    return Graph(graph.inputs, first, crossing), second


def named_axes(eqn: core.JaxprEqn) -> set[Hashable]:
    """Return the axes that a collective, such as `psum`, works along. Other equations have none."""
    names = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    if eqn.primitive.name == "pvary" or not isinstance(names, tuple | str):
        return set()
    return {names} if isinstance(names, str) else {x for x in names if not hasattr(x, "__index__")}
