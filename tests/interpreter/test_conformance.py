import pytest

from tests.cases import CASES
from tests.effort import in_turn
from tests.oracle import assert_agrees, reference


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_the_default_and_other_settings(name, pytestconfig):
    fn, args = CASES[name]
    expected = reference(fn, *args, reverse="custom_vjp" in name)
    others = in_turn([(0, None), (4, None), ("auto", 2)])
    only_core = pytestconfig.option.markexpr == "core"  # That runs once for each release of JAX.
    for threshold, chunk_size in [("auto", None), *([] if only_core else others)]:
        assert_agrees(fn, *args, thresholds=[threshold], expected=expected, chunk_size=chunk_size)
