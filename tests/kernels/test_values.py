"""Each kernel against its body and against float64 autodiff, on sizes that leave ragged tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sparselap
from benchmarks import models
from sparselap import compat
from sparselap.kernels.runtime.interpret import is_interpreted
from tests.kernels import blocks
from tests.kernels.blocks import assert_near, cases, exact, fused, local, mixed, point

few = settings(max_examples=max(settings().max_examples // 15, 4))
tilings = st.integers(0, 7)


def check(forced, kernel, tiling, fn, x):
    forced.tiling, forced.names = tiling, []
    got = jax.jit(fused(fn))(x)
    assert kernel in forced.names
    assert_near(got, exact(fn, x))
    bodies = jax.jit(lambda x: jax.jvp(fused(fn), [x], [x])[0])  # A JVP runs the bodies.
    forced.names.clear()
    with pytest.warns(UserWarning, match="being differentiated"):
        assert_near(got, bodies(x))
    assert not forced.names


@pytest.mark.parametrize("name", cases(blocks.ROWS, "tanh", "gate", "post-norm", "joined"))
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


@pytest.mark.parametrize("name", cases(blocks.ATTENTION, "masked", "moving bias"))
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


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
@pytest.mark.parametrize(
    "fn",
    [
        blocks.log_det,
        pytest.param(jnp.linalg.det, marks=pytest.mark.slow),
        pytest.param(lambda a: jnp.linalg.slogdet(a.real)[1], marks=pytest.mark.slow),
    ],
    ids=["slogdet", "det", "real"],
)
def test_complex_determinants_with_an_envelope_and_a_phase(forced, fn, axis):
    check(forced, "determinant", axis, lambda x: fn(blocks.waves(x, 5, axis)), point(5, 2))


SIBLINGS = {
    "right": lambda h: [blocks.dense(h, n, seed=n) for n in (4, 4, 6)],
    "heads": lambda h: [
        jnp.einsum("nk,khe->nhe", h, blocks.matrix(5, n, 2)).reshape(3, -1) for n in (2, 2, 3)
    ],
    "left": lambda h: [(blocks.matrix(4, 5, seed=n) @ h.T).T for n in range(3)],
    "late weights": lambda h: [h @ jnp.sin(blocks.matrix(5, 4) * n) for n in (1, 2, 3)],
    "weights from a sibling": lambda h: [
        q := blocks.dense(h, 5),
        h @ jax.lax.stop_gradient(q.T @ q),
        blocks.dense(h, 2),
    ],
}


@pytest.mark.parametrize("name", cases(SIBLINGS, "right"))
def test_dots_that_read_one_jacobian(forced, name):
    def fn(x):
        h = x.ravel() @ blocks.matrix(x.size, 15)
        return blocks.ATTENTION["one head"](
            *SIBLINGS[name](jnp.cumsum(jnp.sin(h)).reshape(3, 5) / 4), 1
        )

    assert_near(jax.jit(fused(fn))(point(3)), exact(fn, point(3)))
    assert "attention" in forced.names


# One kernel each, on tiles of 64 rows or more: a GPU takes wgmma only for those.
LARGE = {
    "rows": lambda x: blocks.ROWS["post-norm"](mixed(x, 1, 82), 200),
    "attention": lambda x: blocks.ATTENTION["masked"](*(mixed(x, 42, 40, i) for i in range(3)), 1),
    "long attention": lambda x: blocks.ATTENTION["plain"](
        *(mixed(x, 70, 20, i) for i in range(3)), 1
    ),
    "determinant": lambda x: jnp.linalg.slogdet(blocks.matrices(x, 1, 42))[1],
    "complex determinant": lambda x: blocks.log_det(blocks.waves(mixed(x, 34, 2), 34)),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("name", LARGE)
def test_every_tiling_at_sizes_that_take_wgmma(tf32, name, precision):
    """TF32 loses 2⁻¹¹ of each operand. Truncating would also shrink all results by that much."""
    fn, x = LARGE[name], point(70 if name == "rows" else 3)
    _, jacobian, _ = jax.tree.leaves(want := exact(fn, x))
    with jax.default_matmul_precision(precision):
        (source,) = (y for y in blocks.sources(fn, x) if y.kind == name.split()[-1])
        for tf32.tiling in range(len(source.tilings)):
            got = jax.jit(fused(fn))(x)
            assert_near(got, want, 2e-4 if precision == "highest" else 3e-3)
            slope = (np.vdot(jacobian, jax.tree.leaves(got)[1]) / np.vdot(jacobian, jacobian)).real
            # A few numbers show no bias, and on a GPU XLA's own dots may truncate.
            assert abs(slope - 1) < 1.5e-4 or jacobian.size < 1000 or not is_interpreted()
    assert any(side >= 64 for _, side in source.tilings[0].sides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (models.psiformer, {"rows", "attention", "determinant"}),
        (models.lapnet, {"rows", "attention", "determinant"}),
        (models.ferminet, {"rows", "determinant"}),
        (models.solid, {"rows", "attention", "determinant"}),
    ],
)
def test_a_wave_function_is_as_accurate_as_without_kernels(forced, model, kernels):
    fn, params, walkers = model(6, 2, width=20, layers=2, dets=2)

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
        return np.array([np.abs(np.ravel(a) - b.ravel()).max() / np.abs(b).max() for a, b in pairs])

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


@pytest.mark.parametrize("name", cases(blocks.DETERMINANTS, "slogdet"))
def test_each_spelling_of_a_determinant(forced, name):
    def fn(x):
        return blocks.DETERMINANTS[name](blocks.matrices(x, 2, 5))

    check(forced, "determinant", 0, fn, point(3))
