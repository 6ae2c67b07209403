"""This file writes the kernel for the traces that a determinant's derivatives are made of.

`custom_hessian/traces.py` defines them, for an inverse that is split as G + v wᵀ. One Triton
program takes one matrix and a group of directions, so M = J G is never stored. With u = J v, it
writes  tr M  and  wᵀ u  for each direction, and over the directions it sums

    Σᵢⱼ (α Mᵢⱼ + 2 uᵢ wⱼ) Mⱼᵢ.

A complex tile is a pair of real ones, so a complex product is four dots.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

from sparselap.interpreter.graph import Value
from sparselap.kernels.codegen.formulas import Parts, complex_formula, is_complex
from sparselap.kernels.codegen.source import Axis, Source, Tiling, group_size, padded
from sparselap.kernels.codegen.writer import SourceBuilder, Writer


def source(builder: SourceBuilder, values: Sequence[Value]) -> Source:
    """Return the kernel for the values J, v, w, α, the real part of G, and any imaginary part.

    J is `(directions, matrices, n, n)`, and the others have the matrices in front. Three more
    values may follow, for a term a bᵀ in each direction's J: a, bᵀ G and bᵀ v. Each output is
    written as its real part, and then any imaginary part.
    """
    axes = groups, matrices, rows, _ = tuple(map(Axis, "sbij", values[0].shape))
    tilings = _tilings(groups.size, padded(rows.size), 1 + is_complex(values[0]))
    return builder.source(partial(_write, values, axes), tilings, matrices, groups)


def _write(values: Sequence[Value], axes: Sequence[Axis], writer: Writer) -> None:
    """Write the kernel's statements for one tiling, by the formulas at the top of this file."""
    jacobian, v, w, alpha, *rest = values
    count = 1 + is_complex(jacobian)
    g, outer = rest[:count], rest[count:]
    groups, matrices, rows, columns = axes
    summed, read = Axis("k", rows.size), writer.read_parts
    b, i, j = writer.along(matrices), writer.along(rows, 0), writer.along(columns, 1)

    def times(x: Parts, y: Parts) -> Parts:
        """Multiply two real or complex tiles, element by element."""
        return [writer.let(part) for part in complex_formula("mul", x, y)]

    def add(total: Parts, x: Parts, form: str = "{}") -> None:
        """Add each part of `x`, put into the expression `form`, to that part of `total`."""
        for onto, part in zip(total, x, strict=False):
            writer.line(f"{onto} += {form.format(part)}")

    row_sums = "tl.sum({}, 1, keep_dims=True)"
    w_i, w_j, scale = read(w, (b, i)), read(w, (b, j)), read(alpha, (b,))
    square = [writer.zeros(rows) for _ in g]
    with writer.directions(groups) as d:
        m, u = [writer.zeros(rows, columns) for _ in g], [writer.zeros(rows) for _ in g]
        with writer.loop(summed):
            across, down = writer.along(summed, 1), writer.along(summed, 0)
            left = [writer.filled(x, i, across) for x in read(jacobian, (d, b, i, across))]
            right = [writer.read_fixed(x, (b, down, j), down, j, down) for x in g]
            for (p, x), (q, y) in product(enumerate(left), enumerate(right)):
                signed = writer.factor(writer.let(f"-{x}") if p and q else x)
                writer.dot(signed, y, m[p ^ q], rows, columns, summed)
            along_v = [writer.cleared(x, across) for x in read(v, (b, across))]
            add(u, times(left, along_v), row_sums)
        if outer:
            a = read(outer[0], (d, b, i))
            add(m, times(a, read(outer[1], (d, b, j))))
            add(u, times(a, read(outer[2], (d, b))))
        pairs = zip(times(scale, m), times(u, w_j), strict=True)
        partner = [writer.let(f"{x} + 2 * {y}") for x, y in pairs]
        terms = times(partner, [writer.let(f"tl.trans({x})") for x in m])
        add(square, [writer.cleared(x, i, j) for x in terms], row_sums)
        for tile in (*(f"tl.where({i} == {j}, {x}, 0.0)" for x in m), *times(w_i, u)):
            writer.store(f"tl.sum({writer.cleared(tile, i)})", (d, b), jacobian.shape[:2])
    for part in square:
        writer.store(f"tl.sum({part})", (b,), (matrices.size,), groups)


def _tilings(directions: int, side: int, parts: int) -> list[Tiling]:
    """Return the tilings to try for matrices padded to `side` rows. Complex ones have 2 `parts`.

    Up to 64 real rows, G and the envelopes fit on the chip beside a whole matrix of J.
    """
    warps, sides = max(2, side // 16), {"s": group_size(directions), "i": side, "j": side}
    resident = Tiling.of(sides | {"k": side}, warps, 1, resident=True, split=True)
    return [resident] * (side * parts**2 <= 64) + [
        Tiling.of(sides | {"k": 16}, count, stages, split=side > 64 and count == warps)
        for count, stages in ((warps, 1), (warps, 2), (2 * warps, 2))
    ]
