"""The kernel for attention. A program takes some queries of one head and a share of the directions,
so the Jacobian of the logits never leaves the chip. For each direction, with sums over the keys,

    s = gain (Jq kᵀ + q Jkᵀ) + Jbias,    c = s - Σ p s,    J = (p c) v + p Jv,
    b = gain Jq Jkᵀ,                     t = c² / 2 + b - Σ p b,

and over the directions it sums  (p t) v + (p c) Jv  and  Σ p t. Centring b keeps both sums small
when the softmax saturates. Keys that do not fit in one tile are passed over twice, first for the
two means.
"""

from collections.abc import Sequence

from sparselap.interpreter.graph import Value
from sparselap.kernels.indices import Index
from sparselap.kernels.source import Axis, Tiling, padded, share
from sparselap.kernels.writer import Writer


def write(writer: Writer, values: Sequence[Value]) -> None:
    """q, k and v are `(heads, rows, features)`, p and the gain `(heads, queries, keys)`, and the
    Jacobians have the directions in front. Outputs have the queries before the heads."""
    q, k, v, p, gain, jq, jk, jv, *jbias = values
    shares, heads, queries, summed = map(Axis, "shne", jq.shape)
    keys, features = map(Axis, "mg", v.shape[1:])
    tilings = _tilings(writer.precise, *(x.size for x in (shares, queries, keys, summed, features)))
    writer.start(tilings, heads, shares, queries, features)
    h, n, g = writer.along(heads), writer.along(queries, 0), writer.along(features, 1)

    def tile(value: Value, rows: Index, columns: Index, *d: Index, flip: bool = False) -> str:
        position = (*d, h, columns, rows) if flip else (*d, h, rows, columns)
        return writer.factor(writer.filled(writer.read(value, position), rows, columns))

    def logits(d: Index) -> tuple[str, str, str]:
        """p, s and b for the current keys."""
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
        return writer.filled(writer.read(p, (h, n, m)), n, m), s, b

    square, total = writer.zeros(queries, features), writer.zeros(queries)
    with writer.directions(shares) as d:
        if writer.is_uncut(summed):  # Read once, ahead of both passes.
            writer.read(jq, (d, h, n, writer.along(summed, 1)))
        mean_s, mean_b = writer.zeros(queries), writer.zeros(queries)
        with writer.loop(keys):
            weights, s, b = logits(d)
            writer.line(f"{mean_s} += tl.sum({weights} * {s}, 1, keep_dims=True)")
            writer.line(f"{mean_b} += tl.sum({weights} * {b}, 1, keep_dims=True)")
        out = writer.zeros(queries, features)
        with writer.loop(keys):
            weights, s, b = (weights, s, b) if writer.is_uncut(keys) else logits(d)
            c, key = writer.let(f"{s} - {mean_s}"), writer.along(keys, 0)
            pt = writer.let(f"{weights} * (0.5 * {c} * {c} + ({b} - {mean_b}))")
            writer.line(f"{total} += tl.sum({pt}, 1, keep_dims=True)")
            pc, fixed = writer.factor(writer.let(f"{weights} * {c}")), tile(v, key, g)
            writer.dot(writer.factor(pt), fixed, square, queries, features, keys)
            writer.dot(pc, fixed, out, queries, features, keys)
            moved = tile(jv, key, g, d)
            writer.dot(pc, moved, square, queries, features, keys)
            writer.dot(writer.factor(weights), moved, out, queries, features, keys)
        writer.store(out, (d, n, h, g), (shares.size, queries.size, heads.size, features.size))
    writer.store(square, (n, h, g), (queries.size, heads.size, features.size), shares)
    writer.store(total, (n, h), (queries.size, heads.size), shares)  # Alike in each tile of g.


def _tilings(
    precise: bool, directions: int, queries: int, keys: int, summed: int, features: int
) -> list[Tiling]:
    """Registers are the limit: Triton gives each warp all of a dot's summed axis, and a precise dot
    holds each operand twice."""

    def tiling(n: int, m: int, g: int, e: int, warps: int = 8, stages: int = 1) -> Tiling:
        n, m, g, e = map(min, (n, m, g, e), map(padded, (queries, keys, features, summed)))
        return Tiling.of(warps, stages, s=share(directions), n=n, m=m, e=e, g=g)

    e = 64 if summed <= 64 and not precise else 32
    if precise and keys <= 64:
        sides = [(32, 64, 64, e), (16, 64, 64, e), (16, 64, 64, 16, 4), (16, 64, 32, 16, 4)]
    elif precise:
        sides = [(32, 32, 64, e), (32, 16, 64, e), (64, 16, 32, e, 4), (16, 16, 32, e, 4)]
    elif keys <= 64:
        sides = [(64, 64, 64, e), (32, 64, 64, e), (16, 64, 64, e, 4), (64, 64, 64, e, 8, 2)]
    else:
        sides = [(128, 16, 64, e), (64, 32, 64, e), (16, 32, 64, e, 4), (128, 16, 64, e, 8, 2)]
    return [tiling(*x) for x in sides]
