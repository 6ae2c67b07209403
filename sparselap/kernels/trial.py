"""Whether a kernel runs, and with which tiling.

On a GPU, each kernel first runs beside its body on random numbers. Without one there is nothing to
try, so a lowering for CUDA takes the first tiling that suits an H100.
"""

import hashlib
import json
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.backend import backends
from triton.runtime.cache import get_cache_manager

from sparselap.interpreter import compat
from sparselap.kernels.build import build, cache_folder, is_interpreted
from sparselap.kernels.launch import Launch
from sparselap.kernels.source import Shape, Source

_H100, _OLDEST = 90, 80  # Compute capabilities. Older chips have no TF32.
_VERSION = 1  # Of a stored verdict. It is part of the key, so another version's are never read.
_BYTES = 2**28  # Of a trial's operands: several times a GPU's cache.
_REPEATS = 5
# Of the largest difference, over the largest element. An error in an index is of order 1.
_TOLERANCE = {False: 1e-2, True: 2e-4}


class Candidate(NamedTuple):
    source: Source
    mapped: tuple[bool, ...]  # Which of the kernel's inputs differ between walkers.
    operands: tuple[tuple[Any, bool], ...]  # The type of each for one walker, and if it differs.
    body: Callable[..., Sequence[Array]]  # Over one axis of walkers, if any operand has it.
    run: Callable[..., Sequence[Array]]  # `run(launch, (walkers,), *operands)` does the same.
    identity: str  # Equal for equal bodies.
    precise: bool  # All the body's dots are at the highest precision.
    location: str


class Verdict(NamedTuple):
    tiling: int | None  # None: the body runs.
    problem: str | None = None


def choose(candidate: Candidate, platform: str, walkers: Shape) -> Launch | None:
    source, mapped = candidate.source, candidate.mapped
    if platform == "cpu" and is_interpreted():
        return Launch(source, source.tilings[0], mapped, None)
    if platform != "cuda":
        return None
    device = gpu()
    capability = capability_of(device) if device else _H100
    if capability < _OLDEST:
        return None
    try:
        if device:
            verdict = _remembered(candidate, device, capability, math.prod(walkers))
        else:
            verdict = _untried(candidate, capability)
        launch = None if verdict.tiling is None else _launch(candidate, verdict.tiling, capability)
    except Exception as error:
        problem = f"failed to build or to run ({str(error).strip()[-300:]})"
        launch, verdict = None, Verdict(None, problem)
    if verdict.problem:
        warnings.warn(
            f"{candidate.location}: the kernel {source.name} {verdict.problem}, so this part runs "
            "as plain JAX. Results are not affected. Please report it to sparselap.",
            RuntimeWarning,
            stacklevel=1,
        )
    return launch


def gpu() -> Any:
    return jax.local_devices(backend="cuda")[0] if "cuda" in backends() else None


def capability_of(device: Any) -> int:
    return int(device.compute_capability.replace(".", ""))


def _launch(candidate: Candidate, tiling: int, capability: int) -> Launch:
    source, mapped = candidate.source, candidate.mapped
    chosen = source.tilings[tiling]
    return Launch(source, chosen, mapped, build(source, chosen, mapped, capability))


def _fitting(candidate: Candidate, capability: int) -> Iterator[tuple[int, Launch]]:
    for i in range(len(candidate.source.tilings)):
        if not (launch := _launch(candidate, i, capability)).built or launch.built.fits:
            yield i, launch


def _untried(candidate: Candidate, capability: int) -> Verdict:
    found = (i for i, x in _fitting(candidate, capability) if x.built and not x.built.spills)
    return Verdict(next(found, None))


def _remembered(candidate: Candidate, device: Any, capability: int, walkers: int) -> Verdict:
    """Verdicts lie beside Triton's own binaries, in its cache."""
    each = sum(4 * math.prod(x.shape) for x, own in candidate.operands if own)
    each += 4 * sum(candidate.source.written(candidate.source.tilings[0]))
    walkers = min(walkers, max(2, _BYTES // each))
    # Processes must all compile one program, so they cannot each go by their own clock.
    timed = jax.process_count() == 1
    versions = _VERSION, version("jax"), version("triton"), device.device_kind
    facts = versions, candidate.source, candidate.mapped, candidate.identity, walkers, timed
    with cache_folder():
        cache = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
    if path := cache.get_file("sparselap.json"):
        with open(path) as file:
            return Verdict(json.load(file)["tiling"])
    wide = jax.config.read("jax_enable_x64")

    def apart() -> Verdict:
        with compat.x64(wide), jax.default_device(device):
            return try_out(candidate, _fitting(candidate, capability), walkers, timed)

    with ThreadPoolExecutor(1) as thread:  # A new thread is inside no trace and no mesh.
        verdict = thread.submit(apart).result()
    if not verdict.problem:  # A later release may mend it.
        stored = json.dumps({"version": _VERSION, "tiling": verdict.tiling})
        cache.put(stored, "sparselap.json", binary=False)
    return verdict


def try_out(
    candidate: Candidate, launches: Iterator[tuple[int, Launch]], walkers: int, timed: bool
) -> Verdict:
    """The fastest of `launches`, if all agree with the body and that one beats it."""
    operands = list(random_operands(candidate, walkers))
    body, batched = jax.jit(candidate.body), any(own for _, own in candidate.operands)
    expected = body(*operands)
    seconds: dict[int | None, float] = {None: _seconds(body, operands) if timed else math.inf}
    for i, launch in launches:
        kernel = jax.jit(partial(candidate.run, launch, (walkers,) * batched))
        error = max(map(difference, kernel(*operands), expected))
        if error > _TOLERANCE[candidate.precise]:
            return Verdict(None, f"differs from plain JAX by {error:.1e} on random numbers")
        if not timed:
            return Verdict(i)
        seconds[i] = _seconds(kernel, operands)
    return Verdict(min(seconds, key=seconds.__getitem__))


def random_operands(candidate: Candidate, walkers: int) -> Iterator[Array]:
    """Floats keep away from zero, since some are divisors. Integers may be positions, so are 0."""
    rng = np.random.default_rng(0)
    for aval, own in candidate.operands:
        shape = (walkers, *aval.shape) if own else aval.shape
        uniform = rng.random(shape, np.float32) - np.float32(0.5)
        kinds = {"f": lambda x: 2 * x + np.copysign(np.float32(0.5), x), "b": lambda x: x < 0.25}
        yield jax.device_put(
            np.asarray(kinds.get(aval.dtype.kind, np.zeros_like)(uniform), aval.dtype)
        )


def difference(got: Array, expected: Array) -> float:
    """Infinite where only one of the two is finite."""
    got, expected = (jnp.asarray(x, np.float32) for x in (got, expected))
    finite = jnp.isfinite(expected)
    if (finite != jnp.isfinite(got)).any():
        return math.inf
    scale = jnp.abs(expected).max(where=finite, initial=np.finfo(np.float32).tiny)
    return float(jnp.abs(got - expected).max(where=finite, initial=0) / scale)


def _seconds(fn: Callable[..., Any], operands: Sequence[Array]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready([fn(*operands) for _ in range(3)])
        return time.perf_counter() - start

    return min(once() for _ in range(_REPEATS))
