"""An expression describes, as data, a chain of primitives to look for in a graph.

An expression is a tree of primitives. A part that occurs twice in the tree has to match the same
value both times, and a match says which value each part stands for.

>>> import jax
>>> from sparselap.interpreter.flattening import flatten
>>> x = Expr()
>>> silu = Expr("mul", x, Expr("logistic", x))
>>> graph = flatten(jax.make_jaxpr(lambda a: jax.lax.logistic(a) * a)(1.0))
>>> next(silu.matches(graph.outputs[0]))[x] is graph.inputs[0]
True
"""

from collections.abc import Callable, Iterator, Sequence

from sparselap.interpreter.graph import Value

Bindings = dict["Expr", Value]


class Expr:
    """An expression matches a value that the primitive `name` makes from matching `operands`.

    Without a name it matches any value. The operands of `mul` match in either order.
    """

    def __init__(self, name: str | None = None, *operands: "Expr") -> None:
        self.name, self.operands = name, operands

    def matches(self, value: Value, given: Bindings | None = None) -> Iterator[Bindings]:
        """Yield each way in which `value` matches, given the values that some parts stand for."""
        given = given or {}
        if self not in given:
            yield from self._match_parts(value, given | {self: value})
        elif given[self] is value:
            yield given

    def _match_parts(self, value: Value, given: Bindings) -> Iterator[Bindings]:
        """Yield each way in which this expression's operands match those behind `value`."""
        if self.name is None:
            yield given
        elif (node := value.made_by(self.name)) and len(node.inputs) == len(self.operands):
            yield from _match_all(self.operands, node.inputs, given)
            if self.name == "mul":
                yield from _match_all(self.operands, node.inputs[::-1], given)


class Either(Expr):
    """This expression matches whatever any of its alternatives does."""

    def __init__(self, *alternatives: Expr) -> None:
        super().__init__(None, *alternatives)

    def _match_parts(self, value: Value, given: Bindings) -> Iterator[Bindings]:
        """Yield the matches of each alternative in turn."""
        for alternative in self.operands:
            yield from alternative.matches(value, given)


class Behind(Expr):
    """This expression matches a value if `inner` matches `skip(value)`, a value upstream of it.

    It looks through steps whose number is not fixed, such as broadcasts.
    """

    def __init__(self, skip: Callable[[Value], Value], inner: Expr) -> None:
        super().__init__(None, inner)
        self.skip = skip

    def _match_parts(self, value: Value, given: Bindings) -> Iterator[Bindings]:
        """Yield the matches of the inner expression with `skip(value)`."""
        return self.operands[0].matches(self.skip(value), given)


def _match_all(
    expressions: Sequence[Expr], values: Sequence[Value], given: Bindings
) -> Iterator[Bindings]:
    """Yield each way in which all `values` match their `expressions` together."""
    if not expressions:
        yield given
        return
    for found in expressions[0].matches(values[0], given):
        yield from _match_all(expressions[1:], values[1:], found)
