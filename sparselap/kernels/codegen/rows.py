"""This file writes the kernel for `J @ w`, fused with what follows it within one row.

In `h @ w`, the last axis of the result holds the *features*, and its other axes the *rows*, such as
electrons. The Jacobian has the *directions* as well. One Triton program holds one row's tile of
directions × features in registers, from the dot to the last sum.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.formulas import Position
from sparselap.kernels.codegen.indices import Index, unravel
from sparselap.kernels.codegen.source import SMALLEST_TILE, Axis, Shape, Source, Tiling, padded
from sparselap.kernels.codegen.writer import SourceBuilder, Writer

# A letter for each axis of a value, as in an einsum: `d` for the directions, `r` for a part of the
# rows, `f` for a part of the features, and `-` for an axis of size 1.
Labels = str
WIDEST = 1024  # A sum over features needs them all in one tile.
_AREA = 2**14  # The elements of a tile that leaves 8 warps room for a few temporaries.


class Sizes(NamedTuple):
    """These are the numbers of directions, rows and features of the Jacobian `J @ w`."""

    d: int
    r: int
    f: int


class Sum(NamedTuple):
    """A sum describes a node that adds up `operand` over `axes`, perhaps multiplied by `factor`."""

    operand: Value
    axes: tuple[int, ...]
    kept: tuple[int, ...]  # The operand's other axes, in the result's order.
    factor: Value | None = None
    factor_axes: tuple[int, ...] = ()  # The operand's axis for each of the factor's.


@dataclass(eq=False)
class RowRegion:
    """A row region is a set of nodes that one kernel can compute. `fusion/rows.py` finds them."""

    sizes: Sizes
    precise: bool  # Its dots need float32's accuracy.
    nodes: list[Node]
    dots: dict[Node, int]  # For each dot with weights, which operand the weights are.
    labels: dict[Value, Labels]  # For each node's result, unless it is a sum over the directions.
    sums: dict[Node, Sum] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)  # The values that the kernel stores.
    # The regions whose outputs it reads, directly or through nodes outside any region.
    needs: set["RowRegion"] = field(default_factory=set)


def source(builder: SourceBuilder, region: RowRegion) -> Source:
    """Return the kernel for `region`. Each output is written in the order `(d, r, f)`."""
    axes = {x: Axis(x, size) for x, size in region.sizes._asdict().items()}
    summed = (_summed(total, region.labels) for total in region.sums.values())
    uncut = any("d" not in x and "f" in x for x in summed)
    tilings = _tilings(region.sizes, uncut, builder.precise)
    return builder.source(partial(_write, region, axes), tilings, *(axes[x] for x in "rdf"))


def _write(region: RowRegion, axes: Mapping[str, Axis], writer: Writer) -> None:
    """Write the statements for one tiling: a tile for each node in turn, and then the stores."""
    labels, dots, sums = region.labels, region.dots, region.sums
    at = {"r": writer.along(axes["r"]), "d": writer.along(axes["d"], 0)}
    at["f"] = writer.along(axes["f"], 1)
    tiles: dict[Value, str] = {}

    def position(value: Value) -> Position:
        return _position(value.shape, labels[value], at)

    def read(value: Value, where: Sequence[Index]) -> str:
        return tiles.get(value) or writer.read(value, where)

    for node in region.nodes:
        (result,) = node.outputs
        if node in dots:
            tile = _dot(writer, node, dots[node], position(result), axes)
        elif total := sums.get(node):
            tile, where = tiles[total.operand], position(total.operand)
            if total.factor:
                other = read(total.factor, [where[axis] for axis in total.factor_axes])
                tile = writer.let(f"{tile} * {other}")
            if label := next((x for x in "df" if x in _summed(total, labels)), None):
                tile = writer.cleared(tile, at[label])
                tile = writer.let(f"tl.sum({tile}, {'df'.index(label)}, keep_dims=True)")
        elif text := formulas.formula(node):
            tile = writer.let(text.format(*(read(x, position(result)) for x in node.inputs)))
        else:
            tile = tiles[node.inputs[0]]
        narrow = not any("f" in labels[x] for x in node.inputs if x in tiles)
        if narrow and node not in dots and "f" in labels.get(result, ""):
            tile = writer.let(f"tl.broadcast_to({tile}, (D, F))")
        tiles[result] = tile
    for value in region.outputs:
        over_directions = value not in labels
        like = sums[value.node].operand if value.node and over_directions else value
        kept = [x for x in "drf" if x == "r" or (x in labels[like] and (x != "d" or like is value))]
        shape = tuple(axes[label].size for label in kept)
        where = tuple(at[label] for label in kept)
        if len(kept) == 1:  # A scalar's address, for a tile of one element.
            tiles[value] = writer.let(f"tl.sum({tiles[value]})")
        writer.store(tiles[value], where, shape, axes["d"] if over_directions else None)


def after(region: RowRegion) -> Callable[[Sequence[Array], Sequence[Array]], list[Array]]:
    """Return the function that turns what the kernel wrote into the region's outputs."""
    restorers = [_restorer(x, region.labels, region.sums) for x in region.outputs]
    return lambda written, _: [restore(y) for restore, y in zip(restorers, written, strict=True)]


