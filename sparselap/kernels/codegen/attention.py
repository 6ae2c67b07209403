"""This file writes the kernel for attention, in which the logits' Jacobian never leaves the chip.

One Triton program takes some queries of one head and a group of directions. With the softmax p, and
with sums over the keys, it computes for each direction

    s = gain (Jq kᵀ + q Jkᵀ) + Jbias,    c = s - Σ p s,    J = (p c) v + p Jv,
    b = gain Jq Jkᵀ,                     t = c² / 2 + b - Σ p b,

and over the directions it sums  (p t) v + (p c) Jv  and  Σ p t. Centring b keeps both sums small
when the softmax saturates. Keys that do not fit in one tile are passed over twice, first for the
two means.

A resident tiling has all keys in one tile, and keeps q, k, v and p on the chip. It adds up
c² / 2 + b over the directions, and only then centres that and multiplies it by v.
"""

from collections.abc import Sequence
from functools import partial

from sparselap.interpreter.graph import Value
from sparselap.kernels.codegen.indices import Index
from sparselap.kernels.codegen.source import Axis, Source, Tiling, group_size, padded
from sparselap.kernels.codegen.tiles import Factor
from sparselap.kernels.codegen.writer import SourceBuilder, Writer


def source(builder: SourceBuilder, values: Sequence[Value]) -> Source:
    """Return the attention kernel for the values q, k, v, p, gain, Jq, Jk, Jv, and any Jbias.

    q, k and v are `(heads, rows, features)`. The softmax p and the gain are `(heads, queries,
    keys)`, and the Jacobians have the directions in front. The kernel writes J and the two sums,
    with the queries before the heads.
    """
    _, _, v, _, _, jq, *_ = values
    axes = groups, heads, queries, summed, keys, features = tuple(
        map(Axis, "shnemg", (*jq.shape, *v.shape[1:]))
    )
    tilings = _tilings(
        builder.precise, *(x.size for x in (groups, queries, keys, summed, features))
    )
    return builder.source(partial(_write, values, axes), tilings, heads, groups, queries, features)


def _write(values: Sequence[Value], axes: Sequence[Axis], writer: Writer) -> None:
    """Write the kernel's statements for one tiling, by the formulas at the top of this file."""
    q, k, v, p, gain, jq, jk, jv, *jbias = values
    groups, heads, queries, summed, keys, features = axes
    h, n, g = writer.along(heads), writer.along(queries, 0), writer.along(features, 1)
    resident = writer.tiling.resident

    def tile(value: Value, rows: Index, columns: Index, *d: Index, flip: bool = False) -> Factor:
        """Read a tile of `value`, at any direction `d`, for a dot. `flip` transposes it."""
        position = (*d, h, columns, rows) if flip else (*d, h, rows, columns)
        if resident and not d:
            inner = columns if rows == n else rows
            return writer.read_fixed(value, position, rows, columns, inner)
        return writer.factor(writer.filled(writer.read(value, position), rows, columns))

    def mean(tile: str) -> str:
        """Return the expression for the mean of `tile` over the keys, weighted by p."""
        return f"tl.sum({weights} * {tile}, 1, keep_dims=True)"

    def logits(d: Index) -> tuple[str, str, str]:
        """Compute p, s and b for the direction `d` and the current tile of keys."""
        m, s, b = writer.along(keys, 1), writer.zeros(queries, keys), writer.zeros(queries, keys)
        with writer.loop(summed):
            across, down = writer.along(summed, 1), writer.along(summed, 0)
            left, right = tile(jq, n, across, d), tile(jk, down, m, d, flip=True)
            writer.dot(left, right, b, queries, keys, summed)
            writer.dot(tile(q, n, across), right, s, queries, keys, summed)
            writer.dot(left, tile(k, down, m, flip=True), s, queries, keys, summed)
        scale = writer.read(gain, (h, n, m))
        bias = "".join(f" + {writer.read(x, (d, h, n, m))}" for x in jbias)
        s, b = (f"tl.where({scale} != 0, {scale} * {x}, 0.0)" for x in (s, b))  # A mask hides NaN.
        s, b = (writer.cleared(writer.let(x), m) for x in (s + bias, b))
        with writer.hoisted(m.spans):
            return writer.filled(writer.read(p, (h, n, m)), n, m), s, b

    def add_curvature(t: str, fixed: Factor) -> None:
        """Add Σ p t, and the product of p t with the tile `fixed` of v, to their running sums."""
        pt = writer.let(f"{weights} * ({t})")
        writer.line(f"{total} += tl.sum({pt}, 1, keep_dims=True)")
        writer.dot(writer.factor(pt), fixed, square, queries, features, keys)

    square, total = writer.zeros(queries, features), writer.zeros(queries)
    curvature = writer.zeros(queries, keys) if resident else ""
    with writer.directions(groups) as d:
        if writer.is_uncut(summed):  # Read once, ahead of both passes.
            writer.read(jq, (d, h, n, writer.along(summed, 1)))
        mean_s, mean_b = writer.zeros(queries), writer.zeros(queries)
        with writer.loop(keys):
            weights, s, b = logits(d)
            writer.line(f"{mean_s} += {mean(s)}")
            writer.line(f"{curvature} += {b}" if resident else f"{mean_b} += {mean(b)}")
        out = writer.zeros(queries, features)
        with writer.loop(keys):
            weights, s, b = (weights, s, b) if writer.is_uncut(keys) else logits(d)
            c, key = writer.let(f"{s} - {mean_s}"), writer.along(keys, 0)
            fixed = tile(v, key, g)
            if resident:
                writer.line(f"{curvature} += 0.5 * {c} * {c}")
            else:
                add_curvature(f"0.5 * {c} * {c} + ({b} - {mean_b})", fixed)
            pc = writer.factor(writer.let(f"{weights} * {c}"))
            writer.dot(pc, fixed, out, queries, features, keys)
            moved = tile(jv, key, g, d)
            writer.dot(pc, moved, square, queries, features, keys)
            left = tile(p, n, writer.along(keys, 1)) if resident else writer.factor(weights)
            writer.dot(left, moved, out, queries, features, keys)
        writer.store(out, (d, n, h, g), (groups.size, queries.size, heads.size, features.size))
    if resident:
        add_curvature(f"{curvature} - {mean(curvature)}", fixed)
    writer.store(square, (n, h, g), (queries.size, heads.size, features.size), groups)
    writer.store(total, (n, h), (queries.size, heads.size), groups)  # Alike in each tile of g.


