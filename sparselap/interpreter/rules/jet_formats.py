"""This file passes jets through JAX's control flow, which takes only arrays of fixed shape.

A loop's carry needs one sparsity pattern for all steps, and a `cond` one for all branches. Say that
each element of a carry starts with one direction, and the body adds a second, the same in every
step. The body is traced, the carry is widened to two directions, and the body is traced again. Now
its result fits, and that last trace is reused, so nested loops do not multiply the walks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree

from sparselap import compat
from sparselap.interpreter.jet import Jet, Result, value_of
from sparselap.sparsity import FixedSlots

# A carry that still widens after this many steps (a stencil) would take as many as the loop has.
_MOST_WIDENINGS = 3

# A value alone, or a value with its Jacobian's arrays, its Laplacian and its activity mask.
Packed = tuple[PyTree, ...]


@dataclass(frozen=True, eq=False)
class JetFormat:
    """This is the fixed format in which one value enters or leaves control flow.

    Without `slots` the value goes alone. Otherwise its Jacobian goes with it in those slots,
    its Laplacian if it is `curved`, and its activity mask if it is `masked`.
    """

    slots: FixedSlots | None = None
    curved: bool = False
    masked: bool = False
    widenings: int = 0

    def widened(self, item: Result, most: int | None = None) -> "JetFormat":
        """Return a format that `item` fits too, which is this very one if it already does.

        After `most` widenings, the Jacobian turns dense.
        """
        if not isinstance(item, Jet):
            return self if self.masked else replace(self, masked=True)
        slots = self.slots.widened(item.jacobian) if self.slots else FixedSlots.of(item.jacobian)
        curved = self.curved or item.laplacian is not None
        masked = self.masked or item.active is not None
        if slots is self.slots:
            same = (curved, masked) == (self.curved, self.masked)
            return self if same else JetFormat(slots, curved, masked, self.widenings)
        exhausted = most is not None and self.widenings > most
        return JetFormat(slots.dense() if exhausted else slots, curved, masked, self.widenings + 1)

    def pack(self, item: Result) -> Packed:
        """Return the arrays of `item` in this format, with zeros for what it lacks."""
        if self.slots is None:
            return (value_of(item),)
        jet = item if isinstance(item, Jet) else Jet(item, self.slots.unpack(None), tracked=False)
        parts = (
            self.slots.pack(jet.jacobian),
            jet.full_laplacian() if self.curved else None,
            jet.full_activity() if self.masked else None,
        )
        return jet.value, *jax.tree.map(
            lambda part: compat.vary_like(part, jax.typeof(jet.value)), parts
        )

    def unpack(self, packed: Packed) -> Result:
        """Return the jet, or the plain array, that `pack` made these arrays from."""
        if self.slots is None:
            return packed[0]
        value, data, laplacian, active = packed
        return Jet(value, self.slots.unpack(data), laplacian, active=active)

    def unpack_stacked(self, packed: Packed) -> Result:
        """Return the jet of a scan's output, from the packed arrays of all its steps."""
        if self.slots is None:
            return packed[0]
        value, data, laplacian, active = packed
        return Jet(value, self.slots.unpack_stacked(data, len(value)), laplacian, active=active)


def pack(formats: Sequence[JetFormat], items: Sequence[Result]) -> list[Packed]:
    """Pack each item in its own format."""
    return [form.pack(item) for form, item in zip(formats, items, strict=True)]


def unpack(formats: Sequence[JetFormat], packed: Sequence[Packed]) -> list[Result]:
    """Unpack each item from its own format."""
    return [form.unpack(arrays) for form, arrays in zip(formats, packed, strict=True)]


def trace_once(
    walk: Callable[..., list[Result]], *args: PyTree
) -> tuple[list[Result], Callable[..., list[Result]]]:
    """Trace `walk(*args)` once, without running it.

    Return its results with types in place of arrays, and a function that repeats its equations.
    Walking again instead would double the time with each level of nesting.
    """
    found: list[Result] = []

    def flat(*args: PyTree) -> list[PyTree]:
        found[:] = walk(*args)
        return jax.tree.leaves(found)

    jaxpr = jax.make_jaxpr(flat)(*args)
    structure = jax.tree.structure(found)
    shapes = jax.tree.unflatten(structure, jaxpr.out_avals)
    found.clear()
    return shapes, lambda *args: jax.tree.unflatten(
        structure, jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
    )


def widened(
    formats: Sequence[JetFormat], items: Sequence[Result], most: int | None = None
) -> list[JetFormat]:
    """Widen each format to fit the item at its position. The items need only have types."""
    found: list[JetFormat] = []
    jax.make_jaxpr(
        lambda xs: found.extend(map(partial(JetFormat.widened, most=most), formats, xs))
    )(items)
    return found


def carry_formats(
    initial: Sequence[Result], step: Callable[..., list[Result]], row: PyTree = ()
) -> Iterator[tuple[list[JetFormat], list[Result], Callable[..., list[Result]]]]:
    """Yield ever wider formats for a loop's carry. The last fit it after any number of steps.

    The first results of `step(carry, row)` are the new carry. With each list of formats come the
    types of those results, and a traced `step` that takes the carry packed in the formats.
    """
    formats = [JetFormat().widened(item) for item in initial]
    while True:
        results, again = trace_once(partial(_on_packed, step, formats), pack(formats, initial), row)
        yield formats, results, again
        if (wider := widened(formats, results, _MOST_WIDENINGS)) == formats:
            return
        formats = wider


def _on_packed(
    step: Callable[..., list[Result]], formats: list[JetFormat], carry: list[Packed], row: PyTree
) -> list[Result]:
    """Apply `step` to a carry that is packed."""
    return step(unpack(formats, carry), row)
