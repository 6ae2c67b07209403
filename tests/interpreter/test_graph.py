import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparselap.interpreter.expressions import Behind, Either, Expr
from sparselap.interpreter.flattening import attached, flatten
from sparselap.interpreter.graph import downstream, split

pytestmark = pytest.mark.core


def graph_of(fn, *args):
    return flatten(jax.make_jaxpr(fn)(*args))


def names(graph):
    return [node.name for node in graph.nodes]


def test_a_substitute_takes_the_place_of_what_it_replaces():
    def fn(x, y):
        return jnp.tanh(jnp.sin(x)), jnp.exp(y)

    graph = graph_of(fn, 1.0, 2.0)
    sin, tanh, exp = graph.nodes
    new = attached(jax.make_jaxpr(jnp.cos)(1.0), exp.outputs, sin)
    graph.substitute({sin.outputs[0]: new.outputs[0]})
    assert names(graph) == ["exp", "cos", "tanh"]
    assert [node.position for node in graph.nodes] == [0, 1, 2]
    assert exp.outputs[0].users == [new.nodes[0], None] and not graph.inputs[0].users
    assert tanh.inputs == new.outputs
    np.testing.assert_allclose(graph.evaluate(1.0, 2.0)[0], np.tanh(np.cos(np.exp(2))), 1e-5)


def test_a_late_node_runs_in_both_parts_if_the_first_needs_it():
    graph = graph_of(lambda x: (y := jnp.sin(x)) * jnp.exp(y), 1.0)
    first, second = split(graph, lambda node: node.name != "exp")
    assert (names(first), names(second)) == (["sin", "exp"], ["sin", "mul"])
    assert second.evaluate(1.0, *first.evaluate(1.0)) == graph.evaluate(1.0)


def test_each_effect_stays_in_one_part():
    def fn(x, y):
        jax.debug.callback(print, x)
        jax.debug.callback(print, y)
        return x + y

    graph = graph_of(fn, 1.0, 2.0)
    parts = split(graph, downstream(graph.nodes, graph.inputs[1:]).__contains__)
    assert [[n.inputs for n in part.nodes if n.must_run] for part in parts] == [
        [[x]] for x in graph.inputs
    ]


@pytest.mark.parametrize(
    ("fn", "found"),
    [
        (lambda a, b: a * jnp.sin(a), True),
        (lambda a, b: jnp.sin(a) * a, True),
        (lambda a, b: a * -jnp.cos(a), True),
        (lambda a, b: a * -jnp.sin(a), False),
        (lambda a, b: a * jnp.sin(b), False),
        (lambda a, b: a + jnp.sin(a), False),
    ],
)
def test_an_expression_matches_only_its_own_steps(fn, found):
    def unsigned(value):
        return node.inputs[0] if (node := value.made_by("neg")) else value

    x = Expr()
    expression = Expr("mul", x, Either(Expr("sin", x), Behind(unsigned, Expr("cos", x))))
    graph = graph_of(fn, 1.0, 2.0)
    assert [m[x] for m in expression.matches(graph.outputs[0])] == graph.inputs[:1] * found


def test_a_value_expires_at_its_last_reader_unless_it_is_an_output():
    graph = flatten(jax.make_jaxpr(lambda x: (y := jax.lax.sin(x), jax.lax.cos(y) * x))(0.0))
    (x,), (_, cos, _) = graph.inputs, graph.nodes
    assert [expired for _, expired in graph.steps()] == [set(), set(), {x, *cos.outputs}]
