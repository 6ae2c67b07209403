"""The caller's settings, JAX's upgrade flags, and the libraries between the user and us."""

import importlib.util
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sparselap import compat, custom_laplacian, forward_laplacian, laplacian, sparsity
from tests.cases import with_vjp
from tests.oracle import (
    assert_agrees,
    assert_close,
    assert_exact_mask,
    largest_array,
    normal,
    primitives,
    reference,
)

pytestmark = pytest.mark.core
X = normal(5, 3)
HERE = r"^\S*test_surroundings.py:\d+"
mixes_widths = pytest.mark.skipif(
    jax.__version_info__ < (0, 8), reason="this JAX cannot lower a float64 literal without x64"
)


@contextmanager
def upgraded(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def test_users_rules_and_closed_forms_under_the_next_custom_jvp():
    square = custom_laplacian(jnp.square)
    square.deflaplacian(forward_laplacian(lambda a: 3 * a**2))

    def attention(x):
        return jnp.sin(jax.nn.softmax(x @ x.T) @ x).sum()

    def determinant(x):
        return jnp.linalg.slogdet(jnp.sin(x @ normal(3, 5)))[1]

    usual = primitives(determinant, X)
    with upgraded("jax_custom_jvp3"):
        assert_close(laplacian(square)(X), np.full((5, 3), 6))
        assert_agrees(lambda x: attention(x) + determinant(x), X, thresholds=["auto"])
        assert largest_array(attention, normal(60, 3)) < 3 * 60**3 / 8
        found = primitives(determinant, X)
    assert found["dot_general"] == usual["dot_general"]


def test_a_backward_rule_under_the_next_custom_vjp():
    with upgraded("jax_custom_vjp3"):
        sine = with_vjp(jnp.sin, lambda a, g: (g * jnp.cos(a),))
        expected = reference(lambda x: jnp.sin(x * x[0]), X)
        assert_agrees(lambda x: sine(x * x[0]), X, expected=expected, thresholds=["auto"])


def test_checkpoints_and_windows_under_the_next_remat():
    with upgraded("jax_remat3"):
        assert_exact_mask(jax.checkpoint(jnp.sin), X)
        assert_agrees(lambda x: jnp.sin(x * x.sum()).sum(), X, thresholds=["auto"], chunk_size=4)


def test_loops_are_refused_under_the_next_scan():
    with upgraded("jax_scan3"):
        with pytest.raises(NotImplementedError, match=rf"{HERE}.*`chunk_size`.*jax_scan3"):
            laplacian(jnp.sin, chunk_size=4)(X)
        with pytest.raises(NotImplementedError, match=rf"{HERE}.*this loop.*jax_scan3"):
            laplacian(lambda x: lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), x))(X)


@mixes_widths
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_float64_steps_in_a_float32_program(around, chunk_size):
    def f(x):
        with compat.x64(True):
            y = (x * x.sum()).astype(jnp.float64)
            return ((y + 1e7) ** 2 - 2e7 * y - 1e14).sum().astype(jnp.float32)

    x = np.float32([0.3, 1.1, 0.5])
    ((_, jacobian, want),) = reference(lambda x: ((x * x.sum()) ** 2).sum(), x)
    with compat.x64(False):
        got = jax.jit(forward_laplacian(around(f), chunk_size=chunk_size))(x)
    np.testing.assert_allclose(got.jacobian.dense_array, jacobian, 1e-5)
    np.testing.assert_allclose(got.laplacian, want, 1e-5)


@mixes_widths
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_float64_result_of_a_float32_program(chunk_size):
    def f(x):
        with compat.x64(True):
            return jnp.sin(x.astype(jnp.float64).sum())

    x = np.float32([0.5, 1, 2])
    with compat.x64(False):
        got = jax.device_get(jax.jit(forward_laplacian(f, chunk_size=chunk_size))(x))
    assert_close(got.jacobian.dense_array, np.full(3, np.cos(3.5)), 1e-12)
    assert_close(got.laplacian, -3 * np.sin(3.5), 1e-12)


def test_under_a_transfer_guard():
    def f(x):
        return jnp.where(jnp.linspace(0, 1, 6) > 0.5, x, 0).sum() ** 2

    x = jnp.arange(6.0)
    with jax.transfer_guard("disallow"):
        got = jax.jit(laplacian(f))(x)
    assert got == 6


LIBRARY = """
import jax
def layer(x):
    return jax.pure_callback(abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
def call(f, x):
    return f(x)
"""


def test_an_error_under_an_installed_library_names_the_users_line(tmp_path):
    (file := tmp_path / "site-packages" / "solver.py").parent.mkdir()
    file.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("solver", file)
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    with pytest.raises(NotImplementedError, match=rf"{HERE}.*<lambda>.*`pure_callback`"):
        laplacian(lambda x: library.layer(x))(X)
    with pytest.raises(TypeError, match=rf"{HERE}.*floating point"):
        library.call(laplacian(jnp.sin), np.arange(3))


def test_an_internal_failure_names_the_line_and_owns_up(monkeypatch):
    monkeypatch.setattr(sparsity, "flip", None)
    with pytest.raises(RuntimeError, match=rf"{HERE}.*on `rev` \(TypeError.*bug in sparselap"):
        laplacian(lambda x: x[::-1])(X)


def test_the_users_own_errors_pass_unchanged():
    failing = custom_laplacian(jnp.sin)
    failing.deflaplacian(lambda a: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        laplacian(failing)(X)
    with pytest.raises(ValueError, match="shape"):
        laplacian(jnp.linalg.slogdet)(X)
