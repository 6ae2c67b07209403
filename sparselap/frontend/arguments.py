"""These functions check a user's arguments.

Each error names the user's line, the cause and the remedy. A parameter `name` is what the message
calls the thing that is checked.
"""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from sparselap.interpreter.location import user_line
from sparselap.triple import PyTreeDef, Triple, is_triple

Argnums = int | Sequence[int] | None


def error(kind: type[Exception], message: str) -> Exception:
    """Return an exception whose message starts with the user's file and line."""
    return kind(f"{user_line()}: {message}")


def invalid(name: str, value: object, wanted: str, kind: type[Exception] = ValueError) -> Exception:
    """Return the exception for an option that has a bad `value`. `wanted` says what to pass."""
    return error(kind, f"{name}={value!r} is not valid. Pass {wanted}.")


def check_function(f: object) -> None:
    """Raise a `TypeError` unless `f` is callable."""
    if not callable(f):
        raise error(
            TypeError,
            f"expected a function, got {type(f).__name__}. Transform the function first and call "
            "the result: `laplacian(f)(x)`.",
        )


def check_count(count: object, name: str) -> None:
    """Raise a `ValueError` unless `count` is a whole number, 1 or more."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise invalid(name, count, "a whole number, 1 or more")


def positions(argnums: Argnums, count: int, name: str, all_by_default: bool) -> tuple[int, ...]:
    """Check `argnums` for a call with `count` arguments, and return it as non-negative positions.

    None means all arguments, which for several of them is an error unless `all_by_default`.
    """
    if argnums is None and count > 1 and not all_by_default:
        raise error(
            TypeError,
            f"{name} got {count} positional arguments and no `argnums`, so it cannot tell which to "
            "differentiate. Pass `argnums` (1 for `f(params, x)`), or close over the others.",
        )
    try:
        listed: Any = (
            range(count) if argnums is None else argnums if np.iterable(argnums) else [argnums]
        )
        chosen = [operator.index(i) for i in listed]
    except TypeError:
        raise invalid("argnums", argnums, "an int or a tuple of ints", TypeError) from None
    if not chosen or not all(-count <= i < count for i in chosen):
        raise error(
            TypeError,
            f"{name} has nothing to differentiate at argnums={argnums!r}: the call has {count} "
            "positional argument(s). Pass the input by position; keyword arguments are constants.",
        )
    if len({i % count for i in chosen}) < len(chosen):
        raise error(ValueError, f"argnums={argnums!r} names an argument twice. Name each once.")
    return tuple(i % count for i in chosen)


def refuse_foreign(tree: PyTree, name: str) -> None:
    """Raise a `TypeError` if `tree` holds another library's tensor, such as PyTorch's.

    JAX would at best copy it through the host, without a warning.
    """
    for path, leaf in jax.tree.leaves_with_path(tree):
        ours = isinstance(leaf, np.ndarray | np.generic | Array) or hasattr(leaf, "__jax_array__")
        if hasattr(type(leaf), "__dlpack__") and not ours:
            kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
            raise error(
                TypeError,
                f"{name}{jax.tree_util.keystr(path)} is a {kind}, another library's array. Bring "
                "it into JAX with `jax.numpy.from_dlpack(tensor)`.",
            )


def real_input(leaf: ArrayLike, name: str) -> Array:
    """Return a differentiated input as an array, or raise if it is not a real float."""
    refuse_foreign(leaf, name)
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise error(
            TypeError,
            f"{name} is a {type(leaf).__name__}, which cannot be differentiated. Leave it out with "
            "`argnums`, or pass it by keyword.",
        ) from None
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise error(
            TypeError,
            f"{name} is complex ({array.dtype}), but differentiated inputs must be real. Pass its "
            "real and imaginary parts as real inputs, or leave it out with `argnums`.",
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise error(
            TypeError,
            f"{name} has dtype {array.dtype}, but differentiated inputs must be floating point. "
            "Convert it with `.astype(float)`, or leave it out with `argnums`.",
        )
    return array


def triple_input(triple: Triple, name: str, first: Triple) -> Triple:
    """Check a `Triple` argument, and return it with all three arrays in the type of its `x`.

    It must have as many directions as `first`, the call's first `Triple`.
    """
    x = jnp.asarray(triple.x)
    jacobian, laplacian = jnp.asarray(triple.jacobian.dense_array), jnp.asarray(triple.laplacian)
    expected = (*jnp.shape(first.jacobian.dense_array)[:1], *x.shape)
    if jacobian.shape != expected or jacobian.ndim != x.ndim + 1 or laplacian.shape != x.shape:
        raise error(
            ValueError,
            f"{name} is a Triple whose x, Jacobian and Laplacian have the shapes {x.shape}, "
            f"{jacobian.shape} and {laplacian.shape}. The Jacobian must be (k, *x.shape), with the "
            "same k in every Triple, and the Laplacian must be like x.",
        )
    complex_derivatives = jnp.iscomplexobj(jacobian) or jnp.iscomplexobj(laplacian)
    if not jnp.issubdtype(x.dtype, jnp.complexfloating if complex_derivatives else jnp.inexact):
        raise error(
            TypeError,
            f"{name} is a Triple whose x has dtype {x.dtype}, which cannot hold its derivatives. "
            f"Convert it with `.astype({'complex' if complex_derivatives else 'float'})`.",
        )
    return Triple(x, jacobian.astype(x.dtype), laplacian.astype(x.dtype))


def per_input(values: PyTree, inputs: PyTree, name: str) -> list[Array]:
    """Return one array of `values`, the weights or masses, for each leaf of `inputs`.

    Each has the type of its leaf, and is a scalar or has its rank.
    """
    refuse_triples(inputs, f"`{name}`")
    pairs = zip(per_leaf(values, inputs, name), jax.tree.leaves(inputs), strict=True)
    return [_broadcastable_array(leaf, x.shape, name).astype(x.dtype) for leaf, x in pairs]


def per_leaf(values: PyTree, inputs: PyTree, name: str, of: str = "input") -> list[PyTree]:
    """Return the part of `values` that belongs to each leaf of `inputs`.

    `values` may be a pytree prefix, in which one scalar serves a whole subtree. `of` is what an
    error calls `inputs`.
    """
    structure: PyTreeDef = jax.tree.structure(inputs)
    try:
        return structure.flatten_up_to(values)
    except (TypeError, ValueError):
        try:
            return jax.tree.leaves(jax.tree.broadcast(values, inputs))
        except (TypeError, ValueError):
            raise error(
                ValueError,
                f"`{name}` has the structure {jax.tree.structure(values)}, but the differentiated "
                f"{of} has {structure}. Pass one scalar, or a pytree like the {of}.",
            ) from None


def refuse_triples(inputs: PyTree, what: str) -> None:
    """Raise a `TypeError` if `inputs` holds a `Triple`, which `what` cannot take."""
    if any(map(is_triple, jax.tree.leaves(inputs, is_triple))):
        raise error(
            TypeError,
            f"{what} needs plain inputs, since a Triple's directions are not coordinates. Use "
            "`forward_laplacian` or `laplacian`, and put any weights into the Triple's Jacobian.",
        )


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    """Say whether `shape` is a scalar's, or has the rank of `to` and broadcasts to it."""
    sizes = zip(shape, to, strict=False)
    return len(shape) in (0, len(to)) and all(n in (1, size) for n, size in sizes)


