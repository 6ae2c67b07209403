"""These rules keep a `cond`, a `switch` or a `checkpoint` as one, and transform its body."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from sparselap import compat
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Node, downstream, is_inexact, split
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.rules.jet_formats import (
    JetFormat,
    Packed,
    pack,
    trace_once,
    unpack,
    widened,
)
from sparselap.interpreter.walk import Rule, Site, plain

Branch = Callable[[], list[Packed]]


def _cond(site: Site, index: Jet, *operands: Jet) -> list[Result]:
    """Walk each branch that can be taken. An output gets the union of their sparsity patterns."""
    branches, platforms = site.params["branches"], site.params.get("branches_platforms")

    def run(k: int) -> list[Result]:
        return site.call(branches[k], [plain(jet) for jet in operands], site.node.inputs[1:])

    possible = list(range(len(branches)))
    if (known := site.static(0)) is not None:
        possible = [int(known.clip(0, len(branches) - 1))]
    elif platforms:
        # `jnp.diagonal` has a dense variant for Pallas kernels, which no XLA back end takes.
        possible = [k for k in possible if platforms[k] != ("mosaic",)]
    if len(possible) == 1 and not (platforms and platforms[possible[0]]):
        return run(possible[0])

    walks = {k: trace_once(partial(run, k)) for k in possible}
    formats = [JetFormat()] * len(site.node.outputs)
    for results, _ in walks.values():
        formats = widened(formats, results)

    def packed(k: int) -> list[Packed]:
        return pack(formats, walks[k][1]())

    if platforms:
        named = {
            name: partial(packed, k) for k in possible for name in platforms[k] or ("default",)
        }
        return unpack(formats, lax.platform_dependent(**named))
    return unpack(formats, _switch(index.value, [partial(packed, k) for k in possible]))


def _checkpoint(site: Site, *operands: Jet) -> list[Result]:
    """Walk the body inside a new checkpoint, so that an outer `grad` recomputes Jacobians too."""
    run = partial(
        site.call, site.params["jaxpr"], [plain(jet) for jet in operands], site.node.inputs
    )
    prevent_cse = np.any(site.params["prevent_cse"]).item()
    return jax.checkpoint(lambda: run(), prevent_cse=prevent_cse, policy=site.params["policy"])()


def _switch(index: Array, branches: Sequence[Branch]) -> list[Packed]:
    """Do what `lax.switch` does, even if the index belongs to a batch that is sharded.

    To batch the index, JAX gives each array that a branch closes over the index's type, and fails
    on one that has no mesh or is the same on all devices.
    """
    aval = jax.typeof(index)
    if compat.varying(aval) or aval.sharding.mesh.explicit_axes:
        branches = [_with_constants_ahead(branch, aval) for branch in branches]
    return lax.switch(index, branches)


def _with_constants_ahead(branch: Branch, like: ShapedArray) -> Branch:
    """Return `branch`, with what it makes from constants computed now, on the mesh of `like`."""
    jaxpr, shapes = jax.make_jaxpr(branch, return_shape=True)()
    graph = flatten(jaxpr)
    graph.inputs = [value for value in graph.read() if value.node is None]
    staying = {node for node in graph.nodes if not _can_run_ahead(node)}
    staying |= downstream(graph.nodes, (value for node in staying for value in node.outputs))
    ahead, inside = split(graph, staying.__contains__)
    constants = [value.constant for value in graph.inputs]
    arrays = [_on_mesh(x, like) for x in (*constants, *ahead.evaluate(*constants))]
    return lambda: jax.tree.unflatten(jax.tree.structure(shapes), inside.evaluate(*arrays))


def _can_run_ahead(node: Node) -> bool:
    """Return whether `node` is the same on all devices, and harmless if its branch is not taken."""
    if node.eqn.effects or any(compat.varying(v.aval) for v in node.inputs):
        return False
    _, *nested = compat.equations(node.eqn)
    exact = not (nested or any(is_inexact(value.aval) for value in node.outputs))
    return exact or node.has(Trait.MOVE) or all(value.static for value in node.outputs)


def _on_mesh(array: Array, like: ShapedArray) -> Array:
    """Return `array` on the explicit mesh of the type `like`, if it is on no mesh yet."""
    if not (like.sharding.mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty):
        return array
    with compat.on_mesh_of([like]):
        return jnp.broadcast_to(array, (1, *jnp.shape(array)))[0]


RULES: dict[str, Rule] = {"cond": _cond, "remat2": _checkpoint}
