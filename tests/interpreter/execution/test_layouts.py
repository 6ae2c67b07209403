"""The order of a wide Jacobian's axes, and the hints that keep XLA to it."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import sparselap
from tests.oracle import WHOLE, assert_agrees, equations, normal, traced

ROWS, HEADS, COLUMNS = 5, 2, 7
X = normal(ROWS, 3)
D = X.size


def mixed(x, width, seed=0):
    """Rows that depend on all of `x`."""
    return jnp.tanh(x.ravel() @ normal(D, ROWS * width, seed=seed) / 4).reshape(ROWS, width)


def attention(x):
    q, k, v = (mixed(x, HEADS * COLUMNS, seed).reshape(ROWS, HEADS, -1) for seed in range(3))
    return jnp.einsum("hij,jhc->ihc", jax.nn.softmax(jnp.einsum("ihc,jhc->hij", q, k)), v)


def determinants(x):
    return jnp.linalg.slogdet(mixed(x, HEADS * ROWS).reshape(ROWS, HEADS, ROWS).swapaxes(0, 1))[1]


def layer_norm(x):
    h = mixed(x, COLUMNS)
    return (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def outputs(fn, name):
    found = equations(traced(fn, X))
    return [eqn.outvars[0].aval.shape for eqn in found if eqn.primitive.name == name]


def lowered(fn, platform):
    batched = jax.jit(jax.vmap(sparselap.laplacian(fn, chunk_size=WHOLE)))
    return batched.trace(normal(4, *X.shape)).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("chunk_size", [WHOLE, 9])
@pytest.mark.parametrize("fn", [attention, determinants, layer_norm])
def test_numbers(fn, chunk_size):
    assert_agrees(fn, X, thresholds=("auto",), chunk_size=chunk_size)


@pytest.mark.core
def test_attentions_dots_share_one_order_of_each_operand():
    copies = [
        s for s in outputs(attention, "cpu_barrier") if math.prod(s) == D * ROWS * HEADS * COLUMNS
    ]
    assert set(copies) == {(HEADS, ROWS * D, COLUMNS)}
    dots = [e for e in equations(traced(attention, X)) if e.primitive.name == "dot_general"]
    operands = {v.aval.shape for e in dots for v in e.invars if v.aval.ndim == 4}
    assert {shape for shape in operands if COLUMNS in shape} == {(HEADS, ROWS, D, COLUMNS)}


@pytest.mark.core
def test_a_determinant_sums_its_square_without_padding_or_a_second_dot():
    def large(name):
        return [s for s in outputs(determinants, name) if math.prod(s) >= D * HEADS * ROWS**2]

    assert not large("concatenate") and not large("pad")
    assert (HEADS, ROWS, ROWS, D) in large("cuda_row_major")


@pytest.mark.core
def test_only_a_gpu_gets_layouts_and_fenced_row_sums():
    fenced = rf"optimization_barrier .*<4x{ROWS}xf"
    text = lowered(layer_norm, "cuda")
    assert len(re.findall(fenced, text)) and "LayoutConstraint" in text
    for platform in ("cpu", "tpu"):
        text = lowered(layer_norm, platform)
        assert not re.findall(fenced, text) and "LayoutConstraint" not in text
