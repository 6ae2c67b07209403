"""`jacobian` and `hessian`, dense and sparse."""

import inspect
import math
import os
import re
import zlib
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental.sparse import BCOO
from jax.flatten_util import ravel_pytree

from benchmarks import energies, hessians
from sparselap import hessian, jacobian, make_laplacian_input
from sparselap.sparsity.storage import alignment, policy
from tests import effort
from tests.cases import CASES
from tests.interpreter.programs import run
from tests.interpreter.test_random_programs import make_room, shapes, steps
from tests.oracle import assert_close, equations, normal


def dense(matrix):
    """The matrix in NumPy. It checks what the matrix's flags promise."""
    assert isinstance(matrix, BCOO) and matrix.indices.dtype == np.int32
    rows, columns = np.asarray(matrix.indices).T
    if matrix.indices_sorted or matrix.unique_indices:
        assert (np.diff(rows.astype(int) * matrix.shape[1] + columns) > 0).all()
    result = np.zeros(matrix.shape, matrix.dtype)
    np.add.at(result, (rows, columns), np.asarray(matrix.data))
    return result


def flat(fn):
    """`fn` with its outputs in one floating vector."""
    return lambda *args: jnp.concatenate([1.0 * jnp.ravel(y) for y in jax.tree.leaves(fn(*args))])


def scalar(fn):
    """A scalar in which each output of `fn` has a weight of its own."""
    return lambda *args: (y := flat(fn)(*args)) @ np.cos(np.arange(y.size))


def derivatives(fn, energy, args, differentiate=jax.jacfwd):
    """JAX's Jacobian of `fn` and Hessian of `energy`, as matrices."""
    z, unravel = ravel_pytree(args)
    first = differentiate(lambda z: flat(fn)(*unravel(z)))
    second = differentiate(differentiate(lambda z: energy(*unravel(z))))
    return jax.jit(lambda z: (first(z), second(z)))(z)


def assert_both_agree(fn, energy, args, expected, **options):
    """Both transforms, dense and sparse, in one compiled program."""
    options["argnums"] = tuple(range(len(args)))

    def ours(*args):
        pairs = (jacobian, fn), (hessian, energy)
        return [[t(f, sparse=s, **options)(*args) for s in (False, True)] for t, f in pairs]

    sizes = [np.size(x) for x in jax.tree.leaves(args)]
    for (blocks, matrix), want in zip(jax.jit(ours)(*args), expected, strict=True):
        assert_close(dense(matrix), want)
        blocks = [np.asarray(block) for block in jax.tree.leaves(blocks)]
        rows = [
            np.hstack([b.reshape(-1, n) for b, n in zip(blocks[i:], sizes, strict=False) if n])
            for i in range(0, len(blocks), len(sizes))
        ]
        assert_close(np.vstack(rows), want)


def one_in(n):
    """A fixed sample of the conformance cases. `ALL_CASES=1` takes every one."""
    n = 1 if os.environ.get("ALL_CASES") else n
    return [name for name in CASES if zlib.crc32(name.encode()) % n == 0]


@pytest.mark.parametrize("name", one_in(7 if effort.THOROUGH else 21))
def test_conformance(name):
    fn, args = CASES[name]
    expected = derivatives(fn, scalar(fn), args, jax.jacrev if "custom_vjp" in name else jax.jacfwd)
    loops = any(e.primitive.name == "while" for e in equations(jax.make_jaxpr(fn)(*args)))
    if loops or name == "numerics/where_hides_nan":  # `jax.hessian` raises, or gives NaN.
        matrix = jax.jit(jacobian(fn, sparse=True, argnums=range(len(args))))(*args)
        assert_close(dense(matrix), expected[0])
    else:
        assert_both_agree(fn, scalar(fn), args, expected)


@settings(max_examples=settings().max_examples // 6)
@given(
    st.lists(steps, min_size=2, max_size=6),
    st.lists(shapes, min_size=1, max_size=2),
    st.sampled_from([{}, {}, {"sparsity_threshold": 2}, {"chunk_size": 5}]),
    st.booleans(),
)
def test_random_programs(program, input_shapes, options, as_if_large):
    make_room()
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(input_shapes)]
    assume(sum(x.size for x in args))
    guarded = partial(run, program, guarded=True)
    try:
        expected = derivatives(guarded, scalar(guarded), args)
        slopes = jax.jit(jax.jacfwd(jax.jacrev(lambda xs: scalar(guarded)(*xs).real)))(args)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # As for a `while_loop`.
        assume(False)
    assume(all(np.isfinite(a).all() for a in jax.tree.leaves((expected, slopes))))
    with pytest.MonkeyPatch.context() as patch:
        if as_if_large:  # These programs are too small for hubs, shared terms and exceptions.
            patch.setattr(policy, "_WIDE", 1)
            patch.setattr(policy, "_STANDING_OUT", 1.2)
            patch.setattr(alignment, "_MOST_EXCEPTIONS", 1)
        assert_both_agree(partial(run, program), scalar(guarded), args, expected, **options)


