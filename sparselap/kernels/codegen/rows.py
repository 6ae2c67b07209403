"""The kernel for a row region: dots of dense Jacobians with weights, and what follows them within
one row. A program holds one row's tile of directions × features in registers, from the dot on."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.formulas import Position
from sparselap.kernels.codegen.indices import Index, unravel
from sparselap.kernels.codegen.source import SMALLEST_TILE, Axis, Shape, Source, Tiling, padded
from sparselap.kernels.codegen.tiles import DIRECTIONS
from sparselap.kernels.codegen.writer import Kernel, Writer

# For each axis of a value: `d` for the directions, `r` for a part of the rows, `f` for a part of
# the features, and `-` for one of size 1.
Roles = str
WIDEST = 1024  # A sum over features needs them all in one tile.
_AREA = 2**14  # Of a tile that leaves 8 warps room for a few temporaries.


class Space(NamedTuple):
    d: int
    r: int
    f: int


class Sum(NamedTuple):
    """A node that sums `operand` over `axes`, perhaps after multiplying it by `factor`."""

    operand: Value
    axes: tuple[int, ...]
    kept: tuple[int, ...]  # The operand's other axes, in the result's order.
    factor: Value | None = None
    factor_axes: tuple[int, ...] = ()  # The operand's axis for each of the factor's.


def source(
    kernel: Kernel,
    space: Space,
    roles: Mapping[Value, Roles],
    nodes: Sequence[Node],
    dots: Mapping[Node, int],
    sums: Mapping[Node, Sum],
    outputs: Sequence[Value],
) -> Source:
    """`dots` says which operand is the weights. Each output is written as `(d, r, f)`."""
    axes = {"d": Axis(DIRECTIONS, space.d), "r": Axis("r", space.r), "f": Axis("f", space.f)}
    uncut = any("d" not in _summed(x, roles) and "f" in _summed(x, roles) for x in sums.values())
    write = partial(_write, axes, roles, nodes, dots, sums, outputs)
    return kernel.source(write, _tilings(space, uncut, kernel.precise), *(axes[x] for x in "rdf"))


def _write(
    axes: Mapping[str, Axis],
    roles: Mapping[Value, Roles],
    nodes: Sequence[Node],
    dots: Mapping[Node, int],
    sums: Mapping[Node, Sum],
    outputs: Sequence[Value],
    writer: Writer,
) -> None:
    at = {"r": writer.along(axes["r"]), "d": writer.along(axes["d"], 0)}
    at["f"] = writer.along(axes["f"], 1)
    tiles: dict[Value, str] = {}

    def position(value: Value) -> Position:
        return _position(value.shape, roles[value], at)

    def read(value: Value, where: Sequence[Index]) -> str:
        return tiles.get(value) or writer.read(value, where)

    for node in nodes:
        (result,) = node.outputs
        if node in dots:
            tile = _dot(writer, node, dots[node], position(result), axes)
        elif total := sums.get(node):
            tile, where = tiles[total.operand], position(total.operand)
            if total.factor:
                other = read(total.factor, [where[axis] for axis in total.factor_axes])
                tile = writer.let(f"{tile} * {other}")
            if role := next((x for x in "df" if x in _summed(total, roles)), None):
                tile = writer.cleared(tile, at[role])
                tile = writer.let(f"tl.sum({tile}, {'df'.index(role)}, keep_dims=True)")
        elif text := formulas.formula(node):
            tile = writer.let(text.format(*(read(x, position(result)) for x in node.inputs)))
        else:
            tile = tiles[node.inputs[0]]
        narrow = not any("f" in roles[x] for x in node.inputs if x in tiles)
        if narrow and node not in dots and "f" in roles.get(result, ""):
            tile = writer.let(f"tl.broadcast_to({tile}, (D, F))")
        tiles[result] = tile
    for value in outputs:
        over_directions = value not in roles
        like = sums[value.node].operand if value.node and over_directions else value
        kept = [x for x in "drf" if x == "r" or (x in roles[like] and (x != "d" or like is value))]
        shape = tuple(axes[role].size for role in kept)
        where = tuple(at[role] for role in kept)
        if len(kept) == 1:  # A scalar's address, for a tile of one element.
            tiles[value] = writer.let(f"tl.sum({tiles[value]})")
        writer.store(tiles[value], where, shape, axes["d"] if over_directions else None)


def finisher(
    value: Value, roles: Mapping[Value, Roles], sums: Mapping[Node, Sum]
) -> Callable[[Array], Array]:
    """From what the kernel wrote to the output `value`. It keeps no part of the graph alive."""
    if value in roles:
        return partial(_restored, shape=value.shape, roles=roles[value])
    assert value.node
    operand, axes, kept, *_ = sums[value.node]
    own, result = roles[operand], value.shape
    shape = tuple(1 if x == "d" else n for x, n in zip(own, operand.shape, strict=True))

    def finish(written: Array) -> Array:
        rest = _restored(written, shape, own).sum(axes, keepdims=True)
        return rest.transpose(*axes, *kept).reshape(result)

    return finish


def _restored(written: Array, shape: Shape, roles: Roles) -> Array:
    order = sorted(range(len(shape)), key=lambda axis: "-drf".index(roles[axis]))
    return written.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _summed(total: Sum, roles: Mapping[Value, Roles]) -> set[str]:
    return {roles[total.operand][axis] for axis in total.axes}


def _position(shape: Shape, roles: Roles, at: Mapping[str, Index]) -> Position:
    position = [Index()] * len(shape)
    for role, index in at.items():
        own = [axis for axis, x in enumerate(roles) if x == role]
        for axis, part in zip(own, unravel(index, [shape[axis] for axis in own]), strict=True):
            position[axis] = part
    return tuple(position)


def _dot(writer: Writer, node: Node, side: int, out: Position, axes: Mapping[str, Axis]) -> str:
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


def _tilings(space: Space, uncut: bool, precise: bool) -> list[Tiling]:
    """A tall tile reads the weights less often, and a wide one the Jacobian. The first two leave
    room for a second block on the SM, whose dots run while the first one loads or stores."""
    wide = padded(space.f) if uncut else min(padded(space.f), 256)
    narrow = wide if uncut else min(wide, 128)

    def height(f: int, area: int) -> int:
        return min(max(area // f, SMALLEST_TILE), padded(space.d), 128)

    def tiling(f: int, area: int, k: int, stages: int, most_warps: int = 8) -> Tiling:
        d = height(f, area)
        return Tiling.of({"d": d, "f": f, "k": k}, most_warps if d * f > _AREA // 4 else 4, stages)

    def paired(f: int) -> Tiling:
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
