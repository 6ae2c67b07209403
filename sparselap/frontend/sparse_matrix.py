"""This file walks a function for `sparse=True`.

It watches each rule, to keep the result narrow and fast, and to explain a matrix that is too large.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jaxtyping import PyTree

from sparselap import sparsity
from sparselap.frontend.call import Call
from sparselap.frontend.options import Options
from sparselap.interpreter.graph import allowing_64_bits
from sparselap.interpreter.jet import Jet, Result, is_jet, value_of
from sparselap.interpreter.location import user_line
from sparselap.interpreter.primitives import Trait
from sparselap.interpreter.static import cheap_value
from sparselap.interpreter.walk import Apply, Interpreter, Site, default_settings
from sparselap.sparsity import MOST_ENTRIES, Directions, Jacobian

# In XLA's loops, these primitives compute an element of their operand several times.
_REREADING = ("broadcast_in_dim", "pad", "slice", "split")


def sparse_jacobian(call: Call, options: Options) -> tuple[BCOO, PyTree]:
    """Return the Jacobian of all flattened outputs by all flattened inputs, and the aux."""
    inputs, watch = jax.tree.leaves(call.inputs), _Watch()
    directions = Directions(sum(x.size for x in inputs), 1.0, for_matrix=True)

    def adapt(interpreter: Interpreter) -> Interpreter:
        return replace(
            interpreter,
            directions=directions,
            second_order=False,
            observe=watch.observe,
            most_bytes=math.inf,
        )

    outputs, aux = call.propagate(replace(options, chunk_size=None, axis_name=None), adapt=adapt)
    ys = jax.tree.leaves(outputs, is_jet)
    floats = [y for y in map(value_of, ys) if jnp.issubdtype(y.dtype, jnp.inexact)]
    with allowing_64_bits(floats), default_settings():
        dtype = jnp.result_type(*(y.dtype for y in floats or inputs))
        jacobians = [y.jacobian if is_jet(y) else Jacobian(directions, y.shape, dtype) for y in ys]
        try:
            data, indices, static = sparsity.as_matrix(jacobians, directions.count, dtype)
        except MemoryError as error:
            raise _too_large(
                watch.culprit or f"{user_line()}: the outputs are many", error
            ) from None
    shape = sum(math.prod(j.shape) for j in jacobians), directions.count
    return BCOO((data, indices), shape=shape, indices_sorted=static, unique_indices=static), aux


@dataclass
class _Watch:
    """A watch remembers the line at which a Jacobian last outgrew any matrix.

    That alone is no error. In `x - x.mean()`, each element depends on all inputs, but those
    derivatives are stored once, and a sum may yet leave a single row of them.
    """

    culprit: str | None = None  # The line, and what happened there.

    def observe(self, apply: Apply, site: Site, operands: Sequence[Jet]) -> list[Result]:
        """Apply a rule, unless its index is too large, or its result is huge and nearly dense."""

        def blame() -> str:
            """Blame this site, unless an operand was huge already."""
            if not (self.culprit and any(_is_huge(jet.jacobian) for jet in operands)):
                self.culprit = (
                    f"{site.node.location}: `{site.node.label}` gives an array of shape "
                    f"{site.shape} whose elements each depend on many inputs"
                )
            return self.culprit

        try:
            results = _stored_if_shared(site, _narrowed_by_a_mask(site, apply(site, operands)))
        except MemoryError as error:
            raise _too_large(blame(), error) from None
        for jacobian in (y.jacobian for y in results if is_jet(y) and _is_huge(y.jacobian)):
            culprit, stored = blame(), sparsity.stored_bytes(jacobian) // jacobian.dtype.itemsize
            if stored > MOST_ENTRIES and 2 * sparsity.width(jacobian) > jacobian.directions.count:
                raise _too_large(culprit, f"a Jacobian would have {stored:,} entries")
        return results


def _narrowed_by_a_mask(site: Site, results: list[Result]) -> list[Result]:
    """Narrow the pattern of a product with a static mask of zeros and ones, as `where` would.

    Other zeros are left alone. They may be parameters, which must not change the pattern.
    """
    if site.node.name != "mul" or not is_jet(y := results[0]):
        return results
    for known in map(cheap_value, site.node.inputs):
        if known is not None and set(np.unique(mask := sparsity.shrink(known, 0))) == {0, 1}:
            return [replace(y, jacobian=sparsity.select(y.jacobian, mask != 0))]
    return results


def _stored_if_shared(site: Site, results: list[Result]) -> list[Result]:
    """Store the jet of a sum or a product of two arrays, if its numbers are read repeatedly.

    Such rules are all cheap steps, which XLA on a CPU would repeat in each reader, and in each
    reader of those. A stencil or a 3 x 3 determinant then takes several times as long.
    """
    node = site.node
    if not (node.has(Trait.ARITHMETIC) and sum(value.tracked for value in node.inputs) > 1):
        return results
    readers = node.outputs[0].users
    if len(readers) == 1 and not (readers[0] and readers[0].name in _REREADING):
        return results
    return jax.tree.map(sparsity.cpu_barrier, results)


def _is_huge(jacobian: Jacobian) -> bool:
    """Say whether the Jacobian has more entries than a matrix may."""
    return sparsity.entry_count(jacobian) > MOST_ENTRIES


def _too_large(culprit: str, size: object) -> ValueError:
    """Return the error for a matrix that the line `culprit` has made too large."""
    return ValueError(
        f"{culprit}, so the sparse matrix is too large: {size}. If a sum over all inputs reaches "
        "every element, make it an unknown of its own, with one equation that defines it. If a "
        "traced list of pairs is summed and then read again, close over the list, or give each "
        "particle a fixed number of neighbours. Otherwise take matrix-vector products by `jax.jvp`."
    )
