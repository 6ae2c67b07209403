"""Reading the coefficients of a second-order operator, in each form that users may give them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.frontend import arguments
from sparselap.frontend.call import Call
from sparselap.frontend.seeds import Seed
from sparselap.sparsity import Metric

Coefficient = Any  # A pytree of arrays, a function that returns one, or None.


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


def seed_of(inputs: Any, a: Any, b: Any, sigma: Any = None, gradient: bool = False) -> Seed:
    """For Σ aᵢⱼ ∂ᵢ∂ⱼ + Σ bᵢ ∂ᵢ, where `sigma` stands for a = σ σᵀ. An input that the operator
    does not need a direction for gets none, unless the `gradient` is wanted."""
    count = sum(x.size for x in jax.tree.leaves(inputs))
    drift = None if b is None else _per_scalar(b, inputs, "b", "a scalar", _inexact)
    twist = jnp.asarray(drift.imag) if drift is not None and jnp.iscomplexobj(drift) else None
    seed = Seed(drift=None if drift is None else jnp.asarray(drift.real), twist=twist)
    if sigma is not None:
        columns = _columns(sigma, inputs, count)
        if twist is None:
            return replace(seed, columns=columns)
        last = jnp.asarray(np.arange(columns.shape[1] + 1) == columns.shape[1], columns.dtype)
        columns = jnp.column_stack([columns, twist.astype(columns.dtype)])
        return replace(seed, columns=columns, metric=Metric(1 - last), twist=last)
    if _is_array(a, inputs) and (matrix := _real(a, "a")).shape == (count, count) != (1, 1):
        return replace(seed, metric=Metric(jnp.asarray(matrix / 2 + matrix.T / 2)))
    every = gradient or twist is not None
    if parts := with_matrices(a, inputs, "a"):
        index, metric = _blocks(parts, jax.tree.leaves(inputs), every)
        per_direction = (
            None if twist is None else jnp.zeros_like(metric.a[0], twist.dtype).at[index].set(twist)
        )
        return replace(seed, index=index, metric=metric, twist=per_direction)
    forms = f"a scalar, a matrix ({count}, {count}), a matrix on the input's last axis"
    diagonal = _per_scalar(0 if a is None else a, inputs, "a", forms, _real)
    if isinstance(diagonal, np.ndarray):
        if (diagonal == 1).all() and gradient:
            return seed
        kept = diagonal != 0
    else:  # Some leaves may be known all the same, as the time's is in (0, diffusivity).
        known = jax.tree.map(lambda x: np.ones(x.shape) if _is_traced(x) else x, a)
        kept = np.asarray(_per_scalar(known, inputs, "a", forms, _real)) != 0
    silent, kept = ~kept if every else None, kept | every
    metric = Metric(jnp.asarray(diagonal[kept.nonzero()]), silent=silent)
    return replace(seed, index=np.where(kept, kept.cumsum() - 1, -1), metric=metric)


def with_matrices(value: Any, inputs: Any, name: str) -> list[Any] | None:
    """An array for each leaf of `inputs`, if some has one more axis than its input."""
    leaves = jax.tree.leaves(inputs)
    if value is None or (_is_array(value, inputs) and len(leaves) > 1):
        return None
    given = [value] if _is_array(value, inputs) else arguments.per_leaf(value, inputs, name)
    parts = [_real(part, name) for part in given]
    for part, x in zip(parts, leaves, strict=True):
        _refuse_one_matrix(part, x, name)
    if not any(is_matrix(part, x) and part.size > 1 for part, x in zip(parts, leaves, strict=True)):
        return None
    for part, x in zip(parts, leaves, strict=True):
        full = (*x.shape, *x.shape[-1:]) if is_matrix(part, x) else x.shape
        square = not is_matrix(part, x) or part.shape[-2:] == full[-2:]
        sizes = zip(part.shape, full, strict=False)
        if not square or part.ndim not in (0, len(full)) or any(n not in (1, m) for n, m in sizes):
            matrices = f"{(*x.shape, *x.shape[-1:])} for a matrix on its last axis"
            _refuse(name, part.shape, f"a scalar, its input's shape {x.shape}, or {matrices}")
    return parts


def is_matrix(part: Any, x: Array) -> bool:
    return part.ndim == x.ndim + 1 > 1


def _refuse_one_matrix(part: Any, x: Array, name: str) -> None:
    """For three particles in three dimensions, one matrix has the shape of a number for each input.
    It is told from those by being symmetric."""
    side = x.shape[-1] if x.ndim > 1 else 0
    if _is_traced(part) or side < 2 or part.ndim != x.ndim or part.shape[-2:] != (side, side):
        return
    if x.shape[-2] != side or (part == part[..., :1, :1]).all():
        return
    rounding = 1e-5 * np.abs(part[np.isfinite(part)]).max(initial=0)
    if np.allclose(part, part.swapaxes(-1, -2), 0, rounding):
        new_axis = "None" if x.ndim == 2 else "..., None, :, :"
        raise arguments.error(
            ValueError,
            f"`{name}` is symmetric and has shape {part.shape} for an input of shape {x.shape}, so "
            f"it is unclear whether it is one matrix for all {side} particles or a number for each "
            f"coordinate. Pass `{name}[{new_axis}]` for the matrix, or `{name}[..., None] * "
            f"np.eye({side})` for the numbers.",
        )


def _blocks(
    parts: Sequence[Any], leaves: Sequence[Array], every: bool
) -> tuple[np.ndarray, Metric]:
    """Each input's direction, and the metric. Unused directions between the leaves let each block
    start at a multiple of its size, so that no window cuts one."""
    sides = [x.shape[-1] if is_matrix(p, x) else 1 for p, x in zip(parts, leaves, strict=True)]
    shifts = np.arange(max(sides))[:, None]
    indices, partners, weights, silent, count = [], [], [], [], 0
    for part, x, side in zip(parts, leaves, sides, strict=True):
        if not (x.size and (every or _is_traced(part) or part.any())):
            indices.append(np.full(x.size, -1))
            continue
        gap, own, given = -count % side, np.arange(x.size), part
        turned = (own + shifts) % side
        if is_matrix(part, x):
            part = jnp.broadcast_to(part / 2 + part.mT / 2, (*x.shape, side))
        rows = jnp.broadcast_to(part, part.shape if is_matrix(part, x) else x.shape).reshape(
            -1, side
        )
        indices.append(count + gap + own)
        partner = np.where(shifts < side, indices[-1] - own % side + turned, -1)
        partners.append(np.pad(partner, [(0, 0), (gap, 0)], constant_values=-1))
        weights.append(jnp.pad(jnp.where(shifts < side, rows[own, turned], 0), [(0, 0), (gap, 0)]))
        silent += [not (_is_traced(given) or given.any())] * (gap + x.size)
        count += gap + x.size
    index = np.concatenate(indices)
    if not count:
        return index, Metric(jnp.zeros(0))
    table = np.concatenate(partners, 1) % (count + 1)
    return index, Metric(
        jnp.concatenate(weights, 1), table.astype(np.int32), math.lcm(*sides), np.array(silent)
    )


def seed_with_gradient(call: Call, weights: Any, a: Any, b: Any) -> Seed:
    """That of `forward_laplacian`, for which `a` is 1 by default."""
    if a is None and b is None:
        return Seed(
            None if weights is None else arguments.per_input(weights, call.inputs, "weights")
        )
    arguments.refuse_triples(call.inputs, "a coefficient")
    if weights is not None or call.weights:
        raise arguments.error(
            ValueError,
            "`weights` scale the Jacobian, while with `a` or `b` it is the plain gradient. Drop "
            "`weights`, and multiply `a` by their squares.",
        )
    a, b = (evaluated(x, call.positional, name) for x, name in ((a, "a"), (b, "b")))
    return seed_of(call.inputs, 1 if a is None else a, b, gradient=True)


def seed_of_masses(inputs: Any, masses: Any) -> Seed:
    """For Σ (M⁻¹)ᵢⱼ ∂ᵢ∂ⱼ."""
    arguments.refuse_triples(inputs, "`masses`")
    leaves, structure = jax.tree.flatten(inputs)
    given = arguments.per_leaf(masses, inputs, "masses")
    given = [_number(m, "masses") if isinstance(m, list | tuple) else m for m in given]
    for m, x in zip(given, leaves, strict=True):
        if np.ndim(m) > 1:
            _refuse_one_matrix(_real(m, "masses"), x, "masses")
    if not any(
        np.ndim(m) == x.ndim + 1 > 1 and np.shape(m)[-2:] == x.shape[-1:] * 2
        for m, x in zip(given, leaves, strict=True)
    ):
        arguments.check_masses(masses)
        return Seed([mass**-0.5 for mass in arguments.per_input(masses, inputs, "masses")])
    inverses = []
    for part, x in zip(map(partial(_real, name="masses"), given), leaves, strict=True):
        if not is_matrix(part, x):
            arguments.check_masses(part)
        inverses.append(jnp.linalg.inv(part) if is_matrix(part, x) else 1 / part)
    a = jax.tree.unflatten(structure, inverses)
    with_matrices(a, inputs, "masses")  # Checks their shapes.
    return seed_of(inputs, a, None)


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


def _per_scalar(
    value: Any, inputs: Any, name: str, forms: str, read: Callable[[Any, str], Any]
) -> Any:
    """One number for each of the D input scalars. It is a NumPy array unless some are traced."""
    leaves = jax.tree.leaves(inputs)
    count = sum(x.size for x in leaves)
    shapes = [(count,), *(x.shape for x in leaves if len(leaves) == 1 and x.shape != (count,))]
    wanted = f"{forms}, or one entry for each input, in the shape {' or '.join(map(str, shapes))}"
    if _is_array(value, inputs):
        array = read(value, name)
        if array.size == count and array.shape in ((count,), (1, 1)):
            return array.ravel()
        if array.ndim and len(leaves) > 1:
            _refuse(name, array.shape, f"{wanted} or as a pytree like the input")
        parts = [array] * len(leaves)
    else:
        parts = [read(part, name) for part in arguments.per_leaf(value, inputs, name)]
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


def _inexact(value: Any, name: str) -> Any:
    array = _number(value, name)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _real(value: Any, name: str) -> Any:
    array = _inexact(value, name)
    if jnp.iscomplexobj(array):
        raise arguments.error(
            TypeError,
            f"`{name}` is complex, but it must be real. The operator is linear in `a`, so apply it "
            "once with the real part and once with the imaginary part.",
        )
    return array


def _refuse(name: str, shape: tuple[int, ...], wanted: str) -> NoReturn:
    raise arguments.error(
        ValueError, f"`{name}` has shape {shape}, which does not fit. Pass {wanted}."
    )
