"""A kernel as text and a few facts about it. Equal sources are built and tried only once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]
SMALLEST_TILE = 16  # Of any side of a dot.


def padded(size: int) -> int:
    """The side of a tile that holds `size` elements."""
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def share(directions: int) -> int:
    """How many directions one program loops over: few enough that a few walkers fill a GPU."""
    return -(-directions // -(-directions // 64))


class Axis(NamedTuple):
    """A range that a kernel's programs share, or that each of them loops over."""

    name: str
    size: int


class Tiling(NamedTuple):
    """One way to run a kernel. An axis that is not in `sides` goes one element at a time."""

    sides: tuple[tuple[str, int], ...]
    warps: int
    stages: int

    @classmethod
    def of(cls, warps: int, stages: int, **sides: int) -> "Tiling":
        return cls(tuple(sides.items()), warps, stages)

    def side(self, axis: Axis) -> int:
        return dict(self.sides).get(axis.name, 1)

    def steps(self, *axes: Axis) -> int:
        return math.prod(-(-axis.size // self.side(axis)) for axis in axes)


class Input(NamedTuple):
    dtype: str  # Triton's name for it.
    size: int
    rounded: bool  # It goes straight into a TF32 dot, so it must arrive rounded.


class Output(NamedTuple):
    shape: Shape
    summed: Axis | None  # Each step along this axis writes its part, and the caller adds them up.


class Load(NamedTuple):
    """`elements` of an input, which are read again in each step along `repeats`."""

    input: int
    elements: int
    repeats: tuple[Axis, ...]
    streamed: bool  # It follows the directions. Any other array is small enough to stay cached.


class Dot(NamedTuple):
    sides: tuple[Axis, ...]
    repeats: tuple[Axis, ...]


class Cost(NamedTuple):
    memory_bytes: float
    cache_bytes: float
    flops: float  # On the tensor cores, with the tiles' padding.


@dataclass(frozen=True)
class Source:
    """`lines` work on one walker. They name its arrays `x0, x1, ...` and `y0, y1, ...`, and the
    side of a tile by its axis, in capitals."""

    name: str
    lines: tuple[str, ...]
    grid: tuple[Axis, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    tilings: tuple[Tiling, ...]  # The most promising first.
    precise: bool  # Dots have float32's accuracy, from three TF32 products each.
    loads: tuple[Load, ...]
    dots: tuple[Dot, ...]

    @property
    def arrays(self) -> list[str]:
        counts = {"x": len(self.inputs), "y": len(self.outputs)}
        return [f"{letter}{i}" for letter, count in counts.items() for i in range(count)]

    def written(self, tiling: Tiling) -> list[int]:
        """The size of each output for one walker, with all parts of a sum."""
        parts = (tiling.steps(y.summed) if y.summed else 1 for y in self.outputs)
        return [n * math.prod(y.shape) for n, y in zip(parts, self.outputs, strict=True)]

    def text(self, tiling: Tiling, mapped: Sequence[bool]) -> str:
        """The function. Walkers are the slowest axis of its grid, and only the `mapped` inputs
        differ between them. Offsets pass 2³¹ only across walkers."""
        strides = [x.size if own else 0 for x, own in zip(self.inputs, mapped, strict=True)]
        strides += self.written(tiling)
        head = [f"{name.upper()}: tl.constexpr = {side}" for name, side in tiling.sides]
        head.append("program = tl.program_id(0)")
        for axis in reversed(self.grid):
            head.append(f"{axis.name}_step = program % {tiling.steps(axis)}")
            head.append(f"program = program // {tiling.steps(axis)}")
        head.append("walker = program.to(tl.int64)")
        head += [f"{x} += walker * {n}" for x, n in zip(self.arrays, strides, strict=True) if n]
        body = "".join(f"    {line}\n" for line in (*head, *self.lines))
        return f"def {self.name}({', '.join(self.arrays)}):\n{body}"

    def cost(self, tiling: Tiling, mapped: Sequence[bool], walkers: int) -> Cost:
        """Every read of a streamed array comes from memory, as does the first of any other."""
        widths = [1 if x.dtype == "i8" else 4 for x in self.inputs]
        memory, cache = 4.0 * walkers * sum(self.written(tiling)), 0.0
        for load in self.loads:
            moved = widths[load.input] * walkers * load.elements * tiling.steps(*load.repeats)
            memory, cache = (memory + moved, cache) if load.streamed else (memory, cache + moved)
        for i in {load.input for load in self.loads if not load.streamed}:
            memory += widths[i] * self.inputs[i].size * (walkers if mapped[i] else 1)
        products = sum(
            tiling.steps(*dot.sides, *dot.repeats) * math.prod(map(tiling.side, dot.sides))
            for dot in self.dots
        )
        return Cost(memory, cache, (6 if self.precise else 2) * walkers * products)
