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

from sparselap.sparsity import hubs
from sparselap.sparsity.directions import Directions
from sparselap.sparsity.entries import Entries, distinct
from sparselap.sparsity.jacobian import Jacobian, Shape, from_dense, pack
from sparselap.sparsity.masks import Mask, cover, repeats, shrink
from sparselap.sparsity.rearrange import place
from sparselap.sparsity.slots import keep, laid_along, scatter_add
from sparselap.sparsity.terms import Term

# An entry is gathered and scattered, so it is priced at this many rows of a dense term.
_EFFORT = 2


def terms_of(jacobian: Jacobian) -> Jacobian:
    return replace(jacobian, _entries=None) if jacobian._entries else jacobian


def array_of(entries: Entries) -> Array:
    return hubs.densify(entries.data)[0]


def as_data(array: Array) -> Jacobian:
    return from_dense(Directions(1), array[None])


def attached(terms: Jacobian, entries: Entries) -> Jacobian:
    """`entries` are already zero wherever the indexed `terms` reach."""
    if not entries or max(entries.places) < 0 or 0 in terms.shape:
        return terms
    return replace(hubs.whole(terms), _entries=entries)


def unlisted(jacobian: Jacobian) -> Jacobian:
    """The same Jacobian without entries, and so dense."""
    if not (entries := jacobian._entries):
        return jacobian
    directions, size = jacobian.directions, jacobian.shape[entries.axis]
    slots = directions.dense_slots(entries.directions)
    dense = entries.landed(array_of(entries), entries.axis, slots, directions.slots, size)
    return hubs.add(terms_of(jacobian), from_dense(directions, dense))


def too_many(directions: Directions, entries: int, rows: int) -> bool:
    """A threshold is held against the mean width."""
    effort = _EFFORT if directions.threshold == "auto" else 1
    return directions.too_wide(-(-effort * entries // rows))


def row_cover(jacobian: Jacobian, axis: int) -> Mask | None:
    """The directions that the indexed terms hold anywhere in each row."""
    masks = [term.mask for term in jacobian._terms if term.mask]
    return cover(masks, [a for a in range(len(jacobian.shape)) if a != axis]) if masks else None


def is_clear_of(jacobian: Jacobian, mask: Mask | None) -> bool:
    """Whether its entries are known to be zero along the directions of `mask`, a `row_cover`."""
    assert jacobian._entries
    if not (mask and (own := row_cover(jacobian, jacobian._entries.axis))):
        return mask is None
    return own.covers(mask)


def separated(terms: Jacobian, entries: Entries) -> Jacobian:
    """The sum of both, in which the terms have taken over the entries that they overlap."""
    axis, directions = entries.axis, terms.directions
    if not (home := row_cover(terms, axis)):
        return attached(terms, entries)
    size, array = terms.shape[axis], array_of(entries)
    if (
        directions.too_wide(home.width)
        or home.width * len(entries) > array.size + size * directions.count
    ):
        return hubs.add(terms, unlisted(attached(terms._with([]), entries)))
    held = entries.read(directions.resolved(home.index.reshape(home.width, -1)), 1)
    hits = held == entries.directions
    slots = jnp.where(hits.any(0), hits.argmax(0).astype(np.int32), -1)
    moved = Term(home, entries.landed(array, axis, slots, home.width, size))
    left = as_data(keep(array, laid_along(slots < 0, axis, array.ndim)))
    return attached(hubs.add(terms, terms._with([moved])), replace(entries, data=left))


def listed(
    rows: Array, directions: Array, array: Array, axis: int, size: int, count: int
) -> Entries:
    """From entries that may repeat. One is dead if its row is `size` or its direction `count`."""
    alive = (rows < size) & (directions < count)
    rows, directions = jnp.where(alive, rows, size), jnp.where(alive, directions, 0)
    rows, directions, to = distinct(rows.astype(np.int32), directions.astype(np.int32), size)
    kept = {other: other for other in range(array.ndim) if other != axis}
    array = keep(array, laid_along(alive, axis, array.ndim))
    total = scatter_add(array, array.shape, {axis: laid_along(to, axis, array.ndim)}, kept)
    return Entries(rows, directions, as_data(total), axis, tuple(range(size)), object())


def united(lists: Sequence[Entries], size: int, count: int) -> Entries:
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
    rows = jnp.concatenate([jnp.where(x.live(), x.rows, size) for x in groups])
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
    parts = (x.data if x.places == joined else hubs.select(x.data, x.live(rank)) for x in (a, b))
    return replace(a, places=joined, data=hubs.add(*parts))


def by_edges(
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
    masks = [term.mask for term in jacobian._terms if term.mask]
    edges = [a for a in range(len(jacobian.shape)) if a not in kept.values()]
    if not directions.ledger or jacobian._hubs or not masks or len(masks) < len(jacobian._terms):
        return None
    if not directions.too_wide(cover(masks, edges).width) and not directions.aliases:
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
    if too_many(directions, len(loose), size):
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
    return Term(mask, keep(total, mask.used)).settled(directions)
