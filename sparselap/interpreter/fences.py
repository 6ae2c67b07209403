"""XLA does not fuse across these identities. They serve where a right result depends on that.

Those in `sparsity/arrays/barriers.py` only serve speed, and some releases of XLA ignore them.
"""

from jax import Array, lax
from jax.interpreters import mlir

from sparselap import compat, sparsity


def _through_a_branch(array: Array) -> Array:
    """Return the array through a conditional that XLA cannot decide, and so never fuses across."""
    hidden = lax.optimization_barrier(True)
    negate = lax.bitwise_not if array.dtype == bool else lax.neg
    return lax.cond(hidden, sparsity.cpu_copy, lambda x: negate(negate(x)), array)


_BARRIER = mlir.lower_fun(lax.optimization_barrier, False)
_ON_A_CPU = _BARRIER if compat.HONOURS_BARRIERS else mlir.lower_fun(_through_a_branch, False)

_fenced, _settled = (sparsity.identity(n, lambda aval: aval, dict) for n in ("fenced", "settled"))
mlir.register_lowering(_fenced, _ON_A_CPU, platform="cpu")
mlir.register_lowering(_settled, _ON_A_CPU, platform="cpu")
mlir.register_lowering(_settled, _BARRIER, platform="cuda")

# On a CPU, the array is stored before anything reads it.
fenced = _fenced.bind
# On a GPU too, so that all its readers get the same bits.
settled = _settled.bind
