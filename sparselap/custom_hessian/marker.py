"""How a call to a `custom_laplacian` function shows up in a jaxpr.

The call is a `custom_jvp` whose rule differentiates the plain body. Only its primal holds the
marker, an identity primitive that carries the user's rule and records each `vmap` around it. So the
mark survives `jit`, `vmap` and `scan`, vanishes under `grad`, and compiles to nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparselap.interpreter import compat
from sparselap.interpreter.graph import is_inexact
from sparselap.interpreter.pushforwards import jvp_of, replaced

_MOST_TRIES = 256


@dataclass(frozen=True, eq=False)
class Mark:
    """The operands are `closed` closed-over values, `arity` arguments, and then the outputs."""

    name: str
    location: str  # The user's `file:line` of the call.
    rule: Callable[..., Any]  # From the `arity` arguments to a pytree like the outputs.
    closed: int
    avals: Sequence[Any]  # Of the arguments, for one example.
    structure: Any

    @property
    def arity(self) -> int:
        return len(self.avals)

    def try_rule(self, args: Sequence[Array]) -> Any:
        """Run the rule while it is not known yet which arguments depend on the input. All floating
        ones are taken to, or else the fewest that the rule accepts."""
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
    body: Callable[..., Any],
    rule: Callable[..., Any],
    args: Sequence[Array],
) -> Any:
    jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(*args)
    equations, constants = compat.opened(jaxpr)
    closed = [i for i, constant in enumerate(constants) if isinstance(constant, jax.core.Tracer)]
    mark = Mark(name, location, rule, len(closed), jaxpr.in_avals, jax.tree.structure(shapes))

    def unmarked(*operands: Array) -> list[Array]:
        values = replaced(constants, closed, operands[: len(closed)])
        return jax.core.eval_jaxpr(equations, values, *operands[len(closed) :])

    @jax.custom_jvp
    def call(*operands: Array) -> list[Array]:
        return marker_p.bind(*operands, *unmarked(*operands), mark=mark, batched=())

    call.defjvp(partial(jvp_of, unmarked), symbolic_zeros=True)
    # The copy is free. Without it, JAX 0.12 fails on a `custom_jvp` mapped over a NumPy array.
    operands = [x.copy() for x in (*(constants[i] for i in closed), *args)]
    return mark.structure.unflatten(call(*operands))


def _outputs(*operands: Any, mark: Mark, batched: Any = ()) -> list[Any]:
    return list(operands[mark.closed + mark.arity :])


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, mark: Mark, batched: Any
) -> Any:
    """Every batched operand, and every output, gets the new axis first."""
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


def _transpose(cotangents: Sequence[Any], *operands: Any, mark: Mark, batched: Any) -> list[Any]:
    return [None] * (mark.closed + mark.arity) + list(cotangents)


marker_p = Primitive("custom_laplacian")
marker_p.multiple_results = True
marker_p.def_impl(_outputs)
marker_p.def_abstract_eval(_outputs)
mlir.register_lowering(marker_p, lambda _, *operands, **params: _outputs(*operands, **params))
batching.primitive_batchers[marker_p] = _batch
ad.primitive_jvps[marker_p] = lambda xs, ts, **p: (_outputs(*xs, **p), _outputs(*ts, **p))
ad.primitive_transposes[marker_p] = _transpose
