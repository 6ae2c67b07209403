"""Convolutions and pooling: their numbers, and that each output depends on its patch alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import sparselap
from tests.oracle import (
    WHOLE,
    assert_agrees,
    assert_close,
    assert_exact_mask,
    largest_array,
    normal,
    primitives,
)

POOLS = {"sum": (0.0, lax.add), "max": (-np.inf, lax.max), "min": (np.inf, lax.min)}
fewer = settings(max_examples=settings().max_examples // 4)
thresholds = st.sampled_from(["auto", "auto", 1.0, 1.0, 0, 6, 0.3])
chunk_sizes = st.sampled_from([WHOLE, WHOLE, 7])
# For each spatial axis: its size, the taps, the stride, the padding and both dilations.
slides = st.lists(
    st.tuples(
        st.integers(3, 7),
        st.integers(1, 3),
        st.integers(1, 2),
        st.tuples(st.integers(-1, 2), st.integers(0, 2)),
        st.sampled_from([1, 1, 2]),
        st.sampled_from([1, 1, 2]),
    ),
    min_size=1,
    max_size=2,
)


def conv(h, channels, **options):
    kernel = normal(3, 3, h.shape[-1], channels) / 3
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=numbers, **options)


def pool(h, kind):
    return lax.reduce_window(h, *POOLS[kind], (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def lattice(x, kind="sum", channels=8):
    return jnp.tanh(conv(pool(jnp.tanh(conv(x[None, ..., None], channels)), kind), channels))


@fewer
@given(slides, st.integers(1, 2), st.integers(0, 9999), thresholds, chunk_sizes)
def test_random_convolutions(slides, groups, seed, threshold, chunk_size):
    sizes, taps, *steps = zip(*slides, strict=True)
    rng = np.random.default_rng(seed)
    specs = [tuple(rng.permutation(len(sizes) + 2).tolist()) for _ in range(3)]
    kernel = normal(2 * groups, 2, *taps).transpose(np.argsort(specs[1]))

    def fn(x):
        image = jnp.sin(x[:, None] * normal(2 * groups, *[1] * len(sizes)))
        image = image.transpose(np.argsort(specs[0]))
        numbers = lax.ConvDimensionNumbers(*specs)
        return jnp.tanh(lax.conv_general_dilated(image, kernel, *steps, numbers, groups))

    assert_agrees(fn, normal(2, *sizes), thresholds=[threshold], chunk_size=chunk_size)


@fewer
@given(slides, st.sampled_from(list(POOLS)), thresholds, chunk_sizes)
def test_random_pooling(slides, kind, threshold, chunk_size):
    sizes, *steps = zip(*slides, strict=True)
    window = [(*step, last) for step, last in zip(steps, (1, 1, (0, 0), 1, 1), strict=True)]

    def fn(x):
        pooled = lax.reduce_window(jnp.sin(x[..., None] * normal(2)), *POOLS[kind], *window)
        return jnp.tanh(pooled)

    assume(jax.eval_shape(fn, normal(*sizes)).size)
    assume(max(steps[0]) > 1)  # XLA can abort on a padded window of one element.
    assert_agrees(fn, normal(*sizes), thresholds=[threshold], chunk_size=chunk_size)


@pytest.mark.core
def test_an_output_depends_on_its_receptive_field():
    assert_exact_mask(lambda x: lattice(x, channels=2), normal(10, 10))


def test_ties_go_where_jax_sends_them():
    assert_agrees(lambda x: pool(x[None, ..., None] ** 2, "max"), np.ones((6, 6)))


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_large_lattice_stays_small(kind):
    assert largest_array(lambda x: lattice(x, kind).sum(), np.zeros((100, 100))) <= 3e7


def test_a_wide_jacobian_takes_the_primitive():
    assert primitives(lambda x: lattice(x * x.sum()), normal(6, 6))["dot_general"] == 0


def test_training():
    def gradient(threshold):
        one = sparselap.laplacian(lambda w, x: lattice(w * x, "max", 2).sum(), threshold, argnums=1)
        return jax.jit(jax.grad(lambda w: jax.vmap(one, (None, 0))(w, normal(2, 14, 14)).sum()))(
            0.7
        )

    assert_close(gradient("auto"), gradient(0))
