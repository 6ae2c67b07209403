"""This is the rule for linear solves, which `solve`, `inv` and the iterative solvers trace to."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.graph import Graph
from sparselap.interpreter.jet import Jet, Result, times, total
from sparselap.interpreter.rules.dot import contraction_of
from sparselap.interpreter.walk import Rule, Site, plain


def _solve(site: Site, *operands: Jet) -> Sequence[Result]:
    """Differentiate the solution of A x = b.

    Jx = A⁻¹ (Jb - JA x),  Lx = A⁻¹ (Lb - LA x - 2 Σ JA Jx).
    Both brackets come from walking the product A x, and every A⁻¹ reuses the one factorisation.
    """
    site = replace(site, interpreter=replace(site.interpreter, effects=False))
    lengths, matvec = site.params["const_lengths"], site.params["jaxprs"].matvec
    matrix, sides = [plain(jet) for jet in operands[: lengths.matvec]], operands[sum(lengths) :]
    xs = site.values[: len(sides)]

    def product(at: Site, x: Sequence[Result]) -> list[Jet]:
        results = at.call(matvec, [*matrix, *x], site.node.inputs[: lengths.matvec])
        return [
            at.interpreter.as_jet(*pair) for pair in zip(results, site.node.outputs, strict=False)
        ]

    def inverse(*rhs: Array) -> list[Array]:
        return site.node.bind(*site.arguments[: sum(lengths)], *rhs)[: len(sides)]

    first_order = replace(site, interpreter=replace(site.interpreter, second_order=False))
    residuals = [
        sparsity.add(b.jacobian, sparsity.scale(ax.jacobian, -1))
        for b, ax in zip(sides, product(first_order, xs), strict=True)
    ]
    axes = _independent_axes(site.flatten(matvec, matrix + xs)) if len(sides) == 1 else []
    slots = sparsity.as_tangents(residuals, [axes] * len(sides))
    jets = [
        Jet(x, slots.jacobian(t, axes))
        for x, t in zip(xs, jax.vmap(inverse)(*slots.arrays), strict=True)
    ]
    if site.interpreter.second_order:
        pairs = zip(sides, product(site, jets), strict=True)
        parts = [total(b.laplacian, times(-1, ax.laplacian)) for b, ax in pairs]
        if any(part is not None for part in parts):
            rhs = (
                jnp.zeros_like(x) if part is None else part
                for x, part in zip(xs, parts, strict=True)
            )
            jets = [
                replace(jet, laplacian=lap) for jet, lap in zip(jets, inverse(*rhs), strict=True)
            ]
    return [*jets, *site.values[len(sides) :]]


def _independent_axes(matvec: Graph) -> list[int]:
    """Return the axes of x that A x leaves alone, if it is a single dot: batches and columns."""
    x, (result,) = matvec.inputs[-1], matvec.outputs
    order = list(range(len(x.shape)))
    while transpose := result.made_by("transpose"):
        order, (result,) = (
            [transpose.params["permutation"][axis] for axis in order],
            transpose.inputs,
        )
    if (summed := result.made_by("reduce_sum")) and not summed.params["axes"]:  # Under `grad`.
        (result,) = summed.inputs
    dot = result.made_by("dot_general")
    if not dot or x.users != [dot]:
        return []
    spec = contraction_of(dot)
    labels = spec.left if dot.inputs[0] is x else spec.right
    return [axis for axis, label in enumerate(labels) if spec.out[order[axis]] == label]


RULES: dict[str, Rule] = {"custom_linear_solve": _solve}
