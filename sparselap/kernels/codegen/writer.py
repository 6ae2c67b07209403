"""Reading the values of a graph into a kernel's tiles.

A kernel asks for a tile of some value of the graph. If cheap nodes make that value, such as a
transpose, a scale or the selects that make a sparse term dense, the kernel computes it from their
operands, and the value is never stored. Those nodes are *absorbed*.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import NamedTuple

import jax
import numpy as np

from sparselap.interpreter.graph import Node, Value
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.formulas import Parts, Position
from sparselap.kernels.codegen.indices import Index, Span, as_mask, ravel
from sparselap.kernels.codegen.source import Axis, Input, Load, Part, Source, Tiling
from sparselap.kernels.codegen.tiles import DIRECTIONS, Factor, Tiles, conjunction

_DEEPEST = 32  # A longer chain of nodes is cut, and its start is stored.
_TRITON_TYPES = {"f": "tl.float32", "c": "tl.float32", "i": "tl.int32", "b": "tl.int1"}


class Operand(NamedTuple):
    """A kernel's input: `value`, with its axes in `order`."""

    value: Value
    order: tuple[int, ...]
    part: Part = "whole"


class Expression(NamedTuple):
    parts: tuple[str, ...]
    spans: frozenset[Span] = frozenset()


@dataclass
class Kernel:
    """What the tilings of one kernel share: its inputs, and the nodes that it absorbs."""

    name: str
    precise: bool
    is_stored: Callable[[Value], bool]
    operands: dict[Operand, int] = field(default_factory=dict)
    absorbed: set[Node] = field(default_factory=set)

    def source(
        self, write: Callable[["Writer"], None], tilings: Iterable[Tiling], *grid: Axis
    ) -> Source:
        """Call `write` once for each tiling."""
        writers = {tiling: Writer(self, tiling, grid) for tiling in tilings}
        for writer in writers.values():
            write(writer)
        inputs = tuple(
            Input(formulas.STORED_AS[str(x.value.dtype)], formulas.numbers(x.value), x.part)
            for x in self.operands
        )
        (outputs,) = {tuple(writer.outputs) for writer in writers.values()}
        codes = tuple(writer.code() for writer in writers.values())
        return Source(self.name, grid, inputs, outputs, self.precise, tuple(writers), codes)


