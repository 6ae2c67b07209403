"""This file describes a kind of GPU, and says which compiled tilings must not run on it."""

from typing import Any, NamedTuple

from sparselap.kernels.runtime.launch import Launch

Device = Any  # A `jax.Device`, which has no static type, and whose attributes vary by platform.
OLDEST = 80  # As a compute capability. Older chips have no TF32.


class Chip(NamedTuple):
    """A chip is a kind of NVIDIA GPU, with the limits that matter to a kernel."""

    name: str
    capability: int
    cores: int  # Streaming multiprocessors.
    shared_bytes: int  # The most that one block may have.

    @classmethod
    def of(cls, device: Device) -> "Chip":
        """Read the kind, compute capability, core count and shared memory of a JAX GPU device."""
        capability = int(device.compute_capability.replace(".", ""))
        shared = device.shared_memory_per_block_optin
        return cls(device.device_kind, capability, device.core_count, shared)

    def why_unusable(self, launch: Launch, spilling: bool) -> str | None:
        """Return why this chip must not run `launch`, or None if it may.

        `spilling` allows a tiling that spills registers, since timing can tell whether that pays.
        """
        if not (built := launch.built):
            return None
        if built.shared_bytes > self.shared_bytes:
            return f"needs {built.shared_bytes // 1024} KB of shared memory"
        # triton-lang/triton#10821. A precise dot is three dots on one accumulator.
        totals = [dot.accumulator for dot in launch.source.code(launch.tiling).dots]
        if "tcgen05.mma" in built.ptx and (launch.source.precise or len(set(totals)) < len(totals)):
            return "chains dots, which Triton miscompiles for Blackwell"
        return "spills registers" if built.spills and not spilling else None


H100 = Chip("NVIDIA H100", 90, 132, 227 * 1024)
