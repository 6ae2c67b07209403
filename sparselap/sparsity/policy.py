"""When a Jacobian turns dense. The factors were measured on a CPU."""

from collections.abc import Hashable, Sequence
from itertools import combinations
from numbers import Integral

from sparselap.sparsity.directions import Directions

# Up to this many slots, a select or an add for each beats a gather or a reduction: it fuses.
FEW = 8
# On stencils, fetching a number through an index adds the time of this many numbers.
_LOOKUP = 2
# On attention, a slot that is matched for each pair of rows takes the time of this many dense ones.
_MATCHING, _MATCHING_AT_RUN_TIME = 2, 32
# An entry of a list is gathered and scattered, which takes the time of this many dense rows.
_ENTRY = 2
# A hub is dense past this share of the directions.
_HUB_SHARE = 1 / 8


def too_wide(directions: Directions, width: int, lookups: int = 0) -> bool:
    """Whether an indexed term with `width` slots should be stored dense.

    `lookups` counts the entries of an index that the operation reads to fill one slot. A dense term
    stays dense, so what a small operation saves by it, a large one further on would pay many times.
    `"auto"` therefore prices both forms at the function's largest array.
    """
    directions.listen(width)
    threshold, count, largest = directions.threshold, directions.count, directions.largest
    if threshold is None:
        return False
    if width >= count:
        return True
    if not isinstance(threshold, str):
        return width > (threshold if isinstance(threshold, Integral) else threshold * count)
    if directions.window and 2 * width > count:
        return True  # Windows are there to save memory, and only dense terms have them.
    fetching = _LOOKUP * lookups if width > FEW else 0
    return width * (largest + fetching) > count * largest


def too_many_entries(directions: Directions, entries: int, rows: int) -> bool:
    """A list has no one width, so its mean width is held against the threshold."""
    effort = _ENTRY if directions.threshold == "auto" else 1
    return too_wide(directions, -(-effort * entries // rows))


def dense_beats_several(directions: Directions, widths: Sequence[int], effort: int = 1) -> bool:
    """Terms that follow different axes, as those of h[i] + h[j] do, stay apart, so their widths
    add up. Each of their slots takes `effort` times the work of a dense one."""
    several = len(widths) > 1 and max(widths) > FEW
    return directions.threshold == "auto" and several and effort * sum(widths) >= directions.count


def dense_beats_matching(directions: Directions, widths: Sequence[int], aliased: bool) -> bool:
    """In q[i] · k[j], one term's directions change with i and the other's with j, so their slots
    are compared for each pair, while dense terms meet in one dot. With aliases, two terms of width
    27 cost as much as 32 · 54 dense slots."""
    return dense_beats_several(directions, widths, _MATCHING_AT_RUN_TIME if aliased else _MATCHING)


def dense_beats_matching_aliases(
    directions: Directions, terms: Sequence[tuple[int, set[Hashable]]]
) -> bool:
    """`dense_beats_matching`, if two of the terms follow different axes. Each is given as its
    width and the axes along which its directions change."""
    pairs = any(a - b and b - a for (_, a), (_, b) in combinations(terms, 2))
    return pairs and dense_beats_matching(directions, [width for width, _ in terms], True)


def dense_beats_expanding(directions: Directions, width: int, beside: int) -> bool:
    """To merge with a term of the width `beside`, a broadcast indexed term is expanded, as the mean
    in a causal softmax would be to the logits' shape. A dense one keeps its small `data`."""
    wide = width > max(FEW, 2 * beside) and 2 * width > directions.count
    return directions.threshold == "auto" and wide


def dense_beats_copies(directions: Directions, width: int, copies: int) -> bool:
    """A sparse convolution gathers a copy of its image for each tap. A dense one makes none."""
    costly = directions.threshold == "auto" and width * copies > 2 * directions.count
    return costly or too_wide(directions, width)


def dense_beats_a_hub(directions: Directions, width: int) -> bool:
    """A hub is sent along its edges, as a softmax's sum is. Dense, it keeps its small `data`."""
    return directions.threshold == "auto" and width > _HUB_SHARE * directions.count
