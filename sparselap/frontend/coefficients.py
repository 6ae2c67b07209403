"""These functions turn the coefficients of a second-order operator into a `Seed`.

For the heat operator on `(t, x)` with `x` of shape `(2,)`, a user passes `a=(0, -κ), b=(1, 0)`.
Time has no second derivative, so it gets no direction: the seed has `index=[-1, 0, 1]`, the
diagonal metric `[-κ, -κ]` and `drift=[1, 0, 0]`.

A coefficient that is known while tracing stays a NumPy array here, so that its zeros can be seen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from sparselap.frontend import arguments
from sparselap.frontend.call import Call
from sparselap.frontend.seeds import Seed
from sparselap.sparsity import Metric

Coefficient: TypeAlias = PyTree  # A pytree of arrays, a function that returns one, or None.
Numbers = np.ndarray | Array  # A NumPy array, unless it is traced.


def evaluated(coefficient: Coefficient, args: Sequence[PyTree], name: str) -> PyTree:
    """Return the coefficient, calling it on the differentiated `args` if it is a function."""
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


def seed_of(
    inputs: PyTree, a: PyTree, b: PyTree, sigma: PyTree = None, gradient: bool = False
) -> Seed:
    """Return the seed for Σ aᵢⱼ ∂ᵢ∂ⱼ + Σ bᵢ ∂ᵢ, where `sigma` may stand for a = σ σᵀ.

    An input whose entry of `a` is known to be zero gets no direction, unless the whole `gradient`
    is wanted or `b` is complex.
    """
    count = sum(x.size for x in jax.tree.leaves(inputs))
    drift = None if b is None else _per_scalar(b, inputs, "b", "a scalar", _inexact)
    imaginary = jnp.asarray(drift.imag) if drift is not None and jnp.iscomplexobj(drift) else None
    seed = Seed(drift=None if drift is None else jnp.asarray(drift.real), imaginary_drift=imaginary)
    if sigma is not None:
        columns = _sigma_columns(sigma, inputs, count)
        if imaginary is None:
            return replace(seed, columns=columns)
        last = jnp.asarray(np.arange(columns.shape[1] + 1) == columns.shape[1], columns.dtype)
        columns = jnp.column_stack([columns, imaginary.astype(columns.dtype)])
        return replace(seed, columns=columns, metric=Metric(1 - last), imaginary_drift=last)
    if _is_one_array(a, inputs) and (matrix := _real(a, "a")).shape == (count, count) != (1, 1):
        return replace(seed, metric=Metric(jnp.asarray(matrix / 2 + matrix.T / 2)))
    keep_all = gradient or imaginary is not None
    if parts := _particle_matrices(a, inputs, "a"):
        index, metric = _block_metric(parts, jax.tree.leaves(inputs), keep_all)
        per_direction = (
            None
            if imaginary is None
            else jnp.zeros_like(metric.a[0], imaginary.dtype).at[index].set(imaginary)
        )
        return replace(seed, index=index, metric=metric, imaginary_drift=per_direction)
    forms = f"a scalar, a matrix ({count}, {count}), a matrix on the input's last axis"
    a = 0 if a is None else a
    diagonal = _per_scalar(a, inputs, "a", forms, _real)
    if gradient and not _is_traced(diagonal) and (diagonal == 1).all():
        return seed
    # Some leaves may be known although others are traced, like the 0 in a=(0, diffusivity).
    known = jax.tree.map(lambda x: np.ones(x.shape) if _is_traced(x) else x, a)
    kept = np.asarray(_per_scalar(known, inputs, "a", forms, _real)) != 0
    known_zero, kept = ~kept if keep_all else None, kept | keep_all
    metric = Metric(jnp.asarray(diagonal[kept.nonzero()]), known_zero=known_zero)
    return replace(seed, index=np.where(kept, kept.cumsum() - 1, -1), metric=metric)


def _particle_matrices(value: PyTree, inputs: PyTree, name: str) -> list[Numbers] | None:
    """Return an array of `value` for each leaf of `inputs`, if any holds per-particle matrices.

    The shapes are checked. Return None for any other form of coefficient.
    """
    leaves = jax.tree.leaves(inputs)
    if value is None or (_is_one_array(value, inputs) and len(leaves) > 1):
        return None
    parts = [_real(part, name) for part in arguments.per_leaf(value, inputs, name)]
    for part, x in zip(parts, leaves, strict=True):
        _refuse_ambiguous_matrix(part, x, name)
    if not any(map(_is_matrix, parts, leaves)):
        return None
    for part, x in zip(parts, leaves, strict=True):
        full = (*x.shape, *x.shape[-1:]) if _is_matrix(part, x) else x.shape
        square = not _is_matrix(part, x) or part.shape[-2:] == full[-2:]
        if not (square and arguments.broadcasts(part.shape, full)):
            matrices = f"{(*x.shape, *x.shape[-1:])} for a matrix on its last axis"
            _refuse_shape(name, part.shape, f"a scalar, its input's shape {x.shape}, or {matrices}")
    return parts


def _is_matrix(part: Numbers, x: Array) -> bool:
    """Say whether `part` holds matrices on the last axis of its input `x`: it has an axis more."""
    return part.ndim == x.ndim + 1 > 1


def _refuse_ambiguous_matrix(part: Numbers, x: Array, name: str) -> None:
    """Refuse a `part` that could be one matrix for all particles, or a number for each input.

    For three particles in three dimensions, both have the shape `(3, 3)`. An array that is
    symmetric and not uniform was probably meant as a matrix.
    """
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


def _block_metric(
    parts: Sequence[Numbers], leaves: Sequence[Array], keep_all: bool
) -> tuple[np.ndarray, Metric]:
    """Return each input scalar's direction and the block-diagonal metric, for per-particle `parts`.

    Each block starts at a multiple of its size, so that no chunk of directions cuts one. For a
    scalar `t` and an `x` of shape `(1, 3)`, the directions are `[0, 3, 4, 5]`, and 1 and 2 only
    pad. A leaf whose coefficient is known to be zero gets -1, unless `keep_all`.
    """
    sides = [x.shape[-1] if _is_matrix(p, x) else 1 for p, x in zip(parts, leaves, strict=True)]
    shifts = np.arange(max(sides))[:, None]
    indices, partners, weights, known_zero, count = [], [], [], [], 0
    for part, x, side in zip(parts, leaves, sides, strict=True):
        if not (x.size and (keep_all or _is_traced(part) or part.any())):
            indices.append(np.full(x.size, -1))
            continue
        gap, own, given = -count % side, np.arange(x.size), part
        cycled = (own + shifts) % side
        if _is_matrix(part, x):
            part = jnp.broadcast_to(part / 2 + part.mT / 2, (*x.shape, side))
        rows = jnp.broadcast_to(part, part.shape if _is_matrix(part, x) else x.shape).reshape(
            -1, side
        )
        indices.append(count + gap + own)
        partner = np.where(shifts < side, indices[-1] - own % side + cycled, -1)
        partners.append(np.pad(partner, [(0, 0), (gap, 0)], constant_values=-1))
        weights.append(jnp.pad(jnp.where(shifts < side, rows[own, cycled], 0), [(0, 0), (gap, 0)]))
        known_zero += [not (_is_traced(given) or given.any())] * (gap + x.size)
        count += gap + x.size
    index = np.concatenate(indices)
    if not count:
        return index, Metric(jnp.zeros(0))
    table = np.concatenate(partners, 1) % (count + 1)
    return index, Metric(
        jnp.concatenate(weights, 1), table.astype(np.int32), math.lcm(*sides), np.array(known_zero)
    )


def seed_with_gradient(call: Call, weights: PyTree, a: Coefficient, b: Coefficient) -> Seed:
    """Return the seed of `forward_laplacian`, in which every input has a direction.

    Here `a` is 1 by default.
    """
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


def seed_of_masses(inputs: PyTree, masses: PyTree) -> Seed:
    """Return the seed for Σ (M⁻¹)ᵢⱼ ∂ᵢ∂ⱼ. The masses M are numbers or per-particle matrices."""
    arguments.refuse_triples(inputs, "`masses`")
    leaves, structure = jax.tree.flatten(inputs)
    given = jax.tree.unflatten(structure, arguments.per_leaf(masses, inputs, "masses"))
    if not (parts := _particle_matrices(given, inputs, "masses")):
        arguments.check_masses(masses)
        return Seed([mass**-0.5 for mass in arguments.per_input(masses, inputs, "masses")])
    pairs = list(zip(parts, leaves, strict=True))
    arguments.check_masses([mass for mass, x in pairs if not _is_matrix(mass, x)])
    inverses = [jnp.linalg.inv(mass) if _is_matrix(mass, x) else 1 / mass for mass, x in pairs]
    return seed_of(inputs, jax.tree.unflatten(structure, inverses), None)


def plus_multiple(results: PyTree, c: PyTree, outputs: PyTree) -> PyTree:
    """Return `results + c * outputs` for each leaf, after checking the shape of `c`."""
    leaves, structure = jax.tree.flatten(outputs)
    factors = arguments.per_leaf(c, outputs, "c", "output")

    def added(result: Array, factor: PyTree, output: Array) -> Array:
        factor = _numbers(factor, "c")
        if factor.shape not in ((), output.shape):
            _refuse_shape("c", factor.shape, f"a scalar, or the output's shape {output.shape}")
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(output, 1j if jnp.iscomplexobj(factor) else 1.0)
        return result.astype(dtype) + jnp.asarray(factor, dtype) * output.astype(dtype)

    return jax.tree.unflatten(structure, map(added, jax.tree.leaves(results), factors, leaves))


def _per_scalar(
    value: PyTree, inputs: PyTree, name: str, forms: str, read: Callable[[PyTree, str], Numbers]
) -> Numbers:
    """Flatten a coefficient to one number for each of the D input scalars.

    `read` converts and checks each leaf. `forms` lists the other valid shapes, for an error.
    """
    leaves = jax.tree.leaves(inputs)
    count = sum(x.size for x in leaves)
    shapes = [(count,), *(x.shape for x in leaves if len(leaves) == 1 and x.shape != (count,))]
    wanted = f"{forms}, or one entry for each input, in the shape {' or '.join(map(str, shapes))}"
    if _is_one_array(value, inputs):
        array = read(value, name)
        if array.size == count and array.shape in ((count,), (1, 1)):
            return array.ravel()
        if array.ndim and len(leaves) > 1:
            _refuse_shape(name, array.shape, f"{wanted} or as a pytree like the input")
    parts = [read(part, name) for part in arguments.per_leaf(value, inputs, name)]
    for part, x in zip(parts, leaves, strict=True):
        if not arguments.broadcasts(part.shape, x.shape):
            own = f"its input's {x.shape}, or for all inputs together {wanted}"
            _refuse_shape(name, part.shape, wanted if len(leaves) == 1 else own)
    xp: ModuleType = jnp if any(map(_is_traced, parts)) else np
    flat = [xp.broadcast_to(part, x.shape).ravel() for part, x in zip(parts, leaves, strict=True)]
    return xp.concatenate(flat)


def _sigma_columns(sigma: PyTree, inputs: PyTree, count: int) -> Array:
    """Return `sigma` as a matrix with `count` rows, and a column for each source of noise."""
    leaves = jax.tree.leaves(inputs)
    if _is_one_array(sigma, inputs):
        array = _real(sigma, "sigma")
        like_input = [x.shape for x in leaves if len(leaves) == 1 and x.ndim]
        if array.shape[:-1] not in [(count,), *like_input]:
            wanted = f"({count}, r) for r sources of noise, or `a=sigma**2`"
            _refuse_shape("sigma", array.shape, wanted)
        return jnp.asarray(array).reshape(count, array.shape[-1])
    parts = [_real(part, "sigma") for part in arguments.per_leaf(sigma, inputs, "sigma")]
    noises = next((part.shape[-1] for part in parts if part.ndim), 1)
    rows = []
    for part, x in zip(parts, leaves, strict=True):
        noiseless = not (part.ndim or _is_traced(part) or part)
        if part.shape != (*x.shape, noises) and not noiseless:
            _refuse_shape(
                "sigma", part.shape, f"{(*x.shape, noises)} for that input, or 0 for no noise"
            )
        rows.append(jnp.broadcast_to(part, (*x.shape, noises)).reshape(x.size, noises))
    return jnp.concatenate(rows)


def _is_one_array(value: PyTree, inputs: PyTree) -> bool:
    """Say whether `value` is a single array, and not a pytree like `inputs`.

    A list counts as an array only if the input is a single array too.
    """
    if isinstance(value, Sequence):
        return isinstance(inputs, Array)
    return value is not None and jax.tree_util.all_leaves([value])


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _numbers(value: PyTree, name: str) -> Numbers:
    """Convert `value` to a NumPy array, or to a JAX array if it is traced. It must hold numbers."""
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


def _inexact(value: PyTree, name: str) -> Numbers:
    """Convert `value` to an array of real or complex floats."""
    array = _numbers(value, name)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _real(value: PyTree, name: str) -> Numbers:
    """Convert `value` to an array of real floats, and refuse a complex one."""
    array = _inexact(value, name)
    if jnp.iscomplexobj(array):
        remedy = (
            "The operator is linear in `a`, so apply it once with the real part and once with the "
            "imaginary part."
        )
        remedy = "Pass real masses." if name == "masses" else remedy
        raise arguments.error(TypeError, f"`{name}` is complex, but it must be real. {remedy}")
    return array


def _refuse_shape(name: str, shape: tuple[int, ...], wanted: str) -> NoReturn:
    """Raise a `ValueError` that the coefficient has `shape`, and should be as `wanted` says."""
    raise arguments.error(
        ValueError, f"`{name}` has shape {shape}, which does not fit. Pass {wanted}."
    )
