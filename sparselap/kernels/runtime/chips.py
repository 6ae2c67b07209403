"""What a GPU offers a kernel, and which compiled tilings it cannot be trusted with."""

from typing import Any, NamedTuple

from sparselap.kernels.runtime.launch import Launch

OLDEST = 80  # As a compute capability. Older chips have no TF32.


class Chip(NamedTuple):
    name: str
    capability: int
    cores: int  # Streaming multiprocessors.
    shared_bytes: int  # The most that one block may have.

    @classmethod
    def of(cls, device: Any) -> "Chip":
        capability = int(device.compute_capability.replace(".", ""))
        shared = device.shared_memory_per_block_optin
        return cls(device.device_kind, capability, device.core_count, shared)

    def objection(self, launch: Launch, spilling: bool) -> str | None:
        """Say why this chip must not run `launch`, if it must not. Only a clock can tell whether
        `spilling` registers pays."""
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
