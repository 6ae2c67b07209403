"""This rule hands attention to a kernel, as one step from q, k, v and the biases to the output.

The region gives the output's Jacobian, and the part of its Laplacian that is quadratic in
Jacobians. The part that is linear in the operands' Laplacians is a plain JVP.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sparselap import compat, sparsity
from sparselap.interpreter.graph import Graph, Node, Value
from sparselap.interpreter.jet import Jet, Result, total
from sparselap.interpreter.static import approximate_value
from sparselap.interpreter.walk import Match, Matcher, Site, plain
from sparselap.kernels.codegen.attention import source
from sparselap.kernels.templates.attention_graph import Attention, Labels, find
from sparselap.kernels.templates.common import (
    Prepared,
    Report,
    bind_template,
    is_precise,
    why_unsupported,
)
from sparselap.sparsity import Jacobian

_D = "directions"  # The label of that axis.
Env = Mapping[Value, ArrayLike]


class _SparseOutputError(Exception):
    """The usual rules keep this output's Jacobian sparse, while a kernel would write it dense."""


def match(report: Report, usual: Sequence[Matcher], node: Node) -> Match | None:
    """Match the last dot of an attention. The rule's operands are all that the attention reads.

    `usual` are the matchers to walk its nodes with, for the region's body or in place of a region.
    """
    if not (found := find(node)):
        return None
    read = (x for step in found.nodes for x in step.inputs if x.node not in found.nodes)
    operands = list(dict.fromkeys(x for x in read if x.constant is None or not x.static))
    return Match(partial(_attention, report, usual, found, operands), operands)


def _attention(
    report: Report,
    usual: Sequence[Matcher],
    found: Attention,
    inputs: Sequence[Value],
    site: Site,
    *jets: Jet,
) -> Jet | list[Result]:
    """Return the output's jet by the attention kernel if it applies, or by the usual rules."""
    rules = replace(site.interpreter.rules, matchers=usual)
    site = replace(site, interpreter=replace(site.interpreter, rules=rules))
    reason = why_unsupported(site, [jet.jacobian for jet in jets if jet.tracked], "float32")
    if any(jet.value_is_zero for jet in jets):
        reason = "it is part of a derivative rule"
    if not reason:
        try:
            result = _fused(site, dict(zip(inputs, jets, strict=True)), found)
            for node in found.nodes:
                report(node, True, "attention")
            return result
        except _SparseOutputError:
            reason = "its Jacobian stays sparse"
    report(site.node, False, reason)
    jaxpr = jax.make_jaxpr(partial(_output, found, {}, inputs))(*(x.aval for x in inputs))
    return site.call(jaxpr, list(map(plain, jets)), inputs)


def _output(found: Attention, env: Env, inputs: Collection[Value], *arrays: Array) -> Array:
    """Compute the attention's output, with `arrays` for the `inputs` and `env` for the rest."""
    env = _extended(env, inputs, arrays)
    return Graph(list(env), found.nodes, found.nodes[-1].outputs).evaluate(*env.values())[0]


def _extended(env: Env, inputs: Collection[Value], arrays: Sequence[Array]) -> Env:
    """Return `env` with `arrays` entered for `inputs`.

    Inside `shard_map`, an array that was computed at trace time is marked as varying again.
    """
    known = {x: compat.vary_like(array, x.aval) for x, array in env.items()}
    return known | dict(zip(inputs, arrays, strict=True))


def _fused(site: Site, jets: Mapping[Value, Jet], found: Attention) -> Jet:
    """Return attention's jet, with all work on Jacobians in one equation that a kernel can run.

    Raise `_SparseOutputError` if the usual rules would keep that Jacobian sparse.
    """
    directions = site.interpreter.directions
    # The body's sparsity follows from static conditions, and a masked softmax needs its own fill
    # values. So these must not be operands, which autotuning replaces by random numbers.
    fixed = {x: known for x in jets if (known := approximate_value(x)) is not None}
    inputs = [x for x in jets if x not in fixed]
    moving = [x for x in inputs if jets[x].tracked]
    axes = _Axes(found, directions.slots)
    out, result = found.arranged["o"], (axes.queries, axes.heads, axes.features)
    precise = is_precise(found.nodes[0]) or is_precise(found.nodes[-1])

    def body(site: Site, jacobians: list[Jacobian], arrays: list[Array]) -> Sequence[Array]:
        """Walk the usual rules on jets without Laplacians, and return the kernel's layout."""
        own = dict(zip(moving, jacobians, strict=True))
        items = [Jet(a, own[x]) if x in own else a for x, a in zip(inputs, arrays, strict=True)]
        (y,) = site.call(jax.make_jaxpr(partial(_output, found, fixed, inputs))(*arrays), items)
        if not (isinstance(y, Jet) and sparsity.is_dense(y.jacobian)):
            raise _SparseOutputError
        jacobian = axes.grouped(sparsity.densify(y.jacobian), (_D, *out), (_D,), *result)
        return [jacobian, axes.grouped(y.full_laplacian(), out, *result)]

    def before(jacobians: list[Jacobian], arrays: list[Array]) -> Prepared:
        """Return the arrays that `codegen/attention.py` reads."""
        env = _extended(fixed, inputs, arrays)
        dense = {x: sparsity.densify(j) for x, j in zip(moving, jacobians, strict=True)}
        return _kernel_arrays(found, axes, env, dense)

    def after(written: Sequence[Array], kept: Sequence[Array]) -> Sequence[Array]:
        """Combine the kernel's two sums into the quadratic part of the Laplacian."""
        (jacobian, square, mean), (y,) = written, kept
        return [jacobian, 2 * (square - mean[..., None] * y)]

    operands = [jets[x].jacobian for x in moving], [jets[x].value for x in inputs]
    jacobian, square = bind_template(
        site, "attention", source, precise, operands, body, before, after
    )
    jacobian = axes.restored(jacobian, (_D, *out), (_D,), *result)
    square = directions.over_all_windows(axes.restored(square, out, *result))
    curved = {x: jet.laplacian for x, jet in jets.items() if jet.laplacian is not None}
    values = {x: jet.value for x, jet in jets.items()}
    fn = partial(_output, found, values, curved)
    linear = jax.jvp(fn, [values[x] for x in curved], [*curved.values()])[1] if curved else None
    return Jet(site.value, sparsity.from_dense(directions, jacobian), total(square, linear))


