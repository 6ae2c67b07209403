"""Whether a walk runs in windows, and in how large ones."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.export import is_symbolic_dim
from jax.extend.core import jaxpr_as_fun

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.devices import Devices
from sparselap.interpreter.graph import CONTROL_FLOW, Graph, Value
from sparselap.interpreter.jet import Jet, is_jet
from sparselap.interpreter.location import user_line
from sparselap.interpreter.walk import Apply, Interpreter, Site, unsound_scan
from sparselap.interpreter.windows import Walk, in_windows
from sparselap.sparsity import Jacobian

# On a CPU, a window of about this many bytes, over all walkers, stays in the cache.
_CACHE = 3 * 2**20
# With fewer directions in a window, or fewer windows, the loop costs more than it saves.
_FEWEST_DIRECTIONS, _FEWEST_WINDOWS = 12, 3
# Up to this many bytes of dense Jacobians in all, a backward pass does not repeat their products.
_KEPT = 2**29


def run(
    interpreter: Interpreter,
    graph: Graph,
    walk: Walk,
    chunk_size: int | None,
    axis_name: Hashable | None,
    inputs: Sequence[Array],
) -> list[Jet | Any]:
    """`walk(interpreter)`, which interprets `graph` at `inputs`."""
    count = interpreter.directions.count
    devices = None if axis_name is None else Devices.along(axis_name, graph)
    if chunk_size is None and not devices and _may_loop(interpreter, graph):
        walkers, values = _walkers(inputs), (v for node in graph.nodes for v in node.outputs)
        sizes = [walkers * _dense_bytes(interpreter, value) for value in values if value.tracked]
        if not any(map(is_symbolic_dim, sizes)) and _pays(max(sizes, default=0)):
            return _as_suits_the_platform(interpreter, walk, walkers)
    loops = chunk_size is not None and chunk_size < count
    if not (loops or (devices and count)):
        return walk(interpreter)
    if loops and compat.scan_is_unsound():
        raise unsound_scan(user_line(), "`chunk_size`")
    if loops:
        _refuse_repeated_callbacks(graph)
    return in_windows(interpreter, walk, int(chunk_size or count), devices)


def _may_loop(interpreter: Interpreter, graph: Graph) -> bool:
    """Control flow would repeat its values and sparse terms in every window. And a user who sets
    the threshold gets no loop that they did not ask for. On an explicit mesh, JAX cannot batch
    every loop."""
    count = interpreter.directions.count
    return (
        interpreter.directions.threshold == "auto"
        and not is_symbolic_dim(count)
        and count >= _FEWEST_WINDOWS * _FEWEST_DIRECTIONS
        and jax.default_backend() == "cpu"
        and not compat.scan_is_unsound()
        and not any(value.aval.sharding.mesh.explicit_axes for value in graph.inputs)
        and not any(node.eqn.effects or node.name in CONTROL_FLOW for node in graph.nodes)
    )


def _pays(dense_bytes: int) -> bool:
    return dense_bytes > _FEWEST_WINDOWS * _CACHE


def _dense_bytes(interpreter: Interpreter, like: Value | Jacobian) -> int:
    return interpreter.directions.count * math.prod(like.shape) * like.dtype.itemsize


def _walkers(inputs: Sequence[Array]) -> int:
    """How many examples the `vmap`s around us map `inputs` over. One beyond a `jit` is not seen."""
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


def _as_suits_the_platform(interpreter: Interpreter, walk: Walk, walkers: int) -> list[Jet | Any]:
    """Windows on a CPU if some dense Jacobian turns out large, and none on any other platform."""
    sizes = [0]

    def measured(apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Jet | Any]:
        results = apply(site, operands)
        sizes.extend(sparsity.dense_bytes(y.jacobian) for y in results if is_jet(y))
        return results

    watching = replace(interpreter, observe=measured)
    jaxpr, shapes = jax.make_jaxpr(lambda: walk(watching), return_shape=True)()

    def whole() -> list[Jet | Any]:
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())

    directions, largest = interpreter.directions, max(sizes)
    # The windows of an output's Jacobian are joined, which must not make the largest array of all.
    outgrown = any(_dense_bytes(interpreter, y.jacobian) > largest for y in shapes if is_jet(y))
    if not _pays(walkers * largest) or outgrown or jaxpr.effects:  # A user's rule may add effects.
        return whole()
    size = max(_FEWEST_DIRECTIONS, directions.count * _CACHE // (walkers * largest))

    # A window may be a quarter smaller, if the last one then has fewer empty directions.
    size = min(range(size, size - size // 4 - 1, -1), key=lambda n: -directions.count % n)
    small = walkers * sum(sizes) <= _KEPT

    def densified(y: Jet | Any) -> Jet | Any:
        if not is_jet(y):
            return y
        return Jet(
            y.value,
            sparsity.from_dense(directions, sparsity.densify(y.jacobian)),
            y.full_laplacian(),
        )

    return lax.platform_dependent(
        cpu=lambda: in_windows(replace(interpreter, kernels=False), walk, size, keep_dots=small),
        default=lambda: list(map(densified, whole())),
    )


def _refuse_repeated_callbacks(graph: Graph) -> None:
    for node in graph.nodes:
        _, *nested = compat.equations(node.eqn)
        if any(v.tracked for v in node.outputs) and any(
            e.primitive.name == "io_callback" for e in nested
        ):
            raise NotImplementedError(
                f"{node.location}: `{node.label}` holds an `io_callback`, which each window of "
                "directions would call again. Move the callback out of it, or drop `chunk_size`."
            )
