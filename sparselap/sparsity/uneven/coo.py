"""A COO list holds the rows of a Jacobian whose directions are known only at run time.

After a sum over a traced edge list, no row's width is known while tracing, but the total is. So the
Jacobian lists *entries*, each of which is one row's derivatives along one direction. A row cannot
be read twice, as a second round of messages does, since its number of entries is not known. Such
operations make the list dense.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap.sparsity.arrays.axes import (
    ArrayT,
    Shape,
    expand,
    inverse,
    laid_along,
    other_axes,
    reshape_groups,
    resized,
)
from sparselap.sparsity.arrays.einsum import Contraction
from sparselap.sparsity.arrays.gathers import gather, keep, pick, scatter_add, total
from sparselap.sparsity.operations.addition import add
from sparselap.sparsity.operations.blocks import times_blocks
from sparselap.sparsity.operations.concatenation import concatenate
from sparselap.sparsity.operations.contraction import constant_for, contract, for_product
from sparselap.sparsity.operations.forms import as_terms, densify
from sparselap.sparsity.operations.indexing import take
from sparselap.sparsity.operations.inner import sum_of_products
from sparselap.sparsity.operations.measures import width
from sparselap.sparsity.operations.pointwise import scale, select
from sparselap.sparsity.operations.rearrange import broadcast, reshape
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.coo_index import CooIndex
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.jacobian import Entries, Gather, Jacobian, UnevenRows, from_dense
from sparselap.sparsity.storage.patterns import Pattern, cover
from sparselap.sparsity.storage.terms import Term


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CooList(UnevenRows):
    """In a COO list, `index` gives each entry's row and direction, and `data` its numbers.

    `data` is a Jacobian along a single direction, with the entries in place of the rows. An unused
    entry may hold any numbers. The entries are zero along every direction that a sparse term
    beside them holds anywhere in their row, so nothing cancels after it is squared.
    """

    index: CooIndex
    rows_are_traced = True

    @classmethod
    def of(
        cls, rows: Array, directions: Array, array: Array, axis: int, size: int, of: Directions
    ) -> "CooList":
        """List the entries that lie along `axis` of `array`, and add up those that repeat.

        An entry is unused if its row is `size` or its direction is `of.count`. A matrix may have
        repeats, which saves a sort.
        """
        used, rank = (rows < size) & (directions < of.count), array.ndim
        rows = jnp.where(used, rows, size).astype(np.int32)
        directions = jnp.where(used, directions, 0).astype(np.int32)
        array = keep(array, laid_along(used, axis, rank))
        if of.for_matrix:
            index = CooIndex(rows, directions, tuple(range(size)), object())
            return cls(axis, _as_data(array), index)
        index, to = CooIndex.of(rows, directions, size)
        at = {axis: laid_along(to, axis, rank)}
        return cls(
            axis, _as_data(scatter_add(array, array.shape, at, other_axes(axis, rank))), index
        )

    @property
    def array(self) -> Array:
        """These are the entries' numbers as a plain array."""
        return densify(self.data)[0]

    def read(self, array: ArrayT, axis: int) -> ArrayT:
        """Take each entry's row of `array`, unless it broadcasts along `axis`."""
        return pick(array, axis, self.index.rows)

    def only(self, chosen: np.ndarray, size: int) -> "CooList":
        """Keep the rows `chosen`. Other entries are zeroed, or `grad` would meet their NaNs."""
        index = self.index.moved(inverse(chosen, size))
        if len(chosen) == size:
            return replace(self, index=index)
        return replace(self, index=index)._with_unused_zeroed()

    def _with_unused_zeroed(self) -> "CooList":
        """Return the same list, with zeros in the entries that are not in use."""
        return self.holding(select(self.data, self.index.in_use(self.axis, len(self.data.shape))))

    def beside(self, terms: Jacobian) -> Jacobian:
        """Attach the list to `terms`, unless it is known to be empty."""
        if self.data.is_zero or max(self.index.row_map) < 0 or 0 in terms.shape:
            return terms
        return replace(terms, _uneven=self)

    def plus(self, terms: Jacobian) -> Jacobian:
        """Add this list to `terms`, which take over the entries that they overlap."""
        axis, directions = self.axis, terms.directions
        if directions.for_matrix or not (pattern := _row_pattern(terms, axis)):
            return self.beside(terms)
        size, array, slots = terms.shape[axis], self.array, pattern.width
        too_wide = policy.too_wide(directions, slots)
        if too_wide or slots * len(self.index) > array.size + size * directions.count:
            return as_terms(self.beside(terms))
        hits = (
            self.read(pattern.resolved(pattern.index.reshape(slots, -1)), 1)
            == self.index.directions
        )
        to = jnp.where(hits.any(0), hits.argmax(0).astype(np.int32), -1)
        taken = Term.of(pattern, self.index.sum_by_slot_and_row(array, axis, to, slots, size))
        rest = _as_data(keep(array, laid_along(to < 0, axis, array.ndim)))
        return self.holding(rest).beside(add(terms, terms._with([taken])))

    def _dense(self, array: Array, axis: int, size: int, directions: Directions) -> Array:
        """Scatter entries, which lie along `axis` of `array`, to dense slots and `size` rows."""
        slots = directions.dense_slots(self.index.directions)
        return self.index.sum_by_slot_and_row(array, axis, slots, directions.slots, size)

    def merged(self, terms: Jacobian) -> Jacobian:
        """Add the entries to `terms`, as a dense term."""
        dense = self._dense(self.array, self.axis, terms.shape[self.axis], terms.directions)
        return add(terms, from_dense(terms.directions, dense))

    def densify(self, terms: Jacobian) -> Array:
        """Return the sum of the entries and `terms` as a plain array."""
        return densify(self.merged(terms))

    def entries(self, rows: np.ndarray) -> Iterator[Entries]:
        """List each number of each entry. An unused one gets a column past every direction."""
        array, index = self.array, self.index
        columns = jnp.where(index.in_use(), index.directions, np.iinfo(np.int32).max)
        at = self.read(rows.astype(np.int32), self.axis), laid_along(columns, self.axis, array.ndim)
        flat = [jnp.broadcast_to(x, array.shape).ravel() for x in at]
        yield Entries(flat[0], flat[1], array.ravel(), np.arange(array.size))

    def as_list(self, terms: Jacobian) -> Jacobian:
        """Attach this list, as it is, to `terms`."""
        return self.beside(terms)

    def width(self, terms: Jacobian) -> int:
        """Return the width of `terms`, plus the mean number of entries in a row."""
        mean = -(-len(self.index) // len(self.index.row_map))
        return min(width(terms) + mean, terms.directions.count)

    def reshape(self, terms: Jacobian, shape: Shape) -> Jacobian:
        """Make the list dense and then reshape it, since its rows do not last.

        For a matrix, each entry is split instead, into one for each position along the axes that
        merge with the rows. The longest of the axes that those become has the new rows.
        """
        axis, before = self.axis, terms.shape
        if not terms.directions.for_matrix or before[axis] == 1:
            return reshape(self.merged(terms), shape)
        old, new = next(pair for pair in reshape_groups(before, shape) if axis in pair[0])
        sizes, parts = before[old.start : old.stop], shape[new.start : new.stop]
        flat = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
        flat = self.read(flat, axis - old.start)
        held = jnp.where(self.index.in_use(), self.index.directions, terms.directions.count)
        held = jnp.broadcast_to(laid_along(held, axis - old.start, len(old)), flat.shape).ravel()
        to = max(new, key=shape.__getitem__)
        spread = (*shape[: new.start], *resized((1,) * len(new), to - new.start, flat.size))
        array = self.array.reshape(*spread, *before[old.stop :])
        at = dict(zip(new, jnp.unravel_index(jnp.ravel(flat), parts), strict=True))
        for other in (a for a in new if a != to):
            positions = laid_along(np.arange(shape[other]), other, array.ndim)
            array = keep(array, laid_along(at[other], to, array.ndim) == positions)
        own = CooList.of(at[to], held, array, to, shape[to], terms.directions)
        return own.beside(reshape(terms, shape))

    def take(self, terms: Jacobian, gather: Gather) -> Jacobian:
        """Gather rows. The list survives if they are static and distinct, and else turns dense."""
        shape, coordinates, kept, where, names = gather
        at = coordinates[self.axis]
        if len(coordinates) > 1 or not (
            isinstance(at, np.ndarray) and 1 < len(np.unique(at)) == max(at.shape) == at.size
        ):
            return take(self.merged(terms), *gather)
        own, to = self.only(at.ravel(), terms.shape[self.axis]), int(np.argmax(at.shape))
        axes = [kept.get(axis, to) for axis in range(len(terms.shape))]
        own = own.holding(broadcast(own.data, own.data_shape(shape, to), axes), to)
        taken = own.beside(take(terms, shape, coordinates, kept, None, names))
        return taken if where is None else select(taken, where)

    def contract(self, terms: Jacobian, constant: Array | None, spec: Contraction) -> Jacobian:
        """Contract each entry with its row of `constant`, and add the results by direction."""
        summed, directions = contract(terms, constant, spec), terms.directions
        size = math.prod(summed.shape)
        if len(self.index) * size > directions.count * max(size, math.prod(terms.shape)):
            return contract(self.merged(terms), constant, spec)  # A matrix that mixes the rows.
        by_entry = replace(spec, out=(spec.left[self.axis], *spec.out))
        array = densify(contract(self.data, constant_for(self, constant, spec), by_entry))[0]
        return add(summed, from_dense(directions, self._dense(array, 0, 1, directions)[:, 0]))

    def times_blocks(self, terms: Jacobian, columns: np.ndarray, weights: Array) -> Jacobian:
        """Make one renamed and weighted copy of the list for each column of a block, and add."""
        axis, held = self.axis, self.index.directions
        lists = [
            CooList(
                axis,
                scale(self.data, laid_along(weight[held], axis, len(terms.shape))),
                replace(self.index, directions=jnp.asarray(column)[held], token=object()),
            )
            for column, weight in zip(columns, weights, strict=True)
        ]
        return _sum_of_lists(lists, terms).plus(times_blocks(terms, columns, weights))

    @classmethod
    def add(cls, jacobians: Sequence[Jacobian], cancelling: bool) -> Jacobian:
        """Add the terms and the lists on their own, unless the sum is better dense."""
        terms = add(*(jacobian._even for jacobian in jacobians), cancelling=cancelling)
        lists = [j._uneven for j in jacobians if isinstance(j._uneven, CooList)]
        if len(jacobians) == 1:
            return lists[0].beside(terms)
        return _joined(terms, jacobians, lists) or add(
            *map(as_terms, jacobians), cancelling=cancelling
        )

    @classmethod
    def concatenate(cls, pieces: Sequence[Jacobian], axis: int) -> Jacobian:
        """Move each piece's list to its place in the result, and add the lists up."""
        terms = concatenate([piece._even for piece in pieces], axis)
        ends, lists = np.cumsum([piece.shape[axis] for piece in pieces]).tolist(), []
        for piece, end in zip(pieces, ends, strict=True):
            own, start = piece._uneven, end - piece.shape[axis]
            if isinstance(own, CooList) and own.axis == axis:
                lists.append(replace(own, index=own.index.moved(np.arange(start, end))))
            elif isinstance(own, CooList):
                shapes = (resized(own.data.shape, axis, n) for n in (start, ends[-1] - end))
                before, after = (own.data._with([], shape) for shape in shapes)
                lists.append(own.holding(concatenate([before, own.data, after], axis)))
        if all(own.axis == axis for own in lists):  # No row is in two pieces, so nothing overlaps.
            return _sum_of_lists(lists, terms).beside(terms)
        return _joined(terms, pieces, lists) or concatenate(list(map(as_terms, pieces)), axis)

    @classmethod
    def inner(cls, left: Jacobian, right: Jacobian, spec: Contraction) -> Array | None:
        """Add the products of terms with terms, of the left list with all of `right`, and of the
        right list with the left terms."""
        left, right = for_product(left, right, spec)
        first = left._even
        parts = [sum_of_products(first, first if left is right else right._even, spec)]
        for own, other, form in (left, right, spec), (right, first, spec.swapped()):
            if isinstance(own._uneven, CooList):
                parts += own._uneven._inner_with(own._even, other, form)
        return total(*parts)

    def _inner_with(self, terms: Jacobian, other: Jacobian, spec: Contraction) -> Iterator[Array]:
        """Yield the summands of the inner product of this list, beside `terms`, with `other`.

        Each entry meets what `other` has along the entry's direction and in the entry's row.
        """
        directions, index, rank = terms.directions, self.index, len(terms.shape)
        label, data = spec.left[self.axis], self.data
        if directions.metric:
            ones = jnp.ones(len(index), jnp.finfo(data.dtype).dtype)
            weights = directions.metric.applied(ones, index.directions, None)
            data = scale(data, laid_along(weights, self.axis, rank))
        axis, out = spec.right.index(label), spec.out if label in spec.out else (label, *spec.out)
        shape = self.data_shape(other.shape, axis)

        def product(theirs: Jacobian) -> Array:
            """Multiply each entry by its counterpart in `theirs`, and add the products by row."""
            part, at = sum_of_products(data, theirs, replace(spec, out=out)), out.index(label)
            assert part is not None
            part = expand(part, self.data_shape(part.shape, at))
            if label in spec.out:
                return index.sum_by_row(part, at, terms.shape[self.axis])
            return keep(part, index.in_use(0, part.ndim)).sum(0)

        alike = (axis, len(other.shape)) == (self.axis, rank)
        disjoint = alike and _holds_rows_of(terms, other, axis)
        for term in other._terms:
            if not (term.pattern and disjoint):
                part = product(
                    _as_data(expand(self._read_term(term, axis, other.directions), shape))
                )
                yield part if term.pattern else directions.over_all_windows(part)
        if isinstance(theirs := other._uneven, CooList):
            same = theirs.index.token is index.token and theirs.index.row_map == index.row_map
            if same and theirs.axis == axis:
                yield product(theirs.data)
            else:
                yield product(_as_data(self._read_list(theirs, axis, other)))

    def _read_term(self, term: Term, axis: int, directions: Directions) -> Array:
        """Return what `term`, with its rows along `axis`, has at each entry's row and direction."""
        rank, wanted = term.data.ndim - 1, self.index.directions
        if term.pattern:
            held = self.read(term.pattern.resolved(term.pattern.index), axis + 1)
            hits = held == laid_along(wanted, axis + 1, rank + 1)
            return keep(self.read(term.product(), axis + 1), hits).sum(0)
        slots = directions.dense_slots(wanted)
        rows = self.index.rows if term.data.shape[axis + 1] > 1 else jnp.zeros_like(slots)
        at = {0: laid_along(slots.clip(0), axis, rank), axis + 1: laid_along(rows, axis, rank)}
        picked = gather(term.data, at, {other + 1: other for other in other_axes(axis, rank)})
        picked = picked if term.scale is None else picked * self.read(term.scale[0], axis)
        return keep(picked, laid_along(slots >= 0, axis, rank))

    def _read_list(self, theirs: "CooList", axis: int, other: Jacobian) -> Array:
        """Look up each entry's direction and row in `theirs`, the list of `other`.

        That list may run along another axis, as in Σ tr(M M). Each entry then meets a whole column,
        which a table of directions by rows finds, so that no list of triples is needed.
        """
        rank, size = len(other.shape), other.shape[theirs.axis]
        table = theirs.index.table(other.directions.count, size)
        rows = laid_along(self.index.rows, axis, rank)
        columns = rows if theirs.axis == axis else laid_along(jnp.arange(size), theirs.axis, rank)
        numbers = gather(table, {0: laid_along(self.index.directions, axis, rank), 1: columns}, {})
        at = {axis: rows, theirs.axis: numbers.clip(0)}
        return keep(
            gather(theirs.array, at, {a: a for a in range(rank) if a not in at}), numbers >= 0
        )


def _as_data(array: Array) -> Jacobian:
    """Wrap the entries' numbers as a Jacobian along a single direction."""
    return from_dense(Directions(1), array[None])


def _row_pattern(jacobian: Jacobian, axis: int) -> Pattern | None:
    """Return the directions that the sparse terms hold anywhere in each row along `axis`."""
    patterns = jacobian._patterns
    return cover(patterns, list(other_axes(axis, len(jacobian.shape)))) if patterns else None


def _holds_rows_of(jacobian: Jacobian, other: Jacobian, axis: int) -> bool:
    """Say whether, in each row, the sparse terms of `jacobian` hold all directions of `other`'s.

    A list beside the first is then known not to overlap the second's sparse terms either.
    """
    own, wanted = _row_pattern(jacobian, axis), _row_pattern(other, axis)
    return wanted is None or (own is not None and own.covers(wanted))


def _joined(
    terms: Jacobian, sources: Sequence[Jacobian], lists: Sequence[CooList]
) -> Jacobian | None:
    """Add up `terms` and `lists`, which come from `sources`. Return None if dense is better."""
    axis = lists[0].axis
    count = sum({own.index.token: len(own.index) for own in lists}.values())
    full = any(not term.pattern and term.data.shape[1:] == terms.shape for term in terms._terms)
    one_axis = all(own.axis == axis for own in lists)
    if full or not one_axis or policy.too_many_entries(terms.directions, count, terms.shape[axis]):
        return None
    summed = _sum_of_lists(lists, terms)
    disjoint = (_holds_rows_of(source, terms, axis) for source in sources if source._uneven)
    if terms.directions.for_matrix or all(disjoint):
        return summed.beside(terms)
    return summed.plus(terms)


def _sum_of_lists(lists: Sequence[CooList], like: Jacobian) -> CooList:
    """Add lists along one axis of a Jacobian `like`, and sort them again only if that is needed."""
    groups: list[CooList] = []
    for own in lists:
        for i, other in enumerate(groups):
            if (index := other.index.joined(own.index)) is not None:
                unmoved = (x.index.row_map == index.row_map for x in (other, own))
                pairs = zip((other, own), unmoved, strict=True)
                data = add(*(x.data if same else x._with_unused_zeroed().data for x, same in pairs))
                groups[i] = CooList(own.axis, data, index)
                break
        else:
            groups.append(own)
    if len(groups) == 1:
        return groups[0]
    axis = groups[0].axis
    size = like.shape[axis]
    rows = jnp.concatenate([jnp.where(x.index.in_use(), x.index.rows, size) for x in groups])
    array = jnp.concatenate([x.array for x in groups], axis)
    directions = jnp.concatenate([x.index.directions for x in groups])
    return CooList.of(rows, directions, array, axis, size, like.directions)
