"""`vmap` in chunks."""

import math
from collections.abc import Callable
from functools import wraps
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap.frontend import arguments
from sparselap.interpreter.pushforwards import replaced


def batched_vmap(
    f: Callable[..., Any], max_batch_size: int, in_axes: Any = 0, out_axes: Any = 0
) -> Callable[..., Any]:
    """`jax.vmap(f, in_axes, out_axes)` as a loop over chunks, which bounds the memory.

    >>> print(batched_vmap(jnp.sum, 2)(jnp.ones((5, 3))))
    [3. 3. 3. 3. 3.]

    `f` is traced once. The last chunk is filled up with copies of the last example, which reach
    neither results nor gradients, but do repeat its prints and callbacks. Unlike `jax.vmap`,
    keyword arguments reach `f` unmapped.

    Args:
        f: The function to map.
        max_batch_size: The most examples that are computed at once. Devices that the examples are
            sharded over share this number, and take at least one each.
        in_axes: As for `jax.vmap`.
        out_axes: As for `jax.vmap`.
    """
    arguments.check_count(max_batch_size, "max_batch_size")
    most = int(max_batch_size)

    @wraps(f)
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        axes, count = _mapped_axes(in_axes, args)

        def one(*mapped: Array) -> Any:
            return f(*jax.tree.unflatten(structure, replaced(leaves, axes, mapped)), **kwargs)

        if count <= most:
            return jax.vmap(one, tuple(axes.values()), out_axes)(*(leaves[i] for i in axes))
        # Each chunk takes a few examples from each device's own, so that none has to travel.
        groups = math.lcm(*(_devices(leaves[i], axis, most) for i, axis in axes.items()))
        own = count // groups
        chunks = -(-own // max(most // groups, 1))
        size = -(-own // chunks)  # Chunks as even as they can be need the least padding.

        def split(x: Array, axis: int) -> Array:
            x = jnp.moveaxis(jnp.asarray(x), axis, 0)
            x = x.reshape(groups, own, *x.shape[1:])
            if missing := chunks * size - own:
                x = jnp.concatenate([x, *[lax.stop_gradient(x[:, -1:])] * missing], 1)
            return x.reshape(groups, chunks, size, *x.shape[2:]).swapaxes(0, 1)

        def join(y: Array, axis: int | None) -> Array:
            if axis is None:
                return y[0]
            y = y.reshape(chunks, groups, size, *y.shape[2:]).swapaxes(0, 1)
            return jnp.moveaxis(lax.collapse(lax.collapse(y, 1, 3)[:, :own], 0, 2), 0, axis)

        def chunk(xs: list[Array]) -> Any:
            mapped = jax.vmap(one, 0, jax.tree.map(lambda _: 0, out_axes))
            return mapped(*(lax.collapse(x, 0, 2) for x in xs))

        ys = lax.map(chunk, [split(leaves[i], axis) for i, axis in axes.items()])
        results, out_structure = jax.tree.flatten(ys)
        return jax.tree.unflatten(out_structure, map(join, results, _per_leaf(out_axes, ys)))

    return batched


def _devices(x: Array, axis: int, most: int) -> int:
    """A multiple of the number of devices that `x` is split over along `axis`."""
    aval = jax.typeof(x)
    mesh, count = aval.sharding.mesh, aval.shape[axis]
    if mesh.empty:  # The compiler may shard it all the same.
        guess = math.gcd(count, jax.device_count())
        return guess if guess <= most else 1
    names = [*jax.tree.leaves(aval.sharding.spec[axis]), *mesh.auto_axes]
    return math.gcd(count, math.prod(mesh.shape[name] for name in names))


def _per_leaf(axes: Any, tree: Any) -> list[Any]:
    """The axis of each leaf of `tree`, of which `axes` is a prefix."""
    if {type(axes), type(tree)} == {list, tuple}:
        axes = type(tree)(axes)
    flat, prefix = jax.tree.flatten(axes, lambda axis: axis is None)
    subtrees = prefix.flatten_up_to(tree)  # type: ignore[attr-defined]
    return [axis for axis, sub in zip(flat, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


def _mapped_axes(in_axes: Any, args: tuple[Any, ...]) -> tuple[dict[int, int], int]:
    """The axis of each mapped leaf of `args`, by its position, and the batch size."""
    try:
        per_leaf = _per_leaf(in_axes, args)
    except ValueError:
        raise arguments.error(
            ValueError,
            f"in_axes={in_axes!r} does not fit the {len(args)} positional argument(s). Give one "
            "int, or a tuple with an entry for each.",
        ) from None
    axes = {i: axis for i, axis in enumerate(per_leaf) if axis is not None}
    leaves = jax.tree.leaves_with_path(args)
    names: dict[int, str] = {}
    for i, axis in axes.items():
        (position, *path), leaf = leaves[i]
        name, shape = f"argument {position.idx}{jax.tree_util.keystr(tuple(path))}", jnp.shape(leaf)
        if not (isinstance(axis, Integral) and -len(shape) <= int(axis) < len(shape)):
            raise arguments.error(
                ValueError,
                f"{name} has shape {shape}, so it has no axis {axis} to map over. Give it `None` "
                "in `in_axes` to share it between the examples.",
            )
        names.setdefault(shape[axis], f"{name} has {shape[axis]} along axis {axis}")
    if len(names) != 1:
        found = " and ".join(names.values()) or "nothing is mapped"
        raise arguments.error(
            ValueError,
            f"batched_vmap needs one batch size, but {found}. In `in_axes`, give an axis to each "
            "batched argument and `None` to each shared one.",
        )
    return axes, next(iter(names))
