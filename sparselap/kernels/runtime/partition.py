"""Running a kernel on each device's own walkers. XLA knows nothing of the call, and would gather
sharded walkers for it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def partitioned(
    call: Callable[..., Any], mapped: Sequence[bool], rank: int, outputs: int, sharding: Any
) -> Callable[..., Any]:
    """`call` takes flat arrays, and the `mapped` ones have `rank` axes of walkers in front.
    `sharding` says how those axes are sharded, or is None if XLA has yet to decide.

    A `custom_partitioning` for several devices holds a pointer, which makes the program miss JAX's
    persistent cache. So it is the second choice.
    """
    if sharding:
        specs = tuple(sharding.spec if own else PartitionSpec() for own in mapped)
        return jax.shard_map(
            call, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False
        )

    def partition(mesh: Any, arrays: Any, _: Any) -> tuple[Any, ...]:
        spec = arrays[mapped.index(True)].sharding.spec[:rank]
        split, whole = (
            NamedSharding(mesh, PartitionSpec(*spec)),
            NamedSharding(mesh, PartitionSpec()),
        )
        return mesh, call, [split] * outputs, tuple(split if own else whole for own in mapped)

    walkers = "".join(f"w{axis} " for axis in range(rank))
    operands = (f"{walkers if own else ''}x{i}" for i, own in enumerate(mapped))
    results = (f"{walkers}y{i}" for i in range(outputs))
    wrapped: Any = custom_partitioning(lambda *arrays: call(*arrays))
    wrapped.def_partition(
        partition,
        lambda *args: partition(*args)[2],
        sharding_rule=f"{', '.join(operands)} -> {', '.join(results)}",
    )
    return wrapped
