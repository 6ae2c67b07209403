"""What `jacobian_precision` costs in accuracy, on walkers drawn from |ψ|², and what it gains."""

from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import sparselap
from benchmarks import models
from benchmarks.floor import fastest
from benchmarks.measure import float64
from benchmarks.models import Workload
from sparselap.interpreter.rules import dot

PRECISIONS = (None, "tensorfloat32", "bfloat16", "float16")
# A CPU has no TF32. float16 has the same mantissa and less range, so it shows the error to expect.
_IMITATION = {"float16": (jnp.float16, jax.lax.Precision.HIGHEST)}


def sampled(workload: Workload, steps: int = 400) -> Array:
    """The walkers after a Metropolis walk whose stride adapts to accept half of the moves."""

    def step(params: Any, state: Any, key: Array) -> tuple[Any, None]:
        x, log, stride = state
        move, toss = jax.random.split(key)
        proposed = x + stride * jax.random.normal(move, x.shape)
        new = jax.vmap(workload.fn, (None, 0))(params, proposed)
        accept = jnp.log(jax.random.uniform(toss, log.shape)) < 2 * (new - log)
        stride *= jnp.exp((accept.mean() - 0.5) / 4)
        return (jnp.where(accept[:, None], proposed, x), jnp.where(accept, new, log), stride), None

    start = workload.walkers, jnp.full(len(workload.walkers), -jnp.inf), jnp.array(0.3)
    keys = jax.random.split(jax.random.key(0), steps)
    return jax.jit(lambda p: jax.lax.scan(partial(step, p), start, keys)[0][0])(workload.params)


def energies(workload: Workload, precision: Any) -> Any:
    one = sparselap.kinetic_energy(workload.fn, argnums=1, jacobian_precision=precision)
    return jax.jit(lambda params, xs: jax.lax.map(partial(one, params), xs))


@mock.patch.dict(dot.PRECISIONS, _IMITATION)
def main() -> None:
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}")
    print("| model | jacobian_precision | median error, Ha | largest error, Ha | ms |")
    print("|---|---|--:|--:|--:|")
    for model in (models.psiformer, models.lapnet):
        small, large = model(10, 128), model(42, 8)
        walkers = sampled(small)
        with float64():
            inputs = jax.tree.map(lambda a: a.astype(float), (small.params, walkers))
            exact = np.asarray(energies(small, None)(*inputs))
        for precision in PRECISIONS:
            with jax.default_matmul_precision("highest"):
                error = np.abs(
                    np.asarray(energies(small, precision)(small.params, walkers)) - exact
                )
                seconds = fastest(energies(large, precision), large.params, large.walkers)
            print(
                f"| {model.__name__} | {precision} | {np.median(error):.0e} | {error.max():.0e} "
                f"| {seconds * 1e3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
