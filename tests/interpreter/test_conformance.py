import pytest

from tests.cases import CASES
from tests.oracle import assert_agrees, reference


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_default_threshold(name):
    fn, args = CASES[name]
    assert_agrees(fn, *args, thresholds=["auto"], reverse="custom_vjp" in name)


@pytest.mark.parametrize("name", CASES)
def test_fixed_thresholds_and_windows(name):
    fn, args = CASES[name]
    expected = reference(fn, *args, reverse="custom_vjp" in name)
    assert_agrees(fn, *args, thresholds=[0, 4], expected=expected)
    assert_agrees(fn, *args, thresholds=["auto"], expected=expected, chunk_size=2)
