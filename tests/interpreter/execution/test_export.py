"""The programs that a GPU and a TPU would get. Lowering them needs neither."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparselap
from benchmarks import models
from benchmarks.workloads import CASES
from tests.oracle import assert_agrees, equations, normal, primitives, traced

PLATFORMS = ("cuda", "tpu")
WAVE_FUNCTIONS = ("psiformer-42", "lapnet-42", "ferminet-42", "tied-attention-84")
WAVE_FUNCTIONS += ("slater-jastrow-128",)


def lowered(fn, params, walkers):
    """The text for each platform, from one trace."""
    batched = jax.jit(jax.vmap(fn, (None, 0)))
    return [
        jax.export.export(batched, platforms=[p])(params, walkers).mlir_module() for p in PLATFORMS
    ]


def shapes_in(text):
    """Each also without its first axis, for what all walkers share."""
    shapes = set(re.findall(r"tensor<((?:\d+x)*)", text))
    return shapes | {shape.partition("x")[2] for shape in shapes}


def largest_constant(text):
    shapes = re.findall(r'stablehlo.constant dense<["\[].*> : tensor<((?:\d+x)*)', text)
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def barriers(text):
    """The shapes of those on floats."""
    found = re.findall(r"optimization_barrier .*<((?:\d+x)*)([a-z])[\w<]+>", text)
    assert len(found) == text.count("stablehlo.optimization_barrier")
    return {shape for shape, kind in found if kind in "fc"}


@pytest.mark.core
def test_the_patterns_find_what_they_look_for():
    def f(_, x):
        y = jax.lax.optimization_barrier(jax.pure_callback(abs, x, x, vmap_method="expand_dims"))
        return jax.lax.while_loop(
            lambda y: y[0, 0] < 9, lambda y: y.at[jnp.zeros(2, int)].add(normal(2, 7)), y
        )

    text = jax.jit(f).lower(None, normal(3, 7)).as_text()
    assert all(word in text for word in ("callback", "stablehlo.while", "stablehlo.scatter"))
    assert barriers(text) == {"3x7x"} and largest_constant(text) == 14


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("-14")])
def test_workloads_at_full_size(name):
    fn, params, walkers = CASES[name].full()
    ours = lowered(sparselap.value_grad_and_laplacian(fn, argnums=1), params, walkers)
    for platform, text, plain in zip(PLATFORMS, ours, lowered(fn, params, walkers), strict=True):
        assert "callback" not in text
        # JAX's own factorisation has a loop on a TPU.
        assert text.count("stablehlo.while") <= plain.count("stablehlo.while")
        # Those on Jacobians were measured on a CPU alone. A GPU has some on values and Laplacians.
        assert barriers(text) <= (shapes_in(plain) if platform == "cuda" else set())
        if name in WAVE_FUNCTIONS:
            assert "stablehlo.scatter" not in text
            assert largest_constant(text) <= walkers[0].size ** 2


@pytest.mark.parametrize("model", [models.psiformer, models.lapnet, models.ferminet])
def test_windows_scatter_into_laplacians_alone(model):
    fn, params, (r,) = model(8, 1, width=16, layers=2, dets=2)
    used = equations(traced(partial(fn, params), r, chunk_size=13))  # Two windows of 12.
    shapes = [e.outvars[0].aval.shape for e in used if "scatter" in e.primitive.name]
    assert shapes and all(12 not in shape for shape in shapes)


def test_only_an_old_xla_is_kept_from_folding_gathers():
    def fn(x):
        return jnp.sin(jnp.tanh(x)[np.array([3, 0, 0, 2, 1])] * x).sum()

    assert_agrees(fn, normal(5))
    assert primitives(fn, normal(5))["indices"]
    text = jax.jit(sparselap.laplacian(fn)).lower(normal(5)).as_text()
    assert ("optimization_barrier" in text) == (jax.__version_info__ < (0, 8, 3))


@pytest.mark.core
@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_dots_have_the_users_precision_and_determinants_the_highest(precision):
    def fn(w, r):
        with jax.named_scope("dots"):
            h = jnp.tanh(r @ w)
            h = jnp.sin(h @ h.T) @ h
        return jnp.linalg.slogdet(jax.nn.softmax(h))[1]

    params, walkers = normal(3, 5), normal(2, 5, 3)
    with jax.default_matmul_precision(precision):
        transformed = sparselap.laplacian(fn, argnums=1)
        jaxpr = jax.make_jaxpr(transformed)(params, walkers[0])
        texts = lowered(transformed, params, walkers)
    own, highest = jax.lax.Precision(precision), jax.lax.Precision.HIGHEST
    found = {True: set(), False: set()}
    for eqn in equations(jaxpr):
        if eqn.primitive.name == "dot_general":
            found["dots" in str(eqn.source_info.name_stack)].add(eqn.params["precision"])
    assert found == {True: {(own, own)}, False: {(highest, highest)}}
    for text in texts:
        assert set(re.findall(r"precision = \[(\w+),", text)) | {"DEFAULT"} == {
            "DEFAULT",
            own.name,
            "HIGHEST",
        }
