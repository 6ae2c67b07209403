"""The traces that the derivatives of a determinant are made of."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.walk import Site
from sparselap.sparsity import Contraction, Jacobian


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
