"""These are the rules for sparse matrices, and for scatters such as `x.at[i].add(u)`.

With static indices, each update's directions go to its target at trace time. With traced ones, a
sum over a list of edges stays sparse through `sparsity.traced_segment_sum`, and any other gives
each target all the directions that it might get.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.jet import Jet, Loss, Result, lossy
from sparselap.interpreter.rules.addressing import Addressing, Indices
from sparselap.interpreter.rules.derivatives import through_jvp
from sparselap.interpreter.rules.gathers import coordinate_names
from sparselap.interpreter.rules.generic import nested_jvp
from sparselap.interpreter.rules.in_place import guarded
from sparselap.interpreter.rules.linear import linear_jets
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Edges, Jacobian


def _addressing(site: Site) -> Addressing:
    """Return how the scatter's updates map into its operand."""
    return Addressing(site.shape, site.node.inputs[2].shape, *site.params["dimension_numbers"])


def _located(site: Site, indices: Indices) -> tuple[dict[int, Indices], Indices]:
    """Return the coordinates at which each update lands, and whether it lands or is dropped."""
    coordinates, inside = _addressing(site).locate(indices)
    clips = site.params["mode"] == lax.GatherScatterMode.CLIP
    return coordinates, np.ones((1,) * inside.ndim, bool) if clips else inside


def _edges(site: Site, indices: np.ndarray) -> Edges:
    """Return the source and the target of each update that lands, for static `indices`."""
    addressing, (coordinates, lands) = _addressing(site), _located(site, indices)
    shape = [
        1 if axis in addressing.uncut.values() else n for axis, n in enumerate(addressing.shape)
    ]
    flat: Indices = np.zeros(shape, np.int64)
    for axis, at in coordinates.items():
        flat = flat * site.shape[axis] + at
    sources = np.flatnonzero(np.broadcast_to(lands, shape))
    return Edges(addressing.shape, site.shape, sources, np.ravel(flat)[sources], addressing.uncut)


def _add(site: Site, operand: Jet, indices: Jet, updates: Jet) -> Sequence[Result]:
    """Add the updates' derivatives to the operand's, or subtract them, where the updates land."""
    jacobians, loss = [operand.jacobian], None
    if not (updates.jacobian.is_zero or 0 in site.shape):
        if (known := site.static(1)) is not None:
            landed = sparsity.static_segment_sum(updates.jacobian, _edges(site, known))
        else:
            landed, loss = _at_run_time(site, indices.value, updates.jacobian)
        jacobians.append(sparsity.scale(landed, -1) if site.node.name == "scatter-sub" else landed)
    return lossy(loss, linear_jets(site, (operand, indices, updates), sparsity.add(*jacobians)))


def _at_run_time(site: Site, indices: Array, updates: Jacobian) -> tuple[Jacobian, Loss | None]:
    """Return the Jacobian of updates that are summed by traced `indices`, and why it may be wider
    than the true one."""
    addressing, (coordinates, lands) = _addressing(site), _located(site, indices)
    listable = len(coordinates) == 1 or (coordinates and updates.directions.for_matrix)
    if listable and addressing.independent == addressing.uncut:
        axis = max(coordinates, key=site.shape.__getitem__)
        # `segment_sum` drops a negative index, so it does not matter where a gather read for it.
        drops = site.params["mode"] != lax.GatherScatterMode.CLIP
        name = coordinate_names(site.node.inputs[1], addressing, wrap=drops)[axis]
        targets = jnp.where(lands, coordinates[axis], site.shape[axis])
        spread, kept = updates, dict(addressing.uncut)
        # A list has rows along one axis. Along any other, an update is zero but at its place.
        for other in (a for a in coordinates if a != axis):
            rank, size = len(spread.shape), site.shape[other]
            here = coordinates[other].reshape(*targets.shape, 1) == np.arange(size)
            spread = sparsity.broadcast(spread, (*spread.shape, size), range(rank))
            spread, kept[other], targets = sparsity.select(spread, here), rank, targets[..., None]
        if summed := sparsity.traced_segment_sum(spread, site.shape, axis, targets, kept, name):
            return summed, None
    landing = sparsity.select(updates, lands)
    landed = sparsity.scatter(
        landing, site.shape, coordinates, addressing.uncut, addressing.independent
    )
    return landed, "index"


