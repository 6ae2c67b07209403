"""This file launches a kernel from a JAX program. It is the only one to use `jaxlib.gpu_triton`.

That module is not public, but the public ways do not serve: Pallas on Triton ends with JAX 0.12.1,
Mosaic GPU has no float32 product on an A100, and jax-triton has no rule for `vmap`. A test checks
that our call equals jax-triton's.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from sparselap import compat
from sparselap.kernels.codegen.source import Part, Shape, Source, Tiling
from sparselap.kernels.runtime.build import Built
from sparselap.kernels.runtime.interpret import interpret
from sparselap.kernels.runtime.partition import partitioned

# Our calls carry their cost in their name, for a model of the program's run time to read.
COST = "sparselap_cost"


class Launch(NamedTuple):
    """A launch is one tiling of a kernel, which can be called on JAX arrays."""

    source: Source
    tiling: Tiling
    batched: tuple[bool, ...]  # Which inputs have the walkers' axes in front.
    built: Built | None  # None runs Triton's interpreter.
    rounds: bool = True  # If false, the interpreter gives TF32 products float32's accuracy.
    sharding: NamedSharding | None = None  # That of the batch axes, if it is known.

    def __call__(self, walkers: Shape, arrays: Sequence[Array]) -> list[Array]:
        """Run the kernel on the source's inputs, for batch axes of the sizes `walkers`.

        Return its outputs, with those axes in front and with partial sums added up.
        """
        flat, read = [], self.source.read(self.tiling)
        for i in read:
            part = self.source.inputs[i].part if self.rounds else "whole"
            flat.append(_part(arrays[i], part).reshape(*(walkers if self.batched[i] else ()), -1))
        own = [self.batched[i] for i in read]
        if not any(own):  # Only the plain body reads what differs between walkers.
            written: Sequence[Array] = [
                lax.broadcast(y, walkers) for y in self._on_one_device(*flat)
            ]
        elif not self.built:  # A partitioned call cannot hold a callback.
            written = self._on_one_device(*flat)
        else:
            count = len(self.source.outputs)
            written = partitioned(self._on_one_device, own, len(walkers), count, self.sharding)(
                *flat
            )
        return [
            y.reshape(*walkers, -1, *kind.shape).sum(len(walkers))
            if kind.summed
            else y.reshape(*walkers, *kind.shape)
            for y, kind in zip(written, self.source.outputs, strict=True)
        ]

    def _on_one_device(self, *arrays: Array) -> list[Array]:
        """Run the kernel on one device's walkers. Inputs and outputs are flat for each walker."""
        source, tiling, batched, built, rounds, _ = self
        walkers = max((array.shape[:-1] for array in arrays), key=len)
        count = math.prod(walkers)
        types = [jax.ShapeDtypeStruct((*walkers, n), np.float32) for n in source.written(tiling)]
        if built is None:
            # In one array, since JAX 0.7 cannot return several from a callback inside `shard_map`.
            def run(*arrays: np.ndarray) -> np.ndarray:
                outputs = interpret(source, tiling, batched, count, arrays, rounds)
                return np.concatenate(outputs, 1).reshape(*walkers, -1)

            sizes = source.written(tiling)
            joined = jax.ShapeDtypeStruct((*walkers, sum(sizes)), np.float32)
            return list(lax.split(jax.pure_callback(run, joined, *arrays), sizes, len(walkers)))
        programs = count * tiling.steps(*source.grid)
        cost = "_".join(str(int(x)) for x in source.cost(tiling, batched, count))
        call = opaque(built, tiling.warps, programs, len(arrays) + len(types))
        with jax.named_scope(f"{source.name}/{COST}_{cost}"):
            return list(compat.triton_call(types, call)(*arrays))


def opaque(built: Built, warps: int, programs: int, arrays: int) -> bytes:
    """Return the description of a launch that jaxlib's Triton handler takes.

    It runs so many `programs`, on so many `arrays` that are aligned to 16 bytes.
    """
    from jaxlib import gpu_triton  # It has these names only with JAX's CUDA plugin.

    api: Any = gpu_triton
    kernel = api.TritonKernel(
        built.name, warps, 1, built.shared_bytes, built.ptx, "", built.capability
    )
    parameters = [api.create_array_parameter(0, 16) for _ in range(arrays)]
    call = api.TritonKernelCall(kernel, programs, 1, 1, parameters)
    return zlib.compress(call.to_proto(built.name, b""))


def _part(array: Array, part: Part) -> Array:
    """Return `array` whole, or rounded to TF32 ("high"), or what that rounding lost ("low")."""
    if part == "whole":
        return array
    high = lax.reduce_precision(array, 8, 10)
    return high if part == "high" else lax.reduce_precision(array - high, 8, 10)
