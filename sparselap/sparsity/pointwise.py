"""Operations on each element's derivatives alone: scale, select and change of type."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sparselap.sparsity.jacobian import Jacobian
from sparselap.sparsity.masks import shrink
from sparselap.sparsity.operation import Operation
from sparselap.sparsity.slots import keep
from sparselap.sparsity.terms import DenseTerm, Term


@Operation
def scale(jacobian: Jacobian, factor: ArrayLike) -> Jacobian:
    """`factor` times the Jacobian; `factor` broadcasts to its shape."""
    if jacobian.is_zero:
        return jacobian
    factor = jnp.asarray(factor, jacobian.dtype)
    factor = factor.reshape(_with_slot_axis(factor.shape, jacobian))
    return replace(jacobian, _terms=tuple(term.scaled(factor) for term in jacobian._terms))


@Operation
def select(jacobian: Jacobian, where: Array | np.ndarray) -> Jacobian:
    """Zero outside `where`, whatever was there. A NumPy `where` narrows the mask too."""
    if jacobian.is_zero:
        return jacobian
    where = where.reshape(_with_slot_axis(where.shape, jacobian))
    if isinstance(where, np.ndarray):
        where = shrink(where)
        if where.size == 1:
            return jacobian if where.all() else jacobian._with([])
    return jacobian._with(_select(term, where) for term in jacobian._terms)


def _select(term: Term, where: Any) -> Term:
    if term.mask:
        mask = term.mask.without(~where) if isinstance(where, np.ndarray) else term.mask
        return Term.of(mask, keep(term.product(), where))
    # A small dense `data` stays small: it is dropped where no element that shares it is kept.
    shared = tuple(axis for axis, size in enumerate(term.data.shape) if size < where.shape[axis])
    if not shared:
        return DenseTerm(
            keep(term.data, where), None if term.scale is None else keep(term.scale, where)
        )
    factor = jnp.ones((1,) * where.ndim, term.data.dtype) if term.scale is None else term.scale
    return DenseTerm(keep(term.data, where.any(shared, keepdims=True)), keep(factor, where))


@Operation
def convert(jacobian: Jacobian, dtype: np.dtype) -> Jacobian:
    """Cast to `dtype`. From complex to real, that keeps the real part."""
    if jnp.issubdtype(jacobian.dtype, jnp.complexfloating) and not jnp.issubdtype(
        dtype, jnp.complexfloating
    ):
        jacobian = real_part(jacobian)
    if dtype == jacobian.dtype:
        return jacobian
    return _map_factors(jacobian, lambda array: array.astype(dtype), dtype)


@Operation
def conjugate(jacobian: Jacobian) -> Jacobian:
    return _map_factors(jacobian, jnp.conj, jacobian.dtype)


@Operation
def real_part(jacobian: Jacobian) -> Jacobian:
    return _complex_part(jacobian, jnp.real)


@Operation
def imaginary_part(jacobian: Jacobian) -> Jacobian:
    return _complex_part(jacobian, jnp.imag)


def _complex_part(jacobian: Jacobian, part: Callable[[Array], Array]) -> Jacobian:
    """part(data · scale) = Re(data) · part(scale) + Im(data) · part(i · scale)."""
    terms = []
    for term in (term.folded() for term in jacobian._terms):
        if term.scale is None:
            terms.append(Term.of(term.mask, part(term.data)))
        else:
            terms.append(DenseTerm(term.data.real, part(term.scale)))
            terms.append(DenseTerm(term.data.imag, part(1j * term.scale)))
    return replace(jacobian, dtype=jnp.finfo(jacobian.dtype).dtype, _terms=tuple(terms))


def _map_factors(jacobian: Jacobian, fn: Callable[[Array], Array], dtype: np.dtype) -> Jacobian:
    """Apply a function for which fn(a · b) = fn(a) · fn(b)."""
    terms = tuple(
        Term.of(term.mask, fn(term.data), None if term.scale is None else fn(term.scale))
        for term in (term.folded() for term in jacobian._terms)
    )
    return replace(jacobian, dtype=dtype, _terms=terms)


def _with_slot_axis(shape: tuple[int, ...], jacobian: Jacobian) -> tuple[int, ...]:
    return (1,) * (1 + len(jacobian.shape) - len(shape)) + shape
