"""A determinant's traces, offered to a kernel."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.custom_hessian.traces import Traces
from sparselap.interpreter.offers import obstacle, offered
from sparselap.interpreter.walk import Site
from sparselap.sparsity import Jacobian

_LARGEST = 128  # A matrix and its transpose must fit in one program's registers.


def traces(site: Site, jacobian: Jacobian, *factors: Array) -> Traces:
    """`Traces.of`, whose arguments it takes."""
    interpreter, (*batch, n, _) = site.interpreter, jacobian.shape
    if not (interpreter.kernels and n != 1 and sparsity.is_dense(jacobian)):
        return Traces.of(site, jacobian, *factors)
    too_large = f"a matrix has more than {_LARGEST} rows"
    if reason := obstacle(site, [jacobian]) or (n > _LARGEST and too_large):
        interpreter.note(site.node, False, reason)
        return Traces.of(site, jacobian, *factors)
    directions = interpreter.directions

    def body(site: Site, jacobians: list[Jacobian], arrays: list[Array]) -> Sequence[Array]:
        g, h, square = Traces.of(site, jacobians[0], *arrays)
        assert square is not None
        rows = (sparsity.densify(j).reshape(directions.slots, -1) for j in (g, h))
        return [*rows, jnp.broadcast_to(square, batch).reshape(-1)]

    def prepare(jacobians: list[Jacobian], arrays: list[Array]) -> Any:
        g, v, w, alpha, *_ = *arrays, jnp.ones(batch, jacobian.dtype)
        dense = sparsity.densify(*jacobians).reshape(directions.slots, -1, n, n)
        flat = [dense, g.reshape(-1, n, n), v.reshape(-1, n), w.reshape(-1, n), alpha.reshape(-1)]
        return flat, []

    *rows, square = offered(
        site, "determinant", True, ([jacobian], factors), body, prepare, lambda written, _: written
    )
    g, h = (sparsity.from_dense(directions, x.reshape(-1, *batch)) for x in rows)
    return Traces(g, h, directions.extrapolated(square.reshape(batch)))
