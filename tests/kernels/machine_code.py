"""What ptxas makes of a kernel for an H100: its products, its blocks on an SM, and its races."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

from sparselap.kernels.runtime.build import disassembled


def assemblers():
    """Triton's own, and those that jaxlib may find: on `PATH`, or from NVIDIA's wheel."""
    wheel = Path(triton.__file__).parents[1].glob("nvidia/*/bin/ptxas")
    found = [triton.knobs.nvidia.ptxas.path, shutil.which("ptxas"), *wheel]
    return list(dict.fromkeys(os.path.realpath(path) for path in found if path))


class Program(NamedTuple):
    code: list  # The address and the text of each instruction.
    registers: int

    @classmethod
    def of(cls, ptx, ptxas=None):
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_text(ptx)
            command = [ptxas or assemblers()[0], "-O3", "-v", "-arch=sm_90a", source, "-o", cubin]
            log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            return cls(disassembled(cubin.read_bytes()), int(re.search(r"(\d+) registers", log)[1]))

    def blocks(self, warps, shared_bytes):
        """How many fit on one SM."""
        return min(
            2**16 // (32 * warps * -(-self.registers // 8) * 8), 228 * 1024 // (shared_bytes + 1024)
        )

    def outer_loop(self):
        jumps = [(at, _target(text)) for at, text in self.code if _target(text) is not None]
        end, start = max(jumps, key=lambda jump: jump[0] - jump[1])
        return self._replace(code=[x for x in self.code if start <= x[0] <= end])

    def count(self, pattern):
        return sum(bool(re.search(rf"\b{pattern}\b", text)) for _, text in self.code)

    def wgmma_products(self, warps):
        """The multiplications that a block's wgmma instructions make, each counted once."""
        shapes = (re.search(r"HGMMA\.(\d+)x(\d+)x(\d+)", text) for _, text in self.code)
        return warps // 4 * sum(int(x[1]) * int(x[2]) * int(x[3]) for x in shapes if x)

    def races(self):
        """The instructions that overwrite a register which a pending wgmma reads. The check follows
        the code twice round each loop."""
        position = {at: i for i, (at, _) in enumerate(self.code)}
        committed, current = [], set()  # For each pending group, the registers that it reads.
        repeated, found, i = set(), set(), 0
        while i < len(self.code) and self.code[i][1] != "EXIT":
            at, text = self.code[i]
            op, _, rest = re.sub(r"^@!?U?P\w+\s+", "", text).partition(" ")
            operands = [x.strip() for x in rest.split(",") if x.strip()]
            i += 1
            if op.startswith("HGMMA"):
                current |= _registers(operands[1], 4)
                if "gsb0" in rest:
                    committed, current = [*committed, current], set()
            elif op.startswith("WARPGROUP.DEPBAR"):
                pending = int(operands[1], 16)
                committed = committed[-pending:] if pending else []
            elif (target := _target(text)) is not None:
                if target < at:
                    repeated ^= {at}
                    i = position[target] if at in repeated else i
            elif _written(op, operands) & current.union(*committed):
                found.add((at, text))
        return found


def _target(text):
    jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
    return jump and int(jump[1], 16)


def _registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _written(op, operands):
    if not operands or op.startswith(("ST", "RED", "BAR")):
        return set()
    second = op.startswith("SHFL") or (op.startswith("LOP3") and operands[0].startswith("P"))
    matrices = int(op[-1]) if op.startswith("LDSM") and op[-2:] in (".2", ".4") else 1
    count = 4 if ".128" in op else 2 if ".64" in op or "WIDE" in op or op == "CS2R" else matrices
    return _registers(operands[1 if second else 0], count)
