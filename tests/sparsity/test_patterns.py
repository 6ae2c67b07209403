import numpy as np
import pytest

from sparselap.sparsity import Directions
from sparselap.sparsity.storage import policy
from sparselap.sparsity.storage.patterns import Matches, Pattern, cover, into_slots, union

pytestmark = pytest.mark.core


def test_into_slots_keeps_particle_order():
    assert into_slots(np.arange(4).reshape(1, 2, 2), [1]).tolist() == [[[0], [2]], [[1], [3]]]


def test_union_sorts_and_puts_unused_slots_last():
    assert union([np.array([[3, 1]]), np.array([[0, 1]])], 9).tolist() == [[0, 1], [3, 9]]


def test_filled_index_sees_through_unused_slots():
    columns_without_diagonal = np.where(np.eye(3, dtype=bool), 3, np.arange(3))[None]
    pattern = Pattern(columns_without_diagonal, 3)
    assert pattern.filled.tolist() == [[[0, 1, 2]]] and pattern.axes == {1}


def test_filled_index_never_names_a_direction_twice():
    assert Pattern(np.array([[0, 5], [5, 0]]), 5).filled.shape == (2, 2)


def test_cover_marks_what_no_pattern_holds_as_unused():
    pattern = Pattern(np.array([[[0, 1], [0, 4]]]), 4)
    assert cover([pattern], [1]).index[:, :, 0].T.tolist() == [[0, 1], [0, 4]]


def test_matches_count_repeats_and_ignore_unused_slots():
    matches = Matches(np.array([2, 7, 2, 0]), np.array([2, 1, 7]), 7)
    assert matches.counts.tolist() == [2, 0, 0]
    assert (matches.slots(0).tolist(), matches.slots(1).tolist()) == ([0, -1, -1], [2, -1, -1])


@pytest.mark.parametrize(
    ("threshold", "widest"), [(0, 0), (6, 6), (0.3, 30), ("auto", 99), (1.0, 99)]
)
def test_threshold(threshold, widest):
    directions = Directions(100, threshold)
    assert not policy.too_wide(directions, widest) and policy.too_wide(directions, widest + 1)
