"""This file reads the values of a graph into a kernel's tiles, and inlines the cheap nodes.

A kernel asks for a tile of some value of the graph. If cheap nodes make that value, such as a
transpose, a scale or the selects that make a sparse term dense, the kernel computes the tile from
their operands, and the value is never stored. Asking for `(s * J).T` at `(i, j)` writes

    t0 = tl.load(s + ...);  t1 = tl.load(J + j * n + i);  t2 = t0 * t1

and makes `s` and `J` inputs of the kernel.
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
    """An operand is a value that a kernel loads, transposed to `order` before the launch."""

    value: Value
    order: tuple[int, ...]
    part: Part = "whole"


class Expression(NamedTuple):
    """An expression names a real or complex tile, and says along which axes it varies."""

    parts: tuple[str, ...]
    spans: frozenset[Span] = frozenset()


@dataclass
class SourceBuilder:
    """A builder writes one kernel in all its tilings, and records what it loads and inlines.

    `is_stored(value)` says that a value will be in memory anyway, so its node is not to be inlined.
    """

    name: str
    precise: bool
    is_stored: Callable[[Value], bool]
    operands: dict[Operand, int] = field(default_factory=dict)
    inlined: set[Node] = field(default_factory=set)

    def source(
        self, write: Callable[["Writer"], None], tilings: Iterable[Tiling], *grid: Axis
    ) -> Source:
        """Return the kernel whose statements `write` makes, by calling it once for each tiling."""
        writers = {tiling: Writer(self, tiling, grid) for tiling in tilings}
        for writer in writers.values():
            write(writer)
        inputs = tuple(
            Input(formulas.STORED_AS[str(x.value.dtype)], formulas.scalar_count(x.value), x.part)
            for x in self.operands
        )
        (outputs,) = {tuple(writer.outputs) for writer in writers.values()}
        codes = tuple(writer.code() for writer in writers.values())
        return Source(self.name, grid, inputs, outputs, self.precise, tuple(writers), codes)


class Writer(Tiles):
    """A writer collects a kernel's statements for one tiling, and can read values of the graph."""

    def __init__(self, builder: SourceBuilder, tiling: Tiling, grid: Iterable[Axis]) -> None:
        super().__init__(tiling, grid, builder.precise)
        self._builder = builder

    def read(self, value: Value, position: Sequence[Index]) -> str:
        """Return the tile of a real `value` at `position`."""
        (tile,) = self.read_parts(value, position)
        return tile

    def read_parts(self, value: Value, position: Sequence[Index]) -> Parts:
        """Return the real and the imaginary tile of `value` at `position`, or only a real one."""
        return self._read(value, formulas.broadcast(position, value), (), 0).parts

    def read_fixed(
        self, value: Value, position: Position, rows: Index, columns: Index, summed: Index
    ) -> Factor:
        """Return a `rows` × `columns` tile of an array without directions, ready for `dot`.

        Such an array, the weights for instance, is rounded and gets its `summed` axis last before
        the launch. It then goes to the tensor cores without passing through registers.
        """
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
        """Return the tile of `value` at `position`, reusing one that is already computed.

        It only has to be right where all conditions in `needed` hold. `depth` counts inlined nodes.
        """
        key = value, position, needed
        if key not in self._known:
            with self.hoisted(_spans((*position, *needed))):
                self._known[key] = self._compute(value, position, needed, depth + 1)
        return self._known[key]

    def _compute(
        self, value: Value, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        """Write the statements for a tile of `value`: a constant, a load, or its node inlined."""
        node = value.node
        if is_concrete(value) and math.prod(value.shape) == 1:
            number = np.asarray(value.constant, value.dtype).item()
            parts = (number.real, number.imag) if formulas.is_complex(value) else (number,)
            return Expression(tuple(self._scalar(part, value) for part in parts))
        if not node or depth > _DEEPEST or not self._inlines(value, node, position):
            return self._load(Operand(value, _coalesced(position)), position, needed)
        self._builder.inlined.add(node)
        if node.name in formulas.VIEWS:
            return self._read(
                node.inputs[0], formulas.position_in_operand(value, position), needed, depth
            )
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
        texts = formulas.complex_formula(node.name, *(x.parts for x in operands))
        texts = texts[: 1 + formulas.is_complex(value)] or [self._scalar(0, value)]
        return self._assigned(texts, operands)

    def _assigned(self, texts: Parts, read: Iterable[Index | Expression]) -> Expression:
        """Assign each of `texts` to a variable. The result varies wherever anything `read` does."""
        return Expression(tuple(map(self.let, texts)), _spans(read))

    def _inlines(self, value: Value, node: Node, position: Position) -> bool:
        """Return whether to compute `value` from the operands of its `node`, and not to load it.

        What has no axis of directions is small, and cheaper to store than to recompute.
        """
        if self._builder.is_stored(value) or not formulas.can_inline(node):
            return False
        return node.name in formulas.VIEWS or _is_streamed(position)

    def _scalar(self, number: float, like: Value) -> str:
        """Return a tile of one element that holds `number`, in the dtype of `like`."""
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        return self.let(f"tl.full((1, 1), {text}, {_TRITON_TYPES[like.dtype.kind]})")

    def _joined(
        self, node: Node, position: Position, needed: tuple[Expression, ...], depth: int
    ) -> Expression:
        """Inline a concatenation: read each piece under a mask, and select among the pieces."""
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
        """Make `operand` an input of the kernel, and load its tile at `position` where `needed`."""
        value, order, _ = operand
        number = self._builder.operands.setdefault(operand, len(self._builder.operands))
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
        elements = min(count * elements, formulas.scalar_count(value))
        self._loads.append(Load(number, elements, repeats, _is_streamed(position)))
        return self._assigned(texts, (flat, *useful))


def is_concrete(value: Value) -> bool:
    """Return whether `value` is a constant whose numbers are known, unlike a tracer's."""
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def _spans(items: Iterable[Index | Expression]) -> frozenset[Span]:
    """Return all that any of `items` varies along."""
    return frozenset().union(*(item.spans for item in items))


def _is_streamed(position: Position) -> bool:
    """Return whether `position` varies with the direction, as it does in a dense Jacobian."""
    return any(span.axis.name == DIRECTIONS for span in _spans(position))


def _coalesced(position: Position) -> tuple[int, ...]:
    """Return an order of an array's axes that makes neighbours in the tile neighbours in memory.

    Where the kernel before wrote that order, XLA cancels the two transposes.
    """

    def lanes(axis: int) -> set[int]:
        """Return the tile's dimensions along which `axis` varies, other than with the direction."""
        spans = (span for span in position[axis].spans if span.axis.name != DIRECTIONS)
        return {span.dimension for span in spans if span.dimension is not None}

    axes = range(len(position))
    varying = [axis for axis in axes if position[axis].terms]
    if not varying or lanes(varying[-1]):
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: max(lanes(axis), default=-1)))
