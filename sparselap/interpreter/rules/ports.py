"""Passing jets into and out of JAX's control flow, which takes only arrays of fixed shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from sparselap.interpreter import compat
from sparselap.interpreter.jet import Jet, value_of
from sparselap.sparsity import Jacobian, Layout

# A carry that still widens after this many steps (a stencil) would take as many as the loop has.
_MOST_WIDENINGS = 3

Packed = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Port:
    """How one value crosses: alone, or with a Jacobian in `layout` and perhaps a Laplacian."""

    layout: Layout | None = None
    curved: bool = False
    widenings: int = 0

    def widened(self, item: Jet | Any, most: int | None = None) -> "Port":
        """A port that `item` fits too; this very one if it already does."""
        if not isinstance(item, Jet):
            return self
        layout = self.layout.widened(item.jacobian) if self.layout else Layout.of(item.jacobian)
        curved = self.curved or item.laplacian is not None
        if layout is self.layout:
            return self if curved == self.curved else Port(layout, curved, self.widenings)
        exhausted = most is not None and self.widenings > most
        return Port(layout.dense() if exhausted else layout, curved, self.widenings + 1)

    def pack(self, item: Jet | Any) -> Packed:
        if self.layout is None:
            return (value_of(item),)
        jet = item if isinstance(item, Jet) else Jet(item, self.layout.unpack(None))
        parts = self.layout.pack(jet.jacobian), jet.full_laplacian() if self.curved else None
        return jet.value, *jax.tree.map(
            lambda part: compat.vary_like(part, jax.typeof(jet.value)), parts
        )

    def unpack(self, packed: Packed) -> Jet | Any:
        return (
            Jet(packed[0], self.layout.unpack(packed[1]), packed[2]) if self.layout else packed[0]
        )

    def unpack_stacked(self, packed: Packed) -> Jet | Any:
        if self.layout is None:
            return packed[0]
        jacobian: Jacobian = self.layout.unpack_stacked(packed[1], len(packed[0]))
        return Jet(packed[0], jacobian, packed[2])


def pack(ports: Sequence[Port], items: Sequence[Jet | Any]) -> list[Packed]:
    return [port.pack(item) for port, item in zip(ports, items, strict=True)]


def unpack(ports: Sequence[Port], packed: Sequence[Packed]) -> list[Jet | Any]:
    return [port.unpack(arrays) for port, arrays in zip(ports, packed, strict=True)]


def widened(
    ports: Sequence[Port], run: Callable[[], Sequence[Jet | Any]], most: int | None = None
) -> list[Port]:
    """`ports`, widened to fit the results of `run`, which is traced but not computed."""
    found: list[Port] = []
    jax.make_jaxpr(
        lambda: found.extend(p.widened(item, most) for p, item in zip(ports, run(), strict=True))
    )()
    return found


def carry_ports(
    initial: Sequence[Jet | Any], step: Callable[[list[Jet | Any]], Sequence[Jet | Any]]
) -> list[Port]:
    """Ports that fit a loop's carry at the start and after any number of steps."""
    ports = [Port().widened(item) for item in initial]

    def once() -> Sequence[Jet | Any]:
        return step(unpack(ports, pack(ports, initial)))

    while (wider := widened(ports, once, _MOST_WIDENINGS)) != ports:
        ports = wider
    return ports
