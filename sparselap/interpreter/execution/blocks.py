"""A loop over blocks of a batch, which gives what `jax.vmap` gives in less memory.

With 10 examples and blocks of at most 4, the loop takes 0-3, 4-7, and then 8, 9, 9, 9. The copies
get zero cotangents and reach no result. If two devices hold 5 examples each, a block takes some
from each device's own, so that none has to travel: 0-2 with 5-7, and then 3, 4, 4 with 8, 9, 9.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

# Maps a function over the first axis of some arrays, as `lax.map` does.
Loop = Callable[[Callable[[list[Array]], PyTree], list[Array]], PyTree]


def in_blocks(
    fn: Callable[..., PyTree],
    xs: Sequence[Array],
    out_axes: PyTree[int | None],
    most: int,
    shards: int,
    loop: Loop = lax.map,
    vmap: Callable[..., Callable[..., PyTree]] = jax.vmap,
) -> PyTree:
    """Return `jax.vmap(fn, 0, out_axes)(*xs)`, computed for a block of examples at a time.

    The batch is cut into `shards` equal parts, and a block has up to `most` examples from each.
    `loop` runs over the blocks, and `vmap` over each block's examples.
    """
    own = len(xs[0]) // shards
    size = even_chunk_size(most, own)
    steps = math.ceil(own / size)
    stacked = jax.tree.map(lambda _: 0, out_axes)

    def split(x: Array) -> Array:
        """Reshape the batch axis to `(steps, shards, size)`, padding each shard."""
        x = x.reshape(shards, own, *x.shape[1:])
        if missing := steps * size - own:
            x = jnp.concatenate([x, jnp.repeat(lax.stop_gradient(x[:, -1:]), missing, 1)], 1)
        return x.reshape(shards, steps, size, *x.shape[2:]).swapaxes(0, 1)

    def join(axis: int | None, y: Array) -> Array:
        """Undo `split` for a result, and move its batch axis to `axis`."""
        if axis is None:
            return y[0]
        y = y.reshape(steps, shards, size, *y.shape[2:]).swapaxes(0, 1)
        return jnp.moveaxis(lax.collapse(lax.collapse(y, 1, 3)[:, :own], 0, 2), 0, axis)

    def block(xs: list[Array]) -> PyTree:
        return vmap(fn, out_axes=stacked)(*(lax.collapse(x, 0, 2) for x in xs))

    ys = loop(block, list(map(split, xs)))
    leaves, structure = jax.tree.flatten(ys)
    return jax.tree.unflatten(structure, map(join, axis_of_each_leaf(out_axes, ys), leaves))


def python_map(fn: Callable[[list[Array]], PyTree], xs: list[Array]) -> PyTree:
    """Do what `lax.map` does by a Python loop, so that an eager call compiles no loop."""
    results = [fn([x[step] for x in xs]) for step in range(len(xs[0]))]
    return jax.tree.map(lambda *ys: jnp.stack(ys), *results)


def even_chunk_size(most: int, count: int) -> int:
    """Return the block size, up to `most`, that splits `count` examples most evenly.

    It needs no more blocks than `most` does, and less padding: 10 examples at `most=8` take two
    blocks of 5.
    """
    return math.ceil(count / math.ceil(count / most))


def shard_count(x: Array, axis: int, devices: int) -> int:
    """Return a multiple of the number of devices that `x` is split over along `axis`.

    Without a mesh, the compiler may still split it over all `devices`.
    """
    aval = jax.typeof(x)
    mesh = aval.sharding.mesh
    names = [*jax.tree.leaves(aval.sharding.spec[axis]), *mesh.auto_axes]
    return math.gcd(
        aval.shape[axis], devices if mesh.empty else math.prod(mesh.shape[n] for n in names)
    )


def axis_of_each_leaf(axes: PyTree, tree: PyTree) -> list[int | None]:
    """Expand `axes`, a pytree prefix like `in_axes`, to one entry for each leaf of `tree`."""
    if {type(axes), type(tree)} == {list, tuple}:
        axes = type(tree)(axes)
    flat, prefix = jax.tree.flatten(axes, lambda axis: axis is None)
    subtrees = prefix.flatten_up_to(tree)  # type: ignore[attr-defined]
    return [axis for axis, sub in zip(flat, subtrees, strict=True) for _ in jax.tree.leaves(sub)]
