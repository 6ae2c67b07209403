"""These operations act on each element's derivatives alone: they scale, select or convert."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sparselap.sparsity.arrays.axes import AnyArray, ArrayT, shrink
from sparselap.sparsity.arrays.gathers import keep
from sparselap.sparsity.storage.jacobian import Jacobian
from sparselap.sparsity.storage.terms import DenseTerm, Term, fits

Arguments = ParamSpec("Arguments")
_Pointwise = Callable[Concatenate[Jacobian, Arguments], Jacobian]


def _on_uneven_rows_too(operation: _Pointwise[Arguments]) -> _Pointwise[Arguments]:
    """Make a pointwise operation on terms apply to any rows that are stored apart as well.

    Arrays among its positional arguments must broadcast to the Jacobian's shape.
    """

    @wraps(operation)
    def on_both(jacobian: Jacobian, /, *args: Any, **kwargs: Any) -> Jacobian:
        """Apply `operation` to the terms and to the rows stored apart, and join the results."""
        terms = operation(jacobian._even, *args, **kwargs)
        if not (uneven := jacobian._uneven):
            return terms
        axis = uneven.axis - len(jacobian.shape)
        own: list[Any] = [uneven.read(x, axis) if isinstance(x, AnyArray) else x for x in args]
        return uneven.holding(on_both(uneven.data, *own, **kwargs)).beside(terms)

    return on_both


@_on_uneven_rows_too
def scale(jacobian: Jacobian, factor: ArrayLike, /) -> Jacobian:
    """Multiply the Jacobian by `factor`, which broadcasts to its shape. No `data` is enlarged."""
    if jacobian.is_zero:
        return jacobian
    factor = _with_slot_axis(jnp.asarray(factor, jacobian.dtype), jacobian)
    return replace(jacobian, _terms=tuple(term.scaled(factor) for term in jacobian._terms))


@_on_uneven_rows_too
def apply_scales(jacobian: Jacobian) -> Jacobian:
    """Make each term safe to scale by a factor of unknown size.

    The product of two scales may overflow or underflow where the data times each in turn does not,
    as in 1e-21 * log(1e25 * u). So the scale is multiplied into the data. Where that would enlarge
    the data, the size of the data moves into the scale instead.
    """
    terms = (
        t.premultiplied() if t.scale is None or fits(t.scale, t.data) else t.normalised()
        for t in jacobian._terms
    )
    return replace(jacobian, _terms=tuple(terms))


@_on_uneven_rows_too
def select(jacobian: Jacobian, where: AnyArray, /) -> Jacobian:
    """Zero the Jacobian outside `where`, even if it is NaN there.

    A NumPy `where` narrows the sparsity pattern too.
    """
    if jacobian.is_zero:
        return jacobian
    where = _with_slot_axis(where, jacobian)
    if isinstance(where, np.ndarray):
        where = shrink(where)
        if where.size == 1:
            return jacobian if where.all() else jacobian._with([])
    return jacobian._with(_select_term(term, where) for term in jacobian._terms)


def _select_term(term: Term, where: AnyArray) -> Term:
    """Zero one term outside `where`, which has a slot axis."""
    if term.pattern:
        pattern = term.pattern.without(~where) if isinstance(where, np.ndarray) else term.pattern
        return Term.of(pattern, keep(term.product(), where))
    # A small dense `data` stays small: it is dropped where no element that shares it is kept.
    shared = tuple(axis for axis, size in enumerate(term.data.shape) if size < where.shape[axis])
    if not shared:
        return term.mapped(None, lambda part: keep(part, where))
    factor = jnp.ones((1,) * where.ndim, term.data.dtype) if term.scale is None else term.scale
    wanted = cast(AnyArray, where.any(shared, keepdims=True))
    return DenseTerm(keep(term.data, wanted), keep(factor, where))


@_on_uneven_rows_too
def convert(jacobian: Jacobian, dtype: np.dtype) -> Jacobian:
    """Cast the Jacobian to `dtype`. From complex to real, that keeps the real part."""
    was_complex, is_complex = (
        jnp.issubdtype(t, jnp.complexfloating) for t in (jacobian.dtype, dtype)
    )
    if was_complex and not is_complex:
        jacobian = real_part(jacobian)
    if dtype == jacobian.dtype:
        return jacobian
    return _map_factors(jacobian, lambda array: array.astype(dtype), dtype)


@_on_uneven_rows_too
def conjugate(jacobian: Jacobian) -> Jacobian:
    """Return the Jacobian of an array's complex conjugate."""
    return _map_factors(jacobian, jnp.conj, jacobian.dtype)


@_on_uneven_rows_too
def real_part(jacobian: Jacobian) -> Jacobian:
    """Return the Jacobian of an array's real part."""
    return _complex_part(jacobian, jnp.real)


@_on_uneven_rows_too
def imaginary_part(jacobian: Jacobian) -> Jacobian:
    """Return the Jacobian of an array's imaginary part."""
    return _complex_part(jacobian, jnp.imag)


def _complex_part(jacobian: Jacobian, part: Callable[[Array], Array]) -> Jacobian:
    """Take the real or the imaginary part of each term, without multiplying out a large scale.

    part(data · scale) = Re(data) · part(scale) + Im(data) · part(i · scale).
    """
    terms = []
    for term in (term.premultiplied() for term in jacobian._terms):
        if term.scale is None:
            terms.append(Term.of(term.pattern, part(term.data)))
        else:
            terms.append(DenseTerm(term.data.real, part(term.scale)))
            terms.append(DenseTerm(term.data.imag, part(1j * term.scale)))
    return replace(jacobian, dtype=jnp.finfo(jacobian.dtype).dtype, _terms=tuple(terms))


def _map_factors(jacobian: Jacobian, fn: Callable[[Array], Array], dtype: np.dtype) -> Jacobian:
    """Apply `fn` to each term's data and scale. It must obey fn(a · b) = fn(a) · fn(b)."""
    terms = tuple(term.premultiplied().mapped(term.pattern, fn) for term in jacobian._terms)
    return replace(jacobian, dtype=dtype, _terms=terms)


def _with_slot_axis(array: ArrayT, jacobian: Jacobian) -> ArrayT:
    """Pad the shape of `array` with leading ones, up to the rank of the Jacobian's terms."""
    return cast(ArrayT, array.reshape((1,) * (1 + len(jacobian.shape) - array.ndim) + array.shape))