class _Axes:
    """This class converts between the user's axes and the kernel's.

    Each of the kernel's axes is a group of labels: its `heads`, for instance, may join a batch axis
    and an axis of heads.
    """

    def __init__(self, found: Attention, slots: int) -> None:
        self.sizes = {**found.sizes, _D: slots, None: 1}
        self.queries, self.keys = found.group("op", "kv"), found.group("pv", "o")
        self.summed, self.features = found.group("qk", "p"), found.group("ov", "p")
        self.heads = tuple(x for x in found.group("op") if x not in self.queries)

    def grouped(self, array: ArrayLike, labels: Labels, *groups: Labels) -> Array:
        """Rearrange `array`, whose axes have these `labels`, to one axis for each of `groups`.

        It is broadcast along the labels that it lacks.
        """
        order = [x for group in groups for x in group]
        own = [x for x, n in zip(labels, np.shape(array), strict=False) if n != 1]
        array = jnp.squeeze(array).transpose(np.argsort([order.index(x) for x in own]).tolist())
        shape = [self.sizes[x] for x in order]
        array = lax.broadcast_in_dim(array, shape, sorted(map(order.index, own)))
        return array.reshape([math.prod(map(self.sizes.__getitem__, group)) for group in groups])

    def restored(self, array: Array, labels: Labels, *groups: Labels) -> Array:
        """Undo `grouped`: turn one axis for each group into one axis for each of `labels`."""
        order = [x for group in groups for x in group]
        array = array.reshape([self.sizes[x] for x in order])
        array = array.transpose([order.index(x) for x in labels if x is not None])
        return array.reshape([self.sizes[x] for x in labels])


def _kernel_arrays(
    found: Attention, axes: _Axes, env: Env, dense: Mapping[Value, Array]
) -> Prepared:
    """Return the arrays that the kernel reads, and the output's value for the step after it.

    `env` has the operands' values and `dense` their Jacobians. The steps between the first dot and
    the softmax are folded into one gain and one bias.
    """
    pairs = axes.heads, axes.queries, axes.keys
    slots, dtype = axes.sizes[_D], found.p.dtype

    def value(x: Value, labels: Labels, *groups: Labels) -> Array:
        return axes.grouped(jnp.asarray(env.get(x, x.constant), x.dtype), labels, *groups)

    def jacobian(x: Value, labels: Labels, *groups: Labels) -> Array:
        array = dense.get(x, jnp.zeros(slots, dtype))
        return axes.grouped(array, (_D, *labels), (_D,), *groups)

    gain, bias = jnp.ones((), dtype), None  # The logits' Jacobian is gain · J(q kᵀ) + bias.
    for node, side in found.steps:
        labels = found.labels[node]
        other = node.inputs[(3 if node.name == "select_n" else 1) - side]
        extra = jacobian(other, labels, *pairs) if other in dense else None
        if node.name in ("mul", "div"):
            factor = value(other, labels, *pairs) if other.shape else env.get(other, other.constant)
            factor = factor if node.name == "mul" else 1 / jnp.asarray(factor, dtype)
            gain, bias = gain * factor, None if bias is None else bias * factor
            continue
        if node.name == "select_n":
            chosen = value(node.inputs[0], labels, *pairs) == (side == 2)
            gain = jnp.where(chosen, gain, 0)
            bias = None if bias is None else jnp.where(chosen, bias, 0)
            extra = None if extra is None else jnp.where(chosen, 0, extra)
        elif node.name == "sub" and side:
            gain, bias = -gain, None if bias is None else -bias
        elif node.name == "sub" and extra is not None:
            extra = -extra
        bias = total(bias, extra)
    if found.mask:
        chosen = value(found.mask, found.arranged["m"], *pairs)
        gain = jnp.where(chosen, gain, 0)
        bias = None if bias is None else jnp.where(chosen, bias, 0)
    wanted = [found.p, *found.nodes[-1].outputs]
    weights, y = Graph(list(env), found.nodes, wanted).evaluate(*env.values())
    p = axes.grouped(weights, found.arranged["p"], *pairs)
    three = [
        (found.q, found.arranged["q"], axes.heads, axes.queries, axes.summed),
        (found.k, found.arranged["k"], axes.heads, axes.keys, axes.summed),
        (found.v, found.arranged["v"], axes.heads, axes.keys, axes.features),
    ]
    q, k, v = (value(*x) for x in three)
    arrays = [q, k, v, p, jnp.broadcast_to(gain, p.shape), *(jacobian(*x) for x in three)]
    y = axes.grouped(y, found.arranged["o"], axes.queries, axes.heads, axes.features)
    return [*arrays, *([] if bias is None else [bias])], [y]
