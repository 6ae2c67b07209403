"""This rule hands the traces of `slogdet` and `det` to a kernel, if the Jacobian is dense.

The rest of their closed forms stays as `custom_hessian/determinants.py` has it.
"""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.custom_hessian import determinants
from sparselap.custom_hessian.traces import Traces, local_axis
from sparselap.interpreter.graph import Node
from sparselap.interpreter.walk import Match, Site
from sparselap.kernels.codegen.determinant import source
from sparselap.kernels.templates.common import Prepared, Report, bind_template, why_unsupported
from sparselap.sparsity import Jacobian

_LARGEST = 128  # A matrix and its transpose must fit in one program's registers.


def match(report: Report, node: Node) -> Match | None:
    """Match `slogdet` or `det` as usual, but with a rule whose traces a kernel can compute."""
    traces = partial(_traces, report)
    return determinants.match_slogdet(node, traces) or determinants.match_det(node, traces)


def _traces(report: Report, site: Site, jacobian: Jacobian, *factors: Array) -> Traces:
    """Return `Traces.of(site, jacobian, *factors)`, by the determinant kernel if it applies."""
    interpreter, (*batch, n, _) = site.interpreter, jacobian.shape
    if not (n != 1 and sparsity.is_dense(jacobian)):
        return Traces.of(site, jacobian, *factors)
    too_large = f"a matrix has more than {_LARGEST} rows"
    if reason := why_unsupported(site, [jacobian], "float32", "complex64") or (
        n > _LARGEST and too_large
    ):
        report(site.node, False, reason)
        return Traces.of(site, jacobian, *factors)
    directions = interpreter.directions

    def body(site: Site, jacobians: list[Jacobian], arrays: list[Array]) -> Sequence[Array]:
        """Compute the traces in plain JAX, with one flat batch axis as the kernel has."""
        g, h, square = Traces.of(site, jacobians[0], *arrays)
        assert square is not None
        rows = (sparsity.densify(j).reshape(directions.slots, -1) for j in (g, h))
        return [*rows, jnp.broadcast_to(square, batch).reshape(-1)]

    def before(jacobians: list[Jacobian], arrays: list[Array]) -> Prepared:
        """Return the arrays that `codegen/determinant.py` reads."""
        g, v, w, alpha, *_ = *arrays, jnp.ones(batch, jacobian.dtype)
        dense, outer = _with_outer_product(*jacobians)
        flat = [dense.reshape(directions.slots, -1, n, n), v.reshape(-1, n), w.reshape(-1, n)]
        g, v = g.reshape(-1, n, n), flat[1]
        flat += [alpha.reshape(-1), *((g.real, g.imag) if jnp.iscomplexobj(g) else (g,))]
        if outer:
            a, b = (x.reshape(directions.slots, -1, n) for x in outer)
            times = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
            flat += [a, times("dbk,bkj->dbj", b, g), (b * v).sum(-1)]
        return flat, []

    def after(written: Sequence[Array], _: Sequence[Array]) -> Sequence[Array]:
        """Join the real and the imaginary parts that the kernel wrote."""
        if len(written) == len(Traces._fields):
            return written
        return list(map(lax.complex, written[::2], written[1::2]))

    operands = [jacobian], factors
    *rows, square = bind_template(site, "determinant", source, True, operands, body, before, after)
    g, h = (sparsity.from_dense(directions, x.reshape(-1, *batch)) for x in rows)
    return Traces(g, h, directions.over_all_windows(square.reshape(batch)))


def _with_outer_product(jacobian: Jacobian) -> tuple[Array, list[Array]]:
    """Split a matrix's Jacobian into a dense array and an outer product a bᵀ for each direction.

    Return the array and `[a, b]`, or the whole Jacobian and `[]` if it has no such part. An
    envelope's sparse terms move one row for each direction. As an outer product, they need not be
    spread over the matrix and sent through the kernel's dot.
    """
    dense, sparse = sparsity.partition(jacobian)
    if sparse.is_zero or not (axis := local_axis(sparse)):
        return sparsity.densify(jacobian), []
    rows, columns = len(jacobian.shape) - 2, len(jacobian.shape) - 1
    moved, across = (rows, columns) if axis == "i" else (columns, rows)
    line = sparsity.densify(sparsity.sum_over(sparse, [moved]))
    which = jnp.broadcast_to(sparsity.reached(sparse, across), line.shape).astype(np.float32)
    return sparsity.densify(dense), [which, line] if axis == "i" else [line, which]
