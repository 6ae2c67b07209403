"""These rules let slices and dots read the pieces of a concatenation.

In `concatenate([a, b]) @ w`, let `a` have a sparse Jacobian and `b` a dense one. Joined, both would
be dense. So the dot is taken as `a @ w[:n] + b @ w[n:]`, and a slice reads only the pieces that it
overlaps. If all the users of a concatenation are matched here, its Jacobian is never built.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import jax.numpy as jnp
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node, Value
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.pushforwards import replaced
from sparselap.interpreter.rules.dot import contraction_of, with_constant
from sparselap.interpreter.rules.gathers import gathered_ranges
from sparselap.interpreter.rules.layout import output_ranges
from sparselap.interpreter.walk import Match, Site
from sparselap.sparsity import Jacobian


def through_slice(node: Node) -> Match | None:
    """Match a slice of a concatenation, with the pieces that it reads as the operands.

    So `[a, b][:len(a)]` is just `a`, as when a model carries two streams in one array.
    """
    if not (node.inputs and (concatenation := node.inputs[0]).made_by("concatenate", "stack")):
        return None
    if (ranges := output_ranges(node) or gathered_ranges(node)) is None:
        return None
    for axis, size in enumerate(concatenation.shape):
        pieces = _pieces(concatenation, axis)
        if pieces != [concatenation] and any(len(r.get(axis, range(size))) < size for r in ranges):
            # Only the pieces that are read, or each of n slices would visit all n pieces.
            read = [i for r in ranges for i in (*r[axis][:1], *r[axis][-1:])] or [0]
            sizes = (
                p.shape[axis] if len(p.shape) == len(concatenation.shape) else 1 for p in pieces
            )
            edges = list(accumulate(sizes, initial=0))
            first = min(bisect_right(edges, min(read)), len(pieces)) - 1
            rule = partial(_cut, axis=axis, ranges=ranges, start=edges[first])
            return Match(rule, pieces[first : bisect_right(edges, max(read))])
    return None


def through_dot(node: Node) -> Match | None:
    """Match a concatenation times constant weights, as [a, b] · W = a · W₁ + b · W₂."""
    if node.name != "dot_general":
        return None
    for side, axes in enumerate(node.params["dimension_numbers"][0]):
        concatenation, weights = node.inputs[side], node.inputs[1 - side]
        for axis in () if weights.tracked else axes:
            if (pieces := _pieces(concatenation, axis)) != [concatenation]:
                return Match(partial(_dot, side=side, axis=axis), [weights, *pieces])
    return None


def _pieces(value: Value, axis: int) -> list[Value]:
    """Return what `value` is joined from along `axis`. The pieces of a `stack` lack that axis."""
    if (node := value.made_by("stack")) and node.params["axis"] == axis:
        return node.inputs
    node = value.made_by("concatenate")
    if node and (node.params["dimension"] == axis or len(node.inputs) == 1):
        return [piece for part in node.inputs for piece in _pieces(part, axis)]
    return [value]


def _placed(
    pieces: Sequence[Jet], axis: int, rank: int, start: int = 0
) -> list[tuple[Jacobian, range]]:
    """Return each piece's Jacobian, with `rank` axes, and its range on `axis` from `start` on."""
    jacobians = [
        j if len(j.shape) == rank else sparsity.reshape(j, (*j.shape[:axis], 1, *j.shape[axis:]))
        for j in (piece.jacobian for piece in pieces)
    ]
    edges = pairwise(accumulate((jacobian.shape[axis] for jacobian in jacobians), initial=start))
    return [(jacobian, range(*edge)) for jacobian, edge in zip(jacobians, edges, strict=True)]


def _laplacians(
    site: Site, pieces: Sequence[Jet], position: int, axis: int, start: int = 0
) -> Sequence[Array | None]:
    """Return the outputs' Laplacians, by applying the node to the pieces' joined Laplacians.

    Those take the place of its input at `position`. They lie from `start` on along `axis`, and the
    node reads nothing else.
    """
    if all(piece.laplacian is None for piece in pieces):
        return [None] * len(site.values)
    shape = site.node.inputs[position].shape
    parts = [piece.full_laplacian() for piece in pieces]
    joined = jnp.concatenate(
        [p if p.ndim == len(shape) else jnp.expand_dims(p, axis) for p in parts], axis
    )
    if missing := shape[axis] - joined.shape[axis]:
        widths = replaced([(0, 0, 0)] * len(shape), [axis], [(start, missing - start, 0)])
        joined = lax.pad(joined, jnp.zeros_like(joined, shape=()), widths)
    return site.node.bind(*replaced(site.arguments, [position], [joined]))


def _cut(
    site: Site, *pieces: Jet, axis: int, ranges: Sequence[dict[int, range]], start: int
) -> list[Jet]:
    """Cut `ranges` out of `pieces`, which lie along `axis` from `start` on."""
    placed = _placed(pieces, axis, len(site.node.inputs[0].shape), start)
    jacobians = []
    for wanted, output in zip(ranges, site.node.outputs, strict=True):
        parts = []
        for jacobian, span in placed:
            if inside := [i - span.start for i in wanted[axis] if i in span]:
                own = range(inside[0], inside[-1] + 1, wanted[axis].step)
                parts.append(sparsity.cut(jacobian, wanted | {axis: own}))
        empty = Jacobian(site.interpreter.directions, output.shape, output.dtype)
        joined = sparsity.concatenate(parts, axis) if parts else empty
        jacobians.append(sparsity.reshape(joined, output.shape))
    return list(map(Jet, site.values, jacobians, _laplacians(site, pieces, 0, axis, start)))


def _dot(site: Site, weights: Jet, *pieces: Jet, side: int, axis: int) -> Jet:
    """Contract `pieces`, which make up the operand at `side`, with their rows of the weights."""
    spec = contraction_of(site.node).swapped() if side else contraction_of(site.node)
    spec = with_constant(site, spec, weights)
    across = spec.right.index(spec.left[axis])
    # Pieces that are stored alike still share a dot: each dot writes a whole output.
    groups: dict[Hashable, list[tuple[Jacobian, range]]] = defaultdict(list)
    for jacobian, span in _placed(pieces, axis, len(spec.left)):
        groups[sparsity.concatenation_key(jacobian, axis)].append((jacobian, span))
    jacobians = []
    for group in groups.values():
        rows = [lax.slice_in_dim(weights.value, s.start, s.stop, axis=across) for _, s in group]
        joined = sparsity.concatenate([jacobian for jacobian, _ in group], axis)
        jacobians.append(sparsity.contract(joined, jnp.concatenate(rows, across), spec))
    return Jet(site.value, sparsity.add(*jacobians), _laplacians(site, pieces, side, axis)[0])
