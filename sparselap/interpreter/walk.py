"""The walk over a graph's nodes, and what a rule sees of it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive

from sparselap import sparsity
from sparselap.interpreter import compat, liveness
from sparselap.interpreter.graph import CONTROL_FLOW, Graph, Node, Value, flatten, is_inexact
from sparselap.interpreter.jet import Jet, Result, lossy, value_of
from sparselap.interpreter.static import pin, static_value
from sparselap.sparsity import Contraction, Directions, Jacobian

# `rule(site, *operands)` returns a jet, or a list with a jet or a plain array for each output.
Rule = Callable[..., Jet | Sequence[Result]]
Apply = Callable[["Site", Sequence[Jet]], list[Result]]


class Match(NamedTuple):
    """A rule for a node, and the values that it takes as operands. Those may lie further
    upstream than the node's inputs; the nodes in between then compute only their values."""

    rule: Rule
    operands: Sequence[Value]


Pattern = Callable[[Node], Match | None]


class PrimitiveWithRule(Primitive):
    """A primitive of an optional package brings its own rule, since no table can name it."""

    def __init__(self, name: str, rule: Rule) -> None:
        super().__init__(name)
        self.rule = rule


@dataclass(frozen=True)
class RuleSet:
    """Patterns are tried in order, then the rule for the primitive's name, then the fallback."""

    patterns: Sequence[Pattern]
    by_name: Mapping[str, Rule]
    fallback: Rule

    def match(self, node: Node) -> Match:
        if isinstance(node.eqn.primitive, PrimitiveWithRule):
            return Match(node.eqn.primitive.rule, node.inputs)
        found = next(filter(None, (pattern(node) for pattern in self.patterns)), None)
        return found or Match(self.by_name.get(node.name, self.fallback), node.inputs)


@dataclass(frozen=True)
class Interpreter:
    rules: RuleSet
    directions: Directions
    jacobian_precision: str | None = None  # For products of a Jacobian with a constant matrix.
    # `observe(apply, site, operands)` runs each rule, as `apply(site, operands)`.
    observe: Callable[..., list[Result]] = lambda apply, *args: apply(*args)
    effects: bool = True  # Otherwise someone else has the values and prints of nested jaxprs.
    second_order: bool = True  # Otherwise only Jacobians are needed.
    varying: frozenset[Hashable] = frozenset()  # Mesh axes along which the input differs.
    depth: int = 0  # How many derivative rules enclose this walk.
    copies: int = 1  # How many times the unrolled loops around this walk repeat it.
    # `hook(walk, interpreter)` runs in place of `walk(interpreter)`, the walk of the user's whole
    # function. It may add rules, and rewrite the equations that the walk makes.
    hook: Callable[..., list[Result]] | None = None
    most_bytes: float = math.inf  # A larger Jacobian is refused.

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Result],
        first_order: frozenset[Node] = frozenset(),
        vanishing: frozenset[Value] = frozenset(),
        wanted: Sequence[Value] | None = None,
        nested: bool = False,
    ) -> list[Result]:
        """A jet for each output that has derivatives, and a plain array for each other one.

        Nodes in `first_order` skip their Laplacians, values in `vanishing` are known to be zero,
        and only the outputs in `wanted` (by default, all) need derivatives. The jets that a
        graph `nested` in control flow returns have their live masks.
        """
        for node in sorted(graph.nodes, key=lambda node: node.name != "Scan3"):
            _refuse_references(node)
        matches = self._plan(graph, set(graph.outputs if wanted is None else wanted))
        reads = {
            node: [*node.inputs, *matches.get(node, _NO_MATCH).operands] for node in graph.nodes
        }
        last_read: dict[Value, Node | None] = {v: node for node in graph.nodes for v in reads[node]}
        last_read |= dict.fromkeys(graph.outputs)
        env = dict(zip(graph.inputs, inputs, strict=True))
        following = liveness.needed(graph, nested)
        lives = {value: item.live for value, item in env.items() if isinstance(item, Jet)}

        def read(value: Value) -> Any:
            return env[value] if value.constant is None else value.constant

        for node in graph.nodes:
            values = [value_of(read(value)) for value in node.inputs]
            rule, operands = matches.get(node, _NO_MATCH)
            with node.source(), node.blamed():
                if node in following:
                    known = {value: lives.get(value) for value in node.inputs if value.tracked}
                    found = liveness.of_outputs(node, values, known)
                    lives.update(zip(node.outputs, found, strict=True))
                if any(isinstance(read(value), Jet) for value in operands):
                    jets = [self.as_jet(read(v), v, v in vanishing, lives.get(v)) for v in operands]
                    own = replace(self, second_order=False) if node in first_order else self
                    results = self.observe(partial(_apply, rule), Site(own, node, values), jets)
                else:
                    results = node.bind(*values)
            env.update(zip(node.outputs, lossy(None, results), strict=True))
            if node.name in CONTROL_FLOW:
                lives |= {v: y.live for v in node.outputs if isinstance(y := env[v], Jet)}
            for value in reads[node]:  # Outside `jit`, this frees the Jacobians as we go.
                if last_read[value] is node:
                    env.pop(value, None)
                    lives.pop(value, None)
        return [
            replace(y, live=lives.get(value) if nested else None) if isinstance(y, Jet) else y
            for value, y in zip(graph.outputs, map(read, graph.outputs), strict=True)
        ]

    def as_jet(
        self, item: Result, like: Value, vanishes: bool = False, live: liveness.Live = None
    ) -> Jet:
        if not isinstance(item, Jet):
            value = jnp.asarray(item, like.dtype) if is_inexact(like.aval) else item
            item = Jet(value, Jacobian(self.directions, like.shape, like.dtype), tracked=False)
        return replace(item, vanishes=vanishes or item.vanishes, live=live)

    def _plan(self, graph: Graph, wanted: set[Value]) -> dict[Node, Match]:
        """The rule for each node whose derivatives reach a wanted value."""
        matches = {}
        for node in reversed(graph.nodes):
            if any(value.tracked and value in wanted for value in node.outputs):
                with node.blamed():
                    matches[node] = self.rules.match(node)
                wanted.update(matches[node].operands)
        return matches