def _broadcastable_array(leaf: ArrayLike, shape: tuple[int, ...], name: str) -> Array:
    """Return `leaf` as a real array that `broadcasts` to `shape`, or raise with a remedy."""
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError):
        array = None
    if array is None or jnp.iscomplexobj(array):
        raise error(
            TypeError, f"`{name}` holds {leaf!r}. Pass a real scalar or array for each input."
        )
    if array.ndim and array.ndim != len(shape):
        new_axes = ", ".join([":"] * array.ndim + ["None"] * (len(shape) - array.ndim))
        hint = f", such as `{name}[{new_axes}]` for one value per row" * (array.ndim < len(shape))
        if len(shape) == 1 and array.ndim > 1:
            hint = f", such as `{name}.ravel()`"
        raise error(
            ValueError,
            f"`{name}` has shape {array.shape}, but its input has shape {shape}, so it is unclear "
            f"which axes it means. Pass a scalar or an array of the input's rank{hint}.",
        )
    if not broadcasts(array.shape, shape):
        raise error(
            ValueError,
            f"`{name}` has shape {array.shape}, which does not broadcast to its input's shape "
            f"{shape}. Give each axis the input's size or size 1 (for flat coordinates and one "
            f"value per particle, `jnp.repeat({name}, 3)`).",
        )
    return array


def check_masses(masses: PyTree) -> None:
    """Raise a `ValueError` if a mass that is known while tracing is not positive."""
    for leaf in jax.tree.leaves(masses):
        known = isinstance(leaf, int | float | np.ndarray | np.generic | Array)
        known = known and not isinstance(leaf, jax.core.Tracer) and not np.iscomplexobj(leaf)
        if known and not (np.asarray(leaf) > 0).all():
            raise error(
                ValueError,
                f"`masses` must be positive, got {leaf}. To hold a particle still, give it the "
                "mass `jnp.inf`.",
            )
