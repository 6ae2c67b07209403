import pytest

from tests.cases import CASES
from tests.effort import in_turn
from tests.oracle import assert_agrees, reference


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_the_default_and_other_settings(name):
    fn, args = CASES[name]
    expected = reference(fn, *args, reverse="custom_vjp" in name)
    for threshold, chunk_size in [("auto", None), *in_turn([(0, None), (4, None), ("auto", 2)])]:
        assert_agrees(fn, *args, thresholds=[threshold], expected=expected, chunk_size=chunk_size)