def tree_function(p, scale, t):
    return {"a": scale * jnp.sin(p["x"]) * p["y"][0] * t, "b": (p["y"] ** 3).sum(), "c": p["y"] * 0}


@pytest.mark.parametrize("argnums", [None, 2, (0, 2), (2,)])
@pytest.mark.parametrize(("ours", "theirs"), [(jacobian, jax.jacfwd), (hessian, jax.hessian)])
def test_pytrees_are_laid_out_as_in_jax(ours, theirs, argnums):
    args = {"x": normal(2, 3), "y": normal(2).astype(np.float32)}, 2.0, 0.7

    def f(*args):
        return tree_function(*args), args[1]

    got, aux = jax.jit(ours(f, argnums=argnums, has_aux=True))(*args)
    want = jax.jit(theirs(tree_function, 0 if argnums is None else argnums))
    if argnums in (None, (0, 2)):  # JAX's basis needs one type.
        args = ({**args[0], "y": args[0]["y"].astype(float)}, *args[1:])
    want = want(*args)
    assert aux == 2 and jax.tree.structure(got) == jax.tree.structure(want)
    jax.tree.map(partial(assert_close, rtol=1e-5), got, want)


def test_outputs_that_are_vectors_complex_constant_or_integers():
    def f(x):
        return jnp.exp(1j * x[1:] * x[:-1]), jnp.ones(2), x.argmax(), (x**3).sum()

    x = normal(4)
    first, second = derivatives(f, flat(f), [x])
    assert_close(dense(jacobian(f, sparse=True)(x)), first)
    assert_close(dense(jax.jit(hessian(f, sparse=True))(x)), second.reshape(-1, 4))
    assert_close(jax.jit(hessian(f))(x)[0], second[:3])
    assert jacobian(lambda x: jnp.ones(2), sparse=True)(x).nse == 0
    assert jacobian(jnp.sin, sparse=True)(jnp.zeros(0)).shape == (0, 0)
    assert hessian(lambda x: (x**3).sum(), sparse=True)(x.astype("float32")).dtype == "float32"


def test_a_marked_input():
    data = {"x": make_laplacian_input(jnp.ones(2)), "k": 3.0}
    assert_close(hessian(lambda d: d["k"] * (d["x"] ** 2).sum())(data), 6 * np.eye(2))


def with_a_mean(x):
    return jnp.concatenate([jnp.diff(x) ** 2, jnp.var(x)[None]])


def on_a_grid(x):
    u = x.reshape(-1, 10)
    return (u * jnp.roll(u, 1, 0)).at[0, 3].set((u**2).sum())


def stepped(x):
    return lax.fori_loop(0, 6, lambda _, u: u + jnp.sin(jnp.roll(u, 1) - u) / 3, x)


def with_walls(x):
    u = jnp.pad(x.reshape(-1, 10), 1, mode="edge")
    return jnp.sin(u[2:, 1:-1] + 2 * u[:-2, 1:-1] + 3 * u[1:-1, 2:] + 4 * u[1:-1, :-2])


RESIDUALS = {
    "concatenate": with_a_mean,
    "where": lambda x: jnp.where(jnp.arange(len(x)) == 3, (x**2).sum(), x * jnp.roll(x, 1)),
    "mask": lambda x: x**2 + (jnp.arange(len(x)) == 3) * x.sum(),
    "set": on_a_grid,
    "set twice": lambda x: on_a_grid(x).at[5, 7].set(x.sum()),
    "inverses": jax.grad(
        lambda x: (jnp.linalg.inv(x.reshape(-1, 2, 2) + 9 * np.eye(2)) ** 3).sum()
    ),
    "multiplier": jax.grad(lambda z: (jnp.diff(z[:-1]) ** 4).sum() + z[-1] * (z[:-1] ** 2).sum()),
    "time steps": stepped,
    "walls": with_walls,
    "map": lambda x: lax.map(lambda row: jnp.sin(row.prod()), x.reshape(-1, 2)),
}


