"""The kernel for a determinant's traces. A program takes one matrix and a share of the directions,
so M = J G is never stored. With u = J v, it writes  tr M  and  wᵀ u  for each direction, and sums

    Σᵢⱼ (α Mᵢⱼ + 2 uᵢ wⱼ) Mⱼᵢ.
"""

from collections.abc import Sequence

from sparselap.interpreter.graph import Value
from sparselap.kernels.source import Axis, Tiling, padded, share
from sparselap.kernels.writer import Writer


def write(writer: Writer, values: Sequence[Value]) -> None:
    """J is `(directions, matrices, n, n)`, and G, v, w and α have the matrices in front."""
    jacobian, g, v, w, alpha = values
    shares, matrices, rows, columns = map(Axis, "sbij", jacobian.shape)
    summed, side = Axis("k", rows.size), padded(rows.size)
    warps = max(2, side // 16)
    tilings = [
        Tiling.of(count, stages, s=share(shares.size), i=side, j=side, k=16)
        for count, stages in ((warps, 1), (warps, 2), (2 * warps, 2))
    ]
    writer.start(tilings, matrices, shares)
    b, i, j = writer.along(matrices), writer.along(rows, 0), writer.along(columns, 1)
    w_i, w_j, scale = writer.read(w, (b, i)), writer.read(w, (b, j)), writer.read(alpha, (b,))
    square = writer.zeros(rows)
    with writer.directions(shares) as d:
        m, u = writer.zeros(rows, columns), writer.zeros(rows)
        with writer.loop(summed):
            across, down = writer.along(summed, 1), writer.along(summed, 0)
            left = writer.filled(writer.read(jacobian, (d, b, i, across)), i, across)
            writer.dot(
                left,
                writer.read_weights(g, (b, down, j), down),
                m,
                rows,
                columns,
                summed,
                lean=side > 64,
            )
            along_v = writer.cleared(writer.read(v, (b, across)), across)
            writer.line(f"{u} += tl.sum({left} * {along_v}, 1, keep_dims=True)")
        terms = writer.cleared(f"({scale} * {m} + 2 * {u} * {w_j}) * tl.trans({m})", i, j)
        writer.line(f"{square} += tl.sum({terms}, 1, keep_dims=True)")
        for tile in (f"tl.where({i} == {j}, {m}, 0.0)", f"{w_i} * {u}"):
            writer.store(f"tl.sum({writer.cleared(tile, i)})", (d, b), jacobian.shape[:2])
    writer.store(f"tl.sum({square})", (b,), (matrices.size,), shares)
