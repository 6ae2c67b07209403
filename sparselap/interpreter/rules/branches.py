"""`cond`, `switch` and `checkpoint`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, flatten, is_inexact, replay
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.rules.ports import Packed, Port, pack, traced, unpack, widened
from sparselap.interpreter.walk import Rule, Site, plain

_MOVES = ("broadcast_in_dim", "dynamic_slice", "gather", "pad", "pvary", "reshape", "squeeze")


def _cond(site: Site, index: Jet, *operands: Jet) -> list[Result]:
    """Each output's mask is the union over the branches."""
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

    walks = {k: traced(partial(run, k)) for k in possible}
    ports = [Port()] * len(site.node.outputs)
    for results, _ in walks.values():
        ports = widened(ports, results)

    def packed(k: int) -> list[Packed]:
        return pack(ports, walks[k][1]())

    if platforms:
        named = {
            name: partial(packed, k) for k in possible for name in platforms[k] or ("default",)
        }
        return unpack(ports, lax.platform_dependent(**named))
    return unpack(ports, _switch(index.value, [partial(packed, k) for k in possible]))


def _checkpoint(site: Site, *operands: Jet) -> list[Result]:
    """An outer `grad` recomputes the Jacobians too, and they are most of the memory."""
    run = partial(
        site.call, site.params["jaxpr"], [plain(jet) for jet in operands], site.node.inputs
    )
    prevent_cse = np.any(site.params["prevent_cse"]).item()
    return jax.checkpoint(lambda: run(), prevent_cse=prevent_cse, policy=site.params["policy"])()


def _switch(index: Array, branches: Sequence[Callable[[], Any]]) -> Any:
    """`lax.switch` for sharded walkers.

    To batch the index, JAX gives each array that a branch closes over the index's type, and
    fails on one that has no mesh or is the same on all devices."""
    aval = jax.typeof(index)
    if compat.varying(aval) or aval.sharding.mesh.explicit_axes:
        branches = [_with_constants_ahead(branch, aval) for branch in branches]
    return lax.switch(index, branches)


def _with_constants_ahead(branch: Callable[[], Any], like: Any) -> Callable[[], Any]:
    jaxpr, shapes = jax.make_jaxpr(branch, return_shape=True)()
    graph = flatten(jaxpr, [])
    ahead: dict[Node, None] = {}
    for node in graph.nodes:
        if all(v.node is None or v.node in ahead for v in node.inputs) and _is_harmless(node):
            ahead[node] = None
    inside = [node for node in graph.nodes if node not in ahead]
    read = [*(value for node in inside for value in node.inputs), *graph.outputs]
    closed = [value for value in read if value.node is None or value.node in ahead]
    env = {v: _on_mesh(x, like) for v, x in zip(closed, replay(ahead, {}, closed), strict=True)}
    rebuilt = partial(jax.tree.unflatten, jax.tree.structure(shapes))
    return lambda: rebuilt(replay(inside, env, graph.outputs))


def _is_harmless(node: Node) -> bool:
    """Whether it is the same for all walkers, and safe to run although its branch is not taken."""
    if node.eqn.effects or any(compat.varying(v.aval) for v in node.inputs):
        return False
    _, *nested = compat.equations(node.eqn)
    exact = not (nested or any(is_inexact(value.aval) for value in node.outputs))
    return exact or node.name in _MOVES or all(value.static for value in node.outputs)


def _on_mesh(array: Any, like: Any) -> Any:
    if not (like.sharding.mesh.explicit_axes and jax.typeof(array).sharding.mesh.empty):
        return array
    with compat.on_mesh_of([like]):
        return jnp.broadcast_to(array, (1, *jnp.shape(array)))[0]


RULES: dict[str, Rule] = {"cond": _cond, "remat2": _checkpoint}