def largest(fn, *args):
    """The size of the largest array or constant in the jaxpr."""
    eqns = equations(jax.make_jaxpr(fn)(*args))
    return max(math.prod(v.aval.shape) for eqn in eqns for v in (*eqn.invars, *eqn.outvars))


@pytest.mark.parametrize("name", RESIDUALS)
def test_a_static_pattern_is_exact_and_grows_linearly(name):
    f, x = RESIDUALS[name], normal(200)
    matrix, want = jax.jit(jacobian(f, sparse=True))(x), jax.jit(jax.jacfwd(flat(f)))(x)
    assert_close(dense(matrix), want)
    assert matrix.indices_sorted and matrix.unique_indices
    np.testing.assert_array_equal(matrix.indices, np.argwhere(want))
    assert largest(jacobian(f, sparse=True), np.zeros(40_000)) < 30 * 40_000


def walled_energy(u):
    padded = jnp.pad(u, ((1, 1), (1, 1), (0, 0)), mode="edge")
    slopes = padded[2:, 1:-1] - padded[:-2, 1:-1], padded[1:-1, 2:] - padded[1:-1, :-2]
    return jnp.sqrt(1 + sum(slope**2 for slope in slopes).sum(-1)).sum()


@pytest.mark.parametrize(
    ("f", "shape", "most_selects"),
    [(energies.phase_field(2).fn, (90, 80), 10), (walled_energy, (90, 80, 2), 30)],
)
def test_a_stencil_moves_whole_slots_and_stores_what_it_shares(f, shape, most_selects):
    u, v = normal(*shape), normal(*shape, seed=1)
    traced = jax.jit(hessian(f, sparse=True)).trace(u)
    names = Counter(eqn.primitive.name for eqn in equations(traced.jaxpr))
    assert names["cpu_barrier"] and names["select_n"] <= most_selects
    product = jax.jit(lambda u, v: jax.jvp(jax.grad(f), (u,), (v,))[1])(u, v)
    assert_close(traced.lower().compile()(u) @ v.ravel(), product.ravel())


def test_rows_of_features_are_gathered_into_a_wide_term():
    def selects(width):
        f, args = energies.neural_potential(3, width)
        jaxpr = jax.make_jaxpr(hessian(f, sparse=True))(*args)
        return sum(eqn.primitive.name == "select_n" for eqn in equations(jaxpr))

    assert selects(16) < selects(15)


def test_a_self_edge_cancels_in_float32():
    def f(r, i, j):
        return jnp.sqrt(((r[i] - r[j]) ** 2).sum(-1) + 1e-12).sum()

    r, i, j = normal(30, 3).astype(np.float32), np.array([0, 0, 1]), np.array([0, 1, 2])
    matrix = jax.jit(hessian(f, sparse=True))(r, i, j)
    want = jax.jit(jax.hessian(f))(r.astype(float), i[1:], j[1:])
    assert_close(dense(matrix), want.reshape(90, 90), 1e-4)


def test_the_pattern_ignores_the_point_and_the_parameters():
    matrix = hessian(lambda x, k: (k * jnp.diff(x) ** 4).sum(), sparse=True)
    at_rest, moved = matrix(np.zeros(5), np.zeros(4)), matrix(normal(5), normal(4))
    np.testing.assert_array_equal(at_rest.indices, moved.indices)


def test_a_shared_term_may_overlap_the_others():
    x = normal(1100)
    matrix = jax.jit(jacobian(lambda x: jnp.sin(x - x.mean())[:3], sparse=True))(x)
    assert_close(dense(matrix), np.cos(x - x.mean())[:3, None] * (np.eye(3, 1100) - 1 / 1100))


@pytest.mark.parametrize("name", energies.ENERGIES)
def test_the_benchmarks_energies(name):
    make, _, side = energies.ENERGIES[name]
    f, args = make(side)
    matrix = jax.jit(hessian(f, sparse=True))(*args)
    assert_close(dense(matrix), jax.jit(jax.hessian(f))(*args).reshape(matrix.shape))
    assert matrix.indices_sorted == (not name.startswith(("pair-list", "nearest")))


def springs(r, i, j):
    """Pairs with `i = len(r)` only pad the list."""
    squares = ((r[i] - r[j]) ** 2).sum(-1)
    return jnp.where(i < len(r), jnp.sqrt(1 + squares), 0).sum()


