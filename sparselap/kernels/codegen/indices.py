"""A position in an array is kept as an expression in a kernel's variables.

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
    """A span says that an expression varies with `axis`, along this dimension of a tile.

    The dimension is None for an axis that is taken one element at a time.
    """

    axis: Axis
    dimension: int | None


@dataclass(frozen=True)
class Digit:
    """A digit is an integer expression that lies in `range(size)` wherever all its `guards` hold.

    The guards are conditions such as `(i < 42)`, which are false in the padding of a tile.
    """

    text: str
    size: int
    spans: frozenset[Span]
    guards: frozenset[str]
    remainder_of: "Index | None" = None  # The x of a digit that is `x % size`.


@dataclass(frozen=True)
class Index:
    """An index is the expression `offset + Σ stride · digit`, with positive strides."""

    terms: tuple[tuple[Digit, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, digit: Digit) -> "Index":
        """Return the index that is just `digit`, with stride 1 and no offset."""
        return cls(((digit, 1),))

    @property
    def spans(self) -> frozenset[Span]:
        """Return the kernel's axes that the index varies with, each with its tile dimension."""
        return frozenset(span for digit, _ in self.terms for span in digit.spans)

    @property
    def guards(self) -> frozenset[str]:
        """Return the conditions, as Triton source, under which the index is in range."""
        return frozenset(guard for digit, _ in self.terms for guard in digit.guards)

    @property
    def size(self) -> int:
        """The index lies in `range(size)`."""
        return 1 + self.offset + sum(stride * (digit.size - 1) for digit, stride in self.terms)

    def __str__(self) -> str:
        parts = [digit.text + (f" * {n}" if n > 1 else "") for digit, n in self.terms]
        parts += [str(self.offset)] if self.offset or not parts else []
        return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(parts)})"

    def stretched(self, stride: int, offset: int = 0) -> "Index":
        """Return the index `stride · self + offset`."""
        terms = tuple((digit, n * stride) for digit, n in self.terms)
        return Index(terms, self.offset * stride + offset)

    def within(self, start: int, size: int) -> tuple["Index", str]:
        """Return `self - start`, and the condition that it lies in `range(size)`."""
        guard = as_mask(f"(({self} >= {start}) & ({self} < {start + size}))", self.spans)
        digit = Digit(f"({self} - {start})", size, self.spans, self.guards | {guard})
        return Index.of(digit), guard

    def __divmod__(self, n: int) -> tuple["Index", "Index"]:
        """Return `self // n` and `self % n`, without a division where the strides allow it."""
        high = Index(tuple((x, k // n) for x, k in self.terms if k % n == 0), self.offset // n)
        low = Index(tuple((x, k) for x, k in self.terms if k % n), self.offset % n)
        if low.size <= n:
            return high, low
        remainder = Digit(f"({low} % {n})", n, low.spans, low.guards, low)
        return _sum([high, Index.of(_quotient(low, n))]), Index.of(remainder)


def as_mask(condition: str, spans: Iterable[Span]) -> str:
    """Return `condition`, which varies along `spans`, in a form that can mask a load.

    Triton's interpreter takes a comparison of scalars for an integer, so that needs a cast.
    """
    scalar = all(span.dimension is None for span in spans)
    return f"tl.where({condition}, True, False)" if scalar else condition


def _quotient(index: Index, n: int) -> Digit:
    """Return `index // n` as a new digit."""
    return Digit(f"({index} // {n})", -(-index.size // n), index.spans, index.guards)


def _sum(indices: Iterable[Index]) -> Index:
    """Add indices, and simplify `n · (x // n) + x % n` to `x`."""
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
    """Return the offset of `position` in a row-major array, as `np.ravel_multi_index` does."""
    flat = Index()
    for index, size in zip(position, shape, strict=True):
        flat = flat if size == 1 else _sum([flat.stretched(size), index])
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """Return the position at the offset `flat` in a row-major array, as `np.unravel_index` does."""
    position = [Index()] * len(shape)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(long[1:]):
        flat, position[axis] = divmod(flat, shape[axis])
    if long:
        position[long[0]] = flat
    return tuple(position)
