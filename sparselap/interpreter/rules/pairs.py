"""This is the rule for differences between the elements of one array, such as x[i] - x[j].

Where an element meets itself, the derivatives are zero. XLA may compute them once for each side and
round the two copies differently, and a softened distance multiplies that error by up to 1e6. So the
rule finds those places, and selects zero there.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from sparselap import compat, sparsity
from sparselap.interpreter.activity_masks import masked
from sparselap.interpreter.graph import Node, Value, is_inexact
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.rules.arithmetic import combination
from sparselap.interpreter.walk import Match, Site

_MOST_ELEMENTS = 2**24  # Up to here, float32 can number them.


def difference(node: Node) -> Match | None:
    """Match a difference whose two sides are both moved or gathered from one array."""
    if node.name not in ("add", "sub"):
        return None
    (source, left), (other, right) = map(_reads, node.inputs)
    minuses = sum(step.name in ("neg", "sub") for step in (node, *left, *right))
    size = math.prod(source.shape)
    if source is not other or minuses % 2 == 0 or is_symbolic_dim(size) or size > _MOST_ELEMENTS:
        return None
    if node.inputs[0].shape == node.inputs[1].shape and all(
        x.name == "slice" for x in left + right
    ):
        return None  # A finite difference, such as x[1:] - x[:-1].
    indices = [value for step in (*left, *right) for value in step.inputs[1:]]
    rule = partial(_difference, source=source, sides=(left, right))
    return Match(rule, [*node.inputs, *indices])


def _reads(value: Value) -> tuple[Value, list[Node]]:
    """Return the array whose elements `value` holds, up to their sign, and the steps from it."""
    steps: list[Node] = []
    while (step := value.node) and (step.name == "neg" or _reads_one_array(step)):
        value, steps = step.inputs[0], [step, *steps]
    return value, steps


def _reads_one_array(node: Node) -> bool:
    """Return whether the node's only output holds elements of its first operand and of no other."""
    moves = node.has(Trait.MOVE) and not node.has(Trait.IDENTITY) and len(node.outputs) == 1
    return moves and not any(is_inexact(value.aval) for value in node.inputs[1:])


def _difference(
    site: Site, a: Jet, b: Jet, *indices: Jet, source: Value, sides: Sequence[list[Node]]
) -> Jet:
    """Subtract, and zero the derivatives wherever both `sides` read one element of `source`."""
    y = combination(1, -1 if site.node.name == "sub" else 1)(site, a, b)
    if source.node is None and y.laplacian is None and not sparsity.is_dense(y.jacobian):
        return y  # The input's own derivatives are not computed, so they cancel exactly.
    numbers = lax.iota(np.float32, math.prod(source.shape)).reshape(source.shape)
    numbers, rest = compat.vary_like(numbers, source.aval), iter(indices)

    def read(array: Array, step: Node) -> Array:
        """Move the elements of `array` as the node `step` does, but ignore a negation."""
        # What a gather fills in is constant, so two such places may count as one element.
        fill = {"fill_value": -1} if step.name == "gather" else {}
        starts = [next(rest).value for _ in step.inputs[1:]]
        operands = [reduce(sparsity.batched_like, starts, array), *starts]
        eqn = step.eqn.replace(params=step.eqn.params | fill)
        return array if step.name == "neg" else compat.bind(eqn, operands)[0]

    first, second = (reduce(read, steps, numbers) for steps in sides)
    differ = first != second
    laplacian = None if y.laplacian is None else masked(y.laplacian, differ)
    return Jet(y.value, sparsity.select(y.jacobian, differ), laplacian)
