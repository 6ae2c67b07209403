"""`batched_vmap` maps a function over a batch in chunks, to save memory."""

import math
from collections.abc import Callable
from functools import wraps
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from sparselap.frontend import arguments
from sparselap.interpreter.pushforwards import replaced


def batched_vmap(
    f: Callable[..., PyTree],
    max_batch_size: int,
    in_axes: PyTree[int | None] = 0,
    out_axes: PyTree[int | None] = 0,
) -> Callable[..., PyTree]:
    """Return `jax.vmap(f, in_axes, out_axes)` as a loop over chunks, which bounds the memory.

    >>> print(batched_vmap(jnp.sum, 2)(jnp.ones((5, 3))))
    [3. 3. 3. 3. 3.]

    `f` is traced once. The last chunk is filled up with copies of the last example, which reach
    neither results nor gradients, but do repeat its prints and callbacks. Unlike `jax.vmap`,
    keyword arguments reach `f` unmapped.

    Args:
        f: The function to map.
        max_batch_size: The most examples that are computed at once. Under `jit`, the devices that
            the examples are sharded over share this number, and take at least one each. Inside
            `shard_map` or `pmap`, it counts one device's examples.
        in_axes: As for `jax.vmap`.
        out_axes: As for `jax.vmap`.
    """
    arguments.check_count(max_batch_size, "max_batch_size")
    most = int(max_batch_size)

    @wraps(f)
    def batched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        axes, count = _mapped_axes(in_axes, args)

        def one(*mapped: Array) -> PyTree:
            return f(*jax.tree.unflatten(structure, replaced(leaves, axes, mapped)), **kwargs)

        if count <= most:
            return jax.vmap(one, tuple(axes.values()), out_axes)(*(leaves[i] for i in axes))
        # Each chunk takes a few examples from each device's own, so that none has to travel.
        groups = math.lcm(*(_shard_count(leaves[i], axis, most) for i, axis in axes.items()))
        own = count // groups
        size = even_chunk_size(max(most // groups, 1), own)
        chunks = math.ceil(own / size)

        def split(x: Array, axis: int) -> Array:
            """Reshape the batch axis to `(chunks, groups, size)`, padding each group."""
            x = jnp.moveaxis(jnp.asarray(x), axis, 0)
            x = x.reshape(groups, own, *x.shape[1:])
            if missing := chunks * size - own:
                x = jnp.concatenate([x, *[lax.stop_gradient(x[:, -1:])] * missing], 1)
            return x.reshape(groups, chunks, size, *x.shape[2:]).swapaxes(0, 1)

        def join(y: Array, axis: int | None) -> Array:
            """Undo `split` for a result, and move its batch axis to `axis`."""
            if axis is None:
                return y[0]
            y = y.reshape(chunks, groups, size, *y.shape[2:]).swapaxes(0, 1)
            return jnp.moveaxis(lax.collapse(lax.collapse(y, 1, 3)[:, :own], 0, 2), 0, axis)

        def chunk(xs: list[Array]) -> PyTree:
            mapped = jax.vmap(one, 0, jax.tree.map(lambda _: 0, out_axes))
            return mapped(*(lax.collapse(x, 0, 2) for x in xs))

        ys = lax.map(chunk, [split(leaves[i], axis) for i, axis in axes.items()])
        results, out_structure = jax.tree.flatten(ys)
        return jax.tree.unflatten(
            out_structure, map(join, results, _axis_of_each_leaf(out_axes, ys))
        )

    return batched


def even_chunk_size(most: int, count: int) -> int:
    """Return the chunk size, up to `most`, that splits `count` examples most evenly.

    It needs no more chunks than `most` does, and less padding: 10 examples at `most=8` take two
    chunks of 5.
    """
    return math.ceil(count / math.ceil(count / most))


def _shard_count(x: Array, axis: int, most: int) -> int:
    """Return a multiple of the number of devices that `x` is split over along `axis`.

    Without a mesh this is a guess, made only if it is no more than `most`.
    """
    aval = jax.typeof(x)
    mesh, count = aval.sharding.mesh, aval.shape[axis]
    if mesh.empty:  # The compiler may shard it all the same.
        guess = math.gcd(count, jax.device_count())
        return guess if guess <= most else 1
    names = [*jax.tree.leaves(aval.sharding.spec[axis]), *mesh.auto_axes]
    return math.gcd(count, math.prod(mesh.shape[name] for name in names))


def _axis_of_each_leaf(axes: PyTree, tree: PyTree) -> list[int | None]:
    """Expand `axes`, a pytree prefix like `in_axes`, to one entry for each leaf of `tree`."""
    if {type(axes), type(tree)} == {list, tuple}:
        axes = type(tree)(axes)
    flat, prefix = jax.tree.flatten(axes, lambda axis: axis is None)
    subtrees = prefix.flatten_up_to(tree)  # type: ignore[attr-defined]
    return [axis for axis, sub in zip(flat, subtrees, strict=True) for _ in jax.tree.leaves(sub)]


def _mapped_axes(in_axes: PyTree, args: tuple[PyTree, ...]) -> tuple[dict[int, int], int]:
    """Return the axis of each mapped leaf of `args`, by its position, and the batch size."""
    try:
        per_leaf = _axis_of_each_leaf(in_axes, args)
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
