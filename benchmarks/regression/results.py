"""The results file. Each format that was ever written has a sample in tests/regression/."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType

FORMAT = 1
FINGERPRINTS = ("inputs", "value", "gradient", "Laplacian")


class Failure(Exception):
    """Something that the user is told in one message, without a traceback."""


class Key(NamedTuple):
    """A workload's name in a release. `versions` writes the first field alone."""

    workload: str
    walkers: str = ""
    matmul: str = ""
    method: str = "sparselap"

    def __str__(self) -> str:
        return "{}, {} walkers, {}: {}".format(*self) if self.walkers else self.workload

    @classmethod
    def parse(cls, name: str) -> "Key":
        match = re.fullmatch(r"(.+), (\d+) walkers, (\w+): (.+)", name)
        return cls(*match.groups()) if match else cls(name)


class Round(Struct):
    """What one process measured. All times are in seconds."""

    tracing: float
    compiling: float
    laplacian: list[float]
    plain: list[float]
    yardstick: list[float]  # Fixed work without JAX, which shows how fast the machine was.


class Fingerprint(Struct):
    """A few numbers, None where not finite, and how far rounding may move each."""

    numbers: list[float | None]
    tolerances: list[float]


class Program(Struct):
    temporary_bytes: int
    flops: float
    hlo_ops: dict[str, int]
    fingerprints: dict[str, Fingerprint]


class Measurement(Struct):
    program: Program | None = None
    rounds: list[Round] = []
    error: str | None = None  # Why there is no program and no round.

    def __post_init__(self) -> None:
        if self.program and not (
            self.rounds
            and all(min(x, default=0) > 0 for r in self.rounds for x in (r.laplacian, r.plain))
            and self.program.fingerprints.keys() == set(FINGERPRINTS)
        ):
            raise ValueError("a program lacks its times or its fingerprints")


class Release(Struct):
    versions: dict[str, str] = {}
    hardware: dict[str, str] = {}
    flags: dict[str, str] = {}
    workloads: dict[str, Measurement] = {}
    # By workload and precision: what the run remarked, and `sparselap.kernel_trials().verdicts`.
    notes: dict[str, list[str]] | UnsetType = UNSET
    trials: dict[str, list[dict[str, Any]]] | UnsetType = UNSET


class Results(Struct):
    format: int
    started: str  # Within one run, the rounds of all releases are interleaved.
    releases: dict[str, Release]


def save(results: Results, path: Path) -> None:
    """Replaces the file in one step, so that an interruption leaves the last one whole."""
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(msgspec.json.encode(results) + b"\n")
    partial.replace(path)


def load(path: Path) -> Results:
    again = "Write it again with `python -m benchmarks [versions] --output FILE`."
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise Failure(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise Failure(f"{path} is truncated, or is not JSON ({error}). {again}") from error
    written = data.get("format") if isinstance(data, dict) else None
    if isinstance(written, int) and written > FORMAT:
        raise Failure(
            f"{path} has format {written}, and this checkout reads up to {FORMAT}. "
            "Update sparselap to open it."
        )
    try:
        return msgspec.convert(data, Results)
    except msgspec.ValidationError as error:
        raise Failure(f"{path} holds no benchmark results ({error}). {again}") from error
