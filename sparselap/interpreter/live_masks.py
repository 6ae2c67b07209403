"""The forms that an activity mask takes, and the logic on them. `liveness.py` has their purpose.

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

Live = Array | np.ndarray | None
NOWHERE = np.zeros((), bool)


def is_known(live: Live) -> bool:
    """Return whether the mask is known at trace time."""
    return live is None or isinstance(live, np.ndarray)


def known_mask(array: np.ndarray | np.generic) -> Live:
    """Return the mask that is true where `array` is not zero, in its smallest form."""
    live = np.asarray(sparsity.shrink(np.asarray(array), 0) != 0)
    return None if live.all() else live


def traced(live: Live) -> Array:
    """Return the mask as a JAX array that XLA does not take for a constant."""
    if live is None or isinstance(live, np.ndarray):
        return lax.optimization_barrier(masked(jnp.array(True), live))
    return live


def masked(array: Array, live: Live) -> Array:
    """Return `array` with zeros where the mask is false, even in place of NaN."""
    return array if live is None else sparsity.keep(array, live)


def both(a: Live, b: Live) -> Live:
    """Return the mask that is true where both masks are."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return known_mask(a & b)
    return NOWHERE if _is_nowhere(a) or _is_nowhere(b) else traced(a) & traced(b)


def either(lives: Sequence[Live]) -> Live:
    """Return the mask that is true where any of the masks is."""
    if any(live is None for live in lives):
        return None
    fixed = known_mask(reduce(np.logical_or, filter(is_known, lives), NOWHERE))  # type: ignore[arg-type]
    # The operands of x * x share one mask.
    rest = list({id(live): live for live in lives if not is_known(live)}.values())
    if fixed is None or not rest:
        return fixed
    return reduce(jnp.logical_or, map(traced, rest if _is_nowhere(fixed) else [*rest, fixed]))


def _is_nowhere(live: Live) -> bool:
    """Return whether the mask is known to be false everywhere."""
    return isinstance(live, np.ndarray) and not live.any()
