"""This file runs a kernel on NumPy arrays in Triton's interpreter, for tests without a GPU."""

import threading
from collections.abc import Sequence

import numpy as np
import triton

from sparselap.kernels.codegen.source import Source, Tiling
from sparselap.kernels.runtime import functions

_interpreting = threading.Lock()  # The interpreter keeps its state in the module.


def is_interpreted() -> bool:
    """Return whether `TRITON_INTERPRET=1` has turned Triton's interpreter on."""
    return triton.knobs.runtime.interpret


def interpret(
    source: Source,
    tiling: Tiling,
    batched: Sequence[bool],
    walkers: int,
    arrays: Sequence[np.ndarray],
    rounds: bool,
) -> list[np.ndarray]:
    """Run one tiling on `arrays`, and return each output with the shape `(walkers, size)`.

    An element that the kernel does not write is NaN. If it `rounds`, its dots lose as many digits
    as those of the tensor cores do.
    """
    stored = {"b": np.int8, "c": np.float32}
    inputs = [np.array(x, order="C").view(stored.get(x.dtype.kind, x.dtype)) for x in arrays]
    outputs = [np.full((walkers, size), np.nan, np.float32) for size in source.written(tiling)]
    helpers = functions.ROUNDING if rounds else functions.EXACT
    with _interpreting, np.errstate(all="ignore"):
        kernel = functions.function(source.text(tiling, batched), source.name, helpers)
        kernel[(walkers * tiling.steps(*source.grid),)](*map(_Tensor, (*inputs, *outputs)))
    return outputs


class _Tensor:
    """This wraps a NumPy array in the methods of a torch tensor that the interpreter calls."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self) -> int:
        """Return the address of the array's memory."""
        return self.array.ctypes.data

    def _itself(self, *_: object, **__: object) -> "_Tensor":
        """Stand in for any tensor method that has nothing to do for a NumPy array."""
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself
