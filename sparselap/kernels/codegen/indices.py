"""Positions in an array, as expressions in a kernel's variables.

A reshape joins positions into one and splits that again. Doing so symbolically keeps addresses
linear, which is what lets the compiler read 16 bytes at a time: with `h < 4` and `e < 64`,
`divmod(64 h + e, 64)` is `(h, e)`, and `64 (f // 64) + f % 64` is `f`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparselap.kernels.codegen.source import Axis


class Span(NamedTuple):
    """An axis, and the dimension of a tile that it lies along; None for a scalar."""

    axis: Axis
    dimension: int | None


@dataclass(frozen=True)
class Digit:
    """An expression that lies in `range(size)` wherever all its `guards` hold."""

    text: str
    size: int
    spans: frozenset[Span]
    guards: frozenset[str]
    remainder_of: "Index | None" = None


@dataclass(frozen=True)
class Index:
    """`offset + Σ stride · digit`, with positive strides."""

    terms: tuple[tuple[Digit, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, digit: Digit) -> "Index":
        return cls(((digit, 1),))

    @property
    def spans(self) -> frozenset[Span]:
        return frozenset(span for digit, _ in self.terms for span in digit.spans)

    @property
    def guards(self) -> frozenset[str]:
        return frozenset(guard for digit, _ in self.terms for guard in digit.guards)

    @property
    def size(self) -> int:
        return 1 + self.offset + sum(stride * (digit.size - 1) for digit, stride in self.terms)

    def __str__(self) -> str:
        parts = [digit.text + (f" * {n}" if n > 1 else "") for digit, n in self.terms]
        parts += [str(self.offset)] if self.offset or not parts else []
        return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(parts)})"

    def stretched(self, stride: int, offset: int = 0) -> "Index":
        terms = tuple((digit, n * stride) for digit, n in self.terms)
        return Index(terms, self.offset * stride + offset)

    def within(self, start: int, size: int) -> tuple["Index", str]:
        """The position in the piece from `start` on, and the condition that it lies there."""
        guard = as_mask(f"(({self} >= {start}) & ({self} < {start + size}))", self.spans)
        digit = Digit(f"({self} - {start})", size, self.spans, self.guards | {guard})
        return Index.of(digit), guard

    def __divmod__(self, n: int) -> tuple["Index", "Index"]:
        high = Index(tuple((x, k // n) for x, k in self.terms if k % n == 0), self.offset // n)
        low = Index(tuple((x, k) for x, k in self.terms if k % n), self.offset % n)
        if low.size <= n:
            return high, low
        remainder = Digit(f"({low} % {n})", n, low.spans, low.guards, low)
        return _sum([high, Index.of(_quotient(low, n))]), Index.of(remainder)


def as_mask(condition: str, spans: Iterable[Span]) -> str:
    """Triton's interpreter takes a comparison of scalars for an integer, which cannot mask."""
    scalar = all(span.dimension is None for span in spans)
    return f"tl.where({condition}, True, False)" if scalar else condition


def _quotient(index: Index, n: int) -> Digit:
    return Digit(f"({index} // {n})", -(-index.size // n), index.spans, index.guards)


def _sum(indices: Iterable[Index]) -> Index:
    strides: Counter[Digit] = Counter()
    offset = 0
    for index in indices:
        strides.update(dict(index.terms))
        offset += index.offset
    for digit, stride in strides.items():
        if dividend := digit.remainder_of:
            quotient = _quotient(dividend, digit.size)
            if strides[quotient] == stride * digit.size:
                rest = tuple(term for term in strides.items() if term[0] not in (digit, quotient))
                return _sum([Index(rest, offset), dividend.stretched(stride)])
    return Index(tuple(strides.items()), offset)


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = Index()
    for index, size in zip(position, shape, strict=True):
        flat = flat if size == 1 else _sum([flat.stretched(size), index])
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    position = [Index()] * len(shape)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(long[1:]):
        flat, position[axis] = divmod(flat, shape[axis])
    if long:
        position[long[0]] = flat
    return tuple(position)
