import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import models
from sparselap import Triple, check
from tests.diagnostics.rules import cube_rule
from tests.oracle import normal

X = normal(4)


def cube_with(**faults):
    cube = cube_rule(**faults)
    return lambda x: {"fine": jnp.sin(x), "cubed": cube(jnp.tanh(x))}


@pytest.mark.core
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("fault", "quantity"), [("slope", "Jacobian"), ("curvature", "Laplacian")])
def test_a_rule_one_percent_off_is_named_with_its_error(fault, quantity, dtype):
    assert check(cube_with(), X.astype(dtype)) is None
    with pytest.raises(AssertionError) as raised:
        check(cube_with(**{fault: 1.01}), X.astype(dtype))
    message = str(raised.value)
    assert f"{quantity} of output['cubed'] at [" in message and "fine" not in message
    assert "relative" in message and "rule of `cube`" in message and "test_check.py" in message


@pytest.mark.parametrize(
    "around",
    [
        lambda y, x: jnp.append(y, jnp.exp(15 * abs(x[0]) + 15)),
        lambda y, x: y + 1e4 * x,
        lambda y, x: y * jnp.ones(4, jnp.bfloat16).astype(y.dtype),
    ],
)
def test_large_or_rounded_neighbours_hide_no_error(around):
    with pytest.raises(AssertionError, match="Laplacian"):
        check(lambda x: around(cube_with(curvature=1.01)(x)["cubed"], x), X.astype(np.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0, 1e-3, 1])
def test_derivatives_that_cancel_are_no_alarm(scale):
    offset = normal(40, 4).astype(np.float32)
    assert check(lambda x: jax.nn.softmax(x + offset).sum(1), scale * offset[0]) is None


def test_a_wide_tolerance_gets_a_warning():
    with pytest.warns(UserWarning, match="says little.*9%"):
        check(cube_with(curvature=1.05), X, jacobian_precision="bfloat16")


def test_tolerances_can_be_set():
    check(cube_with(slope=1.01), X, rtol=0.02)
    check(cube_with(slope=1.01), X, atol=1.0)
    with pytest.raises(ValueError, match="rtol=-1"):
        check(jnp.sin, X, rtol=-1)


@pytest.mark.core
def test_says_when_the_reference_is_not_finite():
    with pytest.raises(AssertionError, match=r"reference is not finite.*Jacobian of output"):
        check(jnp.linalg.norm, np.zeros(3))


def test_nan_from_a_rule_fails():
    with pytest.raises(AssertionError, match=r"Laplacian of output\['cubed'\].*nan"):
        check(cube_with(curvature=np.nan), X)


def test_rounding_in_a_wave_function_is_no_alarm():
    fn, params, walkers = models.psiformer(6, 1, width=8, layers=1, dets=2)
    args = jax.tree.map(lambda x: x.astype(np.float32), (params, walkers[0]))
    assert check(fn, *args, argnums=1) is None


@jax.custom_vjp
def backward_only(x):
    return jnp.sin(x)


backward_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize(
    ("f", "args", "options"),
    [
        (lambda x: (jnp.exp(1j * x.prod()), x > 0), [X], {"chunk_size": 3}),
        (lambda n, x: (x**n, "aux"), [3, X], {"argnums": 1, "has_aux": True}),
        (lambda x: jnp.sin(x).prod(), [X], {"weights": normal(4, seed=1)}),
        (lambda x: jnp.sin(x).prod(), [Triple(X, normal(2, 4), normal(4, seed=1))], {}),
        (lambda x: backward_only(x**2), [X], {}),
    ],
)
def test_the_reference_follows_the_options(f, args, options):
    assert check(f, *args, **options) is None


def test_shapes_alone_are_refused():
    with pytest.raises(TypeError, match="needs values"):
        check(jnp.sin, jax.ShapeDtypeStruct((3,), float))


def test_reduce_precision_counts_as_a_narrow_type():
    with pytest.warns(UserWarning, match="says little.*narrow type"):
        check(lambda x: jnp.sin(jax.lax.reduce_precision(jnp.exp(x), 8, 7)).sum() ** 2, X)
