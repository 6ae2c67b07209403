"""A loop over blocks of a batch, which gives what `jax.vmap` gives in less memory.

With 11 examples and blocks of at most 4, the loop takes 0-3 and 4-7, and a second copy of the
function takes 8-10. Padding spares that copy, by a third step on 8, 9, 10, 10. If two devices hold
6 examples each, a block takes some from each device's own, so that none has to travel: 0-2 with
6-8, and then 3-5 with 9-11.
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
    pad: bool = False,
    loop: Loop = lax.map,
    vmap: Callable[..., Callable[..., PyTree]] = jax.vmap,
) -> PyTree:
    """Return `jax.vmap(fn, 0, out_axes)(*xs)`, computed for a block of examples at a time.

    The batch is cut into `shards` equal parts, and a block has up to `most` examples from each.
    `loop` runs over the blocks, and `vmap` over each block's examples. `pad` is only for a function
    without effects that is not differentiated: a zero cotangent times an infinite slope is NaN.
    """
    own = len(xs[0]) // shards
    size = even_chunk_size(most, own) if pad else _dividing_size(most, own)
    steps = math.ceil(own / size) if pad else own // size
    looped = steps * size
    xs = [x.reshape(shards, own, *x.shape[1:]) for x in xs]

    def split(x: Array) -> Array:
        """Reshape the examples that the loop takes to `(steps, shards, size)`."""
        if looped > own:
            x = jnp.concatenate([x, jnp.repeat(x[:, -1:], looped - own, 1)], 1)
        return x[:, :looped].reshape(shards, steps, size, *x.shape[2:]).swapaxes(0, 1)

    def join(axis: int | None, y: Array, rest: Array | None = None) -> Array:
        """Undo `split` for a result, append the `rest`, and move the batch axis to `axis`."""
        if axis is None:
            return y[0]
        y = lax.collapse(y.reshape(steps, shards, size, *y.shape[2:]).swapaxes(0, 1), 1, 3)
        if rest is not None:
            y = jnp.concatenate([y, rest.reshape(shards, own - looped, *y.shape[2:])], 1)
        return jnp.moveaxis(lax.collapse(y[:, :own], 0, 2), 0, axis)

    def block(xs: list[Array]) -> PyTree:
        stacked = jax.tree.map(lambda _: 0, out_axes)
        return vmap(fn, out_axes=stacked)(*(lax.collapse(x, 0, 2) for x in xs))

    ys = loop(block, list(map(split, xs)))
    parts = [ys, block([x[:, looped:] for x in xs])] if looped < own else [ys]
    joined = map(join, axis_of_each_leaf(out_axes, ys), *map(jax.tree.leaves, parts))
    return jax.tree.unflatten(jax.tree.structure(ys), joined)


def _dividing_size(most: int, count: int) -> int:
    """Return the largest size from `most / 2` to `most` that divides `count`, or else `most`."""
    return next((n for n in range(most, (most - 1) // 2, -1) if count % n == 0), most)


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
