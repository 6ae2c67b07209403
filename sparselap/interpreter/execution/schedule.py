"""This file decides whether a walk runs in windows of directions, and in how large ones.

A `chunk_size` or an `axis_name` settles it. By default, a CPU gets windows that fit in its cache:
with 126 directions, and a largest dense Jacobian of 16 MB over all walkers, that is 6 windows of 21
directions. Other platforms get no loop.

The number of walkers comes from the rule of a `custom_vmap`, which JAX calls while it traces. The
Jacobians' sizes come from a walk up to the first dense one that is large. The windows then sit in
the CPU branch of a `lax.platform_dependent`. The other branch is walked only if it is lowered or
differentiated (see `deferred.py`), unless a later walk might differ, as with a user's own rule.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.export import is_symbolic_dim
from jax.extend.core import jaxpr_as_fun

from sparselap import compat, sparsity
from sparselap.interpreter.closures import Traced
from sparselap.interpreter.execution import deferred
from sparselap.interpreter.execution.devices import Devices
from sparselap.interpreter.execution.windows import in_windows
from sparselap.interpreter.graph import Graph, Node, Value, downstream
from sparselap.interpreter.jet import Jet, Result, is_jet
from sparselap.interpreter.location import user_line
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.walk import Apply, Interpreter, Site, default_settings, unsound_scan
from sparselap.sparsity import Directions, Jacobian

# On a CPU, a window of about this many bytes, over all walkers, stays in the cache.
_CACHE = 3 * 2**20
# With fewer directions in a window, or fewer windows, the loop costs more than it saves.
_FEWEST_DIRECTIONS, _FEWEST_WINDOWS = 12, 3
# Up to this many bytes of dense Jacobians in all, a backward pass does not repeat their products.
_KEPT = 2**29


@dataclass(frozen=True)
class Program:
    """A program is a traced function, the point to walk it at, and the outputs to differentiate."""

    traced: Traced
    values: Sequence[Array]
    seeds: Callable[[Directions], list[Jet]]  # The jets at `values`.
    wanted: Sequence[Value]

    @property
    def graph(self) -> Graph:
        return self.traced.graph

    def walk(self, interpreter: Interpreter) -> list[Result]:
        """Walk the function once, for the interpreter's directions and through its hook if it has
        one."""

        def plain(interpreter: Interpreter) -> list[Result]:
            inputs = [*self.seeds(interpreter.directions), *self.traced.captured]
            return interpreter.run(self.graph, inputs, wanted=self.wanted)

        return interpreter.hook(plain, interpreter) if interpreter.hook else plain(interpreter)


def run(
    interpreter: Interpreter, program: Program, chunk_size: int | None, axis_name: Hashable | None
) -> list[Result]:
    """Return the results of `program.walk(interpreter)`, in windows where asked for or faster."""
    count, graph = interpreter.directions.count, program.graph
    devices = None if axis_name is None else Devices.along(axis_name, graph)
    if chunk_size is None and not devices and _may_loop(interpreter, program):
        walkers = _walkers(program.values)
        sizes = [walkers * size for size in _if_dense(interpreter, graph.nodes)]
        if not any(map(is_symbolic_dim, sizes)) and _pays(max(sizes, default=0)):
            return _as_suits_the_platform(interpreter, program, walkers)
    loops = chunk_size is not None and chunk_size < count
    if not (loops or (devices and count)):
        return program.walk(interpreter)
    if loops and compat.scan_is_unsound():
        raise unsound_scan(user_line(), "`chunk_size`")
    if loops:
        _refuse_repeated_callbacks(graph)
    return in_windows(interpreter, program.walk, int(chunk_size or count), devices)


def _may_loop(interpreter: Interpreter, program: Program) -> bool:
    """Return whether this walk may get windows that the user has not asked for.

    Control flow would repeat its values and sparse terms in every window. A user who sets the
    threshold gets no loop by default. On an explicit mesh, JAX cannot batch every loop.
    """
    count = interpreter.directions.count
    return (
        interpreter.directions.threshold == "auto"
        and not is_symbolic_dim(count)
        and count >= _FEWEST_WINDOWS * _FEWEST_DIRECTIONS
        and jax.default_backend() == "cpu"
        and not compat.scan_is_unsound()
        and not any(jax.typeof(x).sharding.mesh.explicit_axes for x in program.values)
        and not any(
            node.eqn.effects or node.has(Trait.CONTROL_FLOW) for node in program.graph.nodes
        )
    )


def _pays(dense_bytes: int) -> bool:
    """Return whether a dense Jacobian of this size is large enough for windows to be faster."""
    return dense_bytes > _FEWEST_WINDOWS * _CACHE


def _dense_bytes(interpreter: Interpreter, like: Value | Jacobian) -> int:
    """Return the bytes of a dense Jacobian for an array of the shape and dtype of `like`."""
    return interpreter.directions.count * math.prod(like.shape) * like.dtype.itemsize


def _if_dense(interpreter: Interpreter, nodes: Sequence[Node]) -> list[int]:
    """Return the bytes that each Jacobian of `nodes` would take if it were dense."""
    return [_dense_bytes(interpreter, v) for node in nodes for v in node.outputs if v.tracked]


def _walkers(inputs: Sequence[Array]) -> int:
    """Return the batch size of the `vmap`s around this trace that map `inputs`.

    A `vmap` outside an enclosing `jit` is not seen.
    """
    sizes = []

    @custom_vmap
    def probe(arrays: Sequence[Array]) -> None:
        pass

    @probe.def_vmap
    def _(size: int, _batched: Any, arrays: Sequence[Array]) -> tuple[None, None]:
        sizes.append(size)
        return probe(arrays), None

    probe(lax.stop_gradient(inputs))
    return math.prod(sizes)


class _Stop(BaseException):
    """This exception ends a walk at a node. A rule that catches errors must let it pass."""


def _measuring(
    interpreter: Interpreter, sizes: list[int], enough: Callable[[Node], bool] = lambda _: False
) -> Interpreter:
    """Return an interpreter that appends the bytes of each dense Jacobian to `sizes`.

    It raises `_Stop` after the first node for which `enough(node)` holds.
    """

    def measured(apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
        results = interpreter.observe(apply, site, operands)
        sizes.extend(sparsity.dense_bytes(y.jacobian) for y in results if is_jet(y))
        if enough(site.node):
            raise _Stop(site.node)
        return results

    return replace(interpreter, observe=measured)


def _for_training(apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
    """Apply a rule, and if it is a dot's, make `grad` store its dense Jacobian's cotangent.

    The weights' gradient needs a transposed copy of that cotangent. XLA would fuse the cotangent's
    arithmetic into the copy, which then takes several times as long.
    """
    return [
        replace(y, jacobian=jax.tree.map(sparsity.cpu_cotangent_barrier, y.jacobian))
        if site.node.name == "dot_general" and is_jet(y) and sparsity.is_dense(y.jacobian)
        else y
        for y in apply(site, operands)
    ]


def _as_suits_the_platform(
    interpreter: Interpreter, program: Program, walkers: int
) -> list[Result]:
    """Walk in windows on a CPU if a dense Jacobian turns out large, and without on other platforms.

    Only a walk shows what turns dense. It stops at the first large Jacobian, and what follows from
    that one is taken to be dense too. Other platforms then get their walk when they need it.
    """
    sizes, nodes, directions = [0], program.graph.nodes, interpreter.directions
    # The windows of an output's Jacobian are joined, which must not make the largest array of all.
    least = max((_dense_bytes(interpreter, y) for y in program.wanted if y.tracked), default=0)
    stops = set(nodes if _may_wait(interpreter, program) else ())

    def pays() -> bool:
        return _pays(walkers * max(sizes)) and max(sizes) >= least

    def watched() -> list[Result] | None:
        """Walk without windows and record the sizes. Return None if the walk was stopped early."""
        try:
            return program.walk(_measuring(interpreter, sizes, lambda n: n in stops and pays()))
        except _Stop as stop:  # Caught inside the trace, which JAX would otherwise never free.
            sizes.extend(_if_dense(interpreter, list(downstream(nodes, stop.args[0].outputs))))
            return None

    jaxpr, shapes = jax.make_jaxpr(watched, return_shape=True)()

    def unwindowed() -> list[Result]:
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())

    # A user's rule may add effects.
    if shapes is not None and (jaxpr.effects or not pays()):
        return unwindowed()
    size = max(_FEWEST_DIRECTIONS, directions.count * _CACHE // (walkers * max(sizes)))
    # A window may be a quarter smaller, if the last one then has fewer empty directions.
    size = min(range(size, size - size // 4 - 1, -1), key=lambda n: -directions.count % n)
    types: list[Any] = []

    def on_a_cpu() -> list[Result]:
        each: list[int] = []
        results = in_windows(
            _measuring(replace(interpreter, hook=None, observe=_for_training), each),
            program.walk,
            size,
            keep_dots=lambda: walkers * sum(each) * directions.count <= _KEPT * size,
        )
        types.append(jax.tree.map(jax.typeof, results))
        return results

    def elsewhere() -> list[Result]:
        if shapes is None:
            return _deferred_walk(interpreter, program, types[0])
        return [_densified(directions, y) for y in unwindowed()]

    # `vmap` batches each branch twice, but finds a `jit` in its cache the second time.
    return lax.platform_dependent(cpu=jax.jit(on_a_cpu), default=elsewhere)


def _may_wait(interpreter: Interpreter, program: Program) -> bool:
    """Return whether the walk may be put off until lowering, and still give the same.

    For that, its operands must be the only arrays that it reads, they must belong to no mesh, and
    no rule of the user's may run again in it.
    """
    arrays = *program.values, *program.traced.captured
    eqns = (eqn for node in program.graph.nodes for eqn in compat.equations(node.eqn))
    return not (
        interpreter.directions.metric
        or interpreter.hook
        or program.traced.rules_capture
        or any(not jax.typeof(x).sharding.mesh.empty for x in arrays)
        or any(compat.name(eqn) in ("custom_laplacian", "custom_vjp_call") for eqn in eqns)
    )


def _deferred_walk(interpreter: Interpreter, program: Program, types: Any) -> list[Result]:
    """Return results of these `types`, from a walk without windows that is traced on demand."""
    graph, wanted = program.graph, program.wanted  # `program` itself holds tracers.
    inputs = [*program.seeds(interpreter.directions), *program.traced.captured]
    operands, structure = jax.tree.flatten(inputs)

    def walk(*operands: Array) -> list[Array]:
        with default_settings():
            results = interpreter.run(graph, jax.tree.unflatten(structure, operands), wanted=wanted)
            return jax.tree.leaves([_densified(interpreter.directions, y) for y in results])

    leaves, results = jax.tree.flatten(types)
    return jax.tree.unflatten(results, deferred.call(walk, operands, leaves))


def _densified(directions: Directions, y: Result) -> Result:
    """Return `y` with a dense Jacobian and an explicit Laplacian, as windows return it."""
    if not is_jet(y):
        return y
    jacobian = sparsity.from_dense(directions, sparsity.densify(y.jacobian))
    return Jet(y.value, jacobian, y.full_laplacian())


def _refuse_repeated_callbacks(graph: Graph) -> None:
    """Raise if a loop over windows would call one of the user's `io_callback`s several times."""
    for node in graph.nodes:
        _, *nested = compat.equations(node.eqn)
        if any(v.tracked for v in node.outputs) and any(
            e.primitive.name == "io_callback" for e in nested
        ):
            raise NotImplementedError(
                f"{node.location}: `{node.label}` holds an `io_callback`, which each window of "
                "directions would call again. Move the callback out of it, or drop `chunk_size`."
            )
