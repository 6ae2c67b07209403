"""Passing jets into and out of JAX's control flow, which takes only arrays of fixed shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from sparselap.interpreter import compat
from sparselap.interpreter.jet import Jet, Result, value_of
from sparselap.sparsity import Packing

# A carry that still widens after this many steps (a stencil) would take as many as the loop has.
_MOST_WIDENINGS = 3

Packed = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Port:
    """How one value crosses: alone, or with a Jacobian in `packing`, a Laplacian if it is `curved`
    and a live mask if it is `masked`."""

    packing: Packing | None = None
    curved: bool = False
    masked: bool = False
    widenings: int = 0

    def widened(self, item: Result, most: int | None = None) -> "Port":
        """A port that `item` fits too; this very one if it already does."""
        if not isinstance(item, Jet):
            return self if self.masked else replace(self, masked=True)
        packing = self.packing.widened(item.jacobian) if self.packing else Packing.of(item.jacobian)
        curved = self.curved or item.laplacian is not None
        masked = self.masked or item.live is not None
        if packing is self.packing:
            same = (curved, masked) == (self.curved, self.masked)
            return self if same else Port(packing, curved, masked, self.widenings)
        exhausted = most is not None and self.widenings > most
        return Port(packing.dense() if exhausted else packing, curved, masked, self.widenings + 1)

    def pack(self, item: Result) -> Packed:
        if self.packing is None:
            return (value_of(item),)
        jet = item if isinstance(item, Jet) else Jet(item, self.packing.unpack(None), tracked=False)
        parts = (
            self.packing.pack(jet.jacobian),
            jet.full_laplacian() if self.curved else None,
            jet.full_live() if self.masked else None,
        )
        return jet.value, *jax.tree.map(
            lambda part: compat.vary_like(part, jax.typeof(jet.value)), parts
        )

    def unpack(self, packed: Packed) -> Result:
        if self.packing is None:
            return packed[0]
        value, data, laplacian, live = packed
        return Jet(value, self.packing.unpack(data), laplacian, live=live)

    def unpack_stacked(self, packed: Packed) -> Result:
        if self.packing is None:
            return packed[0]
        value, data, laplacian, live = packed
        return Jet(value, self.packing.unpack_stacked(data, len(value)), laplacian, live=live)


def pack(ports: Sequence[Port], items: Sequence[Result]) -> list[Packed]:
    return [port.pack(item) for port, item in zip(ports, items, strict=True)]


def unpack(ports: Sequence[Port], packed: Sequence[Packed]) -> list[Result]:
    return [port.unpack(arrays) for port, arrays in zip(ports, packed, strict=True)]


def traced(
    walk: Callable[..., list[Result]], *args: Any
) -> tuple[list[Result], Callable[..., list[Result]]]:
    """The results of `walk`, with types in place of arrays, and a function that repeats its
    equations. Walking again would double the time with each level of nesting."""
    found: list[Any] = []

    def flat(*args: Any) -> list[Any]:
        found[:] = walk(*args)
        return jax.tree.leaves(found)

    jaxpr = jax.make_jaxpr(flat)(*args)
    structure = jax.tree.structure(found)
    shapes = jax.tree.unflatten(structure, jaxpr.out_avals)
    found.clear()
    return shapes, lambda *args: jax.tree.unflatten(
        structure, jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args))
    )


def widened(ports: Sequence[Port], items: Sequence[Result], most: int | None = None) -> list[Port]:
    """`ports`, widened to fit the first of `items`, which need only have types."""
    found: list[Port] = []
    jax.make_jaxpr(lambda xs: found.extend(map(partial(Port.widened, most=most), ports, xs)))(items)
    return found


def fitted(
    initial: Sequence[Result], step: Callable[..., list[Result]], row: Any = ()
) -> tuple[list[Port], Callable[..., list[Result]]]:
    """Ports that fit a loop's carry at the start and after any number of steps, and `step` for a
    carry that is packed in them. It takes a `row` too, and its first results are the new carry."""
    ports = [Port().widened(item) for item in initial]
    while True:
        results, again = traced(partial(_on_packed, step, ports), pack(ports, initial), row)
        if (wider := widened(ports, results, _MOST_WIDENINGS)) == ports:
            return ports, again
        ports = wider


def _on_packed(
    step: Callable[..., list[Result]], ports: list[Port], carry: list[Packed], row: Any
) -> list[Result]:
    return step(unpack(ports, carry), row)
