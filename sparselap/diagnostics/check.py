"""`check` compares the forward pass with plain autodiff."""

import warnings
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from sparselap import compat
from sparselap.custom_hessian.marker import marker_p
from sparselap.diagnostics import agreement, autodiff
from sparselap.diagnostics.agreement import Difference, Results
from sparselap.diagnostics.subject import Subject
from sparselap.frontend import arguments

# A pass that needs a wider tolerance than this says little.
_CONCLUSIVE = 1e-2


def check(
    f: Callable[..., PyTree],
    *args: PyTree,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> None:
    """Assert that `forward_laplacian(f, **options)(*args)` agrees with plain autodiff.

    >>> check(lambda x: jnp.linalg.slogdet(jnp.outer(x, x) + jnp.eye(3))[1], jnp.arange(3.0))

    The reference differentiates the body of each `custom_laplacian` function, so this tests their
    rules. It trusts a `jax.custom_jvp` or `jax.custom_vjp` rule, as sparselap does:
    `jax.test_util.check_grads` tests those. Both sides run in the types of `args`, with matrix
    products at full precision.

    If the tolerance comes to more than 1%, as in bfloat16 or near a singular determinant in
    float32, a warning says that passing means little.

    Args:
        f: The function.
        *args: Its positional arguments, for one walker.
        rtol: The relative tolerance. By default it is the square root of the machine epsilon of
            the narrowest type that has derivatives.
        atol: The absolute tolerance. By default it is what rounding is measured to change in each
            element at these arguments.
        **options: Those of `forward_laplacian`.

    Raises:
        AssertionError: An output's value, Jacobian or Laplacian differs, or the reference is not
            finite. The message names the output, the element and the size of the error.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
            raise arguments.invalid(name, tolerance, "a number, 0 or more")
    subject = Subject("check", f, args, options)
    inputs, constants = subject.arrays()

    def method(fn: Callable[..., PyTree]) -> agreement.Method:
        return lambda xs: agreement.results(fn(xs, constants))

    with jax.default_matmul_precision("highest"):
        jaxpr = subject.plain()
        equations = [eqn for outer in jaxpr.eqns for eqn in compat.equations(outer)]
        got = (ours := method(jax.jit(lambda *xs: subject.transformed(*xs)[0])))(inputs)
        wanted = (reference := method(autodiff.reference(subject)))(inputs)
        _require_finite(got, wanted)
        eps = agreement.epsilon(subject, jaxpr)
        compare = partial(agreement.differences, got, wanted, eps**0.5 if rtol is None else rtol)
        found = suspected = list(compare(atol or 0))
        if found and atol is None:
            found = list(compare(agreement.rounding(inputs, eps, ours, reference)))
    if found:
        marks = {eqn.params["mark"] for eqn in equations if eqn.primitive is marker_p}
        rules = ", ".join(sorted({f"`{mark.name}` (called at {mark.location})" for mark in marks}))
        lines = [f"sparselap and plain autodiff disagree on `{subject.name}`."]
        lines += [f"  {_describe(difference)}" for difference in found]
        lines += [f"Check the custom_laplacian rule of {rules}."] * bool(rules)
        raise arguments.error(AssertionError, "\n".join(lines))
    says_little = f"The check of `{subject.name}` says little, since"
    if rtol is None and eps**0.5 > _CONCLUSIVE:
        warnings.warn(
            f"{says_little} a narrow type or `jacobian_precision` widens its tolerance to "
            f"{eps**0.5:.0%}. Check again without that, or pass `rtol`.",
            stacklevel=2,
        )
    elif doubts := [d for d in suspected if d.error > _CONCLUSIVE * _largest(wanted, d.output)]:
        warnings.warn(
            f"{says_little} rounding alone moves its results this far. {_describe(doubts[0])} "
            "Check again in float64, or at other arguments.",
            stacklevel=2,
        )


def _largest(results: Results, output: str) -> float:
    """Return the largest magnitude in one output's value, Jacobian and Laplacian."""
    return max(abs(results[output, quantity]).max(initial=0) for quantity in agreement.QUANTITIES)


def _describe(d: Difference) -> str:
    """Describe a difference in two sentences, for an error or a warning."""
    index = f" at {list(d.position)}" if d.position else ""
    return (
        f"{d.quantity[0].upper()}{d.quantity[1:]} of {d.output}{index}: {d.got:.8g}, but autodiff "
        f"gives {d.wanted:.8g}. The error is {d.error:.1e} (relative {d.relative:.1e}), and the "
        f"tolerance {d.tolerance:.1e}."
    )


def _require_finite(got: Results, wanted: Results) -> None:
    """Raise an `AssertionError` if the reference, `wanted`, holds a NaN or an infinity."""
    for (output, quantity), array in wanted.items():
        if count := np.count_nonzero(~np.isfinite(array)):
            ours = "is finite" if np.isfinite(got[output, quantity]).all() else "is not either"
            raise arguments.error(
                AssertionError,
                f"the reference is not finite: plain autodiff gives NaN or inf in {count} of "
                f"{array.size} element(s) of the {quantity} of {output}, so there is nothing to "
                f"compare with. sparselap's {ours}. Check at other arguments, away from points "
                "such as the norm of a zero vector.",
            )
