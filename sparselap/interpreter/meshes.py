"""Control flow that `vmap` can batch over sharded walkers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Node, flatten, is_inexact, replay

_MOVES = ("broadcast_in_dim", "dynamic_slice", "gather", "pad", "pvary", "reshape", "squeeze")


def switch(index: Array, branches: Sequence[Callable[[], Any]]) -> Any:
    """`lax.switch`. To batch the index, JAX gives each array that a branch closes over the index's
    type, and fails on one that has no mesh or is the same on all devices."""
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
