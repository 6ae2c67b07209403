"""From a kernel's text to PTX, which needs no GPU, or to a run in Triton's interpreter."""

import hashlib
import linecache
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from sparselap.kernels.source import Source, Tiling

_PTX_VERSION = 83  # Enough for sm_90, and old enough for any CUDA that JAX supports.
_NEWER_PTX_VERSION = 88  # For later chips.
_MOST_SPILLED = 256  # Bytes for each thread.
_MODULE = """\
import triton
import triton.language as tl

@triton.jit
def to_tf32(x):
    return {rounded}

@triton.jit
{kernel}"""
_ROUNDED = 'tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)'
_interpreting = threading.Lock()  # The interpreter keeps its state in the module.


class Built(NamedTuple):
    name: str
    ptx: str
    capability: int
    shared_bytes: int
    spills: bool

    @property
    def fits(self) -> bool:
        """Within the shared memory that one program may have."""
        return self.shared_bytes <= 1024 * {80: 163, 90: 227, 100: 227}.get(self.capability, 99)


def is_interpreted() -> bool:
    return triton.knobs.runtime.interpret


@contextmanager
def cache_folder() -> Iterator[None]:
    """Importing jax-triton empties the name of Triton's cache, without which nothing builds."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = triton.knobs.cache.dir or triton.knobs.cache.get_triton_dir(
            "cache"
        )
        yield


@cache
def function(text: str, name: str) -> Any:
    """Triton reads a function's source with `inspect`, which finds it in `linecache`."""
    module = _MODULE.format(rounded="x" if is_interpreted() else _ROUNDED, kernel=text)
    path = f"<sparselap {name} {hashlib.sha256(module.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(module), None, module.splitlines(keepends=True), path
    namespace = {"__name__": __name__}
    exec(compile(module, path, "exec"), namespace)
    return namespace[name]


@cache
def build(source: Source, tiling: Tiling, mapped: tuple[bool, ...], capability: int) -> Built:
    types = [*(x.dtype for x in source.inputs), *["fp32"] * len(source.outputs)]
    signature = {name: f"*{dtype}" for name, dtype in zip(source.arrays, types, strict=True)}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
    kernel = function(source.text(tiling, mapped), source.name)
    with cache_folder():
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, {}, aligned),
            GPUTarget("cuda", capability, 32),
            {
                "num_warps": tiling.warps,
                "num_stages": tiling.stages,
                "ptx_version": _PTX_VERSION if capability <= 90 else _NEWER_PTX_VERSION,
                "enable_fp_fusion": True,
            },
        )
    ptx, cubin = compiled.asm["ptx"], compiled.asm["cubin"]
    return Built(compiled.name, ptx, capability, compiled.metadata.shared, _spills(cubin))


def _spills(cubin: bytes) -> bool:
    """Whether registers spill in an innermost loop of products, or by more than a few anywhere."""
    stack = int(re.findall(r"STACK:(\d+)", _dumped(cubin, "-res-usage"))[0])
    if not 0 < stack <= _MOST_SPILLED:
        return bool(stack)
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dumped(cubin, "-sass"))

    def addresses(pattern: str) -> set[int]:
        return {int(at, 16) for at, text in code if re.search(pattern, text)}

    jumps = ((at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in code)
    spans = (set(range(int(target[1], 16), int(at, 16), 16)) for at, target in jumps if target)
    products, local = addresses(r"\bHG?MMA\b"), addresses(r"\b(LDL|STL)\b")
    loops = [span for span in spans if span & products]
    return any(loop & local for loop in loops if not any(nested < loop for nested in loops))


def _dumped(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        tools = {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, env=os.environ | tools
        )


def interpret(
    source: Source, tiling: Tiling, mapped: Sequence[bool], walkers: int, arrays: Sequence[Any]
) -> list[np.ndarray]:
    """What the kernel writes, as `(walkers, size)`. What it leaves alone is NaN."""
    inputs = [np.array(x, np.int8 if x.dtype == bool else x.dtype, order="C") for x in arrays]
    outputs = [np.full((walkers, size), np.nan, np.float32) for size in source.written(tiling)]
    with _interpreting, np.errstate(all="ignore"):
        kernel = function(source.text(tiling, mapped), source.name)
        kernel[(walkers * tiling.steps(*source.grid),)](*map(_Tensor, (*inputs, *outputs)))
    return outputs


class _Tensor:
    """A NumPy array, with the methods of a torch tensor that the interpreter calls."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self) -> int:
        return self.array.ctypes.data

    def _itself(self, *_: Any, **__: Any) -> "_Tensor":
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself
