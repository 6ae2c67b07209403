"""This file compiles a kernel's text to PTX, which needs no GPU."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from sparselap.kernels.codegen.source import Source, Tiling
from sparselap.kernels.runtime import functions

_PTX_VERSION = 83  # Enough for sm_90, and old enough for any CUDA that JAX supports.
_NEWER_PTX_VERSION = 88  # For later chips.
_MOST_SPILLED = 512  # Bytes for each thread: as much as its share of the largest tile.


class Built(NamedTuple):
    """This is one tiling's PTX, with its shared memory and whether it spills too many registers."""

    name: str
    ptx: str
    capability: int
    shared_bytes: int
    spills: bool


@contextmanager
def cache_folder() -> Iterator[None]:
    """Make sure that Triton has a cache folder while the context is open.

    Importing jax-triton empties the folder's name, without which nothing compiles. The name is
    global, so whoever starts several builds at once must enter this around them all.
    """
    settings = triton.knobs.cache
    if settings.dir:
        yield
        return
    with settings.scope():
        settings.dir = settings.get_triton_dir("cache")
        yield


@cache
def build(source: Source, tiling: Tiling, batched: tuple[bool, ...], capability: int) -> Built:
    """Compile the kernel to PTX with one choice of tile sizes, for this compute capability.

    `batched` says, for each input, whether it has a batch axis.
    """
    signature = source.signature(tiling)
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature))}
    kernel = functions.function(source.text(tiling, batched), source.name, functions.COMPILED)
    options = {
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
        "ptx_version": _PTX_VERSION if capability <= 90 else _NEWER_PTX_VERSION,
        "enable_fp_fusion": True,
    }
    with cache_folder():
        tree = triton.compiler.ASTSource(kernel, signature, {}, aligned)
        compiled = triton.compile(tree, GPUTarget("cuda", capability, 32), options)
    ptx, cubin = _synchronous(compiled.asm["ptx"]), compiled.asm["cubin"]
    return Built(compiled.name, ptx, capability, compiled.metadata.shared, _spills(cubin))


def _synchronous(ptx: str) -> str:
    """Make every wait for Hopper's asynchronous products wait for all of them.

    Our rounded operands lie in registers. Triton lets a product run on into the next step of a
    loop, and some releases of ptxas then overwrite those registers while it is reading them
    (triton-lang/triton#9433). jaxlib picks the ptxas, so no release can be relied on.
    """
    return re.sub(r"(wgmma\.wait_group\.sync\.aligned) \d+", r"\1 0", ptx)


def _spills(cubin: bytes) -> bool:
    """Return whether registers spill in an innermost loop of dots, or in large numbers anywhere."""
    stack = int(re.findall(r"STACK:(\d+)", _dumped(cubin, "-res-usage"))[0])
    if not 0 < stack <= _MOST_SPILLED:
        return bool(stack)
    code = disassembled(cubin)

    def addresses(pattern: str) -> set[int]:
        """Return the addresses of the instructions that match the regular expression `pattern`."""
        return {at for at, text in code if re.search(pattern, text)}

    jumps = ((at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in code)
    spans = (set(range(int(target[1], 16), at, 16)) for at, target in jumps if target)
    products, local = addresses(r"\bHG?MMA\b"), addresses(r"\b(LDL|STL)\b")
    loops = [span for span in spans if span & products]
    return any(loop & local for loop in loops if not any(nested < loop for nested in loops))


def disassembled(cubin: bytes) -> list[tuple[int, str]]:
    """Return the address and the text of each instruction in a compiled kernel."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dumped(cubin, "-sass"))
    return [(int(at, 16), text.strip()) for at, text in lines]


def _dumped(cubin: bytes, option: str) -> str:
    """Return what `cuobjdump` prints about a compiled kernel under `option`."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        tools = {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, env=os.environ | tools
        )
