"""The kernel for attention. A program takes some queries of one head, all its keys and a share of
the directions, so the Jacobian of the logits never leaves the chip. For each direction,

    s = gain (Jq kᵀ + q Jkᵀ) + Jbias,    c = s - Σ p s,    J = (p c) v + p Jv,

and over the directions it sums  c² + 2 gain Jq Jkᵀ  and  (p c) Jv.
"""

from collections.abc import Sequence

from sparselap.interpreter.graph import Value
from sparselap.kernels.indices import Index
from sparselap.kernels.source import SMALLEST_TILE, Axis, Tiling, padded
from sparselap.kernels.writer import Writer

_AREA = 2**12  # Six tiles of this size are alive at once.
_SHARE = 64  # At most this many directions for a program, so that a few walkers fill a GPU.


def write(writer: Writer, values: Sequence[Value]) -> None:
    """q, k and v are `(heads, rows, features)`, p and the gain `(heads, queries, keys)`, and the
    Jacobians have the directions in front. J is written as `(directions, queries, heads, ·)`."""
    q, k, v, p, gain, jq, jk, jv, *jbias = values
    shares, heads, queries, inner = map(Axis, "shne", jq.shape)
    keys, features = map(Axis, "mg", v.shape[1:])
    tilings = _tilings(shares.size, queries.size, keys.size, inner.size, features.size)
    writer.start(tilings, heads, shares, queries, features)
    h, n = writer.along(heads), writer.along(queries, 0)
    m, g, key = writer.along(keys, 1), writer.along(features, 1), writer.along(keys, 0)

    def tile(value: Value, rows: Index, columns: Index, *d: Index, flip: bool = False) -> str:
        position = (*d, h, columns, rows) if flip else (*d, h, rows, columns)
        return writer.factor(writer.filled(writer.read(value, position), rows, columns))

    def query_and_key(left: Value, right: Value, *d: Index) -> tuple[str, str]:
        across, down = writer.along(inner, 1), writer.along(inner, 0)
        return tile(left, n, across, *d), tile(right, down, m, *d, flip=True)

    # Values stay on the chip if they are small, and otherwise come from the cache each time.
    resident = keys.size <= 64 and writer.is_whole(inner)
    held = (query_and_key(q, k), tile(v, key, g)) if resident else None
    weights, scale = writer.filled(writer.read(p, (h, n, m)), n, m), writer.read(gain, (h, n, m))
    second, cross = writer.zeros(queries, keys), writer.zeros(queries, features)
    with writer.directions(shares) as d:
        s, both = writer.zeros(queries, keys), writer.zeros(queries, keys)
        with writer.loop(inner):
            moved = query_and_key(jq, jk, d)
            fixed = held[0] if held else query_and_key(q, k)
            writer.dot(moved[0], fixed[1], s, queries, keys, inner)
            writer.dot(fixed[0], moved[1], s, queries, keys, inner)
            writer.dot(*moved, both, queries, keys, inner)
        bias = "".join(f" + {writer.read(x, (d, h, n, m))}" for x in jbias)
        s = writer.cleared(writer.let(f"{scale} * {s}{bias}"), m)
        c = writer.let(f"{s} - tl.sum({weights} * {s}, 1, keep_dims=True)")
        writer.line(f"{second} += {c} * {c} + 2 * {scale} * {both}")
        jp = writer.factor(writer.cleared(writer.let(f"{weights} * {c}"), m))
        out, moved_v = writer.zeros(queries, features), tile(jv, key, g, d)
        writer.dot(jp, moved_v, cross, queries, features, keys)
        writer.dot(writer.factor(weights), moved_v, out, queries, features, keys)
        writer.dot(jp, held[1] if held else tile(v, key, g), out, queries, features, keys)
        writer.store(out, (d, n, h, g), (shares.size, queries.size, heads.size, features.size))
    writer.store(second, (h, n, m), p.shape, shares)  # The same from each tile of features.
    writer.store(cross, (h, n, g), (heads.size, queries.size, features.size), shares)


def _tilings(directions: int, queries: int, keys: int, inner: int, features: int) -> list[Tiling]:
    m, share = padded(keys), -(-directions // -(-directions // _SHARE))

    def tiling(area: int, depth: int, warps: int, stages: int) -> Tiling:
        n = min(padded(queries), max(SMALLEST_TILE, area // m), 64)
        e = min(padded(inner), 64 if m <= 64 else max(SMALLEST_TILE, 2 * _AREA // m))
        g = min(padded(features), max(SMALLEST_TILE, depth))
        return Tiling.of(warps if n * m > _AREA // 4 else 4, stages, s=share, n=n, m=m, e=e, g=g)

    depth = min(64, 4 * _AREA // m)
    return [
        tiling(_AREA, depth, 8, 1),
        tiling(_AREA, depth, 8, 2),
        tiling(_AREA // 2, depth, 8, 1),
        tiling(_AREA // 2, depth // 2, 8, 1),
        tiling(_AREA // 4, depth // 4, 8, 1),
    ]