def _restorer(
    value: Value, labels: Mapping[Value, Labels], sums: Mapping[Node, Sum]
) -> Callable[[Array], Array]:
    """Return the function that turns one array which the kernel wrote into the output `value`.

    It holds no reference to the graph, which may hold tracers.
    """
    if value in labels:
        return partial(_restored, shape=value.shape, labels=labels[value])
    assert value.node
    operand, axes, kept, *_ = sums[value.node]
    own, result = labels[operand], value.shape
    shape = tuple(1 if x == "d" else n for x, n in zip(own, operand.shape, strict=True))

    def restore(written: Array) -> Array:
        rest = _restored(written, shape, own).sum(axes, keepdims=True)
        return rest.transpose(*axes, *kept).reshape(result)

    return restore


def _restored(written: Array, shape: Shape, labels: Labels) -> Array:
    """Rearrange an array from the order `(d, r, f)` to the `shape` that has these `labels`."""
    order = sorted(range(len(shape)), key=lambda axis: "-drf".index(labels[axis]))
    return written.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _summed(total: Sum, labels: Mapping[Value, Labels]) -> set[str]:
    """Return the labels of the axes that a sum removes."""
    return {labels[total.operand][axis] for axis in total.axes}


def _position(shape: Shape, labels: Labels, at: Mapping[str, Index]) -> Position:
    """Return the position in an array with these `labels`, given the index `at` each label.

    If several axes have one label, as heads and their features do, its index is split among them.
    """
    position = [Index()] * len(shape)
    for label, index in at.items():
        own = [axis for axis, x in enumerate(labels) if x == label]
        for axis, part in zip(own, unravel(index, [shape[axis] for axis in own]), strict=True):
            position[axis] = part
    return tuple(position)


def _dot(writer: Writer, node: Node, side: int, out: Position, axes: Mapping[str, Axis]) -> str:
    """Write the loop for a dot whose operand `side` is the weights. Return its tile at `out`."""
    summed, batch = node.params["dimension_numbers"]
    sizes = [node.inputs[0].shape[axis] for axis in summed[0]]
    k, total = Axis("k", math.prod(sizes)), writer.zeros(axes["d"], axes["f"])
    with writer.loop(k):
        free, tiles = iter(out[len(batch[0]) :]), {}
        for i, operand in enumerate(node.inputs):
            index = writer.along(k, 0 if i == side else 1)
            known = dict(
                zip(
                    (*batch[i], *summed[i]),
                    (*out[: len(batch[i])], *unravel(index, sizes)),
                    strict=True,
                )
            )
            at = tuple(known[a] if a in known else next(free) for a in range(len(operand.shape)))
            if i == side:
                tiles[i] = writer.read_fixed(operand, at, index, writer.along(axes["f"], 1), index)
            else:
                tile = writer.read(operand, at)
                tiles[i] = writer.factor(writer.filled(tile, writer.along(axes["d"], 0), index))
        writer.dot(tiles[1 - side], tiles[side], total, axes["d"], axes["f"], k)
    return total


def _tilings(sizes: Sizes, uncut: bool, precise: bool) -> list[Tiling]:
    """Return the tile sizes and Triton options to try for `J @ w`, the most promising first.

    With `uncut`, a tile has all features. With `precise`, dots have float32's accuracy.

    A tall tile reads the weights less often, and a wide one the Jacobian. The first two leave room
    for a second block on the multiprocessor, whose dots run while the first one loads or stores.
    """
    wide = padded(sizes.f) if uncut else min(padded(sizes.f), 256)
    narrow = wide if uncut else min(wide, 128)

    def height(f: int, area: int) -> int:
        """Return how many directions a tile of `f` features and about `area` elements has."""
        return min(max(area // f, SMALLEST_TILE), padded(sizes.d), 128)

    def tiling(f: int, area: int, k: int, stages: int, most_warps: int = 8) -> Tiling:
        """Return a tiling of `f` features, whose dots sum `k` elements in each step."""
        d = height(f, area)
        return Tiling.of({"d": d, "f": f, "k": k}, most_warps if d * f > _AREA // 4 else 4, stages)

    def paired(f: int) -> Tiling:
        """Return a tiling of `f` features of which two blocks fit on a multiprocessor."""
        # Triton gives each warp 16 whole rows of dots that feed each other, as split ones do. On
        # 64 rows, 8 warps would compute them twice.
        warps = 4 if precise and height(f, _AREA) == 64 else 8
        found = tiling(f, _AREA, *((16, 2) if f > 128 else (16 if precise else 32, 3)), warps)
        return found._replace(registers=128 if found.warps == 8 else None, split=precise)

    area, k = (_AREA // 2, 16) if precise else (_AREA, 32 if wide <= 256 else 16)
    return [
        *map(paired, (narrow, wide) if precise else (wide, narrow)),
        tiling(wide, area, k, 3 if wide <= 256 else 2),
        tiling(narrow, area, k, 2),
        tiling(narrow, area // 2, 16, 2),
        tiling(wide, 2 * area, k, 3, 16),
        tiling(narrow, area // 4, 16, 1, 16),
    ]