class Writer(Tiles):
    """The body of a kernel for one tiling, which can read the values of the graph."""

    def __init__(self, kernel: Kernel, tiling: Tiling, grid: Iterable[Axis]) -> None:
        super().__init__(tiling, grid, kernel.precise)
        self._kernel = kernel

    def read(self, value: Value, position: Sequence[Index]) -> str:
        """The elements of a real `value` at `position`."""
        (tile,) = self.read_parts(value, position)
        return tile

    def read_parts(self, value: Value, position: Sequence[Index]) -> Parts:
        """As `read`, for a value that may be complex. An imaginary part of zero is left out."""
        return self._read(value, formulas.broadcast(position, value), (), 0).parts

    def read_fixed(
        self, value: Value, position: Position, rows: Index, columns: Index, summed: Index
    ) -> Factor:
        """An operand of a dot that has no axis of directions, such as weights. With its summed axis
        last and already rounded, it goes to the tensor cores without passing through registers."""
        order = sorted(range(len(position)), key=lambda a: bool(position[a].spans & summed.spans))
        precise: Sequence[Part] = ("high", "low") if self.tiling.split else ("whole",)
        addressed, tiles = ravel(position, value.shape).spans, []
        with self.hoisted(_spans(position)):
            for part in precise if self.precise else ("high",):
                (tile,) = self._load(Operand(value, tuple(order), part), position, ()).parts
                # The load masks a ragged end, unless an axis is too short to be addressed.
                whole = addressed >= rows.spans | columns.spans
                tiles.append(tile if whole else self.filled(tile, rows, columns))
        return tuple(tiles)

    def _read(
        self, value: Value, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        """The result is only used where all conditions in `needed` hold."""
        key = value, position, needed
        if key not in self._known:
            with self.hoisted(_spans((*position, *needed))):
                self._known[key] = self._compute(value, position, needed, depth + 1)
        return self._known[key]

    def _compute(
        self, value: Value, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        node = value.node
        if is_concrete(value) and math.prod(value.shape) == 1:
            number = np.asarray(value.constant, value.dtype).item()
            parts = (number.real, number.imag) if formulas.is_complex(value) else (number,)
            return Expression(tuple(self._scalar(part, value) for part in parts))
        if not node or depth > _DEEPEST or not self._absorbs(value, node, position):
            return self._load(Operand(value, _coalesced(position)), position, needed)
        self._kernel.absorbed.add(node)
        if node.name in formulas.MOVES:
            return self._read(node.inputs[0], formulas.moved_from(value, position), needed, depth)
        if node.name == "iota":
            index = position[node.params["dimension"]]
            return self._assigned([f"{self._scalar(0, value)} + {index}"], [index])
        if node.name == "concatenate":
            return self._joined(node, position, needed, depth)
        operands: list[Expression] = []
        for i, operand in enumerate(node.inputs):
            chosen = (operands[0],) if node.name == "select_n" and i == 2 else ()
            at = formulas.broadcast(position, operand)
            operands.append(self._read(operand, at, needed + chosen, depth))
        if text := formulas.formula(node):
            return self._assigned([text.format(*(x.parts[0] for x in operands))], operands)
        texts = formulas.combined(node.name, *(x.parts for x in operands))
        texts = texts[: 1 + formulas.is_complex(value)] or [self._scalar(0, value)]
        return self._assigned(texts, operands)

    def _assigned(self, texts: Parts, read: Iterable[Index | Expression]) -> Expression:
        return Expression(tuple(map(self.let, texts)), _spans(read))

    def _absorbs(self, value: Value, node: Node, position: Position) -> bool:
        """What has no axis of directions is small, and cheaper to store than to recompute."""
        if self._kernel.is_stored(value) or not formulas.is_elemental(node):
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
            found = self._read(piece, at, needed, depth)
            if result:
                pairs = zip_longest(found.parts, result.parts, fillvalue="0.0")
                texts = [f"tl.where({inside}, {new}, {old})" for new, old in pairs]
                found = self._assigned(texts, (found, result, index))
            result = found
        assert result
        return result

    def _load(
        self, operand: Operand, position: Position, needed: tuple[Expression, ...]
    ) -> Expression:
        value, order, _ = operand
        number = self._kernel.operands.setdefault(operand, len(self._kernel.operands))
        flat = ravel([position[a] for a in order], [value.shape[a] for a in order])
        lanes = {span.dimension for span in flat.spans}
        # A condition saves reading what it rules out, unless it would make the tile larger.
        useful = [x for x in needed if {s.dimension for s in x.spans} - {None} <= lanes]
        useful = useful if lanes - {None} else []
        mask = conjunction([*flat.guards, *(as_mask(x.parts[0], x.spans) for x in useful)])
        elements = math.prod(axis.size for axis in {span.axis for span in flat.spans})
        own = {span.axis for span in _spans((flat, *useful))}
        repeats = tuple(axis for axis in self._open if axis not in own)
        count, texts = 1 + formulas.is_complex(value), []
        for part in range(count):
            text = f"tl.load(x{number} + {flat.stretched(count, part)}{mask and f', {mask}, 0'})"
            texts.append(f"{text} != 0" if value.dtype == bool else text)
        elements = min(count * elements, formulas.numbers(value))
        self._loads.append(Load(number, elements, repeats, _is_streamed(position)))
        return self._assigned(texts, (flat, *useful))


def is_concrete(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def _spans(items: Iterable[Index | Expression]) -> frozenset[Span]:
    return frozenset().union(*(item.spans for item in items))


def _is_streamed(position: Position) -> bool:
    return any(span.axis.name == DIRECTIONS for span in _spans(position))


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
