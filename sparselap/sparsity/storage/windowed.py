"""These products use only those derivatives of a sparse term that lie in the current chunk.

The numbers are picked before anything is multiplied, so that the work and the memory are those of
one window. Which ones to pick is a table made at trace time, with a row for each direction.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jax import Array, lax

from sparselap.sparsity.arrays.axes import expand, unravel
from sparselap.sparsity.arrays.barriers import cpu_barrier
from sparselap.sparsity.arrays.einsum import SLOT, Contraction, Factor, Labels, multiply_out
from sparselap.sparsity.arrays.gathers import gather, keep
from sparselap.sparsity.arrays.slots import FEW
from sparselap.sparsity.storage.alignment import into_every_slot, to_dense
from sparselap.sparsity.storage.directions import Directions
from sparselap.sparsity.storage.patterns import Matches, repeats

_NTH = "nth"  # This label counts the places in an index that hold one direction.


def in_window(index: np.ndarray, data: Array, directions: Directions) -> Array:
    """Scatter the sparse `data`, whose directions are `index`, to dense rows for one chunk.

    If those are 4 to 7, slots that hold the directions 2 and 5 give the rows 0, `data[1]`, 0 and 0.
    """
    if len(data) <= FEW:
        return to_dense(data, index, directions)
    labels = (SLOT, *range(data.ndim - 1))
    sizes = dict(zip(labels, np.broadcast_shapes(index.shape, data.shape), strict=True))
    spec = Contraction(labels[1:], (), labels)
    dense = multiply_in_window(index, Factor.of(data, labels), [], spec, sizes, directions)
    return expand(dense, (directions.slots, *dense.shape[1:]))


def multiply_in_window(
    index: np.ndarray,
    data: Factor,
    others: Sequence[Factor],
    spec: Contraction,
    sizes: Mapping[Hashable, int],
    directions: Directions,
) -> Array:
    """Multiply out `others` and the dense form of `data`, without ever making that form.

    `index` gives the directions of `data`, and has the labels `spec.left`. In `others` and
    `spec.out`, `SLOT` runs over the window.
    """
    window = directions.window
    assert window
    wanted = np.arange(window.size * window.count)
    matches = Matches(index.ravel(), wanted.clip(max=directions.count), directions.count)
    holders = matches.slots(np.arange(max(matches.counts.max(), 1))[:, None]).T
    slots, *positions = unravel(holders.clip(0), index.shape)
    at: dict[Hashable, np.ndarray] = {
        label: p for label, p, n in zip(spec.left, positions, index.shape[1:], strict=True) if n > 1
    }
    own = at | {SLOT: (wanted % window.size)[:, None]}

    def picked(factor: Factor, where: Mapping[Hashable, np.ndarray]) -> Factor:
        """Gather `factor` at the positions `where`, for the window's directions alone."""
        rest = [label for label in factor.labels if label not in where]
        if len(rest) == len(factor.labels):
            return factor
        ones = (None,) * len(rest)
        coordinates = {a: where[x][..., *ones] for a, x in enumerate(factor.labels) if x in where}
        kept = {axis: 2 + n for n, axis in enumerate(factor.axes(rest))}
        array = gather(factor.array, coordinates, kept, window.cut)
        return Factor(array, (SLOT, _NTH, *rest), factor.right)

    data = Factor.of(*picked(data, at | {SLOT: slots}))
    if (holders < 0).any():
        labels: Labels = (SLOT, _NTH, *(x for x in data.labels if x not in (SLOT, _NTH)))
        found = Factor.of(window.cut(holders >= 0), (SLOT, _NTH)).arranged(labels)
        # Fused into a large product, the select would keep XLA from vectorising it.
        data = Factor.of(cpu_barrier(keep(data.arranged(labels), found)), labels)
    factors = [data, *(Factor.of(*picked(f, own)) if at.keys() & f.labels else f for f in others)]
    own_sizes = {x: n for x, n in sizes.items() if x not in at}
    own_sizes |= {SLOT: window.size, _NTH: holders.shape[1]}
    if at.keys().isdisjoint(spec.out):
        return multiply_out(factors, spec.out, own_sizes, spec)

    # Each product is added to the output element that its number came from.
    rest = tuple(label for label in spec.out if label not in own)
    products = multiply_out(factors, (SLOT, _NTH, *rest), own_sizes, spec)
    products = expand(products, (window.size, holders.shape[1], *products.shape[2:]))
    placed = [label for label in spec.out if label in at]
    grid, ones = [sizes[label] for label in placed], (1,) * len(rest)
    out = Directions(math.prod(grid))
    targets = np.ravel_multi_index([at[label] for label in placed], grid)
    targets = np.where(holders < 0, out.count, targets).astype(np.int32)
    products, held = products.swapaxes(0, 1), window.cut(targets).T.reshape(-1, window.size, *ones)
    if SLOT not in spec.out:  # Part of a Laplacian. A gather in place of this scatter is slower.
        sent = to_dense(lax.collapse(products, 0, 2), lax.collapse(held, 0, 2), out)
    elif repeats(targets.T, out.count):
        sent = to_dense(products, held, out)
    else:
        every = np.arange(out.count).reshape(-1, 1, *ones)
        sent = into_every_slot(products, held, every, out.count, distinct=True)
    labels = (*placed, *[SLOT] * (SLOT in spec.out), *rest)
    return Factor(sent.reshape(*grid, *sent.shape[1:]), labels).arranged(spec.out)
