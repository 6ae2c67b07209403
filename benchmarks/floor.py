"""The least time that a program's matrix products can take on this machine."""

import math
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import sparselap
from benchmarks.models import Workload
from sparselap import compat


def fastest(fn: Callable[..., Any], *args: Any, runs: int = 5) -> float:
    """The least seconds of `runs` calls, after one to warm up."""
    call = partial(fn, *args)
    return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=runs + 1)[1:])


def matmul_rate() -> float:
    """FLOP/s of the product that dominates a wave function: a tall Jacobian times weights."""
    tall, weights = jnp.ones((4096, 256), jnp.float32), jnp.ones((256, 256), jnp.float32)
    chain = jax.jit(lambda a, w: jax.lax.fori_loop(0, 16, lambda _, a: a @ w, a, unroll=2))
    return 16 * 2 * tall.size * 256 / fastest(chain, tall, weights / 256)


def dot_flops(jaxpr: Any) -> int:
    """The FLOPs of all dots in a jaxpr. A loop's body counts once."""
    total = 0
    for eqn in (inner for outer in jaxpr.eqns for inner in compat.equations(outer)):
        if eqn.primitive.name == "dot_general":
            left: Any = eqn.invars[0].aval
            out: Any = eqn.outvars[0].aval
            summed = math.prod(left.shape[a] for a in eqn.params["dimension_numbers"][0][0])
            total += 2 * summed * out.size
    return total


def floor_seconds(workload: Workload) -> float:
    fn, params, walkers = workload
    whole = sparselap.value_grad_and_laplacian(fn, argnums=1, chunk_size=walkers[0].size)
    return len(walkers) * dot_flops(jax.make_jaxpr(whole)(params, walkers[0])) / matmul_rate()
