"""How a Jacobian comes to hold a list of entries, and how it leaves that form.

Beside its entries it keeps terms, such as each row's own directions. The entries are zero along
every direction that an indexed term holds anywhere in their row, so nothing cancels after it is
squared.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity import policy
from sparselap.sparsity.addition import add
from sparselap.sparsity.annex.entries import Entries, distinct, entries_of
from sparselap.sparsity.annex.hubs import hubs_of
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.forms import densify, pack
from sparselap.sparsity.jacobian import Jacobian, Shape, from_dense
from sparselap.sparsity.masks import Mask, cover, repeats, shrink
from sparselap.sparsity.pointwise import select
from sparselap.sparsity.slots import keep, laid_along, place, scatter_add
from sparselap.sparsity.terms import Term


def without_entries(jacobian: Jacobian) -> Jacobian:
    return jacobian._without_annex if entries_of(jacobian) else jacobian


def array_of(entries: Entries) -> Array:
    return densify(entries.data)[0]


def as_data(array: Array) -> Jacobian:
    return from_dense(Directions(1), array[None])


def unlisted(jacobian: Jacobian) -> Jacobian:
    """The same Jacobian without entries, and so dense."""
    if not (entries := entries_of(jacobian)):
        return jacobian
    directions, size = jacobian.directions, jacobian.shape[entries.axis]
    slots = directions.dense_slots(entries.directions)
    dense = entries.landed(array_of(entries), entries.axis, slots, directions.slots, size)
    return add(without_entries(jacobian), from_dense(directions, dense))


def row_cover(jacobian: Jacobian, axis: int) -> Mask | None:
    """The directions that the indexed terms hold anywhere in each row."""
    masks = jacobian._masks
    return cover(masks, [a for a in range(len(jacobian.shape)) if a != axis]) if masks else None


def is_clear_of(jacobian: Jacobian, mask: Mask | None) -> bool:
    """Whether its entries are known to be zero along the directions of `mask`, a `row_cover`."""
    assert jacobian._annex is not None
    if not (mask and (own := row_cover(jacobian, jacobian._annex.axis))):
        return mask is None
    return own.covers(mask)


def separated(terms: Jacobian, entries: Entries) -> Jacobian:
    """The sum of both, in which the terms have taken over the entries that they overlap."""
    axis, directions = entries.axis, terms.directions
    if not (home := row_cover(terms, axis)):
        return entries.beside(terms)
    size, array = terms.shape[axis], array_of(entries)
    if (
        policy.too_wide(directions, home.width)
        or home.width * len(entries) > array.size + size * directions.count
    ):
        return add(terms, unlisted(entries.beside(terms._with([]))))
    held = entries.read(directions.resolved(home.index.reshape(home.width, -1)), 1)
    hits = held == entries.directions
    slots = jnp.where(hits.any(0), hits.argmax(0).astype(np.int32), -1)
    moved = Term.of(home, entries.landed(array, axis, slots, home.width, size))
    left = as_data(keep(array, laid_along(slots < 0, axis, array.ndim)))
    return entries.holding(left).beside(add(terms, terms._with([moved])))


def listed(
    rows: Array, directions: Array, array: Array, axis: int, size: int, count: int
) -> Entries:
    """From entries that may repeat. One is unused if its row is `size` or its direction `count`."""
    used = (rows < size) & (directions < count)
    rows, directions = jnp.where(used, rows, size), jnp.where(used, directions, 0)
    rows, directions, to = distinct(rows.astype(np.int32), directions.astype(np.int32), size)
    kept = {other: other for other in range(array.ndim) if other != axis}
    array = keep(array, laid_along(used, axis, array.ndim))
    total = scatter_add(array, array.shape, {axis: laid_along(to, axis, array.ndim)}, kept)
    return Entries(rows, directions, as_data(total), axis, tuple(range(size)), object())


def sum_of_lists(lists: Sequence[Entries], size: int, count: int) -> Entries:
    """The sum of lists along one axis of `size` rows."""
    groups: list[Entries] = []
    for entries in lists:
        for i, other in enumerate(groups):
            if both := _aligned_sum(other, entries):
                groups[i] = both
                break
        else:
            groups.append(entries)
    if len(groups) == 1:
        return groups[0]
    rows = jnp.concatenate([jnp.where(x.in_use(), x.rows, size) for x in groups])
    array = jnp.concatenate(list(map(array_of, groups)), groups[0].axis)
    directions = jnp.concatenate([x.directions for x in groups])
    return listed(rows, directions, array, groups[0].axis, size, count)


def _aligned_sum(a: Entries, b: Entries) -> Entries | None:
    """Entry by entry, if each entry has one row in both, and each row one first row."""
    if a.origin is not b.origin:
        return None
    first, second = np.array(a.places), np.array(b.places)
    places = np.maximum(first, second)
    taken = places[places >= 0]
    if ((first != second) & (first >= 0) & (second >= 0)).any() or len(set(taken)) < len(taken):
        return None
    joined = tuple(places.tolist())
    rank = len(a.data.shape)
    parts = (x.data if x.places == joined else select(x.data, x.in_use(rank)) for x in (a, b))
    return replace(a, places=joined, data=add(*parts))


def sum_edges(
    jacobian: Jacobian,
    shape: Shape,
    axis: int,
    targets: Array,
    kept: Mapping[int, int],
    name: Hashable,
) -> Jacobian | None:
    """The sum of edges by their `targets` along `axis` of `shape`; None if entries would not pay.

    The result's other axes are the edges' `kept` ones. A target of `shape[axis]` is dropped. What
    the edges gathered by coordinates of the same `name` lands in its own row, and stays a term.
    """
    directions, size = jacobian.directions, shape[axis]
    masks = jacobian._masks
    edges = [a for a in range(len(jacobian.shape)) if a not in kept.values()]
    if not directions.ledger or hubs_of(jacobian) or not masks or len(masks) < len(jacobian._terms):
        return None
    if not policy.too_wide(directions, cover(masks, edges).width) and not directions.aliases:
        return None  # All edges together have few directions, so every row can hold them all.
    mask = cover(masks, list(kept.values()))
    grid = [1 if a in kept.values() else n for a, n in enumerate(jacobian.shape)]
    index = np.broadcast_to(mask.index, (mask.width, *grid)).reshape(mask.width, -1)
    columns = [directions.ledger.column((name,), slot, size) for slot in index]
    own = [k for k, column in enumerate(columns) if column is not None]
    home = np.array([columns[k] for k in own], np.int32).reshape(len(own), size)
    own = [] if repeats(home, directions.count) else own
    loose = np.flatnonzero(
        (index < directions.count) & ~np.isin(np.arange(mask.width), own)[:, None]
    )
    if policy.too_many_entries(directions, len(loose), size):
        return None
    order = [*edges, *(kept[a] for a in sorted(kept))]
    data = pack(jacobian, mask).transpose(0, *(a + 1 for a in order))
    data = data.reshape(mask.width, index.shape[1], *data.shape[len(edges) + 1 :])
    targets = jnp.broadcast_to(targets, grid).ravel()
    terms = Jacobian(directions, shape, jacobian.dtype)
    if own:
        terms = terms._with([_own_term(data[np.array(own)], targets, home, axis, directions)])
    if not len(loose):
        return terms
    array = jnp.moveaxis(_rows(data.reshape(-1, *data.shape[2:]), loose), 0, axis)
    rows = _rows(jnp.tile(targets, mask.width), loose)
    held = jnp.asarray(directions.resolved(index.ravel()[loose]))
    return separated(terms, listed(rows, held, array, axis, size, directions.count))


def _rows(array: Array, chosen: np.ndarray) -> Array:
    run = chosen[-1] - chosen[0] + 1 == len(chosen)
    return array[chosen[0] : chosen[-1] + 1] if run else array[chosen]


def _own_term(
    data: Array, targets: Array, home: np.ndarray, axis: int, directions: Directions
) -> Term:
    """`data` is `(slots, edges, ...)`, and `home` has each slot's direction in each row."""
    rank, size = data.ndim - 1, home.shape[1]
    total = jnp.zeros_like(data, shape=(len(data), size, *data.shape[2:]))
    total = jnp.moveaxis(total.at[:, targets].add(data, mode="drop"), 1, axis + 1)
    mask = Mask(shrink(place(home, [axis], rank)), directions.count)
    return Term.of(mask, keep(total, mask.used)).deduplicated(directions)
