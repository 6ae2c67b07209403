"""The policy decides when a Jacobian turns dense. Its factors were measured on a CPU.

A sparse term of width `w` costs `w / D` of a dense one, for `D` directions. So the threshold
"auto" keeps it until `w` reaches `D`, or `D / 2` in windows. A term of up to `FEW` slots is moved
by selects. A wider one turns dense sooner in the cases that the functions here describe.
"""

from collections.abc import Hashable, Sequence
from itertools import combinations
from numbers import Integral

from sparselap.sparsity.arrays.slots import FEW
from sparselap.sparsity.storage.directions import Directions

# On stencils, fetching a number through an index adds the time of this many numbers.
_LOOKUP = 2
# On attention, a slot that is matched for each pair of rows takes the time of this many dense ones.
_MATCHING, _MATCHING_AT_RUN_TIME = 2, 32
# An entry of a COO list is gathered and scattered, which takes the time of this many dense rows.
_ENTRY = 2
# A hub is dense past this share of the directions.
_HUB_SHARE = 1 / 8
# In a matrix, a row is wide past this many entries, and a hub past this many times the mean too.
_WIDE, _STANDING_OUT = 32, 4


def too_wide(directions: Directions, width: int, lookups: int = 0) -> bool:
    """Say whether a sparse term with `width` derivatives for each element should be dense.

    `lookups` counts the entries of an index that the operation reads to fill one slot. A dense term
    stays dense, so what a small operation saves by it, a large one further on would pay many times.
    "auto" therefore prices both forms at the size `N` of the function's largest array, and chooses
    dense if `width · (N + 2 lookups) > D · N`.
    """
    directions.listen(width)
    threshold, count, largest = directions.threshold, directions.count, directions.largest
    if threshold is None:
        return False
    if directions.for_matrix:
        return width > count  # Only aliases can make it so.
    if width >= count:
        return True
    if not isinstance(threshold, str):
        return width > (threshold if isinstance(threshold, Integral) else threshold * count)
    if directions.window and 2 * width > count:
        return True  # Windows are there to save memory, and only dense terms have them.
    fetching = _LOOKUP * lookups if width > FEW else 0
    return width * (largest + fetching) > count * largest


def too_many_entries(directions: Directions, entries: int, rows: int) -> bool:
    """Say whether a COO list should be dense, going by its mean number of entries in a row."""
    effort = _ENTRY if directions.threshold == "auto" else 1
    return too_wide(directions, -(-effort * entries // rows))


def dense_beats_several(directions: Directions, widths: Sequence[int], effort: int = 1) -> bool:
    """Say whether one dense term is cheaper than sparse terms of these `widths` together.

    Terms whose directions change along different axes, as those of h[i] + h[j] do, are not merged,
    so their widths add up. Each of their slots takes `effort` times the work of a dense one.
    """
    several = len(widths) > 1 and max(widths) > FEW
    return directions.threshold == "auto" and several and effort * sum(widths) >= directions.count


def dense_beats_matching(directions: Directions, widths: Sequence[int], aliased: bool) -> bool:
    """Say whether the terms of a dot such as q[i] · k[j] should turn dense before it.

    One term's directions change with i and the other's with j, so their slots are compared for each
    pair, while dense terms meet in one dot. With aliases, each comparison needs a look-up too.
    """
    return dense_beats_several(directions, widths, _MATCHING_AT_RUN_TIME if aliased else _MATCHING)


def dense_beats_matching_aliases(
    directions: Directions, terms: Sequence[tuple[int, set[Hashable]]]
) -> bool:
    """Say whether terms with traced patterns should turn dense rather than be compared.

    Each term is given as its width and the axes along which its directions change. Matching is
    costly only if two terms each have such an axis that the other lacks.
    """
    pairs = any(a - b and b - a for (_, a), (_, b) in combinations(terms, 2))
    return pairs and dense_beats_matching(directions, [width for width, _ in terms], True)


def dense_beats_expanding(directions: Directions, width: int, beside: int) -> bool:
    """Say whether a broadcast sparse term should turn dense when added to one of width `beside`.

    Merging the two would expand it, as the mean in a causal softmax would be expanded to the
    logits' shape. A dense term keeps its small `data`.
    """
    wide = width > max(FEW, 2 * beside) and 2 * width > directions.count
    return directions.threshold == "auto" and wide


def dense_beats_copies(directions: Directions, width: int, copies: int) -> bool:
    """Say whether one dense term is cheaper than `copies` sparse ones of `width` slots.

    A sparse convolution gathers a copy of its image for each tap, and a dense one makes none.
    """
    costly = directions.threshold == "auto" and width * copies > 2 * directions.count
    return costly or too_wide(directions, width)


def dense_beats_a_hub(directions: Directions, width: int) -> bool:
    """Say whether a graph's few widest rows, of this `width`, should be stored dense.

    A hub is often sent back along its edges, as a softmax's sum is. A dense one is then only
    broadcast, while a sparse one is copied for each edge.
    """
    return directions.threshold == "auto" and width > _HUB_SHARE * directions.count


def stands_out(width: int, mean: float) -> bool:
    """Say whether rows of a matrix with this `width` should be hubs, among rows of this `mean`."""
    return width > max(_WIDE, _STANDING_OUT * mean)


def too_wide_to_expand(width: int, size: int) -> bool:
    """Say whether a matrix's term of this `width` should stay shared among `size` elements."""
    return min(width, size) > _WIDE**2
