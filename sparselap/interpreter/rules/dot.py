"""`dot_general`, also through a concatenation along the contracted axis."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import accumulate, pairwise

import jax.numpy as jnp
from jax import lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.walk import Match, Rule, Site
from sparselap.sparsity import Contraction, Jacobian


def contraction_of(node: Node) -> Contraction:
    (inner_a, inner_b), (batch_a, batch_b) = node.params["dimension_numbers"]
    rank_a, rank_b = (len(value.shape) for value in node.inputs)
    shared = {
        int(b): int(a) for a, b in zip((*inner_a, *batch_a), (*inner_b, *batch_b), strict=True)
    }
    left = tuple(range(rank_a))
    right = tuple(shared.get(axis, rank_a + axis) for axis in range(rank_b))
    out = (*map(int, batch_a), *(label for label in left + right if label not in shared.values()))
    return Contraction(left, right, out, node.params["precision"], node.outputs[0].dtype)


def _dot(site: Site, a: Jet, b: Jet) -> Jet:
    """J = Ja·b + a·Jb,  L = La·b + a·Lb + 2 Σ Ja·Jb."""
    spec = contraction_of(site.node)
    jacobians = [Jacobian(a.jacobian.directions, site.shape, site.node.outputs[0].dtype)]
    parts = [times(2, site.inner(a.jacobian, b.jacobian, spec))]
    if not b.vanishes:
        jacobians.append(sparsity.contract(a.jacobian, b.value, spec))
        parts.append(None if a.laplacian is None else site.node.bind(a.laplacian, b.value)[0])
    if not a.vanishes:
        jacobians.append(sparsity.contract(b.jacobian, a.value, spec.swapped()))
        parts.append(None if b.laplacian is None else site.node.bind(a.value, b.laplacian)[0])
    return Jet(site.value, sparsity.add(*jacobians), total(*parts))


def through_concatenation(node: Node) -> Match | None:
    """[a, b] · W = a · W₁ + b · W₂, so a sparse or tiled piece is not made as wide as the rest."""
    if node.name != "dot_general":
        return None
    for side, axes in enumerate(node.params["dimension_numbers"][0]):
        joined, weights = node.inputs[side].made_by("concatenate"), node.inputs[1 - side]
        if joined and joined.params["dimension"] in axes and not weights.tracked:
            rule = partial(_dot_pieces, side=side, axis=joined.params["dimension"])
            return Match(rule, [weights, *joined.inputs])
    return None


def _dot_pieces(site: Site, weights: Jet, *pieces: Jet, side: int, axis: int) -> Jet:
    spec = contraction_of(site.node).swapped() if side else contraction_of(site.node)
    across = spec.right.index(spec.left[axis])
    edges = pairwise(accumulate((piece.jacobian.shape[axis] for piece in pieces), initial=0))
    # Pieces that are stored alike still share a dot: each dot writes a whole output.
    groups: dict[Hashable, list[tuple[Jacobian, tuple[int, int]]]] = defaultdict(list)
    for piece, edge in zip(pieces, edges, strict=True):
        groups[sparsity.storage(piece.jacobian, axis)].append((piece.jacobian, edge))
    jacobians = []
    for group in groups.values():
        rows = [lax.slice_in_dim(weights.value, *edge, axis=across) for _, edge in group]
        joined = sparsity.concatenate([jacobian for jacobian, _ in group], axis)
        jacobians.append(sparsity.contract(joined, jnp.concatenate(rows, across), spec))
    laplacian = None
    if any(piece.laplacian is not None for piece in pieces):
        operands = [
            jnp.concatenate([piece.full_laplacian() for piece in pieces], axis),
            weights.value,
        ]
        (laplacian,) = site.node.bind(*(operands[::-1] if side else operands))
    return Jet(site.value, sparsity.add(*jacobians), laplacian)


RULES: dict[str, Rule] = {"dot_general": _dot}