def _tilings(
    precise: bool, directions: int, queries: int, keys: int, summed: int, features: int
) -> list[Tiling]:
    """Return the tilings to try for these sizes, the most promising first.

    Registers are the limit: Triton gives each warp all of a dot's summed axis, and a precise dot
    holds each operand twice. With more than one warp for 16 queries, it computes a dot that feeds
    another several times, so `warps=0` asks for exactly one.
    """

    def tiling(n: int, m: int, g: int, e: int, warps: int, stages: int = 1, **more: bool) -> Tiling:
        """Return a tiling with at most n queries, m keys, g features of v and e features of q."""
        n, m, g, e = map(min, (n, m, g, e), map(padded, (queries, keys, features, summed)))
        sides = {"s": group_size(directions), "n": n, "m": m, "e": e, "g": g}
        return Tiling.of(sides, warps or n // 16, stages, **more)

    e = 64 if summed <= 64 and not precise else 32
    sides: list[tuple[int, ...]]
    if precise and keys <= 64:
        first = [tiling(64, 64, 64, e, 0, split=True, resident=on) for on in (False, True)]
        sides = [(32, 64, 64, e, 8), (16, 64, 64, e, 8), (16, 64, 64, 16, 4), (16, 64, 32, 16, 4)]
    elif precise:
        first = [tiling(64, 32, 64, e, 0, split=True), tiling(128, 16, 64, e, 0, split=True)]
        sides = [(32, 32, 64, e, 8), (32, 16, 64, e, 8), (64, 16, 32, e, 4), (16, 16, 32, e, 4)]
    elif keys <= 64:
        first = [tiling(64, 64, 64, x, 0, resident=True) for x in (e, 32)]
        first += [tiling(64, 64, 64, 32, 0)]
        sides = [(64, 64, 64, e, 8), (64, 64, 64, e, 4), (32, 64, 64, e, 8), (16, 64, 64, e, 4)]
        sides.append((64, 64, 64, e, 8, 2))
    else:
        first = [tiling(64, 32, 64, e, 0)]
        sides = [
            (128, 16, 64, e, 8),
            (64, 32, 64, e, 8),
            (16, 32, 64, e, 4),
            (128, 16, 64, e, 8, 2),
        ]
    return [*first, *(tiling(*x) for x in sides)]
