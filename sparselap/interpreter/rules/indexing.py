"""Gathers and scatters. Static indices keep every mask exact; with run-time indices, a Jacobian
stays sparse along the axes that they leave alone."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.jet import Jet
from sparselap.interpreter.rules.derivatives import through_jvp
from sparselap.interpreter.rules.generic import nested_jvp
from sparselap.interpreter.rules.layout import cut, output_ranges, padded, window_starts
from sparselap.interpreter.rules.linear import linear_jets
from sparselap.interpreter.static import static_value
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Directions, Jacobian

Shape = tuple[int, ...]
Mode = lax.GatherScatterMode


class Windows(NamedTuple):
    """How a gather's output, or a scatter's updates, of `shape` map into the operand."""

    operand: Shape
    shape: Shape
    offsets: Sequence[int]
    collapsed: Sequence[int]
    indexed: Sequence[int]
    operand_batch: Sequence[int]
    index_batch: Sequence[int]

    @property
    def spans(self) -> dict[int, int]:
        """For each operand axis that a window extends along, its axis in `shape`."""
        gone = (*self.collapsed, *self.operand_batch)
        axes = [axis for axis in range(len(self.operand)) if axis not in gone]
        return dict(zip(axes, map(int, self.offsets), strict=True))

    @property
    def whole(self) -> dict[int, int]:
        return {a: to for a, to in self.spans.items() if self.shape[to] == self.operand[a]}

    @property
    def batch(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.offsets]

    @property
    def independent(self) -> dict[int, int]:
        batch = (self.batch[axis] for axis in self.index_batch)
        return self.whole | dict(zip(map(int, self.operand_batch), batch, strict=True))

    def locate(self, indices: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The clamped operand coordinates along the axes that are not whole, and whether the
        window was in range. All broadcast to `shape`."""
        grid = np.indices(self.shape, sparse=True)
        starts = np.expand_dims(indices.astype(np.int64), tuple(self.offsets))
        inside = np.ones((1,) * len(self.shape), bool)
        coordinates = {}
        for axis, size in enumerate(self.operand):
            start = np.zeros(inside.ndim * (1,), np.int64)
            if axis in self.indexed:
                start = starts[..., self.indexed.index(axis)]
            last = size - (self.shape[self.spans[axis]] if axis in self.spans else 1)
            inside = inside & (start >= 0) & (start <= last)
            if axis not in self.whole:
                along = (self.independent | self.spans).get(axis)
                coordinates[axis] = np.clip(start, 0, last) + (0 if along is None else grid[along])
        return coordinates, inside


def gathered_ranges(node: Node) -> list[dict[int, range]] | None:
    """What `output_ranges` gives for a slice, if a gather is one. Older JAX traces `x[::2]` so."""
    if node.name != "gather" or (known := static_value(node.inputs[1])) is None:
        return None
    operand, shape = node.inputs[0].shape, node.outputs[0].shape
    windows = Windows(operand, shape, *node.params["dimension_numbers"])
    coordinates, inside = windows.locate(known)
    if 0 in shape or not inside.all():
        return None
    ranges, along = {}, {axis: [to] for axis, to in windows.whole.items() if shape[to] > 1}
    for axis, at in coordinates.items():
        along[axis] = [to for to in range(at.ndim) if np.ptp(at, to).any()]
        read = at[tuple(slice(None if to in along[axis] else 1) for to in range(at.ndim))]
        first, *rest = positions = np.ravel(read).tolist()
        ranges[axis] = range(first, positions[-1] + 1, max(rest[0] - first, 1) if rest else 1)
        if list(ranges[axis]) != positions:
            return None
    order = [to for axis in sorted(along) for to in along[axis]]
    return [ranges] if order == [to for to, size in enumerate(shape) if size > 1] else None


def _gather(site: Site, operand: Jet, indices: Jet) -> list[Jet | Any]:
    windows = Windows(operand.jacobian.shape, site.shape, *site.params["dimension_numbers"])
    if (known := site.static(1)) is None:
        axes = windows.independent
        return nested_jvp(
            site,
            operand,
            indices,
            inputs=[list(axes), ()],
            outputs=[list(axes.values())],
            loss="index",
        )
    coordinates, inside = windows.locate(known)

    def move(jacobian: Jacobian) -> Jacobian:
        taken = sparsity.take(jacobian, site.shape, coordinates, windows.whole)
        return sparsity.select(taken, inside | (site.params["mode"] != Mode.FILL_OR_DROP))

    laplacian = operand.laplacian
    if laplacian is not None:  # It moves as a Jacobian with one direction does.
        laplacian = sparsity.densify(move(sparsity.from_dense(Directions(1), laplacian[None])))[0]
    return [Jet(site.value, move(operand.jacobian), laplacian)]


