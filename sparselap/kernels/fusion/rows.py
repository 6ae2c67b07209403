"""This file grows a row region behind each dot of a dense Jacobian, and chooses what it stores.

Nothing here knows what a layer norm is. A node joins a region if it keeps each element in its row
and direction, or if it sums over the directions or over the features. For `h + tanh(h @ w)`:

    a = J @ w           starts a region
    s = Σ_d a * a       joins it, and is stored: the Laplacian needs it
    b = J + slope * a   joins it, and is stored in place of `a`
    c = b @ u           starts the next region

Two regions merge at a node that reads both, as the two halves of a gate do.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from sparselap.interpreter.graph import Node, Value, ancestors
from sparselap.kernels.codegen import formulas
from sparselap.kernels.codegen.rows import Labels, RowRegion
from sparselap.kernels.fusion import labels as labelling
from sparselap.kernels.templates.common import Report, is_precise

_MOST_NODES, _MOST_DOTS = 200, 3  # More would spill registers.
_SMALL = 4  # An array is small beside one of this many times its size.


def find(
    nodes: Sequence[Node], slots: int, reads: Callable[[Value], int], report: Report
) -> list[RowRegion]:
    """Return the row regions: the groups of `nodes` that one kernel for `J @ w` can compute.

    A dense Jacobian has `slots` directions.

    `reads(value)` counts the numbers that a kernel has to load to get `value`.
    """
    growth = _Growth()
    for node in nodes:
        if node.has_side_effect:  # A region runs at one time, so it cannot span an effect.
            growth.open.clear()
        if (side := labelling.weights_side(node, slots)) is None:
            growth.extend(node)
        elif other := {str(x.dtype) for x in (*node.inputs, *node.outputs)} - {"float32"}:
            report(node, False, f"its kernel takes float32, not {min(other)}")
            growth.skip(node)
        elif all(map(formulas.is_addressable, (*node.inputs, *node.outputs))):
            growth.start(node, side, slots)
        else:
            report(node, False, "an array is empty, or has over 2³¹ elements for one walker")
            growth.skip(node)
    for region in growth.regions:
        _choose_outputs(region, reads)
    return growth.regions


class _Growth:
    """This class holds the regions while they grow, as the nodes are visited in program order."""

    def __init__(self) -> None:
        self.regions: list[RowRegion] = []
        self.open: dict[Value, RowRegion] = {}  # For each value that a further node may follow.
        self._behind: dict[Value, frozenset[RowRegion]] = {}  # The nearest regions on each path.

    def skip(self, node: Node) -> None:
        """Leave `node` outside all regions, but remember which of them its outputs depend on."""
        self._behind |= dict.fromkeys(node.outputs, self._nearest(node.inputs))

    def start(self, node: Node, side: int, slots: int) -> None:
        """Start a region at a dot whose operand `side` is the weights."""
        sizes, labels = labelling.of_dot(node, side, slots)
        self.regions.append(region := RowRegion(sizes, is_precise(node), [], {node: side}, {}))
        self._add(region, node, labels, node.inputs)

    def extend(self, node: Node) -> None:
        """Add `node` to the regions of its operands, merged if possible, or else to one of them."""
        near = list(dict.fromkeys(self.open[x] for x in node.inputs if x in self.open))
        groups = [near] * (len(near) > 1) + [[region] for region in near]
        if not any(self._join(node, group) for group in groups):
            self.skip(node)

    def _join(self, node: Node, group: Sequence[RowRegion]) -> bool:
        """Try to merge the regions in `group` and to add `node`. Return whether that worked.

        They must match in sizes and precision and stay small, and the result must not depend on
        itself.
        """
        first, *rest = group
        known = {x: r.labels[x] for x in node.inputs if (r := self.open.get(x)) and r in group}
        outside = [x for x in node.inputs if x not in known]
        needs = self._nearest(outside).union(*(region.needs for region in group))
        if (
            any((region.sizes, region.precise) != (first.sizes, first.precise) for region in rest)
            or sum(len(region.nodes) for region in group) >= _MOST_NODES
            or sum(len(region.dots) for region in group) > _MOST_DOTS
            or not _upstream(needs).isdisjoint(group)
        ):
            return False
        summed = labelling.as_sum(node, known, first.sizes)
        if (labels := summed[1] if summed else labelling.of_node(node, known, first.sizes)) is None:
            return False
        for region in rest:
            self.regions.remove(region)
            self.open |= dict.fromkeys(region.labels, first)
            first.nodes += region.nodes
            first.dots |= region.dots
            first.labels |= region.labels
            first.sums |= region.sums
            first.needs |= region.needs
            region.needs = {first}  # What depended on it now depends on the merged region.
        if summed:
            first.sums[node] = summed[0]
        self._add(first, node, labels, outside)
        return True

    def _add(self, region: RowRegion, node: Node, labels: Labels, outside: Iterable[Value]) -> None:
        """Enter `node` in `region`. `outside` are its operands that come from elsewhere."""
        (result,) = node.outputs
        region.nodes.append(node)
        region.needs |= self._nearest(outside)
        self._behind[result] = frozenset([region])
        if labels:
            region.labels[result], self.open[result] = labels, region

    def _nearest(self, values: Iterable[Value]) -> frozenset[RowRegion]:
        """Return the regions that `values` depend on with no other region in between."""
        return frozenset().union(*(self._behind.get(value, ()) for value in values))


def _upstream(regions: Iterable[RowRegion]) -> set[RowRegion]:
    """Return `regions`, and all the regions that they depend on."""
    pending, found = list(regions), set()
    while pending:
        if (region := pending.pop()) not in found:
            found.add(region)
            pending += region.needs
    return found


def _choose_outputs(region: RowRegion, reads: Callable[[Value], int]) -> None:
    """Choose as few full-size outputs for `region` as possible, and drop nodes that none needs.

    Whoever needs another value recomputes it from a stored one, inside a kernel of ours or a fusion
    of XLA's.
    """
    members, full = set(region.nodes), math.prod(region.sizes)
    made = [node.outputs[0] for node in sorted(members, key=lambda node: node.position)]
    large = [x for x in made if "f" in region.labels.get(x, "")]

    def unmoved(value: Value) -> Value:
        """Return the value of which `value` is only a reshape or a transpose."""
        assert value.node
        return unmoved(value.node.inputs[0]) if value.node.name in formulas.REORDERINGS else value

    def sources(values: Iterable[Value], stored: Iterable[Value]) -> set[Value] | None:
        """Return what must be stored so that `values` are cheap to recompute.

        Return None if that would take a full-size value other than those `stored`.
        """
        kept = set(stored)

        @cache
        def of(value: Value) -> frozenset[Value] | None:
            """Return the values that `value` is cheap to recompute from, or None if it is not."""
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
