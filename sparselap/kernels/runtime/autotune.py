"""The trial of a kernel on a GPU: each tiling runs beside the body, on random numbers."""

import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap.interpreter import compat
from sparselap.kernels.codegen.source import Source
from sparselap.kernels.runtime.build import build
from sparselap.kernels.runtime.chips import Chip
from sparselap.kernels.runtime.launch import Launch
from sparselap.kernels.verdicts import Attempt, Verdict

_BLOCKS = 16  # For each SM: eight waves of two, so that the last wave's idle SMs count for little.
_BYTES = 2**29  # Moving these takes a GPU several times as long as a call takes the host.
_MOST_REPEATS = 128  # Within one call, of a launch that moves fewer.
_MEMORY_SHARE = 16  # Operands and outputs get this part of the memory. The body needs more.
# Of the largest difference, over the largest element. An error in an index is of order 1.
_TOLERANCE = {False: 1e-2, True: 2e-4}
_seeds = itertools.count()


class Candidate(NamedTuple):
    source: Source
    mapped: tuple[bool, ...]  # Which of the kernel's inputs differ between walkers.
    operands: tuple[tuple[Any, bool], ...]  # The type of each for one walker, and if it differs.
    body: Callable[..., Sequence[Array]]  # Over one axis of walkers, if any operand has it.
    run: Callable[..., Sequence[Array]]  # `run(launch, (walkers,), *operands)` does the same.
    identity: str  # Equal for equal bodies.
    precise: bool  # All the body's dots are at the highest precision.
    location: str

    @property
    def bytes_per_walker(self) -> int:
        read = sum(x.size * x.dtype.itemsize for x, own in self.operands if own)
        return read + 4 * sum(self.source.written(self.source.tilings[0]))

    def types(self, walkers: int) -> list[jax.ShapeDtypeStruct]:
        shapes = (((walkers,) * own + x.shape, x.dtype) for x, own in self.operands)
        return list(itertools.starmap(jax.ShapeDtypeStruct, shapes))

    def launch(self, number: int, chip: Chip) -> Launch:
        """Build the tiling with this number."""
        source, tiling = self.source, self.source.tilings[number]
        built = build(source, tiling, self.mapped, chip.capability)
        return Launch(source, tiling, self.mapped, built)

    def alone(self, launch: Launch | None, walkers: int) -> Callable[..., Sequence[Array]]:
        """Return the region as a program of its own, with `launch` or else as its body.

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


def walkers_to_try(candidate: Candidate, chip: Chip, device: Any, real: int) -> int:
    """Take enough of the `real` walkers to fill the device in every tiling."""
    source, each = candidate.source, candidate.bytes_per_walker
    blocks = min(tiling.steps(*source.grid) for tiling in source.tilings)
    wanted = max(math.ceil(_BLOCKS * chip.cores / blocks), math.ceil(_BYTES / each))
    memory = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return int(min(real, wanted, max(2, memory / _MEMORY_SHARE / each)))


def try_out(
    candidate: Candidate, chip: Chip, device: Any, walkers: int, timed: bool, fatal: Collection[int]
) -> Verdict:
    """Choose the fastest tiling that agrees with the body, if it beats the body. If nothing is
    `timed`, choose the first that agrees and does not spill. The `fatal` ones are left out."""
    types, names = candidate.types(walkers), list(map(str, candidate.source.tilings))
    repeats = min(math.ceil(_BYTES / walkers / candidate.bytes_per_walker), _MOST_REPEATS)
    repeats, wide = repeats if timed else 1, jax.config.read("jax_enable_x64")

    @contextmanager
    def settings() -> Iterator[None]:
        """The user's global checks are meant for the user's program."""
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
    def compiled(fn: Callable[..., Any]) -> Any:
        return jax.jit(partial(_repeated, fn, repeats)).lower(*types).compile()

    def prepared(number: int) -> Any:
        if number in fatal:
            return "crashed this GPU in an earlier trial"
        launch = candidate.launch(number, chip)
        return chip.objection(launch, timed) or compiled(candidate.alone(launch, walkers))

    def attempt(number: int) -> Attempt:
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
                attempts.append(Attempt(name, "fails", str(error).strip()[-300:]))
        times = {i: x.seconds or 0 for i, x in enumerate(attempts) if x.outcome == "agrees"}
        faster = [i for i in sorted(times, key=times.__getitem__) if times[i] < (plain or math.inf)]
        found = walkers, plain, tuple(attempts), next(iter(faster), None)
        return Verdict(candidate.source.kind, candidate.location, *found)

    fresh = jax.jit(partial(random_operands, types))
    # A new thread is inside no trace and no mesh. Nothing compiles while the clock runs.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        body = pool.submit(compiled, candidate.alone(None, walkers))
        programs = [pool.submit(prepared, number) for number in range(len(names))]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(judged).result()


def random_operands(types: Sequence[Any], seed: Array) -> list[Array]:
    """Floats keep away from zero, since some are divisors. Integers may be positions, so are 0."""

    def draw(key: Array, like: Any) -> Array:
        x = jax.random.uniform(key, (1 + (like.dtype.kind == "c"), *like.shape), np.float32, -1, 1)
        away = x + jnp.copysign(np.float32(0.5), x)
        kinds = {"f": away[0], "c": lax.complex(away[0], away[-1]), "b": x[0] < 0.5}
        return kinds.get(like.dtype.kind, jnp.zeros(like.shape)).astype(like.dtype)

    return list(map(draw, jax.random.split(jax.random.key(seed), len(types)), types))


@jax.jit
def difference(got: Sequence[Array], expected: Sequence[Array]) -> Array:
    """Return the largest error of any output, which is infinite where only one is finite."""

    def error(x: Array, y: Array) -> Array:
        finite = jnp.isfinite(y)
        scale = jnp.abs(y).max(where=finite, initial=np.finfo(np.float32).tiny)
        largest = jnp.abs(x - y).max(where=finite, initial=0) / scale
        return jnp.where((finite == jnp.isfinite(x)).all(), largest, jnp.inf)

    return jnp.stack(list(map(error, got, expected))).max()


def _repeated(fn: Callable[..., Any], count: int, *operands: Array) -> list[Array]:
    """Run `fn` `count` times. The barrier makes each run wait for the one before."""
    if count == 1:
        return list(fn(*operands))

    def step(_: Array, carry: Any) -> Any:
        operands, _ = lax.optimization_barrier(carry)
        return operands, list(fn(*operands))

    unset = [jnp.full_like(x, np.nan) for x in jax.eval_shape(fn, *operands)]
    return lax.fori_loop(0, count, step, (operands, unset))[1]


def _seconds(fn: Callable[..., Any], operands: Sequence[Array], calls: int = 3) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):  # The device runs them in order, while the host is a call ahead.
            outputs = fn(*operands)
        jax.block_until_ready(outputs)
        return (time.perf_counter() - start) / calls

    return min(once() for _ in range(5))


def _is_alive() -> bool:
    try:
        return bool(jnp.ones(2).sum() == 2)
    except Exception:
        return False
