"""Whether a walk runs in windows, and in how large ones."""

import math
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import jaxpr_as_fun

from sparselap import sparsity
from sparselap.interpreter import compat
from sparselap.interpreter.graph import Graph
from sparselap.interpreter.jet import Jet, is_jet
from sparselap.interpreter.walk import Interpreter
from sparselap.interpreter.windows import CONTROL_FLOW, Walk, in_windows

# On a CPU, a dense Jacobian of more bytes than this is faster in windows, which stay in cache.
_CACHE = 2**21
# A window has at least this many directions and bytes, or each operation's overhead would show.
_FEWEST, _SMALLEST = 16, 2**19


def run(
    interpreter: Interpreter, graph: Graph, walk: Walk, chunk_size: int | None
) -> list[Jet | Any]:
    """`walk(interpreter)`, which interprets `graph`."""
    # `vmap` over sharded walkers can batch a loop only if all the loop's arrays know their mesh.
    on_mesh = compat.on_mesh_of([value.aval for value in graph.inputs])
    if chunk_size is None and _may_pay(interpreter, graph):
        with on_mesh:
            return _as_suits_the_platform(interpreter, walk)
    if chunk_size is None or chunk_size >= interpreter.directions.count:
        return walk(interpreter)
    _refuse_repeated_callbacks(graph)
    with on_mesh:
        return in_windows(interpreter, walk, int(chunk_size))


def _may_pay(interpreter: Interpreter, graph: Graph) -> bool:
    """Control flow would repeat its values and sparse terms in every window. And a user who sets
    the threshold gets no loop that they did not ask for."""
    count = interpreter.directions.count
    tracked = [v for node in graph.nodes for v in node.outputs if v.tracked]
    sizes = [math.prod(value.shape) * value.dtype.itemsize for value in tracked]
    return (
        interpreter.directions.threshold == "auto"
        and not any(map(is_symbolic_dim, (count, *sizes)))
        and count >= 3 * _FEWEST
        and count * max(sizes, default=0) > _CACHE
        and jax.default_backend() == "cpu"
        and not any(node.eqn.effects or node.name in CONTROL_FLOW for node in graph.nodes)
    )


def _as_suits_the_platform(interpreter: Interpreter, walk: Walk) -> list[Jet | Any]:
    """Windows on a CPU if some dense Jacobian turns out large, and none on any other platform."""
    sizes = [0]
    watching = replace(
        interpreter, observe=lambda jet: sizes.append(sparsity.dense_bytes(jet.jacobian))
    )
    jaxpr, shapes = jax.make_jaxpr(lambda: walk(watching), return_shape=True)()

    def whole() -> list[Jet | Any]:
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())

    directions = interpreter.directions
    outgrown = any(_outgrows(y, max(sizes)) for y in shapes if is_jet(y))
    if max(sizes) <= _CACHE or outgrown or jaxpr.effects:  # A user's rule may have added effects.
        return whole()
    size = max(_FEWEST, directions.count * _SMALLEST // max(sizes))

    def densified(y: Jet | Any) -> Jet | Any:
        if not is_jet(y):
            return y
        return Jet(
            y.value,
            sparsity.from_dense(directions, sparsity.densify(y.jacobian)),
            y.full_laplacian(),
        )

    return lax.platform_dependent(
        cpu=lambda: in_windows(interpreter, walk, size),
        default=lambda: list(map(densified, whole())),
    )


def _outgrows(output: Jet, limit: int) -> bool:
    """Whether joining the windows of an output's Jacobian would make the largest array of all."""
    jacobian = output.jacobian
    return jacobian.directions.count * math.prod(jacobian.shape) * jacobian.dtype.itemsize > limit


def _refuse_repeated_callbacks(graph: Graph) -> None:
    for node in graph.nodes:
        _, *nested = compat.equations(node.eqn)
        if any(v.tracked for v in node.outputs) and any(
            e.primitive.name == "io_callback" for e in nested
        ):
            raise NotImplementedError(
                f"{node.location}: `{node.name}` holds an `io_callback`, which each window of "
                "directions would call again. Move the callback out of it, or drop `chunk_size`."
            )
