"""This file writes a kernel's statements: its loops, and the dots and stores of its tiles.

A tile is known by the name of the Triton variable that holds it.

>>> tiles = Tiles(Tiling.of({"i": 16}, warps=4, stages=1), [Axis("i", 20)], precise=False)
>>> i = tiles.along(Axis("i", 20), 0)
>>> tiles.store(tiles.zeros(Axis("i", 20)), (i,), (20,))
>>> print(*tiles.code().lines, sep="\\n")
t0 = i_step * I + tl.arange(0, I)[:, None]
t1 = tl.zeros((I, 1), tl.float32)
tl.store(y0 + t0, t1, (t0 < 20))
"""

import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from sparselap.kernels.codegen.formulas import Position
from sparselap.kernels.codegen.indices import Digit, Index, Span, ravel
from sparselap.kernels.codegen.source import Axis, Code, Dot, Load, Output, Shape, Tiling

DIRECTIONS = "d"  # The name of that axis in every kernel.
Factor = tuple[str, ...]  # An operand of a dot: one tile, or its high and its low part.


class Tiles:
    """This class collects the statements of a kernel for one tiling.

    One Triton program takes each step along the axes of `grid`, the last one fastest. Tiles have
    two dimensions. Past the end of an axis they may hold anything, unless they have been `cleared`.
    """

    def __init__(self, tiling: Tiling, grid: Iterable[Axis], precise: bool) -> None:
        self.tiling, self.grid, self.precise = tiling, tuple(grid), precise
        self.outputs: list[Output] = []
        self._names = count()
        self._blocks: list[list[str]] = [[]]  # The function's lines, and those of each open loop.
        self._known: ChainMap[Hashable, Any] = ChainMap()  # What each of those has computed.
        self._open = self.grid  # The axes whose steps repeat the current line.
        self._loads: list[Load] = []
        self._dots: list[Dot] = []

    def code(self) -> Code:
        """Return all that has been written."""
        return Code(tuple(self._blocks[0]), tuple(self._loads), tuple(self._dots))

    def line(self, text: str) -> None:
        """Add a statement to the innermost open loop."""
        self._blocks[-1].append(text)

    def let(self, text: str) -> str:
        """Assign the expression `text` to a new variable, and return its name."""
        name = f"t{next(self._names)}"
        self.line(f"{name} = {text}")
        return name

    def zeros(self, rows: Axis, columns: Axis | None = None) -> str:
        """Make a tile of zeros, by default of one column, and return its name."""
        sides = rows.name.upper(), columns.name.upper() if columns else "1"
        return self.let(f"tl.zeros(({', '.join(sides)}), tl.float32)")

    @contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        """Put the statements that are written inside into a loop over the tiles along `axis`.

        There is no loop if one tile holds the whole axis.
        """
        if self.is_uncut(axis):
            yield
            return
        with self._loop(axis, str(self.tiling.steps(axis)), self._open):
            yield

    @contextmanager
    def directions(self, groups: Axis) -> Iterator[Index]:
        """Open a loop over this program's group of directions, and yield the current direction."""
        axis, side = Axis(DIRECTIONS, groups.size), groups.name.upper()
        start = f"{groups.name}_step * {side}"
        end = f"tl.minimum({start} + {side}, {axis.size})"
        others = tuple(x for x in self._open if x != groups)
        # Hoisted out of this loop, addresses would fill the registers that the tiles need.
        with self._loop(axis, f"{start}, {end}, disable_licm=True", others):
            yield self.along(axis)

    @contextmanager
    def _loop(self, axis: Axis, bounds: str, around: tuple[Axis, ...]) -> Iterator[None]:
        """Open a loop along `axis` with these `bounds`, inside loops along the axes `around`."""
        body: list[str] = []
        with self._scope([*self._blocks, body], self._known.new_child(), (*around, axis)):
            yield
        self.line(f"for {axis.name}_step in steps({bounds}):")
        for line in body:
            self.line(f"    {line}")

    @contextmanager
    def _scope(
        self, blocks: list[list[str]], known: ChainMap[Hashable, Any], axes: tuple[Axis, ...]
    ) -> Iterator[None]:
        """Change, while the context is open, where statements go.

        They go to the last of `blocks`, may reuse what is `known`, and repeat along `axes`.
        """
        outer = self._blocks, self._known, self._open
        self._blocks, self._known, self._open = blocks, known, axes
        yield
        self._blocks, self._known, self._open = outer

    @contextmanager
    def hoisted(self, spans: Iterable[Span]) -> Iterator[None]:
        """Put the statements that are written inside ahead of all open loops, where that is right.

        That is in a resident tiling, if they vary only along `spans` and no open loop runs along
        those.
        """
        loops = set(self._open) - set(self.grid)
        if not self.tiling.resident or any(span.axis in loops for span in spans):
            yield
            return
        with self._scope(self._blocks[:1], ChainMap(self._known.maps[-1]), self.grid):
            yield

    def is_uncut(self, axis: Axis) -> bool:
        """Return whether one tile holds all of `axis`."""
        return self.tiling.steps(axis) == 1

    def along(self, axis: Axis, dimension: int | None = None) -> Index:
        """Return the current tile's positions along `axis`, laid out along the tile's `dimension`.

        Without a dimension, return the single position of an axis that goes one element at a time.
        """
        span, side = Span(axis, dimension), axis.name.upper()
        if dimension is None:
            return Index.of(Digit(f"{axis.name}_step", axis.size, frozenset([span]), frozenset()))
        if span not in self._known:
            lanes = f"tl.arange(0, {side})[{('{}, None', 'None, {}')[dimension].format(':')}]"
            start = "" if self.is_uncut(axis) else f"{axis.name}_step * {side} + "
            with self.hoisted([span]):
                self._known[span] = self.let(start + lanes)
        name = self._known[span]
        guards = frozenset([f"({name} < {axis.size})"] * bool(axis.size % self.tiling.side(axis)))
        return Index.of(Digit(name, axis.size, frozenset([span]), guards))

    def cleared(self, tile: str, *indices: Index) -> str:
        """Return `tile` with zeros wherever one of the `indices` is past the end of its axis."""
        mask = conjunction(guard for index in indices for guard in index.guards)
        return self.let(f"tl.where({mask}, {tile}, 0.0)") if mask else tile

    def filled(self, tile: str, rows: Index, columns: Index) -> str:
        """Return `tile` broadcast to `rows` × `columns`, with zeros past the ends of both."""
        sides = (span.axis.name.upper() for index in (rows, columns) for span in index.spans)
        full = self.let(f"tl.broadcast_to({tile}, ({', '.join(sides)}))")
        return self.cleared(full, rows, columns)

    def factor(self, tile: str) -> Factor:
        """Return `tile` as an operand for `dot`.

        Tensor cores would truncate it to TF32, which shrinks every sum of squares, so it is rounded
        to nearest first. A split tiling also keeps what that rounding lost.
        """
        if self.precise and not self.tiling.split:
            return (tile,)
        high = self.let(f"to_tf32({tile})")
        return (high, self.let(f"to_tf32({tile} - {high})")) if self.precise else (high,)

    def dot(self, a: Factor, b: Factor, onto: str, *sides: Axis) -> None:
        """Add `a @ b` to the tile `onto`. Of a split product, the small parts go first."""
        pairs = [(a[1], b[0]), (a[0], b[1])] if len(a) > 1 else []
        product = "precise_dot" if self.precise and not pairs else "tf32_dot"
        for x, y in (*pairs, (a[0], b[0])):
            self.line(f"{onto} = {product}({x}, {y}, {onto})")
        self._dots.append(Dot(sides, tuple(x for x in self._open if x not in sides), onto))

    def store(
        self, tile: str, position: Position, shape: Shape, summed: Axis | None = None
    ) -> None:
        """Store `tile` at `position` in a new output of this `shape`.

        With `summed`, each step along that axis of the grid stores a partial sum for the caller to
        add.
        """
        address = f"y{len(self.outputs)} + {ravel(position, shape)}"
        if summed:
            address += f" + {summed.name}_step * {math.prod(shape)}"
        # An axis of one element drops out of the address, but the tile still lies along it.
        address += "".join(f" + 0 * {x}" for x, n in zip(position, shape, strict=True) if n == 1)
        mask = conjunction(guard for index in position for guard in index.guards)
        self.line(f"tl.store({address}, {tile}{mask and ', ' + mask})")
        self.outputs.append(Output(shape, summed))


def conjunction(conditions: Iterable[str]) -> str:
    """Return the expression that all `conditions` hold, which is empty if there are none."""
    return " & ".join(sorted(set(conditions)))
