"""The interpreter walks a graph, and applies a rule to each node that needs derivatives.

A walk first goes backwards from the outputs, and picks the rules. Then it goes forwards. Take
`sin(x) * floor(x)`. The product and the sine get rules, which turn their operands' jets into their
own. `floor` has no derivatives, so it is applied to the value alone, and the product's rule sees
its result as a jet with a zero Jacobian.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive

from sparselap import compat, sparsity
from sparselap.interpreter import activity
from sparselap.interpreter.activity_masks import ActivityMask
from sparselap.interpreter.flattening import AnyJaxpr, flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Params, Value, is_inexact
from sparselap.interpreter.jet import Jet, Result, lossy, value_of
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.static import freeze_rounded, static_value
from sparselap.sparsity import Contraction, Directions, Jacobian

# A rule returns a jet, or a list with a jet or a plain array for each output.
Outputs = Jet | Sequence[Result]


class VariadicRule(Protocol):
    """This is the type of a rule for any number of operands."""

    def __call__(self, site: "Site", /, *operands: Jet) -> Outputs:
        """Return the jet of the equation's output, or one for each of several outputs."""


# A rule takes the site of a node, and a jet for each operand.
Rule = (
    Callable[["Site", Jet], Outputs]
    | Callable[["Site", Jet, Jet], Outputs]
    | Callable[["Site", Jet, Jet, Jet], Outputs]
    | VariadicRule
)
# Applies the rule that was chosen for a site, and returns a result for each output.
Apply = Callable[["Site", Sequence[Jet]], list[Result]]
Observer = Callable[[Apply, "Site", Sequence[Jet]], list[Result]]
# Runs a given interpreter over the user's function, and returns a result for each output.
Walk = Callable[["Interpreter"], list[Result]]


class Match(NamedTuple):
    """A match is the rule for a node, with the values that the rule takes as operands.

    Those may lie further upstream than the node's inputs. The nodes in between then compute only
    their values.
    """

    rule: Rule
    operands: Sequence[Value]
    # If false, the node's own derivative may be wrong, and so gives no activity mask.
    has_mask: bool = True


# Looks upstream of a node for steps that one rule can take together, such as a softmax.
Matcher = Callable[[Node], Match | None]


class PrimitiveWithRule(Primitive):
    """A primitive of an optional package brings its own rule, since no table can name it."""

    def __init__(self, name: str, rule: Rule) -> None:
        super().__init__(name)
        self.rule = rule


@dataclass(frozen=True)
class RuleSet:
    """A rule set holds all the rules that an interpreter chooses from."""

    matchers: Sequence[Matcher]
    by_name: Mapping[str, Rule]
    fallback: Rule

    def match(self, node: Node) -> Match:
        """Choose the node's rule: the first matcher's, else its primitive's, else the fallback."""
        if isinstance(node.eqn.primitive, PrimitiveWithRule):
            return Match(node.eqn.primitive.rule, node.inputs)
        found = next(filter(None, (matcher(node) for matcher in self.matchers)), None)
        return found or Match(self.by_name.get(node.name, self.fallback), node.inputs)


