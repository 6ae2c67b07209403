"""These functions wrap a rule's work in a region: one equation that a GPU kernel can replace."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.walk import Interpreter, Site
from sparselap.kernels.regions import primitive
from sparselap.kernels.regions.kernel import After, Template, Write
from sparselap.sparsity import Jacobian

# `report(node, fused, text)` tells `explain` which kernel a node is in, or why it is in none.
Report = Callable[[Node, bool, str], None]
# The arrays that a kernel reads, and those that are kept for the step after it.
Prepared = tuple[Sequence[Array], Sequence[Array]]


def why_unsupported(site: Site, jacobians: Sequence[Jacobian], *types: str) -> str | None:
    """Return why a kernel for the dtypes `types` cannot take these Jacobians, or None if it can."""
    directions = site.interpreter.directions
    if other := {str(j.dtype) for j in jacobians} - set(types):
        return f"its kernel takes {' or '.join(types)}, not {min(other)}"
    sizes = [n for j in jacobians for n in (directions.slots, *j.shape)]
    if not all(isinstance(n, int) and n for n in sizes):
        return "a size is symbolic or zero"
    if not site.interpreter.second_order:
        return "only first derivatives are needed"
    if directions.metric:
        return "the operator weights its sum over directions"
    if not all(map(sparsity.can_flatten, jacobians)):
        return "a Jacobian follows run-time indices, or has a few far wider rows"
    return None


def is_precise(node: Node) -> bool:
    """Return whether a dot must have float32's accuracy. XLA gives TF32 to any below HIGHEST."""
    loose = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
    asked = jax.tree.leaves(node.params["precision"])
    return any(x not in loose for x in asked) or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def bind_template(
    site: Site,
    name: str,
    write: Write,
    precise: bool,
    operands: tuple[Sequence[Jacobian], Sequence[Array]],
    body: Callable[[Site, list[Jacobian], list[Array]], Sequence[Array]],
    before: Callable[[list[Jacobian], list[Array]], Prepared],
    after: After,
) -> list[Array]:
    """Return `body(site, *operands)`, as one equation that a hand-written kernel can replace.

    `before(*operands)` gives the arrays for the kernel that `write` writes, and `after` turns the
    kernel's results into those of `body`. None of these functions may close over a tracer.

    In a window of directions, they see that window's directions as if there were no others. So the
    caller still has to scale a sum over directions by `over_all_windows`.
    """
    jacobians, arrays = operands
    directions, parts, rebuild = sparsity.flatten(jacobians)
    leaves, structure = jax.tree.flatten((parts, list(arrays)))
    outer = site.interpreter
    inner = Interpreter(outer.rules, directions, outer.jacobian_precision)

    def rebuilt(leaves: Sequence[Array]) -> tuple[list[Jacobian], list[Array]]:
        parts, arrays = jax.tree.unflatten(structure, leaves)
        return rebuild(parts), arrays

    plain = jax.make_jaxpr(lambda xs: body(replace(site, interpreter=inner), *rebuilt(xs)))(leaves)
    first, (_, kept) = jax.make_jaxpr(lambda xs: before(*rebuilt(xs)), return_shape=True)(leaves)
    template = Template(name, write, precise, first, len(kept), after, site.node.location)
    return primitive.bind(plain, template, leaves)
