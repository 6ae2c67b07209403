"""Other transforms around ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import models
from sparselap import kinetic_energy, laplacian
from tests.cases import CASES
from tests.oracle import assert_close, normal

SAMPLE = """core/attention core/where_mixed_patterns core/activations core/triu_jastrow core/max_min
core/slogdet_row_sparse core/slogdet_batched complex/slogdet_with_sign complex/abs_angle linalg/det
linalg/inv linalg/cholesky control/scan_pattern_grows control/map control/checkpoint
control/cond_different_patterns control/custom_jvp_rule_differs indexing/top_k
numerics/safe_norm_at_zero numerics/masked_softmax numerics/prod_with_zeros
numerics/eye_trick_distances""".split()


def plain_laplacian(f):
    return lambda x: jnp.trace(jax.jacfwd(jax.jacfwd(f))(x).reshape(x.size, x.size))


def scalar(name):
    fn, (x,) = CASES[name]
    return lambda x: sum(
        jnp.sin(jnp.real(y) + jnp.imag(y)).sum() for y in jax.tree.leaves(fn(x))
    ), x


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.slow
def test_grad_in_the_input(name):
    f, x = scalar(name)
    assert_close(jax.jit(jax.grad(laplacian(f)))(x), jax.jit(jax.jacfwd(plain_laplacian(f)))(x))


@pytest.mark.parametrize("name", [*SAMPLE[::3], "control/while_data_dependent"])
def test_vmap_and_jvp(name):
    f, x = scalar(name)
    xs = np.stack([x, x[::-1] * 0.9])

    def both(transform):
        return jax.jit(lambda xs: jax.jvp(jax.vmap(transform(f)), (xs,), (jnp.cos(xs),)))(xs)

    assert_close(both(laplacian), both(plain_laplacian))


@pytest.mark.parametrize(
    "name",
    [
        "core/attention",
        "core/activations",
        "core/slogdet_rows_share_inputs",
        "control/map",
        "linalg/solve",
    ],
)
@pytest.mark.slow
def test_nested_is_the_biharmonic_operator(name):
    f, x = scalar(name)
    assert_close(
        jax.jit(laplacian(laplacian(f)))(x), jax.jit(plain_laplacian(plain_laplacian(f)))(x)
    )


@pytest.mark.core
def test_biharmonic_of_r_to_the_fourth():
    assert_close(laplacian(laplacian(lambda r: (r @ r) ** 2))(normal(3)), 120.0)


@pytest.mark.slow
def test_grad_in_the_parameters_of_a_wave_function():
    fn, params, walkers = models.psiformer(4, 1, width=4, layers=1, dets=2)

    def plain(params):
        gradient = jax.grad(fn, 1)(params, walkers[0])
        return -(plain_laplacian(lambda x: fn(params, x))(walkers[0]) + gradient @ gradient) / 2

    got = jax.jit(jax.grad(kinetic_energy(fn, argnums=1)))(params, walkers[0])
    jax.tree.map(assert_close, got, jax.jit(jax.grad(plain))(params))


@pytest.mark.core
def test_an_outer_grad_keeps_a_custom_rule_on_constants():
    @jax.custom_vjp
    def flipped(w):
        return w

    flipped.defvjp(lambda w: (w, None), lambda _, g: (-g,))
    assert jax.grad(lambda w: laplacian(lambda x: flipped(w) * x**2)(1.0))(3.0) == -2


@pytest.mark.core
def test_grad_through_a_custom_vjp_on_the_input():
    f, x = scalar("control/custom_vjp")
    expected = jax.grad(lambda x: jnp.trace(jax.jacrev(jax.grad(f))(x)))
    assert_close(jax.jit(jax.grad(laplacian(f)))(x), jax.jit(expected)(x))


def test_strict_promotion_settings():
    def f(x):
        return jnp.linalg.slogdet(jnp.sin(x @ x.mT))[1].sum()

    x = normal(2, 4, 3)
    expected = jax.jit(plain_laplacian(f))(x)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(jax.jit(laplacian(f))(x), expected)