@dataclass(frozen=True)
class Interpreter:
    """An interpreter is a set of rules with the settings of one walk. `run` does the walk."""

    rules: RuleSet
    directions: Directions
    jacobian_precision: str | None = None  # For products of a Jacobian with a constant matrix.
    # `observe(apply, site, operands)` runs each rule, as `apply(site, operands)`.
    observe: Observer = lambda apply, *args: apply(*args)
    # Whether the equations of a `custom_jvp` rule keep that rule's lines, or take the call's.
    lines_in_rules: bool = False
    effects: bool = True  # If false, nested jaxprs drop their prints, which also run elsewhere.
    second_order: bool = True  # If false, only Jacobians are needed.
    varying: frozenset[Hashable] = frozenset()  # Mesh axes along which the input differs.
    depth: int = 0  # How many derivative rules enclose this walk.
    copies: int = 1  # How many times the unrolled loops around this walk repeat it.
    # `hook(walk, interpreter)` runs in place of `walk(interpreter)`, the walk of the user's whole
    # function. It may add rules, and rewrite the equations that the walk makes.
    hook: Callable[[Walk, "Interpreter"], list[Result]] | None = None
    most_bytes: float = math.inf  # A larger Jacobian is refused.

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Result],
        first_order: frozenset[Node] = frozenset(),
        zeros: frozenset[Value] = frozenset(),
        wanted: Sequence[Value] | None = None,
        nested: bool = False,
    ) -> list[Result]:
        """Walk `graph`. Return a jet for each output that has derivatives, and else a plain array.

        Nodes in `first_order` skip their Laplacians, values in `zeros` are known to be zero, and
        only the outputs in `wanted` (by default, all) need derivatives. If the graph is `nested` in
        control flow, the jets that it returns keep their activity masks.
        """
        for node in sorted(graph.nodes, key=lambda node: node.name != "Scan3"):
            _refuse_mutable_arrays(node)
        matches = self._plan(graph, set(graph.outputs if wanted is None else wanted))
        steps = graph.steps(lambda node: [*node.inputs, *matches.get(node, _NO_MATCH).operands])
        env = dict(zip(graph.inputs, inputs, strict=True))
        following = activity.needed(graph, nested)
        masks = {value: item.active for value, item in env.items() if isinstance(item, Jet)}

        def read(value: Value) -> Result:
            return env[value] if value.constant is None else value.constant

        for node, expired in steps:
            values = [value_of(read(value)) for value in node.inputs]
            rule, operands, has_mask = matches.get(node, _NO_MATCH)
            with_line = not (self.lines_in_rules and node.name == "custom_jvp_call")
            with node.source(with_line), node.blamed():
                if node in following and has_mask:
                    known = {value: masks.get(value) for value in node.inputs if value.tracked}
                    found = activity.of_outputs(node, values, known)
                    masks.update(zip(node.outputs, found, strict=True))
                if any(isinstance(read(value), Jet) for value in operands):
                    jets = [self.as_jet(read(v), v, v in zeros, masks.get(v)) for v in operands]
                    own = replace(self, second_order=False) if node in first_order else self
                    results: Sequence[Result] = self.observe(
                        partial(_apply, rule), Site(own, node, values), jets
                    )
                else:
                    results = node.bind(*values)
            env.update(zip(node.outputs, lossy(None, results), strict=True))
            if node.has(Trait.CONTROL_FLOW):
                masks |= {v: y.active for v in node.outputs if isinstance(y := env[v], Jet)}
            for value in expired:
                env.pop(value, None)
                masks.pop(value, None)
        return [
            replace(y, active=masks.get(value) if nested else None) if isinstance(y, Jet) else y
            for value, y in zip(graph.outputs, map(read, graph.outputs), strict=True)
        ]

    def as_jet(
        self, item: Result, like: Value, value_is_zero: bool = False, active: ActivityMask = None
    ) -> Jet:
        """Return `item` as a jet. A plain array gets zero derivatives, and the type of `like`."""
        if not isinstance(item, Jet):
            value = jnp.asarray(item, like.dtype) if is_inexact(like.aval) else item
            item = Jet(value, Jacobian(self.directions, like.shape, like.dtype), tracked=False)
        return replace(item, value_is_zero=value_is_zero or item.value_is_zero, active=active)

    def _plan(self, graph: Graph, wanted: set[Value]) -> dict[Node, Match]:
        """Choose the rule for each node whose derivatives reach a wanted value."""
        matches = {}
        for node in reversed(graph.nodes):
            if any(value.tracked and value in wanted for value in node.outputs):
                with node.blamed():
                    matches[node] = self.rules.match(node)
                wanted.update(matches[node].operands)
        return matches


def _apply(rule: Rule, site: "Site", operands: Sequence[Jet]) -> list[Result]:
    """Apply `rule`, and bring each result's derivatives to the shape and type of its output."""

    def finished(result: Result, output: Value) -> Result:
        """Give `result` the shape and type of `output`, or drop derivatives that it lacks."""
        if not (isinstance(result, Jet) and result.tracked and output.tracked):
            return value_of(result)
        laplacian = result.laplacian if site.interpreter.second_order else None
        if laplacian is not None:
            laplacian = jnp.broadcast_to(laplacian.astype(output.dtype), output.shape)
            laplacian = compat.vary_like(laplacian, output.aval)
        jacobian = sparsity.convert(result.jacobian, output.dtype)
        _refuse_a_huge_jacobian(site, jacobian)
        jacobian = sparsity.broadcast(jacobian, output.shape)
        return Jet(result.value, jacobian, laplacian, active=result.active, loss=result.loss)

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


_NO_MATCH = Match(lambda *_: (), ())


