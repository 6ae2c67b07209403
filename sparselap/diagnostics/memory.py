"""How much memory a program may still take on a device."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, as versions 2 and 1 name them: the limit, the usage, and its part that is a cache.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: jax.Device) -> float | None:
    """None for an accelerator that does not say."""
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return max(min([*_process_room(), *_group_room()]), 0) if device.platform == "cpu" else None


def _process_room() -> Iterator[float]:
    import psutil

    yield psutil.virtual_memory().available
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _group_room() -> Iterator[int]:
    """For the process's control group, and each one around it, that has a limit."""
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
