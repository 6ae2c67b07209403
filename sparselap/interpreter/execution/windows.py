"""A loop over windows of directions, which bounds the memory of dense Jacobians.

With 12 directions and `chunk_size=4`, a dense term holds only the directions 0-3, 4-7 or 8-11: one
*window*. Indexed terms stay whole. `inner` multiplies a sum over one window by the number of
windows, here 3, and marks the result. Every Laplacian is linear in those sums, so it is right in
the mean over the windows.

The walk is traced once, for a window whose start is unknown, and is then split in three:

| Equations that | Run |
|---|---|
| Ignore the start: values and sparse terms | Once, ahead of the loop |
| Lead from the start to a marked sum: dense Jacobians | In the loop, which averages those sums |
| Follow from marked sums alone: the Laplacians | Once, after the loop |

A loop in the user's function, or a user's rule, takes Jacobians and Laplacians together. The
Laplacians that lead up to it then run in our loop as well, on one window's sums, and the mean is
taken later.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from sparselap import sparsity
from sparselap.interpreter.execution.devices import Devices, Partial
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Graph, Node, Value, allowing_64_bits, downstream, split
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.walk import Interpreter, Rule, RuleSet, Site, Walk
from sparselap.sparsity import Window


def in_windows(
    interpreter: Interpreter,
    walk: Walk,
    most: int,
    devices: Devices | None = None,
) -> list[Result]:
    """Return `walk(interpreter)`, computed with at most `most` directions in any dense term.

    With `devices`, each of them takes some of the windows.
    """
    directions, rules = interpreter.directions, interpreter.rules
    device_count = devices.count if devices else 1
    alignment = directions.metric.alignment if directions.metric else 1
    steps = -(-directions.count // (max(most - most % alignment, alignment) * device_count))
    count = steps * device_count
    size = -(-directions.count // (count * alignment)) * alignment
    silenced = {
        name: partial(_silenced, rules.by_name[name], rules) for name in named(Trait.CONTROL_FLOW)
    }

    def one(start: Array) -> list[Partial]:
        within = replace(directions, window=Window(start, size, count))
        results = walk(
            replace(
                interpreter,
                rules=replace(rules, by_name={**rules.by_name, **silenced}),
                directions=within,
            )
        )
        with allowing_64_bits(y.jacobian for y in results if isinstance(y, Jet)):
            return [
                (y.value, sparsity.densify(y.jacobian), Window.averaged(y.full_laplacian()))
                if isinstance(y, Jet)
                else (y, None, None)
                for y in results
            ]

    jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(np.int32(0))
    graph = flatten(jaxpr)
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    traced = graph.traced_constants()
    graph.inputs += traced

    def on_device(position: Array | int, constants: Sequence[Array]) -> list[Partial]:
        starts = (np.arange(steps, dtype=np.int32) + position * steps) * size
        arrays, stacks = _over_windows(graph, starts, constants)

        def rows(jacobian: Value) -> Array:
            stack = stacks.get(jacobian)
            if stack is None:  # It is the same in all windows, as a zero Jacobian is.
                stack = lax.broadcast(arrays[jacobian], [steps])
            return stack.reshape(steps * size, *jacobian.shape[1:])

        return [(arrays[y], j and rows(j), lap and arrays[lap]) for y, j, lap in outputs]

    def result(value: Array, rows: Array | None, laplacian: Array | None) -> Result:
        if rows is None:
            return value
        return Jet(value, sparsity.from_dense(directions, rows[: directions.count]), laplacian)

    with allowing_64_bits(graph.read()):
        constants = [value.constant for value in traced]
        results = devices.combined(constants, on_device) if devices else on_device(0, constants)
        return [result(*parts) for parts in results]


def _silenced(rule: Rule, rules: RuleSet, site: Site, *operands: Jet) -> list[Result]:
    """Apply `rule` to a loop or a branch without its effects, and with the original's values.

    Control flow that carries Jacobians runs once per window. So the user's own equation runs once
    too, for its values and its prints, and the copies are silenced. Inside them, `rules` apply.
    """
    restored = replace(site.interpreter.rules, by_name=rules.by_name)
    quiet = replace(site.interpreter, rules=restored, effects=False)
    results = rule(replace(site, interpreter=quiet), *operands)
    assert not isinstance(results, Jet)
    return [
        replace(result, value=value) if isinstance(result, Jet) else value
        for result, value in zip(results, site.values, strict=True)
    ]


def _over_windows(
    graph: Graph,
    starts: Array | np.ndarray,
    constants: Sequence[Array],
) -> tuple[dict[Value, Array], dict[Value, Array]]:
    """Evaluate `graph`, a function of a window's start and of `constants`, for all `starts`.

    Return the array of each output, which for a Laplacian is the mean over the windows. Return also
    all windows' arrays, stacked, for each output that the loop makes.
    """
    varying = downstream(graph.nodes, graph.inputs[:1])
    if node := next((n for n in graph.nodes if n in varying and n.has_side_effect), None):
        raise NotImplementedError(
            f"{node.location}: `{node.label}` has a side effect on derivatives, of which "
            "`chunk_size` and `axis_name` hold only a window. Remove the effect, or the option."
        )
    if len(starts) == 1:
        arrays = dict(zip(graph.outputs, graph.evaluate(starts[0], *constants), strict=True))
        return arrays, arrays
    # A broadcast would be stored at its full size if it were made ahead of the loop.
    ahead, rest = split(graph, lambda node: node in varying or node.name == "broadcast_in_dim")
    looped = _before_averaging(graph)
    loop, after = split(rest, lambda node: node not in looped)
    averaged = [value for value in loop.outputs if value.node and _is_marked_sum(value.node)]
    each = [value for value in loop.outputs if value not in averaged]
    fixed = [*constants, *ahead.evaluate(np.int32(0), *constants)]

    # Without a checkpoint, `grad` would store every window's Jacobians.
    @partial(jax.checkpoint, prevent_cse=False)
    def window(start: Array) -> list[Array]:
        return replace(loop, outputs=averaged + each).evaluate(start, *fixed)

    def step(totals: list[Array], start: Array) -> tuple[list[Array], list[Array]]:
        results = window(start)
        return list(map(jnp.add, totals, results)), results[len(totals) :]

    zeros = [ad.zeros_like_aval(value.aval) for value in averaged]
    totals, stacked = lax.scan(step, zeros, jnp.asarray(starts))
    stacks = dict(zip(each, stacked, strict=True))
    made = {value: total / len(starts) for value, total in zip(averaged, totals, strict=True)}
    made |= {value: stack[0] for value, stack in stacks.items()}
    results = after.evaluate(np.int32(0), *fixed, *(made[value] for value in loop.outputs))
    return dict(zip(graph.outputs, results, strict=True)), stacks


def _before_averaging(graph: Graph) -> set[Node]:
    """Return the nodes that depend on the window's start other than through a marked sum."""
    varying, found = set(graph.inputs[:1]), set()
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            found.add(node)
            varying.update(() if _is_marked_sum(node) else node.outputs)
    return found


def _is_marked_sum(node: Node) -> bool:
    """Return whether `node` marks a sum over one window, which is to be averaged over all."""
    return node.name == "name" and node.params["name"] == Window.AVERAGED
