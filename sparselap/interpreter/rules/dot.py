"""This is the rule for `dot_general`, which every matrix product and einsum traces to."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Contraction, Jacobian

PRECISIONS = {
    "tensorfloat32": (jnp.float32, lax.Precision.HIGH),
    "bfloat16": (jnp.bfloat16, lax.Precision.DEFAULT),
}


def contraction_of(node: Node) -> Contraction:
    """Return the einsum that a `dot_general` node computes, with its precision and result type."""
    (summed_a, summed_b), (batch_a, batch_b) = node.params["dimension_numbers"]
    rank_a, rank_b = (len(value.shape) for value in node.inputs)
    shared = {
        int(b): int(a) for a, b in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True)
    }
    left = tuple(range(rank_a))
    right = tuple(shared.get(axis, rank_a + axis) for axis in range(rank_b))
    out = (*map(int, batch_a), *(label for label in left + right if label not in shared.values()))
    return Contraction(left, right, out, node.params["precision"], node.outputs[0].dtype)


def with_constant(site: Site, spec: Contraction, constant: Jet) -> Contraction:
    """Return `spec` at the user's `jacobian_precision`, if the right operand is a fixed matrix."""
    name, dtype = site.interpreter.jacobian_precision, site.node.outputs[0].dtype
    columns = [
        n for x, n in zip(spec.right, constant.jacobian.shape, strict=True) if x not in spec.left
    ]
    if name is None or constant.tracked or math.prod(columns) == 1 or dtype.itemsize < 4:
        return spec
    if jnp.issubdtype(dtype, jnp.complexfloating):  # There is no complex bfloat16.
        return replace(spec, precision=lax.Precision.HIGH)
    operands, precision = PRECISIONS[name]
    return replace(spec, precision=precision, operands=operands)


def _dot(site: Site, a: Jet, b: Jet) -> Jet:
    """A dot has J = Ja·b + a·Jb and L = La·b + a·Lb + 2 Σ Ja·Jb."""
    spec = contraction_of(site.node)
    jacobians = [Jacobian(a.jacobian.directions, site.shape, site.node.outputs[0].dtype)]
    left, right = a.jacobian, b.jacobian
    if left is right:
        left = right = sparsity.add(left, cancelling=True)
    left, right = sparsity.for_product(left, right, spec)
    parts = [times(2, site.inner(left, right, spec))]
    if not b.value_is_zero:
        jacobians.append(sparsity.contract(left, b.value, with_constant(site, spec, b)))
        parts.append(None if a.laplacian is None else site.node.bind(a.laplacian, b.value)[0])
    if not a.value_is_zero:
        jacobians.append(sparsity.contract(right, a.value, with_constant(site, spec.swapped(), a)))
        parts.append(None if b.laplacian is None else site.node.bind(a.value, b.laplacian)[0])
    return Jet(site.value, sparsity.add(*jacobians), total(*parts))


RULES: dict[str, Rule] = {"dot_general": _dot}
