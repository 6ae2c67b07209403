import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from sparselap import compat, jacobian_sparsity, sparsity
from sparselap.interpreter.jet import is_jet
from tests.interpreter.programs import STEPS, run
from tests.oracle import WHOLE, assert_close, computed, jets, mask_of, normal, reference

shapes = st.lists(st.sampled_from([3, 4, 2, 5, 3, 2, 1, 0]), max_size=3).filter(
    lambda s: np.prod(s) <= 30
)
step_parts = st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 4), st.integers(0, 9999)
steps = st.tuples(st.sampled_from(list(STEPS)), *step_parts)
examples = itertools.count(1)


def make_room():
    if next(examples) % 100 == 0:
        jax.clear_caches()  # The long profile would run out of memory for compiled programs.


def expected_of(program, inputs):
    try:
        expected = reference(partial(run, program, guarded=True), *inputs)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # JAX refuses some empty arrays.
        expected = None
    assume(expected and all(np.isfinite(a).all() for a in jax.tree.leaves(expected)))
    return expected


@given(
    st.lists(steps, min_size=2, max_size=7),
    st.lists(shapes, min_size=1, max_size=2),
    st.sampled_from(["auto", 1.0, 0, 2, 6, 0.3]),
    st.sampled_from([WHOLE, WHOLE, 1, 2, 5]),
)
def test_agrees_with_autodiff_and_masks_cover_the_jacobian(
    program, input_shapes, threshold, chunk_size
):
    make_room()
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(input_shapes)]
    assume(sum(x.size for x in inputs))
    fn, found = partial(run, program), []

    def ours(*inputs):
        outputs = jets(fn, inputs, threshold, chunk_size)
        found[:] = map(mask_of, outputs)
        return [
            (y.value, sparsity.densify(y.jacobian), y.full_laplacian())
            if is_jet(y)
            else (y, 0.0, 0.0)
            for y in outputs
        ]

    expected = expected_of(program, inputs)
    for got, want, mask in zip(jax.jit(ours)(*inputs), expected, found, strict=True):
        for a, b in zip(got, want, strict=True):
            assert_close(a if mask is not False else np.broadcast_to(a, b.shape), b)
        assert (mask | (np.abs(want[1]) < 1e-12)).all()
    for mask, want in zip(jax.tree.leaves(jacobian_sparsity(fn, *inputs)), expected, strict=True):
        assert (mask | (np.abs(want[1]) < 1e-12)).all()


@pytest.fixture
def optimised():
    """Unoptimised code may round two copies of one expression differently."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@settings(max_examples=settings().max_examples // 2)
# Two equal products must cancel, however each is rounded.
@example([("dot", 0, 0, 1)], ("pairs", 0, 0, 162), (4, 3), "auto", WHOLE)
@example(
    [("unary", 0, 0, 226), ("scatter", 0, 0, 4677)], ("pairs", 0, 0, 147), (4, 3), "auto", WHOLE
)
# And two copies of a Laplacian.
@example([("binary", 2, 1, 9443)], ("pairs", 1, 2, 4009), (5,), "auto", WHOLE)
# And those of one point minus all.
@example([("scatter", 0, 3, 128)], ("pairs", 0, 3, 211), (5,), 1.0, WHOLE)
# So must two equal sums of several terms.
@example([("masked", 0, 0, 1318)], ("pairs", 0, 0, 1318), (2, 2, 2), 1.0, WHOLE)
@example([("reduce", 0, 4, 222)], ("pairs", 2, 4, 4), (5,), 1.0, WHOLE)
@given(
    st.lists(steps, min_size=1, max_size=3),
    st.tuples(st.sampled_from(["pairs", "pairs", "masked", "scalar"]), *step_parts),
    st.sampled_from([(4, 3), (5,), (2, 2, 2)]),
    st.sampled_from(["auto", "auto", 1.0, 0]),
    st.sampled_from([WHOLE, WHOLE, 3]),
)
def test_float32_is_about_as_accurate_as_float32_autodiff(
    start, last, shape, threshold, chunk_size
):
    make_room()
    program, x = [*start, last], normal(*shape).astype(np.float32)
    exact = expected_of(program, [x.astype(float)])
    with compat.x64(False):
        plain = expected_of(program, [x])
        ours = computed(partial(run, program), x, threshold=threshold, chunk_size=chunk_size)
    for got, theirs, want in zip(*map(jax.tree.leaves, (ours, plain, exact)), strict=True):
        their_error, size = np.abs(theirs - want).max(initial=0), np.abs(want).max(initial=1)
        np.testing.assert_allclose(got, want, 0, 30 * their_error + 1e-4 * size, equal_nan=False)
