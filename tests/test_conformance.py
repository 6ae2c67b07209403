import pytest

from tests.cases import CASES
from tests.oracle import assert_agrees


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_default_threshold(name):
    fn, args = CASES[name]
    assert_agrees(fn, *args, thresholds=["auto"], reverse="custom_vjp" in name)


@pytest.mark.parametrize("name", CASES)
def test_fixed_thresholds(name):
    fn, args = CASES[name]
    assert_agrees(fn, *args, thresholds=[0, 4], reverse="custom_vjp" in name)


@pytest.mark.parametrize("name", CASES)
def test_in_windows(name):
    fn, args = CASES[name]
    assert_agrees(fn, *args, thresholds=["auto"], reverse="custom_vjp" in name, chunk_size=2)
