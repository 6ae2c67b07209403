"""Writing a kernel's source.

A kernel asks for a tile of some value of the graph. If cheap nodes make that value, such as a
transpose, a scale or the selects that make a sparse term dense, the kernel computes it from their
operands, and the value is never stored. Those nodes are *absorbed*.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import jax
import numpy as np

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels import formulas
from sparselap.kernels.formulas import Position
from sparselap.kernels.indices import Digit, Index, Span, as_mask, ravel
from sparselap.kernels.source import Axis, Dot, Input, Load, Output, Shape, Source, Tiling

DIRECTIONS = "d"  # The name of that axis in every kernel.
_DEEPEST = 32  # A longer chain of nodes is cut, and its start is stored.
_TRITON_TYPES = {"f": "tl.float32", "i": "tl.int32", "b": "tl.int1"}


class Operand(NamedTuple):
    """A kernel's input: `value`, with its axes in `order`."""

    value: Value
    order: tuple[int, ...]
    rounded: bool = False


class Expression(NamedTuple):
    text: str
    spans: frozenset[Span] = frozenset()


class Writer:
    """Tiles have two dimensions. Past the end of an axis they hold anything, unless `cleared`."""

    def __init__(self, name: str, precise: bool, is_stored: Callable[[Value], bool]) -> None:
        self.name, self.precise, self._is_stored = name, precise, is_stored
        self.operands: dict[Operand, int] = {}
        self.absorbed: set[Node] = set()
        self._lines: list[str] = []
        self._known: ChainMap[Hashable, Expression] = ChainMap()  # One map for each open loop.
        self._outputs: list[Output] = []
        self._loads: list[Load] = []
        self._dots: list[Dot] = []
        self._open: list[Axis] = []

    def start(self, tilings: Sequence[Tiling], *grid: Axis) -> None:
        """One program takes each step along the axes of `grid`, the last one fastest."""
        self._tilings, self._grid, self._open = tuple(dict.fromkeys(tilings)), grid, list(grid)

    def source(self) -> Source:
        inputs = tuple(
            Input(formulas.STORED_AS[x.value.dtype], math.prod(x.value.shape), x.rounded)
            for x in self.operands
        )
        return Source(
            self.name,
            tuple(self._lines),
            self._grid,
            inputs,
            tuple(self._outputs),
            self._tilings,
            self.precise,
            tuple(self._loads),
            tuple(self._dots),
        )

    def line(self, text: str) -> None:
        self._lines.append("    " * (len(self._known.maps) - 1) + text)

    def let(self, text: str) -> str:
        """A new variable."""
        name = f"t{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    def zeros(self, rows: Axis, columns: Axis | None = None) -> str:
        sides = rows.name.upper(), columns.name.upper() if columns else "1"
        return self.let(f"tl.zeros(({', '.join(sides)}), tl.float32)")

    @contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        """Over the tiles along `axis`."""
        if self.is_uncut(axis):
            yield
            return
        with self._loop(axis, f"tl.cdiv({axis.size}, {axis.name.upper()})"):
            yield

    @contextmanager
    def directions(self, shares: Axis) -> Iterator[Index]:
        """Over this program's share of the directions, one at a time."""
        axis, side = Axis(DIRECTIONS, shares.size), shares.name.upper()
        start = f"{shares.name}_step * {side}"
        self._open.remove(shares)
        end = f"tl.minimum({start} + {side}, {axis.size})"
        # Hoisted out of this loop, addresses would fill the registers that the tiles need.
        with self._loop(axis, f"{start}, {end}, disable_licm=True"):
            yield self.along(axis)
        self._open.append(shares)

    @contextmanager
    def _loop(self, axis: Axis, bounds: str) -> Iterator[None]:
        self.line(f"for {axis.name}_step in tl.range({bounds}):")
        self._known = self._known.new_child()
        self._open.append(axis)
        yield
        self._open.remove(axis)
        self._known = self._known.parents

    def is_uncut(self, axis: Axis) -> bool:
        return all(tiling.steps(axis) == 1 for tiling in self._tilings)

    def along(self, axis: Axis, dimension: int | None = None) -> Index:
        """The current positions along `axis`, laid along a tile's `dimension`; None for one."""
        span, side = Span(axis, dimension), axis.name.upper()
        if dimension is None:
            return Index.of(Digit(f"{axis.name}_step", axis.size, frozenset([span]), frozenset()))
        if span not in self._known:
            lanes = f"tl.arange(0, {side})[{('{}, None', 'None, {}')[dimension].format(':')}]"
            start = "" if self.is_uncut(axis) else f"{axis.name}_step * {side} + "
            self._known[span] = Expression(self.let(start + lanes))
        name = self._known[span].text
        ragged = any(axis.size % tiling.side(axis) for tiling in self._tilings)
        guards = frozenset([f"({name} < {axis.size})"] if ragged else [])
        return Index.of(Digit(name, axis.size, frozenset([span]), guards))

    def cleared(self, tile: str, *indices: Index) -> str:
        """`tile`, with zeros past the end of these axes."""
        mask = _all(guard for index in indices for guard in index.guards)
        return self.let(f"tl.where({mask}, {tile}, 0.0)") if mask else tile

    def filled(self, tile: str, rows: Index, columns: Index) -> str:
        """`tile` at its full size, even if it is constant along an axis, and cleared."""
        sides = (span.axis.name.upper() for index in (rows, columns) for span in index.spans)
        full = self.let(f"tl.broadcast_to({tile}, ({', '.join(sides)}))")
        return self.cleared(full, rows, columns)

    def factor(self, tile: str) -> str:
        """`tile`, ready for a dot. Tensor cores would truncate it to TF32, which shrinks every sum
        of squares, so it is rounded to nearest first."""
        return tile if self.precise else self.let(f"to_tf32({tile})")

    def dot(self, a: str, b: str, onto: str, *sides: Axis, lean: bool = False) -> None:
        """Triton's own precise dot needs a second accumulator, and a `lean` one does not."""
        pairs, precision = [(a, b)], "tf32x3" if self.precise and not lean else "tf32"
        if self.precise and lean:
            high, other = (self.let(f"to_tf32({x})") for x in (a, b))
            pairs = [
                (f"to_tf32({a} - {high})", other),
                (high, f"to_tf32({b} - {other})"),
                (high, other),
            ]
        for x, y in pairs:
            self.line(f'{onto} = tl.dot({x}, {y}, {onto}, input_precision="{precision}")')
        self._dots.append(Dot(sides, tuple(axis for axis in self._open if axis not in sides)))

    def store(
        self, tile: str, position: Position, shape: Shape, summed: Axis | None = None
    ) -> None:
        """Add an output. With `summed`, it is the sum of all steps along that axis of the grid."""
        address = f"y{len(self._outputs)} + {ravel(position, shape)}"
        if summed:
            address += f" + {summed.name}_step * {math.prod(shape)}"
        # An axis of one element drops out of the address, but the tile still lies along it.
        address += "".join(f" + 0 * {x}" for x, n in zip(position, shape, strict=True) if n == 1)
        mask = _all(guard for index in position for guard in index.guards)
        self.line(f"tl.store({address}, {tile}{mask and ', ' + mask})")
        self._outputs.append(Output(shape, summed))

    def read(self, value: Value, position: Sequence[Index]) -> str:
        """The elements of `value` at `position`."""
        return self._read(value, formulas.broadcast(position, value), (), 0).text

    def read_weights(self, value: Value, position: Position, summed: Index) -> str:
        """The right operand of a dot. With its summed axis last and already rounded, it goes from
        memory to the tensor cores without passing through registers."""
        order = sorted(range(len(position)), key=lambda a: bool(position[a].spans & summed.spans))
        return self._load(Operand(value, tuple(order), not self.precise), position, ()).text

    def _read(
        self, value: Value, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        """The result is only used where all conditions in `needed` hold."""
        key = value, position, needed
        if key not in self._known:
            self._known[key] = self._compute(value, position, needed, depth + 1)
        return self._known[key]

    def _compute(
        self, value: Value, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        node = value.node
        if is_concrete(value) and math.prod(value.shape) == 1:
            return Expression(self._scalar(np.asarray(value.constant, value.dtype).item(), value))
        if not node or depth > _DEEPEST or not self._absorbs(value, node, position):
            return self._load(Operand(value, _coalesced(position)), position, needed)
        self.absorbed.add(node)
        if node.name in formulas.MOVES:
            return self._read(node.inputs[0], formulas.moved_from(value, position), needed, depth)
        if node.name == "iota":
            index = position[node.params["dimension"]]
            return Expression(self.let(f"{self._scalar(0, value)} + {index}"), index.spans)
        if node.name == "concatenate":
            return self._joined(node, position, needed, depth)
        operands: list[Expression] = []
        for i, operand in enumerate(node.inputs):
            chosen = (operands[0],) if node.name == "select_n" and i == 2 else ()
            at = formulas.broadcast(position, operand)
            operands.append(self._read(operand, at, needed + chosen, depth))
        text = str(formulas.formula(node)).format(*(x.text for x in operands))
        return Expression(self.let(text), frozenset().union(*(x.spans for x in operands)))

    def _absorbs(self, value: Value, node: Node, position: Position) -> bool:
        """What has no axis of directions is small, and cheaper to store than to recompute."""
        if self._is_stored(value) or not formulas.is_elemental(node):
            return False
        return node.name in formulas.MOVES or _is_streamed(position)

    def _scalar(self, number: float, like: Value) -> str:
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return self.let(f"tl.full((1, 1), {text}, {_TRITON_TYPES[like.dtype.kind]})")

    def _joined(
        self, node: Node, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        axis = node.params["dimension"]
        sizes, result = [piece.shape[axis] for piece in node.inputs], None
        for piece, size, end in zip(node.inputs, sizes, accumulate(sizes), strict=True):
            index, inside = position[axis].within(end - size, size)
            at = formulas.broadcast((*position[:axis], index, *position[axis + 1 :]), piece)
            part = self._read(piece, at, needed, depth)
            if result:
                text = self.let(f"tl.where({inside}, {part.text}, {result.text})")
                part = Expression(text, part.spans | result.spans | index.spans)
            result = part
        assert result
        return result

    def _load(
        self, operand: Operand, position: Position, needed: tuple[Expression, ...]
    ) -> Expression:
        value, order, _ = operand
        number = self.operands.setdefault(operand, len(self.operands))
        flat = ravel([position[a] for a in order], [value.shape[a] for a in order])
        lanes = {span.dimension for span in flat.spans}
        # A condition saves reading what it rules out, unless it would make the tile larger.
        useful = [x for x in needed if {s.dimension for s in x.spans} - {None} <= lanes]
        useful = useful if lanes - {None} else []
        mask = _all([*flat.guards, *(as_mask(*x) for x in useful)])
        text = f"tl.load(x{number} + {flat}{mask and f', {mask}, 0'})"
        own = {span.axis for span in flat.spans}
        elements = min(math.prod(axis.size for axis in own), math.prod(value.shape))
        own |= {span.axis for x in useful for span in x.spans}
        repeats = tuple(axis for axis in self._open if axis not in own)
        self._loads.append(Load(number, elements, repeats, _is_streamed(position)))
        spans = flat.spans.union(*(x.spans for x in useful))
        return Expression(self.let(f"{text} != 0" if value.dtype == bool else text), spans)


def is_concrete(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def _is_streamed(position: Position) -> bool:
    return any(span.axis.name == DIRECTIONS for index in position for span in index.spans)


def _coalesced(position: Position) -> tuple[int, ...]:
    """An order of the axes in which neighbours in a tile are neighbours in memory. Where the
    kernel before wrote that order, XLA cancels the two transposes."""

    def lanes(axis: int) -> set[int]:
        spans = (span for span in position[axis].spans if span.axis.name != DIRECTIONS)
        return {span.dimension for span in spans if span.dimension is not None}

    axes = range(len(position))
    varying = [axis for axis in axes if position[axis].terms]
    if not varying or lanes(varying[-1]):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: max(lanes(axis), default=-1)))


def _all(conditions: Iterator[str] | Sequence[str]) -> str:
    return " & ".join(sorted(set(conditions)))
