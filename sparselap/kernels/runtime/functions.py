"""This file turns a kernel's text into a Triton function, and defines the helpers that it calls.

`steps` is the range of a loop. `to_tf32` rounds to nearest, `tf32_dot` is one product on the tensor
cores, which truncate their operands, and `precise_dot` has the accuracy of float32.

The helpers come in three sets: `COMPILED` for a GPU, and for Triton's interpreter `EXACT`, or
`ROUNDING` to imitate the tensor cores.
"""

import hashlib
import linecache
from functools import cache
from typing import Any

_HEAD = """\
import triton
import triton.language as tl
"""
COMPILED = """
steps = tl.range

@triton.jit
def to_tf32(x):
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

@triton.jit
def tf32_dot(a, b, onto):
    return tl.dot(a, b, onto, "tf32")

@triton.jit
def precise_dot(a, b, onto):
    return tl.dot(a, b, onto, "tf32x3")
"""
# Triton's interpreter computes every dot in float32. Before 3.7 it cannot take a loop's bound from
# a tile under NumPy 2.5.
EXACT = """
def steps(*bounds, **_):
    return range(*(x if isinstance(x, int) else x.handle.data.item() for x in bounds))

def to_tf32(x):
    return x

def precise_dot(a, b, onto):
    return tl.dot(a, b, onto)

tf32_dot = precise_dot
"""
ROUNDING = f"""{EXACT}
def truncated(x, offset=0):
    bits = (x.handle.data.view("i4") + offset) & -0x2000
    return tl.tensor(type(x.handle)(bits.view("f4"), x.handle.dtype), x.type)

def to_tf32(x):
    return truncated(x, 0x1000)

def tf32_dot(a, b, onto):
    return tl.dot(truncated(a), truncated(b), onto)
"""


@cache
def function(text: str, name: str, helpers: str) -> Any:
    """Return the Triton function `name` that `text` defines, with one of the sets of `helpers`.

    Triton reads a function's source with `inspect`, so the text is entered in `linecache`.
    """
    module = f"{_HEAD}{helpers}\n@triton.jit\n{text}"
    path = f"<sparselap {name} {hashlib.sha256(module.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(module), None, module.splitlines(keepends=True), path
    namespace = {"__name__": __name__}
    exec(compile(module, path, "exec"), namespace)
    return namespace[name]
