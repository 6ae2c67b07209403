"""Autotuning runs each tiling of a kernel beside plain JAX, on a GPU and on random numbers.

A tiling has to agree with the body, and the fastest that does has to beat it. If the body takes
5 ms, and three tilings take 4 ms, 2 ms with wrong numbers, and 3 ms, the third is chosen. The
manual calls this a kernel's trial.
"""

import itertools
import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from sparselap import compat
from sparselap.kernels.codegen.source import Source, Tiling
from sparselap.kernels.runtime.build import build
from sparselap.kernels.runtime.chips import Chip, Device
from sparselap.kernels.runtime.launch import Launch
from sparselap.kernels.runtime.partition import ArrayFunction
from sparselap.kernels.verdicts import Attempt, Verdict

_BLOCKS = 16  # For each multiprocessor: eight waves of two, so that the last counts for little.
_BYTES = 2**29  # Moving these takes a GPU several times as long as a call takes the host.
_MOST_REPEATS = 128  # A launch that moves fewer bytes is repeated within a call, up to this often.
_MEMORY_SHARE = 16  # Operands and outputs get this part of the memory. The body needs more.
# The relative error that is allowed, by whether the body is precise. A wrong index gives about 1.
_TOLERANCE = {False: 1e-2, True: 2e-4}
_seeds = itertools.count()
Carry = tuple[Sequence[Array], Sequence[Array]]  # A function's operands, and its last outputs.


class Candidate(NamedTuple):
    """A candidate is a kernel that is to be autotuned, with the plain JAX that it must match."""

    source: Source
    batched: tuple[bool, ...]  # Which of the source's inputs differ between walkers.
    operands: tuple[tuple[ShapedArray, bool], ...]  # Each one's type, and whether it is batched.
    body: ArrayFunction  # The plain JAX, over one batch axis if any operand is batched.
    run: ArrayFunction  # `run(launch, (walkers,), *operands)` does the same.
    identity: str  # It is equal for equal bodies.
    precise: bool  # All the body's dots are at the highest precision.
    location: str

    def __str__(self) -> str:
        return f"{self.location}: the {self.source.kind} kernel"

    def verdict(
        self, walkers: int, plain: float | None, attempts: Sequence[Attempt], chosen: int | None
    ) -> Verdict:
        """Return a verdict on this kernel. The arguments are the other fields of `Verdict`."""
        return Verdict(self.source.kind, self.location, walkers, plain, tuple(attempts), chosen)

    @property
    def bytes_per_walker(self) -> int:
        """Return the bytes of operands and results that each example of a batch adds."""
        read = sum(x.size * x.dtype.itemsize for x, own in self.operands if own)
        return read + 4 * sum(self.source.written(self.source.tilings[0]))

    def types(self, walkers: int) -> list[jax.ShapeDtypeStruct]:
        """Return the shapes and dtypes of the operands, for a batch of so many walkers."""
        shapes = (((walkers,) * own + x.shape, x.dtype) for x, own in self.operands)
        return list(itertools.starmap(jax.ShapeDtypeStruct, shapes))

    def launch(self, number: int, chip: Chip) -> Launch:
        """Compile the tiling with this number for `chip`, and return it ready to be called."""
        source, tiling = self.source, self.source.tilings[number]
        built = build(source, tiling, self.batched, chip.capability)
        return Launch(source, tiling, self.batched, built)

    def alone(self, launch: Launch | None, walkers: int) -> ArrayFunction:
        """Return a program of just this kernel's work, by `launch` or else in plain JAX.

        XLA fuses a program's arguments into a dot, but not its intermediates. The barrier makes the
        operands intermediates, as they are in the user's program.
        """
        axes = (walkers,) * any(own for _, own in self.operands)
        fn = partial(self.run, launch, axes) if launch else self.body
        return lambda *operands: fn(*lax.optimization_barrier(operands))


class DeviceLost(RuntimeError):
    """A tiling has crashed the GPU's context, which nothing in this process can use again."""

    def __init__(self, number: int) -> None:
        self.number = number


def failure(tiling: Tiling | str, error: Exception) -> Attempt:
    """Return the record of a tiling that raised `error` while it was built or run."""
    return Attempt(str(tiling), "fails", str(error).strip()[-300:])


def walkers_to_try(candidate: Candidate, chip: Chip, device: Device, real: int) -> int:
    """Return how many of the program's `real` walkers to autotune on.

    They should fill the device in every tiling and take long enough to time, within a part of its
    memory.
    """
    source, each = candidate.source, candidate.bytes_per_walker
    blocks = min(tiling.steps(*source.grid) for tiling in source.tilings)
    wanted = max(math.ceil(_BLOCKS * chip.cores / blocks), math.ceil(_BYTES / each))
    memory = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return int(min(real, wanted, max(2, memory / _MEMORY_SHARE / each)))


def try_tilings(
    candidate: Candidate,
    chip: Chip,
    device: Device,
    walkers: int,
    timed: bool,
    crashed: Collection[int],
) -> Verdict:
    """Run each tiling on `device`, and choose the fastest that matches plain JAX and beats it.

    If nothing is `timed`, choose the first that agrees and spills no registers. The tilings that
    have `crashed` the GPU before are left out. Raise `DeviceLost` if another one does.
    """
    types, names = candidate.types(walkers), list(map(str, candidate.source.tilings))
    repeats = min(math.ceil(_BYTES / walkers / candidate.bytes_per_walker), _MOST_REPEATS)
    repeats, wide = repeats if timed else 1, jax.config.read("jax_enable_x64")

    @contextmanager
    def settings() -> Iterator[None]:
        """Turn off the user's global checks, which are meant for the user's program."""
        with (
            compat.x64(wide),
            jax.default_device(device),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
        ):
            yield

    @settings()
    def compiled(fn: ArrayFunction) -> jax.stages.Compiled:
        return jax.jit(partial(_repeated, fn, repeats)).lower(*types).compile()

    def prepared(number: int) -> jax.stages.Compiled | str:
        """Return the compiled program for one tiling, or the reason to skip that tiling."""
        if number in crashed:
            return "crashed this GPU in an earlier trial"
        launch = candidate.launch(number, chip)
        return chip.why_unusable(launch, timed) or compiled(candidate.alone(launch, walkers))

    def attempt(number: int) -> Attempt:
        """Compare one tiling with plain JAX, and time it if they agree."""
        if isinstance(kernel := programs[number].result(), str):
            return Attempt(names[number], "skipped", kernel)
        # XLA hands out used buffers. With new operands, and the body second, none of them holds
        # the answer that a kernel fails to store.
        operands = fresh(next(_seeds))
        got = jax.block_until_ready(kernel(*operands))
        error = float(difference(got, body.result()(*operands)))
        if not error <= _TOLERANCE[candidate.precise]:
            return Attempt(names[number], "differs", error=error)
        del got
        seconds = _seconds(kernel, operands) / repeats if timed else None
        return Attempt(names[number], "agrees", error=error, seconds=seconds)

    @settings()
    def judged() -> Verdict:
        """Time plain JAX, attempt each tiling, and choose."""
        plain = _seconds(body.result(), fresh(next(_seeds))) / repeats if timed else None
        attempts: list[Attempt] = []
        for number, name in enumerate(names):
            if not timed and any(x.outcome == "agrees" for x in attempts):
                attempts.append(Attempt(name, "skipped", "an earlier tiling agrees"))
                continue
            try:
                attempts.append(attempt(number))
            except Exception as error:
                if not _is_alive():
                    raise DeviceLost(number) from error
                attempts.append(failure(name, error))
        times = {i: x.seconds or 0 for i, x in enumerate(attempts) if x.outcome == "agrees"}
        faster = [i for i in sorted(times, key=times.__getitem__) if times[i] < (plain or math.inf)]
        return candidate.verdict(walkers, plain, attempts, next(iter(faster), None))

    fresh = jax.jit(partial(random_operands, types))
    # A new thread is inside no trace and no mesh. Nothing compiles while the clock runs.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        body = pool.submit(compiled, candidate.alone(None, walkers))
        programs = [pool.submit(prepared, number) for number in range(len(names))]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(judged).result()


def random_operands(types: Sequence[jax.ShapeDtypeStruct], seed: Array) -> list[Array]:
    """Return random arrays of these `types`.

    Floats keep away from zero, since some are divisors. Integers may be indices, so they are all 0.
    """

    def draw(key: Array, like: jax.ShapeDtypeStruct) -> Array:
        x = jax.random.uniform(key, (1 + (like.dtype.kind == "c"), *like.shape), np.float32, -1, 1)
        away = x + jnp.copysign(np.float32(0.5), x)
        kinds = {"f": away[0], "c": lax.complex(away[0], away[-1]), "b": x[0] < 0.5}
        return kinds.get(like.dtype.kind, jnp.zeros(like.shape)).astype(like.dtype)

    return list(map(draw, jax.random.split(jax.random.key(seed), len(types)), types))


@jax.jit
def difference(got: Sequence[Array], expected: Sequence[Array]) -> Array:
    """Return the largest error of any output, relative to that output's largest element.

    It is infinite if an element is finite on one side only.
    """

    def error(x: Array, y: Array) -> Array:
        finite = jnp.isfinite(y)
        scale = jnp.abs(y).max(where=finite, initial=np.finfo(np.float32).tiny)
        largest = jnp.abs(x - y).max(where=finite, initial=0) / scale
        return jnp.where((finite == jnp.isfinite(x)).all(), largest, jnp.inf)

    return jnp.stack(list(map(error, got, expected))).max()


def _repeated(fn: ArrayFunction, count: int, *operands: Array) -> list[Array]:
    """Run `fn(*operands)` `count` times in one program. A barrier keeps the runs in order."""
    if count == 1:
        return list(fn(*operands))

    def step(_: Array, carry: Carry) -> Carry:
        operands, _ = lax.optimization_barrier(carry)
        return operands, list(fn(*operands))

    unset = [jnp.full_like(x, np.nan) for x in jax.eval_shape(fn, *operands)]
    return lax.fori_loop(0, count, step, (operands, unset))[1]


def _seconds(fn: ArrayFunction, operands: Sequence[Array], calls: int = 3) -> float:
    """Return the time of one call of `fn`, as the best of five rounds of several `calls`."""

    def once() -> float:
        """Time one round of calls, and return the seconds per call."""
        start = time.perf_counter()
        for _ in range(calls):  # The device runs them in order, while the host is a call ahead.
            outputs = fn(*operands)
        jax.block_until_ready(outputs)
        return (time.perf_counter() - start) / calls

    return min(once() for _ in range(5))


def _is_alive() -> bool:
    """Return whether the default device can still compute."""
    try:
        return bool(jnp.ones(2).sum() == 2)
    except Exception:
        return False
