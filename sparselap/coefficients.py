"""Reading the coefficients of a second-order operator, in each form that users may give them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import arguments
from sparselap.seeds import Seed
from sparselap.sparsity import Metric


def evaluated(coefficient: Any, args: Sequence[Any], name: str) -> Any:
    """The coefficient at the differentiated arguments."""
    if not callable(coefficient):
        return coefficient
    try:
        value = coefficient(*args)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise arguments.error(
            TypeError,
            f"`{name}` is called with the {len(args)} differentiated argument(s) alone, but "
            f"{error}. Close over any others.",
        ) from error
    if value is None:
        raise arguments.error(TypeError, f"the function `{name}` returned None. Return an array.")
    return value


def seed_of(inputs: Any, a: Any, b: Any, sigma: Any) -> Seed:
    """For Σ aᵢⱼ ∂ᵢ∂ⱼ + Σ bᵢ ∂ᵢ, where `sigma` stands for a = σ σᵀ."""
    count = sum(x.size for x in jax.tree.leaves(inputs))
    drift = None if b is None else jnp.asarray(_per_scalar(b, inputs, "b", "a scalar"))
    if sigma is not None:
        return Seed(columns=_columns(sigma, inputs, count), drift=drift)
    if _is_array(a, inputs) and (matrix := _real(a, "a")).shape == (count, count) != (1, 1):
        return Seed(drift=drift, metric=Metric(jnp.asarray(matrix / 2 + matrix.T / 2)))
    forms = f"a scalar, a matrix ({count}, {count})"
    diagonal = _per_scalar(0 if a is None else a, inputs, "a", forms)
    if isinstance(diagonal, np.ndarray):
        kept = diagonal != 0
    else:  # Some leaves may be known all the same, as the time's is in (0, diffusivity).
        known = jax.tree.map(lambda x: np.ones(x.shape) if _is_traced(x) else x, a)
        kept = np.asarray(_per_scalar(known, inputs, "a", forms)) != 0
    return Seed(kept=kept, drift=drift, metric=Metric(jnp.asarray(diagonal[kept.nonzero()])))


def plus_multiple(results: Any, c: Any, outputs: Any) -> Any:
    """results + c outputs."""
    leaves, structure = jax.tree.flatten(outputs)
    factors = (
        [c] * len(leaves)
        if _is_array(c, outputs)
        else arguments.per_leaf(c, outputs, "c", "output")
    )

    def added(result: Array, factor: Any, output: Array) -> Array:
        factor = _number(factor, "c")
        if factor.shape not in ((), output.shape):
            _refuse("c", factor.shape, f"a scalar, or the output's shape {output.shape}")
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(output, 1j if jnp.iscomplexobj(factor) else 1.0)
        return result.astype(dtype) + jnp.asarray(factor, dtype) * output.astype(dtype)

    return jax.tree.unflatten(structure, map(added, jax.tree.leaves(results), factors, leaves))


def _per_scalar(value: Any, inputs: Any, name: str, forms: str) -> Any:
    """One number for each of the D input scalars. It is a NumPy array unless some are traced."""
    leaves = jax.tree.leaves(inputs)
    count = sum(x.size for x in leaves)
    shapes = [(count,), *(x.shape for x in leaves if len(leaves) == 1 and x.shape != (count,))]
    wanted = f"{forms}, or one entry for each input, in the shape {' or '.join(map(str, shapes))}"
    if _is_array(value, inputs):
        array = _real(value, name)
        if array.size == count and array.shape in ((count,), (1, 1)):
            return array.ravel()
        if array.ndim and len(leaves) > 1:
            _refuse(name, array.shape, f"{wanted} or as a pytree like the input")
        parts = [array] * len(leaves)
    else:
        parts = [_real(part, name) for part in arguments.per_leaf(value, inputs, name)]
    for part, x in zip(parts, leaves, strict=True):
        sizes = zip(part.shape, x.shape, strict=False)
        if part.ndim not in (0, x.ndim) or any(n not in (1, size) for n, size in sizes):
            own = f"its input's {x.shape}, or for all inputs together {wanted}"
            _refuse(name, part.shape, wanted if len(leaves) == 1 else own)
    xp: Any = jnp if any(map(_is_traced, parts)) else np
    flat = [xp.broadcast_to(part, x.shape).ravel() for part, x in zip(parts, leaves, strict=True)]
    return xp.concatenate(flat)


def _columns(sigma: Any, inputs: Any, count: int) -> Array:
    leaves = jax.tree.leaves(inputs)
    if _is_array(sigma, inputs):
        array = _real(sigma, "sigma")
        if array.shape[:-1] not in [
            (count,),
            *(x.shape for x in leaves if len(leaves) == 1 and x.ndim),
        ]:
            _refuse("sigma", array.shape, f"({count}, r) for r sources of noise, or `a=sigma**2`")
        return jnp.asarray(array).reshape(count, array.shape[-1])
    parts = [_real(part, "sigma") for part in arguments.per_leaf(sigma, inputs, "sigma")]
    noises = next((part.shape[-1] for part in parts if part.ndim), 1)
    rows = []
    for part, x in zip(parts, leaves, strict=True):
        silent = not (part.ndim or _is_traced(part) or part)
        if part.shape != (*x.shape, noises) and not silent:
            _refuse("sigma", part.shape, f"{(*x.shape, noises)} for that input, or 0 for no noise")
        rows.append(jnp.broadcast_to(part, (*x.shape, noises)).reshape(x.size, noises))
    return jnp.concatenate(rows)


def _is_array(value: Any, inputs: Any) -> bool:
    """A list is an array only for an input that is one. Otherwise it follows the input's pytree."""
    if isinstance(value, Sequence):
        return isinstance(inputs, Array)
    return value is not None and jax.tree_util.all_leaves([value])


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _number(value: Any, name: str) -> Any:
    try:
        array = (jnp if any(map(_is_traced, jax.tree.leaves(value))) else np).asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise arguments.error(
            TypeError,
            f"`{name}` is {value!r}, which is no array of numbers. Pass an array, or one function "
            "that returns the whole coefficient.",
        )
    return array


def _real(value: Any, name: str) -> Any:
    array = _number(value, name)
    if jnp.iscomplexobj(array):
        raise arguments.error(
            TypeError,
            f"`{name}` is complex, but it must be real. The operator is linear in `a` and `b`, so "
            "apply it once with their real parts and once with their imaginary parts.",
        )
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _refuse(name: str, shape: tuple[int, ...], wanted: str) -> NoReturn:
    raise arguments.error(
        ValueError, f"`{name}` has shape {shape}, which does not fit. Pass {wanted}."
    )
