"""This file decides how a walk is traced: as it is, in windows, or for a later choice of blocks.

A `chunk_size` or an `axis_name` settles it. By default, the walk of one walker is traced into one
equation (`primitive.py`), which gets its blocks of walkers when it is lowered (`batches.py`).

One walker alone may be too large for a CPU's cache. The function is then walked a second time, in
windows: with 126 directions and a largest dense Jacobian of 16 MB, in 6 windows of 21 directions.
The equation holds both walks, and other platforms take the first.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.extend.core import jaxpr_as_fun

from sparselap import compat, sparsity
from sparselap.interpreter.closures import Traced
from sparselap.interpreter.execution import primitive
from sparselap.interpreter.execution.devices import Devices
from sparselap.interpreter.execution.windows import in_windows
from sparselap.interpreter.graph import Graph, Value
from sparselap.interpreter.jet import Jet, Result, is_jet, value_of
from sparselap.interpreter.location import user_line
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.walk import Apply, Interpreter, Site, unsound_scan
from sparselap.sparsity import Directions

# On a CPU, a window whose largest Jacobian has about this many bytes stays in the cache.
_WINDOW = 3 * 2**20
# With fewer directions in a window, or fewer windows, the loop costs more than it saves.
_FEWEST_DIRECTIONS, _FEWEST_WINDOWS = 12, 3
_MOST_DIRECTIONS = 24  # Several walkers share the cache, and a wider window gains nothing.
# A walker whose Jacobians have no more numbers than this each is too small to gain from blocks.
_TINY = 64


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
    """Return the results of `program.walk(interpreter)`, in parts where asked for or faster."""
    count, graph = interpreter.directions.count, program.graph
    devices = None if axis_name is None else Devices.along(axis_name, graph)
    if chunk_size is None and not devices and not _is_small(interpreter.directions, program):
        return _scheduled(interpreter, program)
    loops = chunk_size is not None and chunk_size < count
    if not (loops or (devices and count)):
        return program.walk(interpreter)
    if loops and compat.scan_is_unsound():
        raise unsound_scan(user_line(), "`chunk_size`")
    if loops:
        _refuse_repeated_callbacks(graph)
    return in_windows(interpreter, program.walk, int(chunk_size or count), devices)


def _is_small(directions: Directions, program: Program) -> bool:
    """Return whether the program needs no loop even if it is dense, whatever the batch may be.

    Arrays that are no tracers belong to no batch. A symbolic size counts as small.
    """
    arrays = *program.values, *program.traced.captured
    may_be_batched = any(isinstance(x, jax.core.Tracer) for x in arrays)
    numbers = directions.count * directions.largest
    return is_symbolic_dim(numbers) or numbers <= (_TINY if may_be_batched else _WINDOW // 8)


def _scheduled(interpreter: Interpreter, program: Program) -> list[Result]:
    """Trace the walk, in windows too if a CPU needs them, and leave the rest to the primitive."""
    sizes, directions = [0], interpreter.directions
    observe = interpreter.observe if interpreter.hook or directions.for_matrix else _for_training

    def measured(apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
        results = observe(apply, site, operands)
        sizes.extend(sparsity.dense_bytes(y.jacobian) for y in results if is_jet(y))
        return results

    walk = partial(program.walk, replace(interpreter, observe=measured))
    jaxpr, shapes = jax.make_jaxpr(walk, return_shape=True)()
    size = None if jaxpr.effects else _window_size(directions, program, sizes)

    def whole() -> list[Result]:
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())

    def windowed(size: int) -> list[Result]:
        plain = replace(interpreter, hook=None, observe=_for_training)
        return in_windows(plain, program.walk, size)

    # A derivative rule that closes over a tracer has to run while that is alive.
    if program.traced.rules_capture or not primitive.can_wait(jaxpr):
        return windowed(size) if size else whole()
    if size:
        jaxpr, (shapes, _) = jax.make_jaxpr(
            lambda: (windowed(size), [_densified(directions, y) for y in whole()]),
            return_shape=True,
        )()
    results = jax.tree.unflatten(jax.tree.structure(shapes), primitive.bind(jaxpr, size))
    return _shown_to_checkify(program, results)


def _shown_to_checkify(program: Program, results: Sequence[Result]) -> list[Result]:
    """Add equations for `checkify`, which knows only JAX's primitives and cannot enter ours.

    One copy of the function shows it the inner steps and the indices, and subtracting zero shows
    it a NaN in the `results`. Without `checkify`, JAX drops the first and XLA the second.
    """
    if not isinstance(lax.iota(np.int32, 1), jax.core.Tracer):  # No jaxpr is being traced.
        return list(results)
    arrays = [*program.values, *map(value_of, program.traced.captured)]
    program.graph.evaluate(*lax.stop_gradient(arrays))
    return [
        replace(y, value=y.value - 0, laplacian=None if y.laplacian is None else y.laplacian - 0)
        if is_jet(y)
        else y
        for y in results
    ]


def _window_size(directions: Directions, program: Program, sizes: Sequence[int]) -> int | None:
    """Return the directions in a CPU's window, for dense Jacobians of `sizes` bytes, or None.

    Control flow would repeat its values and sparse terms in every window. On an explicit mesh, JAX
    cannot batch every loop. The windows of an output's Jacobian are joined, which must not make the
    largest array of all.
    """
    count, metric = directions.count, directions.metric
    outputs = [count * y.aval.size * y.dtype.itemsize for y in program.wanted if y.tracked]
    if (
        any(map(is_symbolic_dim, (*sizes, *outputs)))
        or max(sizes) <= _FEWEST_WINDOWS * _WINDOW
        or max(sizes) < max(outputs, default=0)
        or count < _FEWEST_WINDOWS * _FEWEST_DIRECTIONS
        or (metric and metric.is_full)
        or directions.for_matrix
        or jax.default_backend() != "cpu"
        or compat.scan_is_unsound()
        or any(jax.typeof(x).sharding.mesh.explicit_axes for x in program.values)
        or any(node.eqn.effects or node.has(Trait.CONTROL_FLOW) for node in program.graph.nodes)
    ):
        return None
    size = min(max(_FEWEST_DIRECTIONS, count * _WINDOW // max(sizes)), _MOST_DIRECTIONS)
    # A window may be a quarter smaller, if the last one then has fewer empty directions.
    return min(range(size, size - size // 4 - 1, -1), key=lambda n: -count % n)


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
