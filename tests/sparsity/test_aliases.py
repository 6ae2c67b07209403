"""Each term numbers its aliases by its own tables, and terms that meet agree on the numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap import sparsity
from sparselap.sparsity import Directions
from tests.oracle import assert_agrees, assert_close, equations, normal

pytestmark = pytest.mark.core
N = 40
INDICES = np.random.default_rng(0).integers(N, size=(3, N))


def vector():
    return sparsity.seed(Directions(N), jnp.zeros(N), np.arange(N), None)


def read(jacobian, at, name):
    return sparsity.take(jacobian, (N,), {0: jnp.asarray(at)}, {}, names={0: name})


def test_gathers_share_slots_only_if_their_indices_have_one_name():
    i, j, _ = INDICES
    first, again, other = read(vector(), i, "i"), read(vector(), i, "i"), read(vector(), j, "j")
    assert sparsity.width(sparsity.add(first, sparsity.scale(again, 2))) == 1
    both = sparsity.add(first, sparsity.scale(other, 2))
    assert sparsity.width(both) == 2
    assert_close(sparsity.densify(both), np.eye(N)[:, i] + 2 * np.eye(N)[:, j])


def test_one_gather_of_two_different_gathers_shares_nothing():
    i, j, k = INDICES
    both = sparsity.add(*(read(read(vector(), at, x), k, "k") for at, x in ((i, "i"), (j, "j"))))
    assert_close(sparsity.densify(both), np.eye(N)[:, i[k]] + np.eye(N)[:, j[k]])


def test_the_order_of_two_gathers_costs_no_slot_and_no_look_up():
    def look_ups(swap):
        def fn(i, j, k):
            sides = read(vector(), i, "i"), read(vector(), j, "j")
            first, second = sparsity.add(*sides), sparsity.add(*sides[:: -1 if swap else 1])
            second = sparsity.scale(second, 2)
            assert sparsity.width(sparsity.add(read(first, k, "k"), read(second, k, "k"))) == 2
            return sparsity.densify(sparsity.add(first, second))

        assert_close(fn(*INDICES), 3 * np.eye(N)[:, INDICES[:2]].sum(1))
        return sum(
            e.primitive.name == "reduce_min" for e in equations(jax.make_jaxpr(fn)(*INDICES))
        )

    assert look_ups(swap=True) == look_ups(swap=False)


def test_edges_return_to_rows_that_hold_aliases_themselves():
    def fn(x):
        i, j, k = INDICES + jnp.isnan(x).any()
        h = jnp.sin(x[k] * x)
        return jnp.tanh(h.at[i].add(jnp.cos(x[j]) * h[i]))

    assert_agrees(fn, normal(N), thresholds=["auto"])
