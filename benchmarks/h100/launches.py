"""This file lists the kernels that an optimised HLO program launches, with bytes and FLOPs."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from benchmarks.h100.device import CACHE_RATE, FLOP_RATES, LAUNCH_SECONDS, MEMORY_RATE

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier"}
_PARTIAL = {"slice", "dynamic-slice", "gather"}
_POINTWISE = {"bitcast", "convert", "complex", "add", "subtract", "multiply"}
_COPIES = {"transpose", "copy", "concatenate", "slice", "pad", "reshape", "broadcast"}
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_OURS = re.compile(r"(sparselap_[a-z]+)\W+sparselap_cost_(\d+)_(\d+)_(\d+)")


class Op(NamedTuple):
    """An op is one instruction in the text of an HLO program."""

    name: str
    shape: str
    code: str
    operands: tuple[str, ...]
    rest: str


class Launch(NamedTuple):
    """A launch is one GPU kernel, XLA's or ours, which the program runs `repeats` times."""

    kind: str
    shape: str
    source: str
    bytes: float  # To and from memory.
    cached_bytes: float  # Small arrays that a fused kernel reads again. XLA's are not charged.
    flops: float
    rate: float
    repeats: int

    @property
    def seconds(self) -> float:
        """The modelled time is set by memory, the cache, arithmetic or overhead: whichever is
        slowest."""
        roofs = self.bytes / MEMORY_RATE, (self.bytes + self.cached_bytes) / CACHE_RATE
        return self.repeats * max(*roofs, self.flops / self.rate, LAUNCH_SECONDS)


Computations = dict[str, dict[str, Op]]


def launches(text: str) -> list[Launch]:
    """Return the launches of the optimised HLO program `text`."""
    computations: Computations = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            ops = computations["ENTRY" if head[1] else head[2]] = {}
        elif m := _LINE.match(line):
            ops[m[1]] = Op(m[1], m[2], m[3], tuple(re.findall(r"%([\w.-]+)", m[4])), m[5] or "")
    return list(_launches(computations, "ENTRY", 1))


def _launches(computations: Computations, name: str, repeats: int) -> Iterator[Launch]:
    """Yield the launches of the computation `name`, which runs `repeats` times, and its calls."""
    for op in computations[name].values():
        if op.code == "while":
            trips = int(_first(r'known_trip_count":\{"n":"(\d+)', op.rest) or 1)
            yield from _launches(computations, _called(op, "body"), repeats * trips)
        elif op.code == "call":
            yield from _launches(computations, _called(op, "to_apply"), repeats)
        elif op.code == "fusion" and "dynamic_slice_fusion" in op.rest:  # Its slices are pointers.
            inner = _launches(computations, _called(op, "calls"), repeats)
            yield from (launch for launch in inner if launch.kind not in _PARTIAL)
        elif op.code not in _FREE and not op.code.endswith("-done"):
            yield _launch(op, computations[name], computations, repeats)


def _launch(op: Op, ops: dict[str, Op], computations: Computations, repeats: int) -> Launch:
    """Return the launch for one instruction of the computation `ops`."""
    arrays = [m[0] for m in _ARRAY.finditer(op.shape)]
    source = _first(r'op_name="([^"]*)', op.rest)
    kind, dots = op.code, []
    if op.code == "custom-call":
        kind = _first(r'custom_call_target="([^"]+)', op.rest)
        if kind.startswith("triton_kernel_call"):
            ((name, *numbers),) = _OURS.findall(source)
            memory, cached, flops = map(float, numbers)
            rate = FLOP_RATES["tf32"]
            return Launch(name, " ".join(arrays), "", memory, cached, flops, rate, repeats)
        arrays = arrays[:1]  # The rest is a workspace.
        if "gemm" in kind or "matmul" in kind:
            kind, dots = "dot", [_dot(op, ops)]
    moved: float = sum(map(_size, (*arrays, *(ops[x].shape for x in set(op.operands)))))
    if op.code == "fusion":
        body = computations[_called(op, "calls")]
        inner = list(_nested(body, computations))
        codes = {x.code for x, _ in inner} - _FREE
        dots = [_dot(x, within) for x, within in inner if x.code == "dot"]
        kind = next((x for x in ("dot", "reduce") if x in codes), "elementwise")
        kind, moved = "copy" if codes <= _COPIES else kind, _fusion_bytes(op, body)
    rate = min((rate for _, rate in dots), default=1)
    return Launch(kind, " ".join(arrays), source, moved, 0, sum(n for n, _ in dots), rate, repeats)


def _first(pattern: str, text: str) -> str:
    """Return the first match of `pattern` in `text`, or an empty string."""
    return next(iter(re.findall(pattern, text)), "")


def _called(op: Op, key: str) -> str:
    """Return the name of the computation that the attribute `key` of an instruction refers to."""
    return _first(key + r"=%([\w.-]+)", op.rest)


def _dims(shape: str) -> list[int]:
    """Return the dimensions of the first array in an HLO shape such as `f32[2,3]`."""
    return [int(n) for n in _ARRAY.findall(shape)[0][1].split(",") if n]


def _size(shape: str) -> int:
    """Return the bytes of all arrays in an HLO shape."""
    widths = (
        (m, 8 if m[1] == "pred" else int(_first(r"\d+", m[1]))) for m in _ARRAY.finditer(shape)
    )
    return sum(bits // 8 * math.prod(_dims(m[0])) for m, bits in widths)


def _dot(op: Op, ops: dict[str, Op]) -> tuple[float, float]:
    """Return the FLOPs of a dot, and the rate at which they run."""
    left = ops[op.operands[0]].shape
    axes = _first(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)', op.rest)
    inner = math.prod(_dims(left)[int(axis)] for axis in re.findall(r"\d+", axes))
    exact = "highest" in op.rest.lower() or left.startswith(("f64", "c128"))
    unit = "bf16" if left.startswith(("bf16", "f16")) else "f32" if exact else "tf32"
    return (8 if left.startswith("c") else 2) * inner * math.prod(_dims(op.shape)), FLOP_RATES[unit]


def _fusion_bytes(op: Op, body: dict[str, Op]) -> float:
    """Return the bytes that an XLA fusion reads and writes.

    An operand that is only sliced counts by its slices, and an update in place by its update.
    """

    def read_by(user: Op, value: Op) -> float:
        if user.code in _POINTWISE:  # A fusion computes only the elements that it uses.
            return read(user) * _size(value.shape) / _size(user.shape)
        if user.operands[0] == value.name and user.code in _PARTIAL:
            return read(user)
        in_place = user.operands[0] == value.name and user.code == "dynamic-update-slice"
        return 0 if in_place else math.inf

    @cache
    def read(value: Op) -> float:
        parts = [read_by(user, value) for user in body.values() if value.name in user.operands]
        return min(_size(value.shape), sum(parts) if parts else math.inf)

    *_, root = body.values()
    written = body[root.operands[1]] if root.code == "dynamic-update-slice" else op
    return _size(written.shape) + sum(read(x) for x in body.values() if x.code == "parameter")


def _nested(body: dict[str, Op], computations: Computations) -> Iterator[tuple[Op, dict[str, Op]]]:
    """Yield each instruction of a fusion and of the fusions in it, with the computation that holds
    it."""
    for op in body.values():
        yield op, body
        if op.code == "fusion":
            yield from _nested(computations[_called(op, "calls")], computations)
