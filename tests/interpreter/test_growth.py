"""Tracing, and the programs that it makes, grow no faster than the job."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sparselap
from benchmarks import models
from sparselap import forward_laplacian, laplacian
from sparselap.custom_hessian import matrix_graph
from sparselap.interpreter import activity
from sparselap.interpreter.rules import elementwise
from sparselap.interpreter.walk import Interpreter
from tests.oracle import (
    assert_agrees,
    assert_close,
    assert_exact_mask,
    largest_array,
    normal,
    primitives,
    traced,
)


def host_bytes(fn, *args):
    tracemalloc.start()
    try:
        jax.eval_shape(fn, *args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or original(*a, **k))
    return calls


def test_slices_of_a_stack_visit_only_their_pieces():
    def f(x):
        rows = jnp.stack([jnp.sin(x[i]) for i in range(len(x))])
        return sum(rows[i] * rows[i - 1] for i in range(len(x)))

    assert_agrees(f, normal(4), thresholds=["auto"])
    small, large = (primitives(f, normal(n)).total() for n in (10, 40))
    assert large < 5 * small


ORDER = np.array([1, 0, 3, 2])
NESTS = {
    "branches": lambda inner, x: lax.cond(x[0] > 9, jnp.cos, lambda y: inner(y * y[::-1]), x),
    "loops": lambda inner, x: lax.fori_loop(0, 1, lambda _, y: inner(y), x),
    "gathering loops": lambda inner, x: lax.fori_loop(0, 2, lambda _, y: inner(y[ORDER]), x),
}


@pytest.mark.parametrize("name", NESTS)
def test_nested_bodies_are_not_walked_exponentially_often(name, monkeypatch):
    def nest(depth):
        return lambda x: NESTS[name](nest(depth - 1), x) if depth else jnp.sin(x)

    assert_agrees(nest(3), normal(4) / 2, thresholds=["auto"])
    walks = counted(monkeypatch, Interpreter, "run")
    traced(nest(8), normal(4))
    assert 8 < len(walks) <= 8**2


def test_a_mask_is_followed_once_through_each_branch_of_a_chain(monkeypatch):
    def f(x):
        mask = (x > 0).astype(x.dtype)
        for i in range(12):
            mask = lax.cond(x[i % 4] > 0, jnp.flip, jnp.copy, mask)
        return jnp.sqrt(mask * jnp.exp(x))

    searches = counted(monkeypatch, activity, "_in_bodies")
    assert np.isfinite(jax.jit(laplacian(f))(np.array([1.0, -1, 2, -2]))).all()
    assert len(searches) == 12


def test_nested_loops_do_not_multiply_the_unrolling():
    def step(_, r):
        return jnp.sin(r[jnp.argsort(r[:, 0])])

    def nest(n):
        return lambda r: lax.fori_loop(0, n, lambda _, r: lax.fori_loop(0, n, step, r), r)

    assert_agrees(nest(6), normal(4, 2), thresholds=["auto"])
    small, large = (primitives(nest(n), normal(12, 3)) for n in (3, 12))
    assert not small["scan"] and large["sort"] <= 32


def test_many_leaves_are_not_searched_once_for_each(monkeypatch):
    def f(xs):
        return jnp.sin(sum(jnp.sin(x) for x in xs))

    assert_agrees(f, list(normal(20)), thresholds=["auto"])
    visits = counted(monkeypatch, elementwise, "_can_join")
    traced(f, [0.5] * 150)
    assert 0 < len(visits) <= 40 * 150


def pair_sum(r):
    return jnp.exp(-jnp.triu(((r[:, None] - r) ** 2).sum(-1))).sum()


def test_a_pair_sum_has_no_pair_constant():
    r = normal(200, 3)
    assert 0 < max(map(np.size, traced(pair_sum, r).consts)) <= 50 * len(r)
    squares = ((r[:, None] - r) ** 2).sum(-1)[np.triu_indices(len(r), 1)]
    assert_close(jax.jit(laplacian(pair_sum))(r), ((8 * squares - 12) * np.exp(-squares)).sum())


def test_ldexp_stays_sparse():
    assert_exact_mask(lambda x: jnp.ldexp(x * x, 2), normal(5))


def test_no_host_table_of_directions_by_elements():
    w = normal(16, 2)
    f = forward_laplacian(lambda x: jnp.tanh(x @ w))
    assert host_bytes(f, jax.ShapeDtypeStruct((1000, 16), float)) < 1e7
    x = normal(150, 16)
    want = np.einsum("ij,kf,if->ikjf", np.eye(150), w, np.cosh(x @ w) ** -2)
    assert_close(jax.jit(f)(x).jacobian.dense_array, want.reshape(2400, 150, 2))


@pytest.mark.slow
def test_a_large_ferminet_takes_little_host_memory():
    fn, params, (r,) = models.ferminet(300, 1, width=8, layers=2, dets=1)
    assert host_bytes(laplacian(fn, argnums=1), params, r) < 600 * 300**2


def test_few_ways_to_batch_are_tried(monkeypatch):
    tried = counted(monkeypatch, matrix_graph, "_call")
    traced(lambda x: jax.nn.logsumexp(x, (-1, -2)), normal(*[2] * 7))
    assert len(tried) <= 1
    traced(lambda x: jnp.linalg.slogdet(x, method="qr")[1], normal(*[2] * 7))
    assert 0 < len(tried) <= 2 * matrix_graph._MOST_TRIED


def test_a_map_over_many_more_rows_than_inputs_keeps_its_bound():
    w, shifts = normal(3, 64), normal(200, 3)

    def f(r):
        return lax.map(lambda p: jnp.tanh(p @ w).sum(), (r[:, None] + shifts).reshape(-1, 3)).sum()

    assert_agrees(f, normal(4, 3), thresholds=["auto"])
    assert largest_array(f, normal(4, 3)) <= largest_array(f, normal(4, 3), threshold=0)


def test_a_jacobian_of_terabytes_is_refused_and_explained():
    def f(x):
        w = jnp.ones((1000, 1000), x.dtype)
        return jnp.tanh(jnp.tanh(x @ w).T @ w).sum()

    x = jax.ShapeDtypeStruct((1000, 1000), np.float32)
    with pytest.raises(NotImplementedError, match=r"test_growth.py:\d+.* TB.*`chunk_size`"):
        jax.eval_shape(laplacian(f), x)
    assert jax.eval_shape(laplacian(f, chunk_size=100), x).shape == ()
    assert max(row.bytes for row in sparselap.explain(f, x).rows) > 1e12
