"""`batched_vmap` maps a function over a batch in chunks, to save memory."""

import math
from collections.abc import Callable
from functools import partial, wraps
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import PyTree

from sparselap.frontend import arguments
from sparselap.interpreter.execution.blocks import axis_of_each_leaf, in_blocks, shard_count
from sparselap.interpreter.execution.primitive import WHOLE_AXIS
from sparselap.interpreter.pushforwards import replaced

_vmap = partial(jax.vmap, axis_name=WHOLE_AXIS)


def batched_vmap(
    f: Callable[..., PyTree],
    max_batch_size: int,
    in_axes: PyTree[int | None] = 0,
    out_axes: PyTree[int | None] = 0,
) -> Callable[..., PyTree]:
    """Return `jax.vmap(f, in_axes, out_axes)` as a loop over chunks, which bounds the memory.

    >>> print(batched_vmap(jnp.sum, 2)(jnp.ones((5, 3))))
    [3. 3. 3. 3. 3.]

    A plain `vmap` around one of sparselap's transforms already bounds that transform's memory. This
    bounds all of `f`'s, and a transform inside takes each chunk at once.

    Chunks are up to half as small if they then divide the batch. Otherwise the last chunk is
    compiled on its own, but `f` is still traced once. Unlike `jax.vmap`, keyword arguments reach
    `f` unmapped.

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
            return _vmap(one, tuple(axes.values()), out_axes)(*(leaves[i] for i in axes))
        # Without a mesh, the number of devices is a guess, made only if it is no more than `most`.
        devices = math.gcd(count, jax.device_count())
        xs = [jnp.moveaxis(jnp.asarray(leaves[i]), axis, 0) for i, axis in axes.items()]
        shards = math.lcm(*(shard_count(x, 0, devices if devices <= most else 1) for x in xs))
        return in_blocks(
            _traced_once(one), xs, out_axes, max(most // shards, 1), shards, vmap=_vmap
        )

    return batched


def _traced_once(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return `fn`, of which only the first call runs Python. Later ones have the same types."""
    traces: list[tuple[ClosedJaxpr, PyTree]] = []

    def replayed(*args: Array) -> PyTree:
        if not traces:
            traces.append(jax.make_jaxpr(fn, return_shape=True)(*args))
        ((jaxpr, shapes),) = traces
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(*args))

    return replayed


def _mapped_axes(in_axes: PyTree, args: tuple[PyTree, ...]) -> tuple[dict[int, int], int]:
    """Return the axis of each mapped leaf of `args`, by its position, and the batch size."""
    try:
        per_leaf = axis_of_each_leaf(in_axes, args)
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
