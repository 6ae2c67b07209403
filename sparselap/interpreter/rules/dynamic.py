"""These are the rules for slices and updates whose start may be known only at run time."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from sparselap import sparsity
from sparselap.interpreter.jet import Jet, Result, lossy
from sparselap.interpreter.rules.addressing import Shape
from sparselap.interpreter.rules.in_place import guarded
from sparselap.interpreter.rules.layout import block_starts, cut, output_ranges, padded
from sparselap.interpreter.rules.linear import linear_jets
from sparselap.interpreter.walk import Rule, Site


def _at_run_time(site: Site, operands: Sequence[Jet], block: Shape) -> Sequence[Result]:
    """Slice or update the derivatives at a traced start. `block` is the shape that is moved.

    A `vmap` over the slots would turn the slice into a gather.
    """
    arrays, starts = operands[: -len(block)], site.arguments[-len(block) :]
    axes = [axis for axis, size in enumerate(arrays[0].jacobian.shape) if block[axis] == size]
    slots = sparsity.as_tangents([jet.jacobian for jet in arrays], [axes] * len(arrays))
    (old, *new), starts = slots.arrays, [jnp.zeros_like(starts[0]), *starts]
    if new:
        moved = lax.dynamic_update_slice(old, new[0], starts, allow_negative_indices=False)
    else:
        moved = lax.dynamic_slice(old, starts, (len(old), *block), allow_negative_indices=False)
    return lossy("index", linear_jets(site, operands, slots.jacobian(moved, axes)))


def _dynamic_slice(site: Site, *operands: Jet) -> Jet | Sequence[Result]:
    """Slice the derivatives, with an exact sparsity pattern if the start is static."""
    if output_ranges(site.node) is None:
        return _at_run_time(site, operands, site.shape)
    return cut(site, *operands)


def _dynamic_update_slice(site: Site, *operands: Jet) -> Sequence[Result]:
    """Write the update's derivatives over those of the operand."""
    old, new = operands[0].jacobian, operands[1].jacobian
    if (starts := block_starts(site.node, 2, new.shape)) is None:
        return _at_run_time(site, operands, new.shape)
    widths = [(s, n - s - m, 0) for s, n, m in zip(starts, old.shape, new.shape, strict=True)]
    new, inside = padded(new, widths)
    return linear_jets(site, operands, sparsity.add(sparsity.select(old, ~inside), new))


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": guarded(_dynamic_update_slice, update=1),
}
