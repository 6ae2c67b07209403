"""`second_order`, `hessian_diagonal` and `stochastic_laplacian`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks import floor
from sparselap import hessian_diagonal, laplacian, second_order, stochastic_laplacian
from tests.cases import CASES
from tests.interpreter.execution.meshes import attention, batches_psum, cube, mesh
from tests.interpreter.programs import STEPS, run
from tests.oracle import assert_close, equations, normal

X, W = normal(4, 3), normal(3, 4)
A, B, SIGMA = normal(12, 12), normal(12), normal(12, 2)
KEY = jax.random.key(0)


def model(r, w=W):
    """Sparse, dense and custom steps, and a vector of outputs."""
    h = jnp.tanh(r @ w)
    return cube(attention(h)[0]) + jnp.linalg.slogdet(h + 2 * jnp.eye(4))[1] + jnp.sort(h)[:, 0]


def derivatives(f, x):
    """Value, gradient and Hessian over the flattened input, whose axes come last."""

    def flat(z):
        return f(z.reshape(x.shape))

    both = jax.jit(lambda z: (flat(z), jax.jacfwd(flat)(z), jax.jacfwd(jax.jacfwd(flat))(z)))
    return jax.device_get(both(x.ravel()))


def operator(parts, a, b, c):
    value, gradient, hessian = parts
    return (hessian * a).sum((-2, -1)) + gradient @ b + c * value


@pytest.fixture(scope="module")
def parts():
    return derivatives(model, X)


FORMS = {
    "scalar": lambda n: (-0.7, -0.7 * np.eye(n)),
    "diagonal": lambda n: (d := normal(n), np.diag(d)),
    "zeros": lambda n: (d := normal(n) * (np.arange(n) % 3 > 0), np.diag(d)),
    "matrix": lambda n: (normal(n, n), normal(n, n)),
    "sigma": lambda n: (s := normal(n, 2), s @ s.T),
}


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.just(0), st.integers(0, 3), st.integers(0, 999)),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([*FORMS, "hessian_diagonal", "coordinates"]),
    st.sampled_from(["auto", 1.0, 0, 2]),
    st.sampled_from([None, None, 4]),
)
def test_random_programs_agree_with_the_hessian(program, form, threshold, chunk_size):
    def f(x):
        return run(program, x)[0]

    x, b = normal(3, 3), normal(9, seed=1)
    try:
        parts = derivatives(lambda x: run(program, x, guarded=True)[0], x)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # JAX refuses some empty arrays.
        parts = [np.nan]
    assume(all(np.isfinite(part).all() for part in parts))
    options = {
        "sparsity_threshold": threshold,
        "chunk_size": None if form == "matrix" else chunk_size,
    }
    if form == "hessian_diagonal":
        assume("while" not in str(jax.make_jaxpr(f)(x)))
        ours, want = hessian_diagonal(f, **options), np.einsum("...ii->...i", parts[2])
        want = want.reshape(*parts[0].shape, 3, 3)
    elif form == "coordinates":
        ours, want = stochastic_laplacian(f, 9, KEY, form, **options), np.trace(parts[2], 0, -2, -1)
    else:
        given, matrix = FORMS[form](9)
        ours = second_order(
            f, b=b, c=0.3, **{"sigma" if form == "sigma" else "a": given}, **options
        )
        want = operator(parts, matrix, b, 0.3)
    assert_close(jax.jit(ours)(x), want)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_as_a_function_of_the_input(form, parts):
    given, matrix = FORMS[form](12)
    size = np.sin(X).sum() ** 2
    name, power = ("sigma", 1) if form == "sigma" else ("a", 2)
    coefficient = {name: lambda r: given * jnp.sin(r).sum() ** power}
    ours = second_order(model, b=jnp.cos, c=lambda r: r[:, 0], **coefficient)
    assert_close(jax.jit(ours)(X), operator(parts, size * matrix, np.cos(X).ravel(), X[:, 0]))


@pytest.mark.parametrize(
    "name",
    """linalg/det linalg/solve linalg/cholesky complex/slogdet_with_sign core/slogdet_row_sparse
    control/custom_jvp_rule_differs control/while_data_dependent""".split(),
)
@pytest.mark.parametrize("form", ["zeros", "matrix"])
def test_closed_forms(name, form):
    f, (x,) = CASES[name]

    def flat(x):
        return jnp.concatenate([jnp.ravel(y) for y in jax.tree.leaves(f(x))])

    given, matrix = FORMS[form](x.size)
    want = operator(derivatives(flat, x), matrix, np.zeros(x.size), 0)
    assert_close(jax.jit(second_order(flat, given))(x), want)


@pytest.mark.parametrize("form", [np.asarray, np.diag])
def test_uneven_coefficients_stay_accurate_in_a_custom_rule(form):
    def ours(a):
        return second_order(lambda x: cube(1e4 * x[0] + x[1]), a)(np.float32([1e-4, 1]))

    for a, want in (([1e-8, 1], 24), ([0, 1e-9], 12e-9)):
        np.testing.assert_allclose(jax.jit(ours)(form(np.float32(a))), want, 1e-5)


@pytest.mark.parametrize("sharded", ["x", "w", "a"])
def test_inside_shard_map_whichever_argument_is_sharded(sharded):
    def f(x, w):
        h = jax.checkpoint(lambda x: jnp.tanh(jnp.cumsum(x) @ w))(x)
        return lax.cond(x[0] > 0, jnp.sin, jnp.cos, h).sum()

    def each(x, w, a):
        return (
            second_order(f, a, a, argnums=0, chunk_size=2)(x, w),
            second_order(f, sigma=a[:, None], argnums=0)(x, w),
            hessian_diagonal(f, argnums=0)(x, w),
        )

    shapes = {"x": (3,), "w": (3, 2), "a": (3,)}
    args = [normal(*(4,) * (name == sharded), *s, seed=ord(name)) for name, s in shapes.items()]
    mapped = jax.vmap(each, [0 if name == sharded else None for name in shapes])
    specs = tuple(P("d") if name == sharded else P() for name in shapes)
    shared = jax.shard_map(mapped, mesh=mesh(d=4), in_specs=specs, out_specs=P("d"))
    jax.tree.map(assert_close, jax.jit(shared)(*args), jax.jit(mapped)(*args))


@pytest.mark.core
def test_c_follows_the_outputs_pytree_and_type():
    got = second_order(lambda x: (x, x), c=(1, np.float64(10)))(np.ones(2, np.float32))
    assert [y.tolist() for y in got] == [[1, 1], [10, 10]] and got[1].dtype == np.float32


def test_gradients_at_the_identity_and_at_zero(parts):
    def total(a=None, b=None, c=None, sigma=None):
        return second_order(model, a, b, c, sigma)(X).sum()

    value, gradient, hessian = (part.sum(0) for part in parts)
    got = jax.jit(jax.grad(total, (0, 1, 2)))(np.eye(12), np.zeros(12), 0.0)
    jax.tree.map(assert_close, got, (hessian, gradient, value))
    assert_close(jax.jit(jax.grad(total))(np.zeros(12)), np.diag(hessian))
    assert_close(jax.jit(jax.grad(lambda s: total(sigma=s)))(SIGMA), 2 * hessian @ SIGMA)


def small(w, r):
    return jnp.sin(attention(jnp.tanh(r @ w))).sum(), "aux"


TRANSFORMS = {
    "second_order": (partial(second_order, a=B), lambda h: jnp.diag(h) @ B),
    "sigma": (partial(second_order, sigma=SIGMA), lambda h: jnp.trace(SIGMA.T @ h @ SIGMA)),
    "diagonal": (hessian_diagonal, lambda h: jnp.diag(h).reshape(4, 3)),
    "stochastic": (
        partial(stochastic_laplacian, samples=20, key=KEY, distribution="coordinates"),
        jnp.trace,
    ),
}


@batches_psum
@pytest.mark.parametrize("name", TRANSFORMS)
def test_options_under_vmap_and_grad_on_devices(name):
    transform, read = TRANSFORMS[name]

    def ours(w, r):
        y, aux = transform(small, argnums=1, has_aux=True, chunk_size=2, axis_name="d")(w, r)
        assert aux == "aux"
        return y

    def plain(w, r):
        return read(jax.hessian(lambda r: small(w, r)[0])(r).reshape(12, 12))

    def trained(g):
        return jax.value_and_grad(lambda w, rs: (jax.vmap(g, (None, 0))(w, rs) ** 2).sum())

    shared = jax.shard_map(trained(ours), mesh=mesh(d=2), in_specs=P(), out_specs=P())
    rs = normal(2, 4, 3)
    jax.tree.map(assert_close, jax.jit(shared)(W, rs), jax.jit(trained(plain))(W, rs))


@pytest.mark.core
def test_pytrees_complex_and_integer_outputs():
    def f(t, x):
        return {"u": jnp.exp(1j * t) * x**3, "n": x.argmax()}

    t, x = 0.3, np.array([1.0, 2.0])
    heat = second_order(f, a=(0, 0.5), b=lambda t, x: (t, 0), argnums=(0, 1))(t, x)
    assert_close(heat["u"], np.exp(1j * t) * (3 * x + 1j * t * x**3))
    found = jax.jit(hessian_diagonal(f, argnums=(0, 1)))(t, x)
    assert_close(found["u"][0], -f(t, x)["u"])
    assert_close(found["u"][1], np.exp(1j * t) * np.diag(6 * x))
    assert heat["n"] == 0 and not found["n"][1].any()


@pytest.mark.core
def test_omitted_coefficients_are_zero_and_types_are_kept():
    x = np.float32([1, 2])
    for options, want in (({"b": [1, 2]}, 27), ({"c": 2}, 18), ({"a": 0}, 0), ({"a": [1, 0]}, 6)):
        got = second_order(lambda x: (x**3).sum(), **options)(x)
        assert got == want and got.dtype == np.float32


def flops(transformed, x):
    return floor.dot_flops(jax.make_jaxpr(transformed)(x))


def largest(transformed, x):
    return max(v.aval.size for e in equations(jax.make_jaxpr(transformed)(x)) for v in e.outvars)


@pytest.mark.core
def test_a_diagonal_keeps_sparsity():
    def f(r):
        return jnp.tanh(jnp.tanh(r @ W) @ W.T).sum()

    r = normal(200, 3)
    for transformed in (second_order(f, a=jnp.cos, b=jnp.sin), hessian_diagonal(f)):
        assert largest(transformed, r) <= 3 * 200 * 4


@pytest.mark.core
@pytest.mark.parametrize(
    "options",
    [
        {"a": np.arange(50) < 2},
        {"a": (lambda x: [0] * 48 + [x[0], 1])},
        {"sigma": normal(50, 2)},
    ],
)
def test_two_directions_cost_two(options):
    def f(x):
        return jnp.tanh(jnp.tanh(x @ normal(50, 60)) @ normal(60, 60)).sum()

    assert flops(second_order(f, **options), normal(50)) < flops(laplacian(f), normal(50)) / 6


@pytest.mark.parametrize("distribution", ["rademacher", "coordinates"])
def test_the_estimators_mean_and_variance(distribution):
    def f(r):
        return small(W, r)[0]

    hessian, k, keys = derivatives(f, X)[2], 3, jax.random.split(KEY, 20_000)
    estimates = jax.jit(jax.vmap(lambda key: stochastic_laplacian(f, k, key, distribution)(X)))(
        keys
    )
    diagonal = np.diag(hessian)
    variance = {
        "rademacher": 2 * ((hessian**2).sum() - diagonal @ diagonal) / k,
        "coordinates": 12**2 * diagonal.var(ddof=1) * (1 - k / 12) / k,
    }[distribution]
    assert abs(estimates.mean() - diagonal.sum()) < 4 * np.sqrt(variance / len(keys))
    assert estimates.var() == pytest.approx(variance, rel=0.06)


@pytest.mark.parametrize("distribution", ["rademacher", "coordinates"])
def test_the_estimator_is_linear_in_a_hundred_thousand_inputs(distribution):
    estimate = stochastic_laplacian(lambda x: (x**2).sum() + x.mean(), 4, KEY, distribution)
    x = normal(100_000)
    assert largest(estimate, x) <= 4 * x.size
    assert_close(jax.jit(estimate)(x), 2.0 * x.size)


def test_the_diagonal_refuses_a_while_loop_and_its_remedy_works():
    def f(x):
        return lax.while_loop(lambda y: y.sum() < 9, lambda y: y * x, x).sum()

    x = np.array([1.5, 2.0])
    with pytest.raises(NotImplementedError, match=r"test_pde.py:\d+.*while_loop.*jacfwd"):
        hessian_diagonal(f)(x)
    assert_close(jax.jacfwd(lambda a: second_order(f, a)(x))(np.ones(2)), 6 * x)


@pytest.mark.core
def test_sigma_may_be_like_the_inputs():
    def f(t, x):
        return jnp.sin(t * x.prod())

    x, sigma = normal(3), normal(3, 2)
    want = jnp.trace(sigma.T @ jax.hessian(f, 1)(0.5, x) @ sigma) + jax.grad(f)(0.5, x)
    generator = second_order(f, b=(1, 0), sigma=lambda t, x: (0, 2 * t * sigma), argnums=(0, 1))
    assert_close(jax.jit(generator)(0.5, x), want)
    with pytest.raises(ValueError, match=r"test_pde.py:\d+.*Pass \(2,\) for that input, or 0"):
        second_order(f, sigma=(1, sigma), argnums=(0, 1))(0.5, x)
    assert_close(second_order(f, a=(0, sigma @ sigma.T), b=(1, 0), argnums=(0, 1))(0.5, x), want)


@pytest.mark.core
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no coefficient.*a=1"),
        ({"a": 1, "sigma": SIGMA}, "both `a` and `sigma`"),
        ({"a": normal(4)}, r"`a` has shape \(4,\).*\(12, 12\).*\(12,\) or \(4, 3\)"),
        ({"a": normal(12, 11)}, r"`a` has shape \(12, 11\)"),
        ({"a": lambda r: r.T}, r"`a` has shape \(3, 4\)"),
        ({"a": lambda r: None}, "returned None"),
        ({"a": lambda w, r: r}, "1 differentiated argument.*Close over"),
        ({"a": 1, "axis_name": ("d", "d")}, "different names"),
        ({"a": "one"}, "no array of numbers"),
        ({"b": A}, r"`b` has shape \(12, 12\)"),
        ({"a": 1j}, "`a` is complex.*apply it once"),
        ({"c": B}, r"`c` has shape \(12,\).*output's shape \(\)"),
        ({"sigma": SIGMA.T}, r"`sigma` has shape \(2, 12\).*\(12, r\)"),
        ({"sigma": B}, r"`sigma` has shape \(12,\)"),
        ({"a": A, "chunk_size": 4}, "couples all directions.*Drop `chunk_size`"),
        ({"a": A, "axis_name": "d"}, "couples all directions.*Drop `axis_name`"),
    ],
)
def test_bad_coefficients(options, message):
    with pytest.raises((ValueError, TypeError), match=rf"test_pde.py:\d+.*{message}"):
        second_order(jnp.prod, **options)(X)


@pytest.mark.core
@pytest.mark.parametrize(
    ("args", "message"),
    [((0, KEY), "samples=0"), ((2, 7), "not one random key"), ((2, KEY, "normal"), "rademacher")],
)
def test_bad_estimators(args, message):
    with pytest.raises((ValueError, TypeError), match=rf"test_pde.py:\d+.*{message}"):
        stochastic_laplacian(jnp.prod, *args)
