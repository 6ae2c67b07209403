"""The traces that the derivatives of a determinant are made of."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.execution.offers import obstacle, offered
from sparselap.interpreter.walk import Site
from sparselap.sparsity import Contraction, Jacobian

_LARGEST = 128  # A matrix and its transpose must fit in one program's registers.


class Traces(NamedTuple):
    """For an inverse split as G + v wᵀ, in which v wᵀ holds what grows as A turns singular.

    Taken whole, tr(J A⁻¹ J A⁻¹) would square those large entries and then cancel them.
    """

    g: Jacobian  # tr(J G)
    h: Jacobian  # wᵀ J v
    square: Array | None  # Σ [α tr(J G J G) + 2 wᵀ J G J v]

    @classmethod
    def of(
        cls,
        site: Site,
        jacobian: Jacobian,
        g: Array,
        v: Array,
        w: Array,
        alpha: Array | None = None,
    ) -> "Traces":
        """One dot and one sum over a dense J: v rides along as a last column of G."""
        batch, n = g.ndim - 2, g.shape[-1]
        spec = partial(Contraction.of, batch=batch)
        if (listed := sparsity.listed_axis(jacobian)) == batch + 1:  # The dot must keep that axis.
            turned = sparsity.transpose(jacobian, (*range(batch), batch + 1, batch))
            return cls.of(site, turned, g.mT, w, v, alpha)
        both = sparsity.contract(
            jacobian, jnp.concatenate([g, v[..., None]], -1), spec("ik,kj->ij")
        )
        m, column = (sparsity.cut(both, {batch + 1: part}) for part in (range(n), range(n, n + 1)))
        partner = sparsity.add(
            m if alpha is None else sparsity.scale(m, alpha[..., None, None]),
            sparsity.scale(sparsity.broadcast(column, m.shape), 2 * w[..., None, :]),
        )
        # Summed over the directions alone, the product needs no dot, and so no transposed copy.
        square = site.inner(partner, m, spec("ij,ji->ij"))
        if listed is None:  # A strided slice beats a gather.
            columns = sparsity.transpose(both, (*range(batch), batch + 1, batch))
            flat = sparsity.reshape(columns, (*m.shape[:batch], n * (n + 1)))
            trace = sparsity.sum_over(sparsity.cut(flat, {batch: range(0, n * n, n + 1)}), [batch])
        else:
            trace = sparsity.contract(jacobian, g, spec("ij,ji->"))
        return cls(
            trace,
            sparsity.contract(column, w, spec("ij,i->")),
            None if square is None else jnp.broadcast_to(square, m.shape).sum((-2, -1)),
        )


def local_axis(jacobian: Jacobian) -> str | None:
    """`i` if each direction moves one row of a matrix at most, `j` if one column."""
    rows, columns = len(jacobian.shape) - 2, len(jacobian.shape) - 1
    if sparsity.is_local(jacobian, rows, columns):
        return "i"
    return "j" if sparsity.is_local(jacobian, columns, rows) else None


def trace_of_product(a: Array, b: Array) -> Array:
    return (a * b.mT).sum((-2, -1))


def traces(site: Site, jacobian: Jacobian, *factors: Array) -> Traces:
    """`Traces.of`, whose arguments it takes, offered to a kernel."""
    interpreter, (*batch, n, _) = site.interpreter, jacobian.shape
    if not (interpreter.kernels and n != 1 and sparsity.is_dense(jacobian)):
        return Traces.of(site, jacobian, *factors)
    too_large = f"a matrix has more than {_LARGEST} rows"
    if reason := obstacle(site, [jacobian], "float32", "complex64") or (n > _LARGEST and too_large):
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
        dense, outer = _with_outer_product(*jacobians)
        flat = [dense.reshape(directions.slots, -1, n, n), v.reshape(-1, n), w.reshape(-1, n)]
        g, v = g.reshape(-1, n, n), flat[1]
        flat += [alpha.reshape(-1), *((g.real, g.imag) if jnp.iscomplexobj(g) else (g,))]
        if outer:
            a, b = (x.reshape(directions.slots, -1, n) for x in outer)
            times = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
            flat += [a, times("dbk,bkj->dbj", b, g), (b * v).sum(-1)]
        return flat, []

    def finish(written: Sequence[Array], _: Any) -> Sequence[Array]:
        if len(written) == len(Traces._fields):
            return written
        return list(map(lax.complex, written[::2], written[1::2]))

    operands = [jacobian], factors
    *rows, square = offered(site, "determinant", True, operands, body, prepare, finish)
    g, h = (sparsity.from_dense(directions, x.reshape(-1, *batch)) for x in rows)
    return Traces(g, h, directions.over_all_windows(square.reshape(batch)))


def _with_outer_product(jacobian: Jacobian) -> tuple[Array, list[Array]]:
    """A dense array and, if there are any, two vectors for each direction whose outer product is to
    be added to it.

    An envelope's sparse terms move one row for each direction. As an outer product, they need not
    be spread over the matrix and sent through the kernel's dot.
    """
    dense, sparse = sparsity.partition(jacobian)
    if sparse.is_zero or not (axis := local_axis(sparse)):
        return sparsity.densify(jacobian), []
    rows, columns = len(jacobian.shape) - 2, len(jacobian.shape) - 1
    moved, across = (rows, columns) if axis == "i" else (columns, rows)
    line = sparsity.densify(sparsity.sum_over(sparse, [moved]))
    which = jnp.broadcast_to(sparsity.reached(sparse, across), line.shape).astype(np.float32)
    return sparsity.densify(dense), [which, line] if axis == "i" else [line, which]
