"""A loop over windows of directions, which holds only the work that differs between windows.

The walk is traced once, for a window whose start is unknown, and its equations are then sorted:

- Those that ignore the start, such as values and sparse terms, run once, ahead of the loop.
- Dense Jacobians and their sums over directions run in the loop, which averages those sums.
- A Laplacian is linear in the sums, so what only follows from them runs once, after the loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from sparselap import sparsity
from sparselap.interpreter.execution.devices import Devices, Share
from sparselap.interpreter.graph import (
    CONTROL_FLOW,
    Graph,
    Node,
    Value,
    ancestors,
    downstream,
    flatten,
    holding,
    replay,
)
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.walk import Interpreter, Rule, RuleSet, Site
from sparselap.sparsity import Window

# From an interpreter, to a jet or a plain array for each output.
Walk = Callable[[Interpreter], list[Result]]


def in_windows(
    interpreter: Interpreter,
    walk: Walk,
    most: int,
    devices: Devices | None = None,
    keep_dots: Callable[[], bool] = bool,
) -> list[Result]:
    """`walk(interpreter)`, with at most `most` directions in any dense term. If, after the
    walk, `keep_dots()`, a backward pass stores the products' results and repeats only the rest."""
    directions, rules = interpreter.directions, interpreter.rules
    sharing = devices.count if devices else 1
    grain = directions.metric.grain if directions.metric else 1
    steps = -(-directions.count // (max(most - most % grain, grain) * sharing))
    count = steps * sharing
    size = -(-directions.count // (count * grain)) * grain
    apart = {name: partial(_values_apart, rules.by_name[name], rules) for name in CONTROL_FLOW}

    def one(start: Array) -> list[tuple[Any, Any, Any]]:
        within = replace(directions, window=Window(start, size, count))
        results = walk(
            replace(
                interpreter,
                rules=replace(rules, by_name={**rules.by_name, **apart}),
                directions=within,
            )
        )
        with holding(y.jacobian for y in results if isinstance(y, Jet)):
            return [
                (y.value, sparsity.densify(y.jacobian), Window.averaged(y.full_laplacian()))
                if isinstance(y, Jet)
                else (y, None, None)
                for y in results
            ]

    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(np.int32(0))
    graph = flatten(jaxpr, [Value(aval) for aval in jaxpr.in_avals])
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    read = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    traced = graph.traced_constants()
    stacked = [j for _, j, _ in outputs if j]
    constants = [value.constant for value in traced]

    policy = jax.checkpoint_policies.dots_saveable if keep_dots() else None

    def share(position: Array | int, constants: Sequence[Array]) -> list[Share]:
        starts = (np.arange(steps, dtype=np.int32) + position * steps) * size
        env = _run(graph, dict(zip(traced, constants, strict=True)), starts, stacked, policy)
        return [
            (env[y], j and env[j, "stacked"].reshape(steps * size, *y.shape), lap and env[lap])
            for y, j, lap in outputs
        ]

    def result(value: Any, rows: Array | None, laplacian: Array | None) -> Result:
        if rows is None:
            return value
        return Jet(value, sparsity.from_dense(directions, rows[: directions.count]), laplacian)

    with holding(read):
        shares = devices.combined(constants, share) if devices else share(0, constants)
        return [result(*parts) for parts in shares]


def _values_apart(rule: Rule, rules: RuleSet, site: Site, *operands: Jet) -> list[Result]:
    """Control flow on jets repeats in each window, so values and prints come from the plain one."""
    restored = replace(site.interpreter.rules, by_name=rules.by_name)
    quiet = replace(site.interpreter, rules=restored, effects=False)
    results = rule(replace(site, interpreter=quiet), *operands)
    assert not isinstance(results, Jet)
    return [
        replace(result, value=value) if isinstance(result, Jet) else value
        for result, value in zip(results, site.values, strict=True)
    ]


def _run(
    graph: Graph, env: dict[Any, Any], starts: Any, stacked: Sequence[Value], policy: Any
) -> dict[Any, Any]:
    """The graph's outputs; for those in `stacked`, all windows' under `(value, "stacked")`."""
    varying = downstream(graph.nodes, graph.inputs)
    if node := next(
        (node for node in graph.nodes if node in varying and node.has_side_effect), None
    ):
        raise NotImplementedError(
            f"{node.location}: `{node.label}` has a side effect on derivatives, of which "
            "`chunk_size` and `axis_name` hold only a window. Remove the effect, or the option."
        )
    if len(starts) == 1:
        results = replay(graph.nodes, env | {graph.inputs[0]: starts[0]}, graph.outputs)
        env = dict(zip(graph.outputs, results, strict=True))
        return env | {(value, "stacked"): env[value] for value in stacked}
    direct, sums = set(graph.inputs), set[Value]()
    for node in graph.nodes:
        if not direct.isdisjoint(node.inputs):
            (sums if _is_average(node) else direct).update(node.outputs)

    once = [value for value in graph.outputs if value not in direct]
    after = ancestors(once, through=lambda node: node in varying and sums.isdisjoint(node.outputs))
    read = [*once, *(value for node in after for value in node.inputs)]
    averaged = list(dict.fromkeys(value for value in read if value in sums))
    each = list(dict.fromkeys([*stacked, *(value for value in graph.outputs if value in direct)]))
    # A broadcast would be stored at its full size if it were made ahead of the loop.
    inside = ancestors(
        averaged + each, through=lambda n: n in varying or n.name == "broadcast_in_dim"
    )

    ahead = [node for node in graph.nodes if node not in varying]
    made = [value for node in ahead for value in node.outputs]
    env = env | dict(zip(made, replay(ahead, env, made), strict=True))

    # Or `grad` would store every window's Jacobians.
    @partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def window(start: Array) -> list[Any]:
        return replay(inside, env | {graph.inputs[0]: start}, averaged + each)

    def step(totals: list[Array], start: Array) -> tuple[list[Array], list[Array]]:
        results = window(start)
        return list(map(jnp.add, totals, results)), results[len(totals) :]

    zeros = [ad.zeros_like_aval(value.aval) for value in averaged]
    totals, stacks = lax.scan(step, zeros, jnp.asarray(starts))
    env |= {value: total / len(starts) for value, total in zip(averaged, totals, strict=True)}
    env |= dict(zip(once, replay(after, env, once), strict=True))
    for value, stack in zip(each, stacks, strict=True):
        env |= {value: stack[0], (value, "stacked"): stack}
    return env


def _is_average(node: Node) -> bool:
    return node.name == "name" and node.params["name"] == Window.AVERAGED
