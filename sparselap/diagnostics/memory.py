"""This module finds how much memory a program may still take on a device."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of the limit and the usage, and the key of reclaimable cache.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: jax.Device) -> float | None:
    """Return the device's free memory, or None for an accelerator that does not report it."""
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return (
        max(min([*_free_in_process(), *_free_in_cgroups()]), 0)
        if device.platform == "cpu"
        else None
    )


def _free_in_process() -> Iterator[float]:
    """Yield the machine's free bytes, and those left under each of the process's rlimits."""
    import psutil

    yield psutil.virtual_memory().available
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes left in the process's cgroup and in each enclosing one that has a limit."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            limit, usage, cache = _FILES[controller]
            group = Path(path.lstrip("/"))
            for folder in (_MOUNT / controller / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError):  # Not mounted, or "max".
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    with suppress(OSError, ValueError):
                        words = (folder / "memory.stat").read_text().split()
                        room += int(words[words.index(cache) + 1])
                    yield room