def _apply(rule: Rule, site: "Site", operands: Sequence[Jet]) -> list[Result]:
    def finished(result: Result, output: Value) -> Result:
        if not (isinstance(result, Jet) and result.tracked and output.tracked):
            return value_of(result)
        laplacian = result.laplacian if site.interpreter.second_order else None
        if laplacian is not None:
            laplacian = jnp.broadcast_to(laplacian.astype(output.dtype), output.shape)
            laplacian = compat.vary_like(laplacian, output.aval)
        jacobian = sparsity.convert(result.jacobian, output.dtype)
        _refuse_a_huge_jacobian(site, jacobian)
        jacobian = sparsity.broadcast(jacobian, output.shape)
        return Jet(result.value, jacobian, laplacian, live=result.live, loss=result.loss)

    try:
        results = rule(site, *operands)
    except Exception as error:
        avals = [value.aval for value in (*site.node.inputs, *site.node.outputs)]
        avals += map(jax.typeof, jax.tree.leaves([jet.jacobian for jet in operands]))
        if not any(any(aval.sharding.spec) for aval in avals if is_inexact(aval)):
            raise
        raise site.error(
            f"the derivatives of `{site.node.label}` cannot follow an array that is sharded over "
            f"an Explicit mesh axis ({str(error).strip().partition(chr(10))[0].rstrip('.')})",
            "Shard only the walkers, with `jax.vmap` around the transform, or make the axis Auto.",
        ) from error
    results = [results] if isinstance(results, Jet) else results
    return [finished(*pair) for pair in zip(results, site.node.outputs, strict=True)]


_NO_MATCH = Match(lambda: (), ())


