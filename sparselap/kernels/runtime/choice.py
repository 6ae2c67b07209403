"""This file decides, while a program is lowered, whether a kernel runs and in which tiling.

On a GPU, autotuning decides. A program may also be lowered for CUDA where there is no GPU, and then
gets the first tiling that suits an H100. A tiling that fails is dropped with a warning, and if none
is left, the region's plain-JAX body runs.
"""

import warnings
from collections.abc import Sequence

import jax
from jax.extend.backend import backends

from sparselap import compat
from sparselap.kernels.runtime import autotune
from sparselap.kernels.runtime.autotune import Candidate, failure
from sparselap.kernels.runtime.build import cache_folder
from sparselap.kernels.runtime.chips import H100, OLDEST, Chip, Device
from sparselap.kernels.runtime.interpret import is_interpreted
from sparselap.kernels.runtime.launch import Launch
from sparselap.kernels.runtime.store import Store
from sparselap.kernels.verdicts import REACHED, Attempt, Verdict


def choose(
    candidate: Candidate, platform: str, devices: Sequence[Device], walkers: int
) -> Launch | None:
    """Return the compiled kernel to launch, or None if plain JAX is to run in its place.

    `devices` are the program's, where they are known, and `walkers` is the size of its batch.
    """
    source = candidate.source
    if platform == "cpu" and is_interpreted():
        return Launch(source, source.tilings[0], candidate.batched, None, rounds=source.precise)
    if platform != "cuda":
        return None
    compat.require_triton_calls(candidate.location)
    device = gpu(devices)
    chip = Chip.of(device) if device else H100
    if chip.capability < OLDEST:
        return None
    with cache_folder():
        if device:
            verdict = _stored_or_tuned(candidate, chip, device, walkers)
        else:
            verdict = _first_usable(candidate, chip, walkers)
        REACHED[verdict] = None
        return None if verdict.chosen is None else candidate.launch(verdict.chosen, chip)


def gpu(preferred: Sequence[Device] = ()) -> Device | None:
    """Return this process's first GPU among the `preferred`, or else its first of all, if any."""
    local = jax.local_devices(backend="cuda") if "cuda" in backends() else []
    return next(iter([x for x in local if x in preferred] or local), None)


def _first_usable(candidate: Candidate, chip: Chip, walkers: int) -> Verdict:
    """Choose, without running any, the first tiling that builds, fits `chip` and does not spill."""
    attempts, chosen = [], None
    for number, tiling in enumerate(candidate.source.tilings):
        try:
            reason = chip.why_unusable(candidate.launch(number, chip), spilling=False)
        except Exception as error:
            attempts.append(failure(tiling, error))
            continue
        attempts.append(Attempt(str(tiling), "skipped", reason or "no GPU to try it on"))
        if not reason:
            chosen = number
            break
    verdict = candidate.verdict(walkers, None, attempts, chosen)
    _warn_of_faults(candidate, verdict)
    return verdict


def _stored_or_tuned(candidate: Candidate, chip: Chip, device: Device, walkers: int) -> Verdict:
    """Return the stored verdict on a kernel. If there is none, autotune it and store the result."""
    tilings = candidate.source.tilings
    walkers = autotune.walkers_to_try(candidate, chip, device, walkers)
    # Processes must all compile one program, so they cannot each go by their own clock.
    timed = jax.process_count() == 1
    store = Store(candidate, chip, device, walkers, timed)
    if verdict := store.load(candidate.location):
        return verdict
    crashed = list(filter(store.has_crashed, range(len(tilings))))
    try:
        verdict = autotune.try_tilings(candidate, chip, device, walkers, timed, crashed)
    except autotune.DeviceLost as lost:
        store.save_crash(lost.number)
        raise RuntimeError(
            f"{candidate} crashed the GPU in its trial, in the tiling {tilings[lost.number]}. "
            "This process cannot use the GPU again. Start it anew, and that tiling is left out; "
            "or pass kernels=False. Please report it to sparselap."
        ) from lost.__cause__
    except Exception as error:  # The body has failed, perhaps for want of memory.
        verdict = candidate.verdict(walkers, None, [failure(x, error) for x in tilings], None)
    _warn_of_faults(candidate, verdict)
    if verdict.chosen is not None or not verdict.faults:  # One lost to faults gets another try.
        store.save(verdict)
    return verdict


def _warn_of_faults(candidate: Candidate, verdict: Verdict) -> None:
    """Warn if any tiling has failed or has given wrong numbers, and say what runs instead."""
    if not verdict.faults:
        return
    first = verdict.faults[0]
    what = f"fails to build or to run ({first.detail})"
    if first.outcome == "differs":
        what = f"differs from plain JAX by {first.error:.1e} on random numbers"
    instead = "plain JAX" if verdict.chosen is None else "another tiling"
    warnings.warn(
        f"{candidate} {what} in the tiling {first.tiling}. {len(verdict.faults)} of its "
        f"{len(candidate.source.tilings)} tilings were dropped, and {instead} runs. Please report "
        "`print(sparselap.kernel_trials())` to sparselap.",
        RuntimeWarning,
        stacklevel=1,
    )
