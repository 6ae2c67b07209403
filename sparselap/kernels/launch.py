"""Launching a kernel from a JAX program. This is the one file that uses `jaxlib.gpu_triton`."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from sparselap.interpreter import compat
from sparselap.kernels.build import Built, interpret
from sparselap.kernels.source import Shape, Source, Tiling

# Our calls carry their cost in their name, for a model of the program's run time to read.
COST = "sparselap_cost"


class Launch(NamedTuple):
    source: Source
    tiling: Tiling
    mapped: tuple[bool, ...]  # Which inputs have the walkers' axes in front.
    built: Built | None  # None runs Triton's interpreter.

    def __call__(self, walkers: Shape, arrays: Sequence[Array]) -> list[Array]:
        """The outputs, with the walkers' axes in front and their parts added up."""
        flat = []
        for array, kind, own in zip(arrays, self.source.inputs, self.mapped, strict=True):
            rounded = lax.reduce_precision(array, 8, 10) if kind.rounded and self.built else array
            flat.append(rounded.reshape(*(walkers if own else ()), kind.size))
        if not any(self.mapped):  # Only the plain body reads what differs between walkers.
            written = [lax.broadcast(y, walkers) for y in self._on_one_device(*flat)]
        elif not self.built:  # A partitioned call cannot hold a callback.
            written = self._on_one_device(*flat)
        else:
            written = self._partitioned(len(walkers))(*flat)
        return [
            y.reshape(*walkers, -1, *kind.shape).sum(len(walkers))
            if kind.summed
            else y.reshape(*walkers, *kind.shape)
            for y, kind in zip(written, self.source.outputs, strict=True)
        ]

    def _partitioned(self, rank: int) -> Callable[..., Any]:
        """XLA would gather sharded walkers for a call that it knows nothing of."""
        first, count = self.mapped.index(True), len(self.source.outputs)

        def partition(mesh: Any, arrays: Any, _: Any) -> tuple[Any, ...]:
            split = NamedSharding(mesh, PartitionSpec(*arrays[first].sharding.spec[:rank]))
            inputs = (split if own else NamedSharding(mesh, PartitionSpec()) for own in self.mapped)
            return mesh, self._on_one_device, [split] * count, tuple(inputs)

        walkers = "".join(f"w{axis} " for axis in range(rank))
        inputs = (f"{walkers if own else ''}x{i}" for i, own in enumerate(self.mapped))
        outputs = (f"{walkers}y{i}" for i in range(count))
        call: Any = custom_partitioning(lambda *arrays: self._on_one_device(*arrays))
        call.def_partition(
            partition,
            lambda *args: partition(*args)[2],
            sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}",
        )
        return call

    def _on_one_device(self, *arrays: Array) -> list[Array]:
        source, tiling, mapped, built = self
        walkers = max((array.shape[:-1] for array in arrays), key=len)
        count = math.prod(walkers)
        types = [jax.ShapeDtypeStruct((*walkers, n), np.float32) for n in source.written(tiling)]
        if built is None:
            # In one array, since JAX 0.7 cannot return several from a callback inside `shard_map`.
            def run(*arrays: Any) -> np.ndarray:
                outputs = interpret(source, tiling, mapped, count, arrays)
                return np.concatenate(outputs, 1).reshape(*walkers, -1)

            sizes = source.written(tiling)
            joined = jax.ShapeDtypeStruct((*walkers, sum(sizes)), np.float32)
            return list(lax.split(jax.pure_callback(run, joined, *arrays), sizes, len(walkers)))
        programs = count * tiling.steps(*source.grid)
        cost = "_".join(str(int(x)) for x in source.cost(tiling, mapped, count))
        call = opaque(built, tiling.warps, programs, len(source.arrays))
        with jax.named_scope(f"{source.name}/{COST}_{cost}"):
            return list(compat.triton_call(types, call)(*arrays))


def opaque(built: Built, warps: int, programs: int, arrays: int) -> bytes:
    """What jaxlib's handler needs to run `built`, on arrays that are aligned to 16 bytes."""
    from jaxlib import gpu_triton  # It has these names only with JAX's CUDA plugin.

    api: Any = gpu_triton
    kernel = api.TritonKernel(
        built.name, warps, 1, built.shared_bytes, built.ptx, "", built.capability
    )
    parameters = [api.create_array_parameter(0, 16) for _ in range(arrays)]
    call = api.TritonKernelCall(kernel, programs, 1, 1, parameters)
    return zlib.compress(call.to_proto(built.name, b""))