def _set_or_multiply(site: Site, operand: Jet, indices: Jet, updates: Jet) -> Sequence[Result]:
    """Differentiate `x.at[i].set(u)` or `x.at[i].multiply(u)`."""
    operands, addressing = (operand, indices, updates), _addressing(site)
    sets = site.node.name == "scatter"
    known, applies = site.static(1), sets and site.params["update_jaxpr"]
    if known is None or applies:
        if sets and not applies and site.interpreter.directions.for_matrix and updates.value.size:
            return site.interpret(partial(_set_by_reading, site), *operands)
        axes = addressing.independent
        return nested_jvp(
            site,
            *operands,
            inputs=[list(axes), (), list(axes.values())],
            outputs=[list(axes)],
            loss="index" if known is None else "primitive",
        )
    if 0 in (*site.shape, *addressing.shape):
        return linear_jets(site, operands, operand.jacobian)
    edges = _edges(site, known)
    if len(np.unique(edges.targets)) < len(edges.targets):
        return through_jvp(site, *operands)  # JAX's rule decides between duplicates.
    if not sets:
        numbers, mode = site.params["dimension_numbers"], site.params["mode"]

        def multiply(a: Array, at: Array, b: Array) -> Array:
            return a * lax.scatter(jnp.ones_like(a), at, b, numbers, mode=mode)

        return site.interpret(multiply, *operands)
    landed = sparsity.static_segment_sum(updates.jacobian, edges)
    old = sparsity.select(operand.jacobian, edges.degrees == 0)
    return linear_jets(site, operands, sparsity.add(old, landed))


def _set_by_reading(site: Site, old: Array, indices: Array, updates: Array) -> Array:
    """Compute `x.at[i].set(u)` as a gather from `u`, which stays sparse if `i` is traced."""
    numbers, mode = site.params["dimension_numbers"], site.params["mode"]
    positions = jnp.arange(updates.size, dtype=np.int32).reshape(updates.shape)
    source = lax.scatter(jnp.full(old.shape, -1, np.int32), indices, positions, numbers, mode=mode)
    return jnp.where(source < 0, old, updates.ravel()[jnp.maximum(source, 0)])


def _extreme(site: Site, *operands: Jet) -> Sequence[Result]:
    """Differentiate `x.at[i].max(u)` or `.min(u)` by JAX's rule, which decides between ties."""
    if 0 in (*site.shape, *_addressing(site).shape):
        return linear_jets(site, operands, operands[0].jacobian)
    return through_jvp(site, *operands)


def _sparse_dot(site: Site, *operands: Jet) -> Sequence[Result]:
    """Differentiate a `BCOO` matrix times an array, written as a gather and a segment sum."""
    (columns, summed), (batch, along) = site.params["dimension_numbers"]
    entries, positions, _ = (value.shape for value in site.node.inputs)
    dtype, rank = site.node.outputs[0].dtype, len(entries) - 1  # `vmap` adds batch axes.
    columns = [axis - rank for axis in columns]
    free = [axis for axis in range(positions[-1]) if axis not in columns]
    all_batched = list(batch) == list(range(rank)) and len(positions) == rank + 2
    if not (all_batched and columns and free and entries[-1]):
        return nested_jvp(site, *operands)

    def product(data: Array, indices: Array, array: Array) -> Array:
        heard = array.at[tuple(indices[:, axis] for axis in columns)].get(mode="fill", fill_value=0)
        messages = (data.reshape(-1, *(1,) * (heard.ndim - 1)) * heard).astype(dtype)
        targets = tuple(indices[:, axis] for axis in free)
        return jnp.zeros(site.shape[rank:], dtype).at[targets].add(messages, mode="drop")

    def batched(data: Array, indices: Array, array: Array) -> Array:
        """Map the product over the batch axes, sharing `data` or `indices` where they broadcast."""
        array = jnp.moveaxis(array, (*along, *summed), range(rank + len(summed)))
        shared = [[a for a in range(rank) if x.shape[a] != array.shape[a]] for x in (data, indices)]
        mapped: Callable[..., Array] = product
        for axis in reversed(range(rank)):
            mapped = jax.vmap(mapped, (*(None if axis in axes else 0 for axes in shared), 0))
        return mapped(data.squeeze(shared[0]), indices.squeeze(shared[1]), array)

    return site.interpret(batched, *operands)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("scatter", "scatter-mul"), guarded(_set_or_multiply, update=2)),
    **dict.fromkeys(("scatter-add", "scatter-sub"), guarded(_add, update=2)),
    **dict.fromkeys(("scatter-max", "scatter-min"), guarded(_extreme, update=2)),
    "bcoo_dot_general": _sparse_dot,
}
