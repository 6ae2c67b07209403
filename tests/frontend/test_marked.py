"""`make_laplacian_input`, called as JaQMC's estimators call it."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import pytest

import sparselap
from sparselap import forward_laplacian, make_laplacian_input
from tests.oracle import assert_close, normal

R = normal(5, 2)


@jax.tree_util.register_dataclass
@dataclass
class Data:
    electrons: object
    atoms: object
    charges: object


DATA = Data(R, normal(2, 2), jnp.arange(1, 3))


def log_psi(params, data):
    distances = jnp.linalg.norm(data.electrons[:, None] - data.atoms, axis=-1)
    return jnp.tanh(params["w"] * data.charges * distances).sum()


def closed(r):
    return log_psi({"w": 0.5}, replace(DATA, electrons=r))


@pytest.mark.core
@pytest.mark.parametrize("weights", [None, normal(5, 2, seed=1), normal(2)])
def test_only_the_marked_leaf_is_differentiated(weights):
    data = replace(DATA, electrons=make_laplacian_input(R, sparse_axis=0, weights=weights))
    got = jax.jit(forward_laplacian(log_psi))({"w": 0.5}, data)
    expected = forward_laplacian(closed, weights=None if weights is None else weights + 0 * R)(R)
    assert_close(got.dense_jacobian, expected.jacobian.dense_array)
    assert_close(got.laplacian, expected.laplacian)
    assert (got.shape, got.ndim, got.dtype) == ((), 0, R.dtype)


def test_it_keeps_the_sparsity_and_suits_the_other_transforms():
    args = {"w": 0.5}, replace(DATA, electrons=make_laplacian_input(R))
    report = sparselap.explain(log_psi, *args)
    assert (report.inputs, report.rows[0].width) == (10, 2)
    assert_close(sparselap.kinetic_energy(log_psi)(*args), sparselap.kinetic_energy(closed)(R))
    sparselap.check(log_psi, *args)


def test_two_ways_of_choosing_or_weighting_are_refused():
    with pytest.raises(TypeError, match=r"test_marked.py:\d+: .*one way only"):
        forward_laplacian(closed, argnums=0)(make_laplacian_input(R))
    with pytest.raises(TypeError, match="kinetic_energy does not take"):
        sparselap.kinetic_energy(closed, 2.0)(make_laplacian_input(R, weights=2.0))
