"""A source is a kernel's text, with the facts that compiling, launching and costing it need.

Sources compare by value, so equal layers of a network are compiled and autotuned only once.

Each kernel's first tilings were chosen by their machine code for an H100, which
`tests/kernels/test_machine_code.py` checks: wgmma at both precisions, no dot computed twice, and
two blocks on a multiprocessor. Attention up to 64 keys in TF32, and real determinants up to 64
rows, also load nothing but Jacobians for each direction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
SMALLEST_TILE = 16  # Triton's dots need this many elements on each side.


def padded(size: int) -> int:
    """Return the side of the smallest tile that holds `size` elements. It is a power of two."""
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def group_size(directions: int) -> int:
    """Return how many directions one Triton program loops over.

    The groups are even and have at most 64 directions, so that a few walkers fill a GPU.
    """
    return -(-directions // -(-directions // 64))


class Axis(NamedTuple):
    """An axis is a range that is divided among a kernel's programs, or that each loops over."""

    name: str
    size: int


class Tiling(NamedTuple):
    """A tiling is one way to run a kernel: the sides of its tiles, and its options for Triton.

    An axis that is not in `sides` goes one element at a time.
    """

    sides: tuple[tuple[str, int], ...]
    warps: int
    stages: int
    registers: int | None = None  # The most for each thread, so that several blocks share an SM.
    resident: bool = False  # What is the same for every direction is read once, ahead of the loop.
    # A precise dot is written out as three, on one accumulator and with operands that are split
    # outside the kernel where they can be. Triton's own needs a second accumulator.
    split: bool = False

    @classmethod
    def of(cls, sides: dict[str, int], warps: int, stages: int, **more: bool) -> "Tiling":
        """Make a tiling from each axis's tile size, and Triton's numbers of warps and stages."""
        return cls(tuple(sides.items()), warps, stages, None, **more)

    def __str__(self) -> str:
        sides = " ".join(f"{name}={side}" for name, side in self.sides)
        limit = f" maxnreg={self.registers}" if self.registers else ""
        flags = " resident" * self.resident + " split" * self.split
        return f"{sides} warps={self.warps} stages={self.stages}{limit}{flags}"

    def side(self, axis: Axis) -> int:
        """Return how many elements of `axis` one tile holds."""
        return dict(self.sides).get(axis.name, 1)

    def steps(self, *axes: Axis) -> int:
        """Return how many tiles it takes to cover all of `axes`."""
        return math.prod(-(-axis.size // self.side(axis)) for axis in axes)


# An array that goes straight to the tensor cores arrives rounded to TF32, as its "high" part. Its
# "low" part is what that rounding lost.
Part = Literal["whole", "high", "low"]


class Input(NamedTuple):
    """An input is a flat array that a kernel reads. Its `size` is for one walker."""

    dtype: str  # Triton's name for it. A complex array is read as twice as many floats.
    size: int
    part: Part


class Output(NamedTuple):
    """An output is a float32 array that a kernel writes. Its `shape` is for one walker."""

    shape: Shape
    summed: Axis | None  # Each step along this axis writes its part, and the caller adds them up.


class Load(NamedTuple):
    """A load reads `elements` of an input, and reads them again in each step along `repeats`."""

    input: int
    elements: int
    repeats: tuple[Axis, ...]
    streamed: bool  # It has an axis of directions. Any other array is small, and stays cached.


class Dot(NamedTuple):
    """A dot multiplies tiles along the three axes `sides`, again in each step along `repeats`."""

    sides: tuple[Axis, ...]
    repeats: tuple[Axis, ...]
    accumulator: str


class Code(NamedTuple):
    """This is a kernel's statements for one tiling and one walker, with its loads and its dots.

    It names the arrays `x0, x1, ...` and `y0, y1, ...`, and the side of a tile by its axis, in
    capitals.
    """

    lines: tuple[str, ...]
    loads: tuple[Load, ...]
    dots: tuple[Dot, ...]


class Cost(NamedTuple):
    """A cost is an estimate of the bytes that one launch moves, and of its arithmetic."""

    memory_bytes: float
    cache_bytes: float
    flops: float  # On the tensor cores, with the tiles' padding.


@dataclass(frozen=True)
class Source:
    """A source is a kernel in each of its tilings. All write the same outputs, from some inputs."""

    name: str
    grid: tuple[Axis, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    precise: bool  # Dots have float32's accuracy, from three TF32 products each.
    tilings: tuple[Tiling, ...]  # The most promising first.
    codes: tuple[Code, ...]  # One for each tiling.

    @property
    def kind(self) -> str:
        """The kind is `"rows"`, `"attention"` or `"determinant"`."""
        return self.name.removeprefix("sparselap_")

    def code(self, tiling: Tiling) -> Code:
        """Return the kernel's statements for `tiling`."""
        return self.codes[self.tilings.index(tiling)]

    def read(self, tiling: Tiling) -> list[int]:
        """Return the numbers of the inputs that this tiling's function takes."""
        return sorted({load.input for load in self.code(tiling).loads})

    def written(self, tiling: Tiling) -> list[int]:
        """Return the size of each output for one walker, with all partial sums."""
        parts = (tiling.steps(y.summed) if y.summed else 1 for y in self.outputs)
        return [n * math.prod(y.shape) for n, y in zip(parts, self.outputs, strict=True)]

    def signature(self, tiling: Tiling) -> dict[str, str]:
        """Return the name and Triton's type of each argument of this tiling's function."""
        inputs = {f"x{i}": f"*{self.inputs[i].dtype}" for i in self.read(tiling)}
        return inputs | {f"y{i}": "*fp32" for i in range(len(self.outputs))}

    def text(self, tiling: Tiling, batched: Sequence[bool]) -> str:
        """Return the Python text of this tiling's Triton function.

        Walkers are the slowest axis of its grid, and only the `batched` inputs differ between them.
        Only the offset of a walker needs 64 bits.
        """
        arrays = self.signature(tiling)
        strides = [self.inputs[i].size * batched[i] for i in self.read(tiling)]
        strides += self.written(tiling)
        head = [f"{name.upper()}: tl.constexpr = {side}" for name, side in tiling.sides]
        head.append("program = tl.program_id(0)")
        for axis in reversed(self.grid):
            head.append(f"{axis.name}_step = program % {tiling.steps(axis)}")
            head.append(f"program = program // {tiling.steps(axis)}")
        head.append("walker = program.to(tl.int64)")
        head += [f"{x} += walker * {n}" for x, n in zip(arrays, strides, strict=True) if n]
        body = "".join(f"    {line}\n" for line in (*head, *self.code(tiling).lines))
        return f"def {self.name}({', '.join(arrays)}):\n{body}"

    def cost(self, tiling: Tiling, batched: Sequence[bool], walkers: int) -> Cost:
        """Estimate the bytes and the FLOPs of one launch on so many walkers.

        The first read of any array comes from memory. So does every read of a Jacobian, except that
        neighbouring programs run together and share theirs. All other reads come from the cache.
        """
        _, loads, dots = self.code(tiling)
        widths = [1 if x.dtype == "i8" else 4 for x in self.inputs]
        memory, cache = 4.0 * walkers * sum(self.written(tiling)), 0.0
        for load in loads:
            moved = widths[load.input] * walkers * load.elements * tiling.steps(*load.repeats)
            separate = [axis for axis in load.repeats if axis != self.grid[-1]]
            first = load.streamed * moved * tiling.steps(*separate) / tiling.steps(*load.repeats)
            memory, cache = memory + first, cache + moved - first
        for i in {load.input for load in loads if not load.streamed}:
            memory += widths[i] * self.inputs[i].size * (walkers if batched[i] else 1)
        products = sum(
            tiling.steps(*dot.sides, *dot.repeats) * math.prod(map(tiling.side, dot.sides))
            for dot in dots
        )
        return Cost(memory, cache, (6 if self.precise else 2) * walkers * products)
