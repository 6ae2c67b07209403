"""Growing a row region behind each dot of a dense Jacobian, and choosing what it stores.

Nothing here knows what a layer norm is. A node joins a region if it keeps each element in its row
and direction, or sums over one of the two axes of the region's tile.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from sparselap.interpreter.graph import Node, Value, ancestors
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.rows import Roles, Space, Sum
from sparselap.kernels.fusion import labels as axes
from sparselap.kernels.templates.template import is_precise

_MOST_NODES, _MOST_DOTS = 200, 3  # More would spill registers.
_SMALL = 4  # An array is small beside one of this many times its size.


@dataclass(eq=False)
class Rows:
    space: Space
    precise: bool
    nodes: list[Node]
    dots: dict[Node, int]
    roles: dict[Value, Roles]
    sums: dict[Node, Sum] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    # The regions whose outputs it reads, directly or through nodes outside any region.
    needs: set["Rows"] = field(default_factory=set)


def find(
    nodes: Sequence[Node],
    slots: int,
    reads: Callable[[Value], int],
    decline: Callable[[Node, str], None],
) -> list[Rows]:
    """`reads(value)` counts the elements that must come from memory to have `value`."""
    growth = _Growth()
    for node in nodes:
        if node.has_side_effect:  # A region runs at one time, so it cannot span an effect.
            growth.open.clear()
        if (side := axes.weights_side(node, slots)) is None:
            growth.extend(node)
        elif other := {str(x.dtype) for x in (*node.inputs, *node.outputs)} - {"float32"}:
            decline(node, f"its kernel takes float32, not {min(other)}")
            growth.skip(node)
        elif all(map(formulas.fits, (*node.inputs, *node.outputs))):
            growth.start(node, side, slots)
        else:
            decline(node, "an array is empty, or has over 2³¹ elements for one walker")
            growth.skip(node)
    for region in growth.regions:
        _choose_outputs(region, reads)
    return growth.regions


class _Growth:
    def __init__(self) -> None:
        self.regions: list[Rows] = []
        self.open: dict[Value, Rows] = {}  # For the values that have roles.
        self._behind: dict[Value, frozenset[Rows]] = {}  # The nearest regions on each path.
        self._merged: dict[Rows, Rows] = {}

    def skip(self, node: Node) -> None:
        self._behind |= dict.fromkeys(node.outputs, self._nearest(node.inputs))

    def start(self, node: Node, side: int, slots: int) -> None:
        space, roles = axes.of_dot(node, side, slots)
        self.regions.append(region := Rows(space, is_precise(node), [], {node: side}, {}))
        self._add(region, node, roles, node.inputs)

    def extend(self, node: Node) -> None:
        """Join all the regions of the node's inputs if that can be, and otherwise one of them."""
        near = list(dict.fromkeys(self.open[x] for x in node.inputs if x in self.open))
        groups = [near] * (len(near) > 1) + [[region] for region in near]
        if not any(self._join(node, group) for group in groups):
            self.skip(node)

    def _join(self, node: Node, group: Sequence[Rows]) -> bool:
        first, *rest = group
        known = {x: r.roles[x] for x in node.inputs if (r := self.open.get(x)) and r in group}
        outside = [x for x in node.inputs if x not in known]
        needs = self._nearest(outside).union(*(region.needs for region in group))
        if (
            any((region.space, region.precise) != (first.space, first.precise) for region in rest)
            or sum(len(region.nodes) for region in group) >= _MOST_NODES
            or sum(len(region.dots) for region in group) > _MOST_DOTS
            or not self._upstream(needs).isdisjoint(group)
        ):
            return False
        summed = axes.as_sum(node, known, first.space)
        if (roles := summed[1] if summed else axes.of_node(node, known, first.space)) is None:
            return False
        for region in rest:
            self._merged[region] = first
            self.regions.remove(region)
            self.open |= dict.fromkeys(region.roles, first)
            first.nodes += region.nodes
            first.dots |= region.dots
            first.roles |= region.roles
            first.sums |= region.sums
            first.needs |= region.needs
        if summed:
            first.sums[node] = summed[0]
        self._add(first, node, roles, outside)
        return True

    def _add(self, region: Rows, node: Node, roles: Roles, outside: Iterable[Value]) -> None:
        (result,) = node.outputs
        region.nodes.append(node)
        region.needs |= self._nearest(outside)
        self._behind[result] = frozenset([region])
        if roles:
            region.roles[result], self.open[result] = roles, region

    def _nearest(self, values: Iterable[Value]) -> frozenset[Rows]:
        return frozenset().union(*(self._behind.get(value, ()) for value in values))

    def _upstream(self, regions: Iterable[Rows]) -> set[Rows]:
        pending, found = list(regions), set()
        while pending:
            if (region := pending.pop()) in self._merged:
                pending.append(self._merged[region])
            elif region not in found:
                found.add(region)
                pending += region.needs
        return found


def _choose_outputs(region: Rows, reads: Callable[[Value], int]) -> None:
    """Store few full-size values. Whoever needs another recomputes it from one that is stored,
    inside a kernel of ours or a fusion of XLA's."""
    members, full = set(region.nodes), math.prod(region.space)
    made = [node.outputs[0] for node in sorted(members, key=lambda node: node.position)]
    large = [x for x in made if "f" in region.roles.get(x, "")]

    def unmoved(value: Value) -> Value:
        assert value.node
        return unmoved(value.node.inputs[0]) if value.node.name in formulas.REORDERINGS else value

    def sources(values: Iterable[Value], stored: Iterable[Value]) -> set[Value] | None:
        """What must be stored to have `values` cheaply, if no large one beyond `stored` is."""
        kept = set(stored)

        @cache
        def of(value: Value) -> frozenset[Value] | None:
            if value.node not in members:
                return frozenset() if _SMALL * reads(value) <= full else None
            if value in kept or value not in large:
                return frozenset([value])
            assert value.node
            parts = [None] if value.node in region.dots else list(map(of, value.node.inputs))
            return None if None in parts else frozenset().union(*filter(None, parts))

        found = list(map(of, values))
        return None if None in found else set().union(*filter(None, found))

    needed = [unmoved(x) for x in made if not members.issuperset(x.users)]
    stored = [x for x in large if x in needed]
    for value in reversed(stored.copy()):
        if sources(needed, others := [x for x in stored if x is not value]) is not None:
            stored = others
    if len(stored) > 1:
        stored = next(([x] for x in reversed(large) if sources(needed, [x])), stored)
    outputs = sources(needed, stored) or set()
    region.outputs = [x for x in made if x in outputs]
    region.nodes = ancestors(region.outputs, through=members.__contains__)