def _scatter(site: Site, operand: Jet, indices: Jet, updates: Jet) -> list[Jet | Any]:
    """Read from each output position the updates that land on it."""
    operands, name = (operand, indices, updates), site.node.name
    windows = Windows(site.shape, updates.jacobian.shape, *site.params["dimension_numbers"])
    if (known := site.static(1)) is None or (name == "scatter" and site.params["update_jaxpr"]):
        axes = windows.independent
        return nested_jvp(
            site,
            *operands,
            inputs=[list(axes), (), list(axes.values())],
            outputs=[list(axes)],
            loss="index" if known is None else "primitive",
        )
    if 0 in (*site.shape, *windows.shape):
        return linear_jets(site, operands, operand.jacobian)
    sources, shape = _sources(windows, known, clip=site.params["mode"] == Mode.CLIP)
    if name in ("scatter-min", "scatter-max") or (
        len(sources) > 1 and name in ("scatter", "scatter-mul")
    ):
        return through_jvp(site, *operands)  # JAX's rule decides between ties and duplicates.
    if name == "scatter-mul":
        numbers, mode = site.params["dimension_numbers"], site.params["mode"]

        def multiply(a: Any, at: Any, b: Any) -> Any:
            return a * lax.scatter(jnp.ones_like(a), at, b, numbers, mode=mode)

        return site.interpret(multiply, *operands)

    coordinates = dict(enumerate(np.unravel_index(sources.clip(0), shape))) if shape else {}
    kept = {to: axis + 1 for axis, to in windows.whole.items()}
    coordinates = {axis: c for axis, c in coordinates.items() if axis not in kept}
    landed = sparsity.take(updates.jacobian, (len(sources), *site.shape), coordinates, kept)
    landed = sparsity.sum_over(sparsity.select(landed, sources >= 0), [0])
    old = (
        sparsity.select(operand.jacobian, sources[:1].squeeze(0) < 0)
        if name == "scatter"
        else operand.jacobian
    )
    return linear_jets(
        site,
        operands,
        sparsity.add(old, sparsity.scale(landed, -1) if name == "scatter-sub" else landed),
    )


def _sources(windows: Windows, indices: np.ndarray, clip: bool) -> tuple[np.ndarray, Shape]:
    """`sources[r, *position]` is the r-th update that lands on that position, or -1.

    Updates are numbered within the returned shape, and both have size 1 along whole axes.
    """
    coordinates, inside = windows.locate(indices)
    shape = tuple(1 if a in windows.whole.values() else n for a, n in enumerate(windows.shape))
    target = tuple(1 if a in windows.whole else n for a, n in enumerate(windows.operand))
    flat = np.zeros(shape, np.int64)
    for axis, size in enumerate(target):
        flat = flat * size + coordinates.get(axis, 0)
    (updates,) = np.nonzero(np.broadcast_to(inside | clip, shape).ravel())
    updates = updates[np.argsort(flat.ravel()[updates], kind="stable")]
    positions = flat.ravel()[updates]
    rank = np.arange(len(updates)) - np.searchsorted(positions, positions)
    sources = np.full((rank.max(initial=0) + 1, math.prod(target)), -1)
    sources[rank, positions] = updates
    return sources.reshape(-1, *target), shape


def _at_run_time(site: Site, operands: Sequence[Jet], window: Shape) -> list[Jet]:
    """The same slice, or update, of all slots at once. `vmap` would make it a gather."""
    arrays, starts = operands[: -len(window)], site.arguments[-len(window) :]
    axes = [axis for axis, size in enumerate(arrays[0].jacobian.shape) if window[axis] == size]
    slots = sparsity.bundle([jet.jacobian for jet in arrays], [axes] * len(arrays))
    (old, *new), starts = slots.arrays, [jnp.zeros_like(starts[0]), *starts]
    if new:
        moved = lax.dynamic_update_slice(old, new[0], starts, allow_negative_indices=False)
    else:
        moved = lax.dynamic_slice(old, starts, (len(old), *window), allow_negative_indices=False)
    site.loss = "index"
    return linear_jets(site, operands, slots.jacobian(moved, axes))


def _dynamic_slice(site: Site, *operands: Jet) -> list[Jet | Any]:
    if output_ranges(site.node) is None:
        return _at_run_time(site, operands, site.shape)
    return cut(site, *operands)


def _dynamic_update_slice(site: Site, *operands: Jet) -> list[Jet | Any]:
    old, new = operands[0].jacobian, operands[1].jacobian
    if (starts := window_starts(site.node, 2, new.shape)) is None:
        return _at_run_time(site, operands, new.shape)
    widths = [(s, n - s - m, 0) for s, n, m in zip(starts, old.shape, new.shape, strict=True)]
    new, inside = padded(new, widths)
    return linear_jets(site, operands, sparsity.add(sparsity.select(old, ~inside), new))


RULES: dict[str, Rule] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": _scatter,
    **{f"scatter-{kind}": _scatter for kind in ("add", "sub", "mul", "min", "max")},
}
