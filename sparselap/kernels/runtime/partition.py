"""This file runs a kernel on each device's own walkers.

XLA knows nothing of a custom call, and would gather a sharded batch for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ArrayFunction = Callable[..., Sequence[Array]]  # It takes arrays.


def partitioned(
    call: ArrayFunction,
    batched: Sequence[bool],
    rank: int,
    outputs: int,
    sharding: NamedSharding | None,
) -> ArrayFunction:
    """Wrap `call`, which has so many `outputs`, so that each device runs it on its own walkers.

    It takes flat arrays, and the `batched` ones have `rank` batch axes in front. `sharding` says
    how those axes are sharded, or is None if XLA has yet to decide.

    A `custom_partitioning` for several devices holds a pointer, which makes the program miss JAX's
    persistent cache. So it is the second choice.
    """
    if sharding:
        specs = tuple(sharding.spec if own else PartitionSpec() for own in batched)
        return jax.shard_map(
            call, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False
        )

    def partition(
        mesh: Mesh, arrays: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[object, ...]:
        """Shard every batched array as XLA has sharded the first, and replicate the others."""
        spec = arrays[batched.index(True)].sharding.spec[:rank]
        split = NamedSharding(mesh, PartitionSpec(*spec))
        whole = NamedSharding(mesh, PartitionSpec())
        return mesh, call, [split] * outputs, tuple(split if own else whole for own in batched)

    walkers = "".join(f"w{axis} " for axis in range(rank))
    operands = (f"{walkers if own else ''}x{i}" for i, own in enumerate(batched))
    results = (f"{walkers}y{i}" for i in range(outputs))
    wrapped: Any = custom_partitioning(lambda *arrays: call(*arrays))
    wrapped.def_partition(
        partition,
        lambda *args: partition(*args)[2],
        sharding_rule=f"{', '.join(operands)} -> {', '.join(results)}",
    )
    return wrapped
