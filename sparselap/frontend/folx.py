"""These errors tell a user who comes from folx what replaces the names that sparselap lacks."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from sparselap.frontend import arguments
from sparselap.interpreter.location import user_line

_RULE = (
    "Decorate the function with `sparselap.custom_laplacian` and give it a rule with "
    "`.deflaplacian`. Often no rule is needed: softmax, logsumexp, slogdet, attention and "
    "`jax.custom_jvp` functions stay sparse without one."
)
_TRIPLE = (
    "Use `sparselap.Triple(x, jacobian, laplacian)`, with an array `(k, *x.shape)` as Jacobian."
)
REPLACEMENTS = {
    "register_function": _RULE,
    "deregister_function": f"Rules belong to functions, not to names. {_RULE}",
    "wrap_forward_laplacian": _RULE,
    "warp_without_fwd_laplacian": "Pass the function's arguments through `jax.lax.stop_gradient`.",
    "LaplacianOperator": "Annotate with `sparselap.ForwardLaplacianOperator` or `Callable`.",
    "ParallelLaplacianOperator": "Use `sparselap.ForwardLaplacianOperator`.",
    "FwdLaplArray": _TRIPLE,
    "FwdJacobian": _TRIPLE,
    "FunctionFlags": "Drop the flags: `sparselap.custom_laplacian` takes none.",
    "api": f"{_TRIPLE} Rules from `sparselap.custom_laplacian` take no `FunctionFlags`.",
    "experimental": "Write attention with `jax.nn.softmax` or `jax.nn.dot_product_attention`.",
}


def missing_attribute(name: str) -> NoReturn:
    """Raise the `AttributeError` for `sparselap.<name>`. This is the package's `__getattr__`."""
    if name not in REPLACEMENTS:
        raise AttributeError(f"module 'sparselap' has no attribute {name!r}")
    raise AttributeError(
        f"{user_line()}: sparselap has no `{name}`, which is a name of folx. "
        f'{REPLACEMENTS[name]} The docs\' page "Switch from folx" lists all replacements.'
    )


def check_weights_keyword(f: Callable[..., object]) -> None:
    """Refuse `weights=` in a call, unless `f` has a parameter of that name.

    folx takes its weights there. sparselap passes every keyword on to `f`, whose `**kwargs` would
    silently swallow them.
    """
    with suppress(TypeError, ValueError):  # Not every callable has a signature.
        if "weights" in inspect.signature(f).parameters:
            return
    raise arguments.error(
        TypeError,
        "the function has no parameter called `weights`. To weight the inputs, give it to the "
        "transform: `forward_laplacian(f, weights=w)(x)`. If it is meant for the function's "
        "`**kwargs`, bind it with `functools.partial`.",
    )
