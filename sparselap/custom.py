"""`custom_laplacian` lets a user give a function its own Jacobian and Laplacian rule."""

import dis
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Generic, ParamSpec, TypeVar

import jax
from jax import Array
from jaxtyping import PyTree

from sparselap.custom_hessian.marker import marked_call
from sparselap.frontend import arguments
from sparselap.interpreter.location import user_line
from sparselap.interpreter.pushforwards import replaced
from sparselap.triple import PyTreeDef, Triple, flatten_to_triples, is_triple

P = ParamSpec("P")
R = TypeVar("R")
Rule = TypeVar("Rule", bound=Callable[..., PyTree])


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

    The rule belongs to the function object, and survives `jit`, `vmap`, `scan`, `cond` and
    `checkpoint` around the call. Outside sparselap's transforms, and under a `jax.grad` inside
    them, the function is just its body. On a method, both get `self` first.

    The body may close over constants and parameters, but not over anything that depends on the
    input. The rule may close over constants and over values from outside the transform; pass it any
    other array as an argument.

    The rule runs after your function has returned, with the values that the local variables it
    names had at the call. If it reaches a loop variable in another way, as through a helper, the
    call is refused: define the function and its rule in a helper that takes the variable.
    """

    def __init__(self, fun: Callable[P, R]) -> None:
        update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self._rule: Callable[..., PyTree] | None = None

    def deflaplacian(self, rule: Rule) -> Rule:
        """Set the rule. It takes the function's arguments and returns a `Triple` for each output.

        - Each array that depends on the input arrives as a `Triple`, and all else as it was passed.
          `forward_laplacian` accepts either, which helps if an argument is only sometimes a
          constant.
        - The rule sees one example, even under `vmap`.
        - Jacobians are dense, of shape `(k, *x.shape)`, over `k` directions that all arguments
          share. The rule sums over them itself. `k` need not be the number of inputs: under a
          `vmap` over electrons it is 3, and with a `chunk_size` it is one chunk's.
        - The result has the function's structure, shapes and types, or an error says so.
        - Its Laplacian must be linear in the arguments' Laplacians plus quadratic in their
          Jacobians, as every true one is. `chunk_size` and `second_order` rely on that.
        - It may run several times, three times for a coefficient `a`, so it should have no side
          effects. With a `chunk_size` it may not print its Jacobians.
        """
        self._rule = rule
        return rule

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        """Bind a method, so that the function and its rule both get the instance first."""
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function, and mark the call in the jaxpr if any argument is traced."""
        leaves = jax.tree.leaves((args, kwargs))
        structure: PyTreeDef = jax.tree.structure((args, kwargs))
        traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        if not traced:
            return self._fun(*args, **kwargs)
        static = [None if i in traced else leaf for i, leaf in enumerate(leaves)]

        def apply(fn: Callable[..., PyTree], *values: Array | Triple) -> PyTree:
            args, kwargs = structure.unflatten(replaced(static, traced, values))
            return fn(*args, **kwargs)

        frozen = self._rule and _with_frozen_closure(self._rule)

        def rule(*parts: tuple[Array, ...]) -> tuple[list[tuple[Array, ...]], PyTreeDef]:
            """Run the user's rule. Each part is `(value, jacobian, laplacian)` or `(value,)`."""
            if self._rule is None:
                raise arguments.error(
                    NotImplementedError,
                    f"`{self._name}` is a custom_laplacian function without a rule. Give it one "
                    f"with `@{self._name}.deflaplacian`.",
                )
            result = apply(
                frozen or self._rule, *(Triple(*p) if len(p) > 1 else p[0] for p in parts)
            )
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


def _with_frozen_closure(rule: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return a copy of `rule` whose closure keeps the values that its variables have now.

    A rule defined in `for k in (2, 3)` runs only after the loop has ended, so it would otherwise
    read `k = 3` for both calls. Variables that the rule itself assigns stay shared.
    """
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