TRACED = {
    "rows": lambda x, i, j: springs(x.reshape(-1, 3), i, j),
    "columns": lambda x, i, j: springs(x.reshape(3, -1).T, i, j),
    "coordinates": lambda x, i, j: jnp.sin((r := x.reshape(-1, 3))[i, 0] * r[j, 2]).sum(),
    "constrained": lambda x, i, j: springs(x[:-3].reshape(-1, 3), i, j) + x[-1] * (x**2).sum(),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_list_of_pairs_that_is_an_argument(name):
    f, x = TRACED[name], normal(120)
    i, j = np.random.default_rng(0).integers(0, 40, (2, 60))
    i[:3], j[3:6] = 40, i[3:6]
    matrix = jax.jit(hessian(f, sparse=True))(x, i, j)
    assert not matrix.indices_sorted and not matrix.unique_indices
    assert_close(dense(matrix), jax.jit(jax.hessian(f))(x, i, j))
    many = np.zeros(3000), np.zeros(2000, int), np.zeros(2000, int)
    assert largest(hessian(f, sparse=True), *many) < 100 * 3000
    assert "sort" not in {
        e.primitive.name for e in equations(jax.make_jaxpr(hessian(f, sparse=True))(*many))
    }


def test_boundary_values_at_traced_indices():
    def f(x, at):
        return (x * jnp.roll(x, 1)).at[at].set(x[at] ** 3)

    x, at = normal(200), np.r_[0:200:3, 7, 7, -1, 200]
    matrix = jax.jit(jacobian(f, sparse=True))(x, at)
    assert_close(dense(matrix), jax.jit(jax.jacfwd(f))(x, at))
    assert matrix.nse <= 3 * 200


@pytest.mark.parametrize("traced", [False, True])
def test_under_vmap_and_grad(traced):
    xs, (i, j) = normal(2, 12, 3), np.random.default_rng(0).integers(0, 12, (2, 2, 15))
    pairs, axis = ((i, j), 0) if traced else ((i[0], j[0]), None)

    def results(matrix, xs, *given):
        def loss(x, *pairs):
            return (matrix(x, *pairs) ** 2).sum()

        given = given if traced else pairs
        return [jax.vmap(f, (0, axis, axis))(xs, *given) for f in (matrix, jax.grad(loss))]

    ours = hessian(springs, sparse=True)
    got = jax.jit(partial(results, lambda *args: ours(*args).todense()))(xs, *pairs)
    want = jax.jit(partial(results, lambda *a: jax.hessian(springs)(*a).reshape(36, 36)))(
        xs, *pairs
    )
    jax.tree.map(assert_close, got, want)
    assert_close(jax.jit(jax.vmap(ours, (0, axis, axis)))(xs, *pairs).todense(), want[0])


@pytest.mark.slow
def test_the_benchmark(capsys):
    arguments = "--energies phase-field-200 --sides 5 --runs 1 --methods sparselap jax.hessian"
    hessians.main(arguments.split())
    assert capsys.readouterr().out.count(" ms, ") == 2


def mean_field(x):
    local = (jnp.diff(x) ** 4).sum()
    total = x.sum()  # to blame
    return local + total**2


def centred(x):
    y = jnp.sin(x)
    y = y - y.mean()  # to blame
    return jnp.concatenate([jnp.tanh(y), x])


def running(x):
    y = jnp.cumsum(x)  # to blame
    return y**2


@pytest.mark.parametrize(
    ("transform", "f"), [(hessian, mean_field), (jacobian, centred), (jacobian, running)]
)
def test_a_matrix_that_is_too_large_names_the_line(transform, f):
    lines, first = inspect.getsourcelines(f)
    line = first + next(n for n, text in enumerate(lines) if "to blame" in text)
    with pytest.raises(
        ValueError, match=rf"^{re.escape(__file__)}:{line}\b.* too large.*`jax.jvp`"
    ):
        jax.eval_shape(transform(f, sparse=True), np.zeros(100_000))


def test_argnums_comes_second_as_in_jax():
    assert jacobian(lambda a, b: a * b * b, 1)(2.0, 3.0) == 12
    assert hessian(lambda a, b: a * b * b, 1)(2.0, 3.0) == 4


def test_bad_input():
    with pytest.raises(TypeError, match="sparse='yes' is not valid"):
        jacobian(jnp.sin, sparse="yes")

    def loop(x):
        return lax.while_loop(lambda x: x < 9, lambda x: x * x, x)

    with pytest.raises(NotImplementedError, match=r"test_matrices.py:\d+: hessian needs reverse"):
        hessian(loop)(2.0)
    assert_close(jacobian(jax.jacfwd(loop))(2.0), 48.0)
