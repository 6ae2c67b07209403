"""This file computes the traces that the derivatives of a determinant are made of."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.walk import Site
from sparselap.sparsity import Contraction, Jacobian


class Traces(NamedTuple):
    """These are the traces of a matrix's Jacobian J with its inverse, split as G + v wᵀ.

    The part v wᵀ holds what grows as the matrix A turns singular. Taken whole, tr(J A⁻¹ J A⁻¹)
    would square those large entries and then cancel them.
    """

    g: Jacobian  # tr(J G)
    h: Jacobian  # wᵀ J v
    square: Array | None  # The sum over directions of [α tr(J G J G) + 2 wᵀ J G J v]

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
        """Compute the traces from the matrix's `jacobian` and the parts of its inverse. α defaults
        to 1.

        That takes one dot and one sum over the Jacobian, since v is appended to G as a last column.
        """
        batch, n = g.ndim - 2, g.shape[-1]
        spec = partial(Contraction.of, batch=batch)
        if (coo := sparsity.coo_axis(jacobian)) == batch + 1:  # The dot must keep that axis.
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
        if coo is None:  # A strided slice beats a gather.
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
    """Return "i" if each direction moves at most one row, "j" if one column, and otherwise None."""
    rows, columns = len(jacobian.shape) - 2, len(jacobian.shape) - 1
    if sparsity.is_local(jacobian, rows, columns):
        return "i"
    return "j" if sparsity.is_local(jacobian, columns, rows) else None


def trace_of_product(a: Array, b: Array) -> Array:
    """Return tr(a b) for each matrix of a batch, without forming the product."""
    return (a * b.mT).sum((-2, -1))
