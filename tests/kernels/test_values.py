"""Each kernel against its body and against float64 autodiff, on sizes that leave ragged tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sparselap
from benchmarks import models
from sparselap.interpreter import compat
from tests.kernels import blocks
from tests.kernels.blocks import assert_near, exact, fused, local, mixed, point

few = settings(max_examples=max(settings().max_examples // 15, 4))
tilings = st.integers(0, 4)


def check(forced, kernel, tiling, fn, x):
    forced.tiling, forced.names = tiling, []
    got = jax.jit(fused(fn))(x)
    assert kernel in forced.names
    assert_near(got, exact(fn, x))
    bodies = jax.jit(lambda x: jax.jvp(fused(fn), [x], [x])[0])  # A JVP runs the bodies.
    forced.names.clear()
    assert_near(got, bodies(x))
    assert not forced.names


@pytest.mark.parametrize("name", blocks.ROWS)
def test_each_spelling_of_a_row_region(forced, name):
    check(forced, "rows", 0, lambda x: blocks.ROWS[name](mixed(x, 3, 10), 18), point(11))


@pytest.mark.slow
@few
@given(
    st.sampled_from(list(blocks.ROWS)),
    *(st.integers(low, high) for low, high in ((2, 40), (1, 4), (2, 70), (2, 70))),
    tilings,
)
@example("post-norm", 131, 2, 33, 300, 2)
@example("gate", 70, 1, 16, 260, 4)
@example("tanh", 2, 1, 2, 2, 0)
def test_rows_of_any_size(forced, name, directions, rows, inner, features, tiling):
    def fn(x):
        return blocks.ROWS[name](mixed(x, rows, inner), features)

    check(forced, "rows", tiling, fn, point(directions))


@pytest.mark.parametrize("name", blocks.ATTENTION)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "row-local"])
def test_each_spelling_of_attention(forced, name, sparse):
    def fn(x):
        q, k = (local(x, 6, seed) if sparse else mixed(x, 5, 6, seed) for seed in (1, 2))
        return blocks.ATTENTION[name](q, k, mixed(x, 5, 4), 2)

    check(forced, "attention", 0, fn, point(5, 2))


@pytest.mark.slow
@few
@given(
    st.sampled_from(list(blocks.ATTENTION)),
    *(st.integers(low, high) for low, high in ((2, 5), (2, 40), (2, 40), (1, 3), (2, 20), (2, 20))),
    tilings,
)
@example("masked", 2, 256, 256, 1, 3, 2, 0)
@example("moving bias", 2, 18, 70, 2, 80, 70, 3)
@example("plain", 67, 2, 2, 1, 2, 2, 0)
def test_attention_of_any_size(
    forced, name, directions, queries, keys, heads, inner, width, tiling
):
    def fn(x):
        q, k = mixed(x, queries, heads * inner, 1), mixed(x, keys, heads * inner, 2)
        return blocks.ATTENTION[name](q, k, mixed(x, keys, heads * width), heads)

    check(forced, "attention", tiling, fn, point(directions))


@pytest.mark.slow
@few
@given(
    st.sampled_from(list(blocks.DETERMINANTS)),
    st.integers(2, 9),
    st.integers(1, 3),
    st.integers(4, 40),
    tilings,
)
@example("slogdet", 2, 1, 100, 0)
@example("det", 67, 2, 5, 1)
@example("transposed", 3, 2, 17, 2)
def test_determinants_of_any_size(forced, name, directions, count, n, tiling):
    def fn(x):
        return blocks.DETERMINANTS[name](blocks.matrices(x, count, n))

    check(forced, "determinant", tiling, fn, point(directions))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (models.psiformer, {"rows", "attention", "determinant"}),
        (models.lapnet, {"rows", "attention", "determinant"}),
        (models.ferminet, {"rows", "determinant"}),
    ],
)
def test_a_wave_function_is_as_accurate_as_without_kernels(forced, model, kernels):
    fn, params, walkers = model(6, 3, width=20, layers=2, dets=2)

    def run(transform, *args):
        return jax.jit(jax.vmap(transform, (None, 0)))(*args)

    def loop(params, x):
        return sparselap.LoopLaplacianOperator()(lambda x: fn(params, x))(x)

    with compat.x64(True):
        wanted = jax.device_get(run(loop, *jax.tree.map(np.float64, (params, walkers))))

    def errors(kernels):
        transform = sparselap.value_grad_and_laplacian(fn, argnums=1, kernels=kernels)
        _, gradient, laplacian = run(transform, params, walkers)
        pairs = zip((laplacian, gradient), wanted, strict=True)
        return np.array([np.abs(np.asarray(a) - b).max() / np.abs(b).max() for a, b in pairs])

    assert (errors(True) < 3 * errors(False) + 1e-6).all()
    assert set(forced.names) == kernels


def test_a_saturated_softmax_stays_accurate(forced):
    def fn(x):
        q, k, v = (mixed(x, 5, 4, seed) for seed in range(3))
        return jax.nn.softmax(40 * q @ k.T) @ v

    check(forced, "attention", 0, fn, point(3))


def test_nothing_leaks_from_past_the_end_of_a_tile(forced):
    """There a divisor is loaded as zero, and the tile holds NaN."""

    def fn(x):
        return blocks.layer_norm(blocks.dense(mixed(x, 3, 5), 7) / (2 + jnp.arange(7.0)))

    check(forced, "rows", 0, fn, point(11))


def test_a_mask_hides_keys_that_are_not_finite(forced):
    valid = np.arange(5) < 4

    def fn(x):
        q, k, v = (mixed(x, 5, 4, seed) for seed in range(3))
        k = k * valid[:, None]
        k = k / jnp.linalg.norm(k, axis=1, keepdims=True)
        return jax.nn.softmax(jnp.where(valid, q @ k.T, -jnp.inf)) @ v

    check(forced, "attention", 0, fn, point(3))


def test_a_matrix_of_one_element(forced):
    def fn(x):
        return jnp.linalg.slogdet(blocks.matrices(x, 2, 1))[1]

    assert_near(jax.jit(fused(fn))(point(3)), exact(fn, point(3)))


@pytest.mark.parametrize("name", blocks.DETERMINANTS)
def test_each_spelling_of_a_determinant(forced, name):
    def fn(x):
        return blocks.DETERMINANTS[name](blocks.matrices(x, 2, 5))

    check(forced, "determinant", 0, fn, point(3))
