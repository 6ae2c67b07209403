"""Which subjects a run tries. `SEEDS=1000:3000` asks for those random programs, and for every
conformance case with fresh wrappers and scales. Otherwise the sample is small and fixed."""

import os
import zlib

import numpy as np

from tests import effort

_ASKED = os.environ.get("SEEDS")
_SEEDS = range(*map(int, _ASKED.split(":"))) if _ASKED else range(40 if effort.THOROUGH else 8)


def _with_a_type(seed):
    return seed, (np.float32, np.float64)[seed % 2]


def seeds(one_in=1):
    """Return pairs of a seed and a type. Half of them are float32."""
    return [_with_a_type(seed) for seed in _SEEDS[::one_in]]


def cases(names, one_in=1):
    """Return triples of a case's name, a seed and a type."""
    every = one_in * (1 if _ASKED else 5 if effort.THOROUGH else 25)
    chosen = list(names)[_SEEDS.start % every :: every]
    return [(name, *_with_a_type(zlib.crc32(name.encode()) + _SEEDS.start)) for name in chosen]
