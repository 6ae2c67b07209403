"""An activity mask is false where an array is locally constant, as `activity.py` explains.

This file has the forms that such a mask takes, and the logic on them.

A mask broadcasts to its array's shape. It is a JAX array in general, a NumPy array if it is known
at trace time, and None if it is known to be true everywhere, as after the first dense layer.

No mask may reach XLA as a constant beside a traced one. XLA would simplify `true | traced` to a
constant for the whole batch, and fold each later step on the host, element by element. So a known
mask goes behind an optimization barrier where it meets a traced one, or enters a loop or a branch.

>>> either([np.array([True, False]), np.array([False, True])]) is None
True
"""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sparselap import sparsity

ActivityMask = Array | np.ndarray | None
NOWHERE = np.zeros((), bool)


def is_known(active: ActivityMask) -> bool:
    """Return whether the mask is known at trace time."""
    return active is None or isinstance(active, np.ndarray)


def known_mask(array: np.ndarray | np.generic) -> ActivityMask:
    """Return the mask that is true where `array` is not zero, in its smallest form."""
    active = np.asarray(sparsity.shrink(np.asarray(array), 0) != 0)
    return None if active.all() else active


def traced(active: ActivityMask) -> Array:
    """Return the mask as a JAX array that XLA does not take for a constant."""
    if active is None or isinstance(active, np.ndarray):
        return lax.optimization_barrier(masked(jnp.array(True), active))
    return active


def masked(array: Array, active: ActivityMask) -> Array:
    """Return `array` with zeros where the mask is false, even in place of NaN."""
    return array if active is None else sparsity.keep(array, active)


def both(a: ActivityMask, b: ActivityMask) -> ActivityMask:
    """Return the mask that is true where both masks are."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return known_mask(a & b)
    return NOWHERE if _is_nowhere(a) or _is_nowhere(b) else traced(a) & traced(b)


def either(masks: Sequence[ActivityMask]) -> ActivityMask:
    """Return the mask that is true where any of the masks is."""
    if any(active is None for active in masks):
        return None
    fixed = known_mask(reduce(np.logical_or, filter(is_known, masks), NOWHERE))  # type: ignore[arg-type]
    # The operands of x * x share one mask.
    rest = list({id(active): active for active in masks if not is_known(active)}.values())
    if fixed is None or not rest:
        return fixed
    return reduce(jnp.logical_or, map(traced, rest if _is_nowhere(fixed) else [*rest, fixed]))


def _is_nowhere(active: ActivityMask) -> bool:
    """Return whether the mask is known to be false everywhere."""
    return isinstance(active, np.ndarray) and not active.any()
