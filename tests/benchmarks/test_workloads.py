from functools import partial

import jax
import jax.numpy as jnp
import pytest

import sparselap
from benchmarks import models
from benchmarks.workloads import CASES
from tests.effort import sparsest
from tests.oracle import assert_close, dot_flops, equations, largest_array, primitives, traced

DISTINCT = [name for name in CASES if not name.endswith("-14")]  # The small twins are the same.


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.slow
def test_agrees_with_the_trace_of_the_hessian(name):
    fn, params, walkers = CASES[name].small()

    def plain(x):
        gradient = jax.jacfwd(fn, 1)  # The solid is complex.
        hessian = jax.jacfwd(gradient, 1)(params, x).reshape(x.size, x.size)
        return fn(params, x), gradient(params, x), jnp.trace(hessian)

    expected = jax.jit(jax.vmap(plain))(walkers)
    for threshold in sparsest([0, 6, 0.3, "auto"]):
        ours = sparselap.value_grad_and_laplacian(fn, threshold, argnums=1)
        for got, want in zip(
            jax.jit(jax.vmap(ours, (None, 0)))(params, walkers), expected, strict=True
        ):
            assert_close(got, want)


def one_walker(workload):
    return partial(workload.fn, workload.params), workload.walkers[0]


@pytest.mark.core
@pytest.mark.parametrize("threshold", [6, "auto"])
def test_lapnet_never_builds_a_dense_attention_jacobian(threshold):
    n, heads = 60, 4
    jaxpr = traced(*one_walker(models.lapnet(n, 1, width=8, layers=2, dets=1)), threshold=threshold)
    assert (
        max(v.aval.size for eqn in equations(jaxpr) for v in eqn.outvars)
        < 3 * n * heads * n * n / 2
    )


@pytest.mark.core
def test_ferminet_multiplies_tiled_means_once():
    n, width = 16, 128
    fn, x = one_walker(models.ferminet(n, 1, width=width, layers=3, dets=1))
    one_dense_layer = 2 * 3 * n * n * width * width
    assert dot_flops(fn, x) < 2 * 2.2 * one_dense_layer  # Joined first, each layer costs 3.5.


@pytest.mark.core
@pytest.mark.parametrize(
    ("model", "width"), [(models.node_mlp, 100), (partial(models.slater_jastrow, dets=1), 8 * 200)]
)
def test_row_local_models_hold_no_dense_jacobian(model, width):
    assert largest_array(*one_walker(model(200, 1))) <= 4 * 200 * width


@pytest.mark.parametrize("model", [models.psiformer, models.lapnet, models.ferminet])
def test_wave_functions_need_no_scatter_and_no_loop(model):
    used = primitives(*one_walker(model(12, 1, width=16, layers=2, dets=2)))
    assert not {"scatter-add", "scan", "while"} & set(used)
