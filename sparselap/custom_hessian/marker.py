"""A marker primitive makes a call to a `custom_laplacian` function show up in a jaxpr.

The call is a `custom_jvp` whose rule differentiates the plain body. Only its primal holds the
marker, an identity primitive that carries the user's rule and records each `vmap` around it. So the
mark survives `jit`, `vmap` and `scan`, disappears under `grad`, and compiles to nothing.

So for `f(x)`, the call's body is `y = body(x); marker(x, y)`, which returns `y`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from sparselap import compat
from sparselap.interpreter import closures
from sparselap.interpreter.graph import is_inexact
from sparselap.interpreter.pushforwards import jvp_of, replaced

T = TypeVar("T")
# One array for a user's rule: (value,) for a constant, and else (value, Jacobian, Laplacian). The
# Jacobian has the directions on its first axis.
Parts = tuple[Array, ...]
# A user's rule takes the parts of each argument. It returns those of each output, and their tree.
FlatRule = Callable[..., tuple[Sequence[Parts], PyTreeDef]]
# For each `vmap` around a call, the outermost first, this says which arguments are batched.
Batched = tuple[tuple[bool, ...], ...]
_MOST_TRIES = 256


@dataclass(frozen=True, eq=False)
class Mark:
    """A mark describes one call of a `custom_laplacian` function, and is the marker's parameter.

    The marker's operands are the closed-over values, the arguments, and then the outputs.
    """

    name: str
    location: str  # The user's `file:line` of the call.
    rule: FlatRule
    closed: int  # How many values the function closes over.
    avals: Sequence[AbstractValue]  # The arguments' types, outside any `vmap`.
    structure: PyTreeDef  # That of the outputs.

    @property
    def arity(self) -> int:
        """Return the number of arguments."""
        return len(self.avals)

    def try_rule(self, args: Sequence[Array]) -> Sequence[Parts]:
        """Run the rule before it is known which arguments depend on the input.

        All floating ones are taken to, or else the fewest that the rule accepts.
        """
        triples = {
            i: (x, jnp.stack([x, x]), x) for i, x in enumerate(args) if is_inexact(jax.typeof(x))
        }
        fewer = (chosen for n in range(1, len(triples)) for chosen in combinations(triples, n))
        for chosen in (triples, *islice(fewer, len(args) + _MOST_TRIES)):
            parts = [triples[i] if i in chosen else (x,) for i, x in enumerate(args)]
            with suppress(Exception):
                return self.rule(*parts)[0]
        raise TypeError("The rule accepts none of these arguments.")

    def __repr__(self) -> str:
        return self.name


def marked_call(
    name: str,
    location: str,
    body: Callable[..., PyTree],
    rule: FlatRule,
    args: Sequence[Array],
) -> PyTree:
    """Return `body(*args)`, marked so that the interpreter applies `rule` in its place."""
    jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(*args)
    equations, constants = compat.opened(jaxpr)
    closed = [i for i, constant in enumerate(constants) if isinstance(constant, jax.core.Tracer)]
    mark = Mark(name, location, rule, len(closed), jaxpr.in_avals, jax.tree.structure(shapes))

    def unmarked(*operands: Array) -> list[Array]:
        values = replaced(constants, closed, operands[: len(closed)])
        return jax.core.eval_jaxpr(equations, values, *operands[len(closed) :])

    @jax.custom_jvp
    def call(*operands: Array) -> list[Array]:
        closures.announce(mark)
        return marker_p.bind(*operands, *unmarked(*operands), mark=mark, batched=())

    call.defjvp(partial(jvp_of, unmarked), symbolic_zeros=True)
    # The copy is free. Without it, JAX 0.12 fails on a `custom_jvp` mapped over a NumPy array.
    operands = [x.copy() for x in (*(constants[i] for i in closed), *args)]
    return mark.structure.unflatten(call(*operands))


def _outputs(*operands: T, mark: Mark, batched: Batched = ()) -> list[T]:
    """Return the marker's results, which are its last operands."""
    return list(operands[mark.closed + mark.arity :])


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, mark: Mark, batched: Batched
) -> tuple[list[Array], list[int]]:
    """Record a `vmap` in the marker. Each batched operand and each output gets its axis first."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    inputs = mark.closed + mark.arity
    moved = [
        jnp.moveaxis(x, axis, 0)
        if axis is not None
        else x
        if i < inputs
        else jax.lax.broadcast(x, [size])
        for i, (x, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    level = tuple(axis is not None for axis in axes[mark.closed : inputs])
    results = marker_p.bind(*moved, mark=mark, batched=(level, *batched))
    return results, [0] * len(results)


def _transpose(cotangents: Sequence[T], *_: object, mark: Mark, batched: Batched) -> list[T | None]:
    """Hand the outputs' cotangents through the marker. Its other operands get none."""
    return [*[None] * (mark.closed + mark.arity), *cotangents]


marker_p = Primitive("custom_laplacian")
marker_p.multiple_results = True
marker_p.def_impl(_outputs)
marker_p.def_abstract_eval(_outputs)
mlir.register_lowering(marker_p, lambda _, *operands, **params: _outputs(*operands, **params))
batching.primitive_batchers[marker_p] = _batch
ad.primitive_jvps[marker_p] = lambda xs, ts, **p: (_outputs(*xs, **p), _outputs(*ts, **p))
ad.primitive_transposes[marker_p] = _transpose
