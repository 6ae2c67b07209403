"""This file stands in for autotuning, in the model of an H100.

It takes the tiling that costs least, or the region's plain-JAX body where that costs less.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from benchmarks.h100 import device
from benchmarks.h100.launches import Launch, launches


def cpu_seconds() -> float:
    """Return the CPU time so far of all threads and child processes."""
    return sum(os.times()[:4])


@contextmanager
def modelled_trials() -> Iterator[list[float]]:
    """Choose kernels by their modelled cost while the context is open.

    Yield a list that gets the CPU seconds which each comparison with a body takes.
    """
    from sparselap.kernels.runtime import choice
    from sparselap.kernels.runtime.chips import H100

    spent, known = [], {}

    def choose(candidate: Any, platform: str, devices: Any, walkers: int) -> Any:
        source = candidate.source

        def alone(number: int) -> float:
            memory, cached, flops = source.cost(source.tilings[number], candidate.batched, walkers)
            return Launch("", "", "", memory, cached, flops, device.FLOP_RATES["tf32"], 1).seconds

        def compiled(fn: Callable[..., Any]) -> float:
            text = device.lower(fn, *candidate.types(walkers)).compile().as_text()
            return sum(launch.seconds for launch in launches(text))

        built = (candidate.launch(i, H100) for i in sorted(range(len(source.tilings)), key=alone))
        if not (
            launch := next((x for x in built if not H100.why_unusable(x, spilling=False)), None)
        ):
            return None
        key, start = (source, candidate.batched, candidate.identity, walkers), cpu_seconds()
        if key not in known:
            with ThreadPoolExecutor(1) as thread:  # A new thread is inside no trace.
                both = candidate.alone(None, walkers), candidate.alone(launch, walkers)
                known[key] = list(thread.map(compiled, both))
        plain, fused = known[key]
        spent.append(cpu_seconds() - start)
        return launch if fused < plain else None

    with patch.object(choice, "choose", choose):
        yield spent
