"""Finite answers where a slope is infinite at elements that do not move, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from sparselap import hessian_diagonal, laplacian
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import downstream
from tests.cases import with_jvp, with_vjp
from tests.oracle import (
    assert_agrees,
    assert_close,
    largest_array,
    normal,
    primitives,
    reference,
    traced,
)

X = normal(5, 3)
KEEP = normal(5, 3, seed=1) > 0


def above_one(a):
    return (a > 1).astype(a.dtype)


# Each makes some elements of a positive array zero, and constant.
MASKS = {
    "static where": lambda a: jnp.where(KEEP, a, 0),
    "run-time where": lambda a: jnp.where(a > 1, a, 0),
    "triangle": lambda a: jnp.triu(a, 1),
    "relu": lambda a: nn.relu(a - 1),
    "maximum": lambda a: jnp.maximum(a - 1, 0),
    "clip": lambda a: jnp.clip(a - 1, 0, 9),
    "product with booleans": lambda a: a * (a > 1),
    "product with a constant": lambda a: a**2 * (1 - jnp.eye(5, 3)),
    "booleans from a branch": lambda a: a * lax.cond(a[0, 0] > 0, above_one, jnp.ones_like, a),
    "booleans from a map": lambda a: a * lax.map(above_one, a),
    "booleans into a checkpoint": lambda a: jax.checkpoint(jnp.multiply)(a, above_one(a)),
    "booleans into a map": lambda a: lax.map(lambda x: x[0] * x[1], (a, above_one(a.T).T)),
    "pad": lambda a: jnp.pad(a, 1),
    "update": lambda a: a.at[1].set(0),
    "filling gather": lambda a: a.at[np.array([0, 9])].get(mode="fill", fill_value=0),
    "empty segment": lambda a: jax.ops.segment_sum(a, np.array([0, 0, 2, 2, 2]), 3),
    "then moved and summed": lambda a: (2 * jnp.triu(a, 1).T ** 2).sum(0)[::-1],
    "then sorted": lambda a: jnp.sort(jnp.where(KEEP, a, 0)),
    "then in a dot": lambda a: np.ones((2, 3)) @ jnp.triu(a, 1).T,
    "then in a batch of dots": lambda a: jnp.einsum("ij,ij->j", *[jnp.triu(a, 1)] * 2),
    "in a checkpoint": jax.checkpoint(lambda a: jnp.where(KEEP, a, 0)),
    "in a map": lambda a: lax.map(nn.relu, a - 1),
    "in a carry": lambda a: lax.fori_loop(0, 2, lambda _, h: jnp.triu(h + a, 1), a),
    "in a sum that starts at zero": lambda a: lax.scan(
        lambda total, row: (total + jnp.where(KEEP[0], row, 0), None), jnp.zeros(3), a
    )[0],
    "in a while": lambda a: lax.while_loop(lambda h: h.max() > 1, lambda h: nn.relu(h / 2 - 1), a),
    "through a carry": lambda a: lax.fori_loop(0, 2, lambda _, h: 2 * h[::-1], jnp.triu(a, 1)),
    "a constant branch": lambda a: lax.cond(a[0, 0] < 0, jnp.exp, jnp.zeros_like, a),
}
# Each is 0 at 0, where its slope or its curvature is not finite.
SINGULAR = {
    "sqrt": jnp.sqrt,
    "power": lambda a: a**1.5,
    "chain": lambda a: jnp.sin(jnp.cbrt(a)) + a,
    "bump": lambda a: jnp.exp(-(1 / a)[::-1])[::-1],
    "complex abs": lambda a: jnp.abs(jnp.sqrt(a * (1 + 1j))),
    "custom_jvp": with_jvp(jnp.sqrt, lambda a, t: t / (2 * jnp.sqrt(a))),
    "custom_vjp": with_vjp(jnp.sqrt, lambda a, g: (g / (2 * jnp.sqrt(a)),)),
    "in a checkpoint": jax.checkpoint(jnp.sqrt),
    "in a map": lambda a: lax.map(jnp.sqrt, a),
    "in each step": lambda a: lax.fori_loop(0, 2, lambda _, h: jnp.sqrt(h), a),
    "in a branch": lambda a: lax.cond(a.sum() > 0, jnp.sqrt, jnp.sin, a),
}


def agrees_with_its_guarded_form(mask, singular, guarded):
    def f(x):
        return singular(mask(jnp.exp(x * x[0])))

    def twin(x):
        a = mask(jnp.exp(x * x[0]))
        return jnp.where(a > 0, guarded(jnp.where(a > 0, a, 1)), 0)

    assert (mask(np.exp(X * X[0])) == 0).any()
    assert_agrees(f, X, expected=reference(twin, X), thresholds=(0, "auto"))


@pytest.mark.parametrize("name", MASKS)
def test_a_root_after_a_mask(name):
    agrees_with_its_guarded_form(lambda a: MASKS[name](jnp.asarray(a)), jnp.sqrt, jnp.sqrt)


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_function_after_relu(name):
    guarded = jnp.sqrt if name == "custom_vjp" else SINGULAR[name]
    agrees_with_its_guarded_form(MASKS["relu"], SINGULAR[name], guarded)


@pytest.mark.core
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_the_root_of_a_triangle_of_distances(chunk_size):
    def f(r):
        return jnp.sqrt(jnp.triu(((r[:, None] - r) ** 2).sum(-1), 1)).sum()

    distances = np.linalg.norm(X[:, None] - X, axis=-1)[np.triu_indices(5, 1)]
    assert_close(jax.jit(laplacian(f, chunk_size=chunk_size))(X), (4 / distances).sum())
    assert largest_array(f, normal(60, 3)) <= 3 * 60 * 60


@pytest.mark.core
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.sqrt((x**4).sum()),
        lambda x: jnp.sqrt(x).sum() ** 4,
        lambda x: jnp.sqrt(jnp.where(np.array([True, False]), x**4, 0)).sum(),
        lambda x: jnp.sqrt(lax.fori_loop(0, 2, lambda i, s: s + (1 - i) * x[i] ** 4, 0.0)),
        lambda x: nn.softmax(jnp.log(x**2 + np.array([0, 1])))[0],
    ],
)
def test_a_true_singularity_is_not_taken_for_zero(f):
    """Each is x² near 0, but for a factor, and passes through an infinite slope."""
    assert np.isnan(jax.jit(laplacian(f))(np.zeros(2)))


def after_a_constant_feature(r, around=lambda f: f):
    def embed(r):
        return jnp.concatenate([r, np.ones((5, 1))], -1)

    h = around(embed)(r) @ normal(4, 6)
    variance = jnp.maximum(0, (h * h).mean(-1, keepdims=True) - h.mean(-1, keepdims=True) ** 2)
    return jnp.exp((h * lax.rsqrt(variance + 1e-6)) @ normal(6, 2)).sum()


@pytest.mark.core
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_a_mask_that_is_known_costs_no_equations(around):
    found = primitives(lambda r: after_a_constant_feature(r, around), X)
    assert not found.keys() & {"reduce_or", "optimization_barrier"}


@pytest.mark.parametrize("name", MASKS)
def test_no_constant_mask_meets_a_traced_one(name):
    """XLA would fold it for each walker."""

    def f(x):
        a = MASKS[name](jnp.exp(x))
        return jnp.sqrt(jnp.stack([a + nn.relu(x.sum()), a * nn.relu(x.sum())])).sum()

    jaxpr = traced(f, X)
    graph = flatten(jaxpr)
    hidden = [v for n in graph.nodes if n.label == "optimization_barrier" for v in n.outputs]
    unknown = downstream(graph.nodes, graph.inputs + hidden)
    joined = [v for n in unknown if n.name == "or" and n.outputs[0].shape for v in n.inputs]
    assert any(node.name == "sqrt" for node in unknown)
    assert all(v in hidden or v.node in unknown for v in joined)


def test_a_mask_from_outside_the_function_is_hidden_from_xla():
    def f(x, keep):
        return jnp.sqrt(jnp.where(keep, x**2, 0).sum(0) + nn.relu(x[0]))

    assert primitives(f, X, KEEP, argnums=0)["optimization_barrier"] == 1


def test_a_mask_passes_through_a_primitive_that_returns_its_operands():
    def f(x, hand_on):
        a, b = hand_on((jnp.where(KEEP, x**2, 0), x))
        return (jnp.sqrt(a) * b).sum()

    got, want = (
        laplacian(f, argnums=0)(X, hand_on) for hand_on in (lax.optimization_barrier, tuple)
    )
    assert jnp.isfinite(want) and jnp.allclose(got, want)


def test_a_parameter_that_is_zero_is_no_mask():
    def energy(w):
        return laplacian(lambda x: jnp.sqrt(1 + w * x**2).sum())(X)

    assert_close(jax.jit(jax.grad(energy))(np.zeros((5, 3))), np.ones((5, 3)))


@pytest.mark.parametrize(
    "flatten",
    [
        lambda u: jnp.exp(-u),
        jnp.tanh,
        lambda u: (1 + u) ** -2,
        lambda u: nn.softmax(jnp.stack([-u, jnp.zeros_like(u)]))[0],
    ],
)
def test_squares_that_overflow_where_the_function_is_flat(flatten):
    def f(x):
        return flatten(((x[1:] - x[0]) ** -12).sum()) + (x**2).sum()

    assert jax.jit(laplacian(f))(np.float32([0, 0.02, 1.5])) == 6


@pytest.mark.core
@pytest.mark.parametrize("exponents", [np.arange(4), np.arange(4.0)])
def test_exponents_of_0_and_1_at_zero(exponents):
    def f(x, y):
        return (x[:, None] ** y).sum() + jnp.sin(x[:, None] ** y[:2]).sum()

    x = np.array([0.0, 0.5])
    want = 2 + 2 + 6 * 0.5 - np.sin(0.5)
    assert_close(jax.jit(laplacian(f, argnums=0))(x, exponents), want)
    assert_close(jax.jit(laplacian(lambda x: f(x, exponents)))(x), want)


GUARDED = {
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [jnp.sqrt, jnp.square]),
    "one where": lambda x: jnp.where(x > 0, jnp.sqrt(x), x**2),
    "a NaN that is multiplied": lambda x: jnp.where(x > 0, jnp.sqrt(x)[::-1][::-1] * 1, x * x),
}


@pytest.mark.parametrize("name", GUARDED)
def test_the_hessian_diagonal_through_a_guard(name):
    xs = np.array([[1.0, -2.0, 4.0], [1.0, 4.0, 1.0]])
    got = jax.jit(jax.vmap(hessian_diagonal(lambda x: GUARDED[name](x).sum())))(xs)
    assert_close(got, np.where(xs > 0, -(np.abs(xs) ** -1.5) / 4, 2))


def test_the_hessian_diagonal_past_an_index_calls_the_function_once():
    calls, (i, j) = [], np.triu_indices(5, 1)

    def f(r):
        calls.append(r)
        return jnp.linalg.norm(r[:, None] - r, axis=-1)[i, j].sum()

    want = jax.hessian(lambda r: jnp.linalg.norm(r[i] - r[j], axis=-1).sum())(X)
    assert_close(jax.jit(hessian_diagonal(f))(X), np.einsum("ijij->ij", want))
    assert len(calls) == 1
