"""Verdicts are stored in Triton's cache, beside its binaries, so a kernel is autotuned only once.

Each verdict has a folder, named by a hash of all that it depends on. The folder holds
`sparselap.json`, which is `{"version": 2, "verdict": [...]}` with the fields of a `Verdict` in
order, and an empty file `crashed-N` for each tiling `N` that has crashed the GPU.
"""

import hashlib
import json
from importlib.metadata import version

from triton.runtime.cache import get_cache_manager

from sparselap.kernels.runtime.autotune import Candidate
from sparselap.kernels.runtime.chips import Chip, Device
from sparselap.kernels.verdicts import Attempt, Verdict

_VERSION = 2  # Of the format. It is part of the hash, so another version's files are never read.
_FILE = "sparselap.json"


class Store:
    """A store is the folder for one kernel on one kind of GPU, tuned on so many walkers."""

    def __init__(
        self, candidate: Candidate, chip: Chip, device: Device, walkers: int, timed: bool
    ) -> None:
        tools = *map(version, ("jax", "jaxlib", "triton")), device.client.platform_version
        kernel = candidate.source, candidate.batched, candidate.identity
        facts = (_VERSION, tools, chip), *kernel, walkers, timed
        self._folder = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())

    def load(self, location: str) -> Verdict | None:
        """Return the stored verdict, if there is one, for the kernel at the user's `location`."""
        if not (path := self._folder.get_file(_FILE)):
            return None
        with open(path) as file:
            kind, _, walkers, plain, attempts, chosen = json.load(file)["verdict"]
        return Verdict(kind, location, walkers, plain, tuple(Attempt(*x) for x in attempts), chosen)

    def save(self, verdict: Verdict) -> None:
        """Write the result of autotuning to the cache, as JSON with a version."""
        self._folder.put(json.dumps({"version": _VERSION, "verdict": verdict}), _FILE, binary=False)

    def has_crashed(self, number: int) -> bool:
        """Return whether the tiling with this number has crashed the GPU in an earlier process."""
        return bool(self._folder.get_file(f"crashed-{number}"))

    def save_crash(self, number: int) -> None:
        """Record that the tiling with this number has crashed the GPU."""
        self._folder.put("", f"crashed-{number}", binary=False)
