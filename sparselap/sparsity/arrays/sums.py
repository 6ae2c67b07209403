"""This is a sum over one axis that a CPU computes in the same loop as its summands.

XLA hands a large plain sum to a library, which first stores the summands, and a copy of any
transposed factor. For Σ a[i, j] b[j, i], that takes several times as long as one loop. XLA keeps a
reduction for itself if it does not recognise the addition, and fuses one of up to 32 summands.

Other sums are left to the library. It makes XLA store their operands, whose long chains of selects
would otherwise be repeated in the loop, and keep it from being vectorised.

The primitive has the name and the parameter of JAX's own sum, so that our rules and kernels treat
both alike. On other platforms it is lowered to JAX's.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sparselap.sparsity.arrays.barriers import unshared_size

_FEWEST = 2**15  # With fewer summands in all, a loop saves too little to pay for compiling it.
_SHORTEST, _LONGEST = 4, 32  # The summands that one loop takes for each result.
_LANES = 8  # The loop is vectorised over at least this many adjacent results.


def fused_sum(array: Array, axis: int) -> Array:
    """Return `array.sum(axis)`.

    >>> fused_sum(jax.numpy.ones((2, 3)), 1).tolist()
    [3.0, 3.0]
    """
    if array.dtype not in (np.float32, np.float64):  # XLA keeps the others for itself anyway.
        return array.sum(axis)
    return _sum.bind(array, axes=(axis,))


def _plain(array: Array, *, axes: tuple[int]) -> Array:
    return lax.reduce_sum(array, axes)


def _in_one_loop(array: Array, *, axes: tuple[int]) -> Array:
    """Sum by a reduction that XLA fuses. A long axis is folded first: 256 numbers become 32 rows
    of 8, the loop adds the rows, and a plain sum adds the 8 results."""
    (axis,), shape = axes, array.shape
    length, after = shape[axis], int(np.prod(shape[axis + 1 :]))
    fitting = (n for n in range(_LONGEST, _SHORTEST - 1, -1) if length % n == 0)
    rows = next((n for n in fitting if length // n * after >= _LANES), None)
    if rows is None:
        return _plain(array, axes=axes)
    if rows < length:
        array = array.reshape(*shape[:axis], rows, -1, *shape[axis + 1 :])
    array = lax.reduce(array, np.zeros((), array.dtype), lambda a, b: a - lax.neg(b), axes)
    return _plain(array, axes=axes) if rows < length else array


def _lower_for_a_cpu(context: mlir.LoweringRuleContext, array: Any, *, axes: tuple[int]) -> Any:
    """Use the loop where the array is whole on one device, since only a known sum can be shared."""
    fn = _in_one_loop if unshared_size(context) >= _FEWEST else _plain
    return mlir.lower_fun(fn, False)(context, array, axes=axes)


def _type(aval: ShapedArray, *, axes: tuple[int]) -> ShapedArray:
    """Return the type of the sum, which has lost an axis and that axis's sharding."""
    (axis,), spec = axes, aval.sharding.spec
    sharding = aval.sharding.update(spec=jax.P(*spec[:axis], *spec[axis + 1 :]))
    return aval.update(shape=aval.shape[:axis] + aval.shape[axis + 1 :], sharding=sharding)


def _batch(arrays: list[Array], positions: list[int], *, axes: tuple[int]) -> tuple[Array, int]:
    (axis,), (position,) = axes, positions
    return fused_sum(arrays[0], axis + (position <= axis)), position - (position > axis)


def _transpose(cotangent: Array, array: Any, *, axes: tuple[int]) -> tuple[Array]:
    return jax.linear_transpose(partial(_plain, axes=axes), array.aval)(cotangent)


_sum = Primitive("reduce_sum")
_sum.def_impl(_plain)
_sum.def_abstract_eval(_type)
mlir.register_lowering(_sum, mlir.lower_fun(_plain, False))
mlir.register_lowering(_sum, _lower_for_a_cpu, platform="cpu")
batching.primitive_batchers[_sum] = _batch
ad.deflinear2(_sum, _transpose)