@dataclass(frozen=True)
class Site:
    """A site is one node as its rule sees it: with its inputs' values, and the interpreter."""

    interpreter: Interpreter
    node: Node
    arguments: list[Array] = field(repr=False)  # The values of the node's inputs.

    @property
    def params(self) -> Params:
        """Return the equation's parameters."""
        return self.node.params

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the first output."""
        return self.node.outputs[0].shape

    @cached_property
    def values(self) -> list[Array]:
        """Compute the outputs by the user's equation, so that an outer `grad` sees their rules."""
        return self.node.bind(*self.arguments)

    @property
    def value(self) -> Array:
        """Return the value of the first output."""
        return self.values[0]

    def static(self, position: int) -> np.ndarray | None:
        """Return the node's input at `position` if it is known at trace time, and else None."""
        return static_value(self.node.inputs[position])

    def inner(self, a: Jacobian, b: Jacobian, form: Contraction | None = None) -> Array | None:
        """Return Σ_d a[d] b[d] over the directions, element by element or as the einsum `form`.

        Return None, which stands for zero, if that is zero or if only Jacobians are needed.
        """
        return sparsity.inner(a, b, form) if self.interpreter.second_order else None

    def interpret(self, fn: Callable[..., object], *operands: Jet) -> list[Result]:
        """Differentiate `fn`, another way of writing this node, in the node's place."""
        jaxpr = jax.make_jaxpr(fn)(*(value.aval for value in self.node.inputs))
        return self.call(jaxpr, [plain(jet) for jet in operands], self.node.inputs)

    def rewritten(self, fn: Callable[..., Array], *operands: Jet) -> Jet:
        """Return the output's jet, with the derivatives of `fn` and the equation's own value.

        `fn` takes an array for each of `operands`, and computes the same single output from other
        primitives. It must not use this equation's primitive, whose rule would call itself.
        """
        (result,) = self.interpret(fn, *operands)
        assert isinstance(result, Jet)
        return Jet(self.value, result.jacobian, result.laplacian)

    def call(
        self, jaxpr: AnyJaxpr, inputs: Sequence[Result], same: Sequence[Value] = ()
    ) -> list[Result]:
        """Walk a nested jaxpr on `inputs`.

        Its first inputs are the values `same` of this graph, so they are static if those are.
        """
        graph = self.flatten(jaxpr, inputs, same)
        return self.interpreter.run(graph, inputs, nested=self.node.has(Trait.CONTROL_FLOW))

    def flatten(
        self, jaxpr: AnyJaxpr, inputs: Sequence[Result], same: Sequence[Value] = ()
    ) -> Graph:
        """Return the graph that `call` would walk."""
        values = [*(value.as_input() for value in same), *new_inputs(jaxpr)[len(same) :]]
        for value, item in zip(values, inputs, strict=True):
            value.tracked = isinstance(item, Jet)
        graph = flatten(jaxpr, values, self.node, self.interpreter.effects)
        return freeze_rounded(graph) if self.interpreter.effects else graph

    def error(self, cause: str, remedy: str) -> NotImplementedError:
        """Return an error that names the user's line, the cause and the remedy."""
        return NotImplementedError(f"{self.node.location}: {cause}. {remedy}")


@contextmanager
def default_settings() -> Iterator[None]:
    """Restore JAX's default promotion rules, which our rules rely on, and allow transfers.

    Only the user's code is traced under their settings. Indices and masks are worked out on the
    host, which is no transfer of the user's data.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def plain(jet: Jet) -> Result:
    """Return the jet itself if it may have derivatives, and else its plain value."""
    return jet if jet.tracked else jet.value


def _refuse_a_huge_jacobian(site: Site, jacobian: Jacobian) -> None:
    """Raise if a rule's Jacobian would take more memory than any device has."""
    size = sparsity.stored_bytes(jacobian)
    if not is_symbolic_dim(size) and size > site.interpreter.most_bytes:
        raise site.error(
            f"the Jacobian of `{site.node.label}` would take {size / 1e12:.3g} TB, for "
            f"{sparsity.width(jacobian)} directions of an array of shape {site.shape}",
            "Pass a `chunk_size`, split the directions over devices with `axis_name`, or estimate "
            "with `stochastic_laplacian`. `sparselap.explain` shows where the sparsity ends.",
        )


def unsound_scan(location: str, what: str) -> NotImplementedError:
    """Return the error for `what`, which needs a scan although `jax_scan3` is on."""
    return NotImplementedError(
        f"{location}: {what} needs `lax.scan`, but under `jax_scan3` JAX can drop a scan from the "
        "compiled program, and cannot batch one. Turn `jax_scan3` off."
    )


def _refuse_mutable_arrays(node: Node) -> None:
    """Raise if `node` writes derivatives to a mutable array, which would lose them."""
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