@dataclass(frozen=True)
class Site:
    """One node, as its rule sees it."""

    interpreter: Interpreter
    node: Node
    arguments: list[Any] = field(repr=False)  # The values of the node's inputs.

    @property
    def params(self) -> dict[str, Any]:
        return self.node.params

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.outputs[0].shape

    @cached_property
    def values(self) -> list[Any]:
        """The outputs, from the user's own equation, so that an outer `grad` sees their rules."""
        return self.node.bind(*self.arguments)

    @property
    def value(self) -> Any:
        return self.values[0]

    def static(self, position: int) -> np.ndarray | None:
        """The node's input at `position`, if it is known at trace time."""
        return static_value(self.node.inputs[position])

    def inner(self, a: Jacobian, b: Jacobian, form: Contraction | None = None) -> Array | None:
        return sparsity.inner(a, b, form) if self.interpreter.second_order else None

    def interpret(self, fn: Callable[..., Any], *operands: Jet) -> list[Result]:
        """Walk `fn`, another way of writing this node, in its place."""
        jaxpr = jax.make_jaxpr(fn)(*(value.aval for value in self.node.inputs))
        return self.call(jaxpr, [plain(jet) for jet in operands], self.node.inputs)

    def rewritten(self, fn: Callable[..., Array], *operands: Jet) -> Jet:
        """`interpret` for a single output, which keeps the node's own value."""
        (result,) = self.interpret(fn, *operands)
        assert isinstance(result, Jet)
        return Jet(self.value, result.jacobian, result.laplacian)

    def call(
        self, jaxpr: Any, inputs: Sequence[Result], same: Sequence[Value] = ()
    ) -> list[Result]:
        """Walk a nested jaxpr. Its first inputs are the values `same` of this graph."""
        graph = self.flatten(jaxpr, inputs, same)
        return self.interpreter.run(graph, inputs, nested=self.node.name in CONTROL_FLOW)

    def flatten(self, jaxpr: Any, inputs: Sequence[Result], same: Sequence[Value] = ()) -> Graph:
        values = [value.as_input() for value in same]
        values += [Value(var.aval) for var in compat.opened(jaxpr)[0].invars[len(same) :]]
        for value, item in zip(values, inputs, strict=True):
            value.tracked = isinstance(item, Jet)
        graph = flatten(jaxpr, values, self.node, self.interpreter.effects)
        return pin(graph) if self.interpreter.effects else graph

    def error(self, cause: str, remedy: str) -> NotImplementedError:
        return NotImplementedError(f"{self.node.location}: {cause}. {remedy}")


@contextmanager
def default_settings() -> Iterator[None]:
    """The user's code is traced under their settings, but our rules rely on JAX's defaults. Indices
    and masks are worked out on the host, which is no transfer of the user's data."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def plain(jet: Jet) -> Result:
    """The inverse of `Interpreter.as_jet`."""
    return jet if jet.tracked else jet.value


def _refuse_a_huge_jacobian(site: Site, jacobian: Jacobian) -> None:
    size = sparsity.stored_bytes(jacobian)
    if not is_symbolic_dim(size) and size > site.interpreter.most_bytes:
        raise site.error(
            f"the Jacobian of `{site.node.label}` would take {size / 1e12:.3g} TB, for "
            f"{sparsity.width(jacobian)} directions of an array of shape {site.shape}",
            "Pass a `chunk_size`, split the directions over devices with `axis_name`, or estimate "
            "with `stochastic_laplacian`. `sparselap.explain` shows where the sparsity ends.",
        )


def unsound_scan(location: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{location}: {what} needs `lax.scan`, but under `jax_scan3` JAX can drop a scan from the "
        "compiled program, and cannot batch one. Turn `jax_scan3` off."
    )


def _refuse_references(node: Node) -> None:
    """What is written to a mutable array would come back without its derivatives."""
    names = (
        map(compat.name, compat.equations(node.eqn)) if compat.scan_is_unsound() else [node.name]
    )
    if "Scan3" in names and (node.has_reference or any(v.tracked for v in node.inputs)):
        raise unsound_scan(node.location, "this loop")
    if node.has_reference and any(value.tracked for value in node.inputs):
        raise NotImplementedError(
            f"{node.location}: `{node.label}` puts a value that depends on the input into a "
            "mutable array reference, where its derivatives cannot be followed. Use "
            "`array.at[...]` instead, or store `jax.lax.stop_gradient(value)`."
        )
