"""Whether a kernel runs, and in which tiling.

On a GPU a trial decides, and its verdict is kept beside Triton's binaries, in Triton's cache.
Without one there is nothing to try, so a lowering for CUDA takes the first tiling that suits an
H100.
"""

import hashlib
import json
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jax
from jax.extend.backend import backends
from triton.runtime.cache import get_cache_manager

from sparselap.interpreter import compat
from sparselap.kernels.runtime import autotune
from sparselap.kernels.runtime.autotune import Candidate
from sparselap.kernels.runtime.build import cache_folder
from sparselap.kernels.runtime.chips import H100, OLDEST, Chip
from sparselap.kernels.runtime.interpret import is_interpreted
from sparselap.kernels.runtime.launch import Launch
from sparselap.kernels.verdicts import REACHED, Attempt, Verdict

_VERSION = 2  # Of a stored verdict. It is part of the key, so another version's are never read.
_FILE = "sparselap.json"


def choose(
    candidate: Candidate, platform: str, devices: Sequence[Any], walkers: int
) -> Launch | None:
    """Return None if the body is to run. `devices` are the program's, where they are known."""
    source = candidate.source
    if platform == "cpu" and is_interpreted():
        return Launch(source, source.tilings[0], candidate.mapped, None, rounds=source.precise)
    if platform != "cuda":
        return None
    compat.require_triton_calls(candidate.location)
    device = gpu(devices)
    chip = Chip.of(device) if device else H100
    if chip.capability < OLDEST:
        return None
    with cache_folder():
        if device:
            verdict = _remembered(candidate, chip, device, walkers)
        else:
            verdict = _untried(candidate, chip, walkers)
        REACHED[verdict] = None
        return None if verdict.chosen is None else candidate.launch(verdict.chosen, chip)


def gpu(preferred: Sequence[Any] = ()) -> Any:
    """Return this process's first GPU among the `preferred`, or else its first of all."""
    local = jax.local_devices(backend="cuda") if "cuda" in backends() else []
    return next(iter([x for x in local if x in preferred] or local), None)


def _untried(candidate: Candidate, chip: Chip, walkers: int) -> Verdict:
    """Choose the first tiling that the chip can run and that does not spill."""
    attempts, chosen = [], None
    for number, tiling in enumerate(candidate.source.tilings):
        objection = chip.objection(candidate.launch(number, chip), spilling=False)
        attempts.append(Attempt(str(tiling), "skipped", objection or "no GPU to try it on"))
        if not objection:
            chosen = number
            break
    return Verdict(
        candidate.source.kind, candidate.location, walkers, None, tuple(attempts), chosen
    )


def _remembered(candidate: Candidate, chip: Chip, device: Any, walkers: int) -> Verdict:
    source, walkers = candidate.source, autotune.walkers_to_try(candidate, chip, device, walkers)
    # Processes must all compile one program, so they cannot each go by their own clock.
    timed = jax.process_count() == 1
    tools = *map(version, ("jax", "jaxlib", "triton")), device.client.platform_version
    versions = _VERSION, tools, chip
    facts = versions, source, candidate.mapped, candidate.identity, walkers, timed
    cache = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
    if path := cache.get_file(_FILE):
        with open(path) as file:
            *_, plain, attempts, chosen = json.load(file)["verdict"]
        attempts = tuple(Attempt(*x) for x in attempts)
        return Verdict(source.kind, candidate.location, walkers, plain, attempts, chosen)
    subject = f"{candidate.location}: the {source.kind} kernel"
    fatal = [i for i in range(len(source.tilings)) if cache.get_file(f"crashed-{i}")]
    try:
        verdict = autotune.try_out(candidate, chip, device, walkers, timed, fatal)
    except autotune.DeviceLost as lost:
        cache.put("", f"crashed-{lost.number}", binary=False)
        raise RuntimeError(
            f"{subject} crashed the GPU in its trial, in the tiling "
            f"{source.tilings[lost.number]}. This process cannot use the GPU again. Start it anew, "
            "and that tiling is left out; or pass kernels=False. Please report it to sparselap."
        ) from lost.__cause__
    except Exception as error:  # The body has failed, perhaps for want of memory.
        attempts = tuple(Attempt(str(x), "fails", str(error)[-300:]) for x in source.tilings)
        verdict = Verdict(source.kind, candidate.location, walkers, None, attempts, None)
    if verdict.faults:
        warnings.warn(f"{subject} {_complaint(verdict)}", RuntimeWarning, stacklevel=1)
    if verdict.chosen is not None or not verdict.faults:  # A kernel that is lost gets another try.
        cache.put(json.dumps({"version": _VERSION, "verdict": verdict}), _FILE, binary=False)
    return verdict


def _complaint(verdict: Verdict) -> str:
    first = verdict.faults[0]
    what = f"fails to build or to run ({first.detail})"
    if first.outcome == "differs":
        what = f"differs from plain JAX by {first.error:.1e} on random numbers"
    instead = "plain JAX" if verdict.chosen is None else "a tiling that agrees with plain JAX"
    return (
        f"{what} in the tiling {first.tiling}. {len(verdict.faults)} of its "
        f"{len(verdict.attempts)} tilings were dropped, and {instead} runs. Please report "
        "`print(sparselap.kernel_trials())` to sparselap."
    )
