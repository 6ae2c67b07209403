"""Users' own Laplacian rules."""

import dis
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from sparselap.custom_hessian.marker import marked_call
from sparselap.frontend import arguments
from sparselap.interpreter.location import user_line
from sparselap.interpreter.pushforwards import replaced
from sparselap.triple import Triple, flatten_to_triples, is_triple

P = ParamSpec("P")
R = TypeVar("R")
Rule = TypeVar("Rule", bound=Callable[..., Any])


class custom_laplacian(Generic[P, R]):
    """Give a function its own Jacobian and Laplacian rule, in the manner of `jax.custom_jvp`.

    >>> @custom_laplacian
    ... def cube(a):
    ...     return a**3
    >>> @cube.deflaplacian
    ... def _(a):
    ...     x, jacobian = a.x, a.jacobian.dense_array
    ...     curvature = 6 * x * (jacobian**2).sum(0)
    ...     return Triple(cube(x), 3 * x**2 * jacobian, 3 * x**2 * a.laplacian + curvature)
    >>> print(laplacian(cube)(2.0))
    12.0

    Outside sparselap's transforms, and under an inner `jax.grad`, the function is just its body.
    The body may close over constants, but not over anything that depends on the input.
    """

    def __init__(self, fun: Callable[P, R]) -> None:
        update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self._rule: Callable[..., Any] | None = None

    def deflaplacian(self, rule: Rule) -> Rule:
        """Set the rule. It takes the function's arguments and returns a `Triple` for each output.

        Each array that depends on the input arrives as a `Triple`, and all else as it was passed.
        The rule sees one unbatched example, with Jacobians of shape `(k, *x.shape)` over `k` common
        directions, and sums over those itself. `k` need not be the number of inputs, and the rule
        may run several times.
        """
        self._rule = rule
        return rule

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, the function and its rule both get the instance first."""
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        leaves = jax.tree.leaves((args, kwargs))
        structure: Any = jax.tree.structure((args, kwargs))
        traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        if not traced:
            return self._fun(*args, **kwargs)
        static = [None if i in traced else leaf for i, leaf in enumerate(leaves)]

        def apply(fn: Callable[..., Any], *values: Any) -> Any:
            args, kwargs = structure.unflatten(replaced(static, traced, values))
            return fn(*args, **kwargs)

        own = self._rule and _as_it_is_now(self._rule)

        def rule(*parts: tuple[Any, ...]) -> tuple[list[tuple[Any, ...]], Any]:
            if self._rule is None:
                raise arguments.error(
                    NotImplementedError,
                    f"`{self._name}` is a custom_laplacian function without a rule. Give it one "
                    f"with `@{self._name}.deflaplacian`.",
                )
            result = apply(own or self._rule, *(Triple(*p) if len(p) > 1 else p[0] for p in parts))
            outputs, found = flatten_to_triples(result)
            return [
                (y.x, y.jacobian.dense_array, y.laplacian) if is_triple(y) else (y,)
                for y in outputs
            ], found

        try:
            return marked_call(
                self._name,
                user_line(),
                lambda *xs: apply(self._fun, *xs),
                rule,
                [leaves[i] for i in traced],
            )
        except jax.errors.ConcretizationTypeError:
            # An eager `jax.grad` allows Python control flow on values. Elsewhere this raises again.
            return self._fun(*args, **kwargs)


def _as_it_is_now(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that keeps the variables it reads. It runs later, when a loop's have moved on."""
    if not (isinstance(rule, FunctionType) and rule.__closure__):
        return rule
    written = {op.argval for op in dis.get_instructions(rule) if op.opname == "STORE_DEREF"}
    cells = list(rule.__closure__)
    for i, name in enumerate(rule.__code__.co_freevars):
        with suppress(ValueError):  # Not assigned yet.
            cells[i] = cells[i] if name in written else CellType(cells[i].cell_contents)
    copy = FunctionType(rule.__code__, rule.__globals__, None, rule.__defaults__, tuple(cells))
    copy.__kwdefaults__ = rule.__kwdefaults__
    return copy
