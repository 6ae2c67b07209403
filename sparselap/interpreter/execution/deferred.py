"""A deferred call is one equation whose function is traced only when that is needed.

`lax.platform_dependent` traces the branch of every platform, and lowers one. In

    lax.platform_dependent(cpu=in_windows, default=lambda: call(whole, operands, types))

`whole` costs nothing until the program is lowered for another platform, or is differentiated.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparselap import compat
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.pushforwards import Function, jvp_of, replaced
from sparselap.interpreter.walk import Rule, Site

NAME = "sparselap_deferred"
Types = Sequence[ShapedArray]


def call(fn: Function, operands: Sequence[Array], types: Types) -> list[Array]:
    """Return `fn(*operands)`, whose results have these `types`, without tracing `fn` yet.

    It may run after the caller has returned, so it must close over no tracer, and over nothing that
    changes.
    """
    wide, precision = map(jax.config.values.get, ("jax_enable_x64", "jax_default_matmul_precision"))

    def as_of_now(*operands: Array) -> list[Array]:
        """Call `fn` under the settings that held when the call was made."""
        with compat.x64(bool(wide)), jax.default_matmul_precision(precision):
            return fn(*operands)

    return _deferred.bind(*operands, fn=as_of_now, types=tuple(types))


def _run(*operands: Array, fn: Function, types: Types) -> list[Array]:
    return fn(*operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, fn: Function, types: Types
) -> tuple[list[Array], list[int]]:
    """Apply `vmap` to a deferred call, by deferring the batched function."""
    axes = tuple(axis if isinstance(axis, int) else None for axis in axes)
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacked = tuple(ShapedArray((size, *aval.shape), aval.dtype) for aval in types)
    return _deferred.bind(*operands, fn=jax.vmap(fn, axes), types=stacked), [0] * len(types)


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Any, fn: Function, types: Types
) -> list[Array | None]:
    """Transpose a deferred call that is linear in its undefined operands. This traces it."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    transposed = jax.linear_transpose(
        lambda *xs: fn(*replaced(operands, linear, xs)), *(operands[i].aval for i in linear)
    )
    results = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return replaced([None] * len(operands), linear, results)


def _walk(site: Site, *operands: Jet) -> list[Result]:
    """Walk the deferred function. This is the call's rule in an outer transform."""
    return site.interpret(partial(site.params["fn"]), *operands)


_deferred = Primitive(NAME)
_deferred.multiple_results = True
_deferred.def_impl(_run)
_deferred.def_abstract_eval(lambda *_, fn, types: types)
mlir.register_lowering(_deferred, mlir.lower_fun(_run))
ad.primitive_jvps[_deferred] = lambda primals, tangents, fn, types: jvp_of(fn, primals, tangents)
ad.primitive_transposes[_deferred] = _transpose
batching.primitive_batchers[_deferred] = _batch

RULES: dict[str, Rule] = {NAME: _walk}
