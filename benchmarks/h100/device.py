"""This file compiles for an H100 that is only described, with figures from NVIDIA's data sheet."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_DESCRIPTION = """
gpu_device_info {
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 20 }  runtime_version { major: 13 }
"""
# What a well-written kernel is assumed to reach, in bytes and in FLOPs a second.
MEMORY_RATE, CACHE_RATE = 3.0e12, 5.5e12
FLOP_RATES = {"bf16": 790e12, "tf32": 395e12, "f32": 55e12}
LAUNCH_SECONDS = 2e-6


def mesh(count: int = 1) -> Mesh:
    """Return a mesh of `count` such GPUs. It needs JAX's CUDA plugin, but no GPU."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_DESCRIPTION, topology=f"1x1x{count}"
    )
    return Mesh(topology.devices, "gpu")


def lower(fn: Callable[..., object], *args: object) -> Any:
    """Lower `fn` for one such GPU. Only the shapes and dtypes of `args` matter."""
    there = NamedSharding(mesh(), PartitionSpec())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args)
    return jax.jit(fn).lower(*types)
