"""This file runs the program of one walker over a whole batch, in blocks of a suitable size.

A *walker* is one example of a batch. If the arrays of one take 1 MB at their peak, a CPU runs a few
walkers at a time, which stay in its cache. A GPU runs thousands, which fill a share of its memory.
A batch that fits gets no loop. Work that is the same for all walkers is done once, ahead of it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive

from sparselap import compat
from sparselap.interpreter.execution.blocks import in_blocks, python_map, shard_count
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Graph, Node, Value, ancestors, downstream, split
from sparselap.interpreter.pushforwards import Function, replaced

# These are the bytes that a block may take, as `peak_bytes` counts them.
_CACHE = 12 * 2**20  # On a CPU.
# A few large walkers run faster together than one by one, so a CPU takes this many if they fit.
_FEW, _FEW_BYTES = 4, 80 * 2**20
_EAGER = 2**30  # On a CPU outside `jit`, where each step of a loop pays for Python again.
_DEVICE = 24 * 2**30  # On an accelerator whose memory is not known.
_DEVICE_SHARE = 1 / 2  # Of the memory of one that reports it.
# Up to this many bytes of products over the whole batch, a backward pass does not repeat them.
_KEPT = 2**29


class Axis(NamedTuple):
    """An axis records one `vmap`: which operands it maps, and which outputs then have it too."""

    operands: tuple[bool, ...]
    outputs: tuple[bool, ...]
    whole: bool = False  # The user has chosen its size, so it is not cut into blocks.

    def keeping(self, positions: Sequence[int]) -> "Axis":
        """Return the same axis for only the outputs at `positions`."""
        return self._replace(outputs=tuple(self.outputs[k] for k in positions))


class Target(NamedTuple):
    """A target says where and how a batch is about to run."""

    cpu: bool
    devices: int = 1  # The compiler may split a batch that is on no mesh over this many.
    eager: bool = False
    differentiated: bool = False

    @classmethod
    def default(cls, operands: Sequence[Array], differentiated: bool = False) -> "Target":
        """Return the likely target of a call on `operands` that cannot wait to be lowered."""
        eager = not any(isinstance(x, jax.core.Tracer) for x in operands)
        return cls(jax.default_backend() == "cpu", jax.device_count(), eager, differentiated)

    def block_size(self, graph: Graph, varying: Collection[Node]) -> int:
        """Return how many walkers a device takes at once. They differ in the nodes `varying`."""
        stored = product_bytes(varying) + _carry_bytes(varying) if self.differentiated else 0
        each = max(peak_bytes(graph, varying) + stored, 1)
        return max(int(self._budget() // each), min(_FEW, _FEW_BYTES // each), 1)

    def _budget(self) -> float:
        """Return the bytes that a block may take."""
        if self.cpu:
            return _EAGER if self.eager else _CACHE
        # All processes must compile one program, and their devices may report different limits.
        stats = jax.local_devices()[0].memory_stats() if jax.process_count() == 1 else None
        return _DEVICE_SHARE * (stats or {}).get("bytes_limit", 0) or _DEVICE


def peak_bytes(graph: Graph, counted: Collection[Node]) -> int:
    """Estimate the most bytes that the results of the nodes `counted` take at one time.

    Each lives until its last reader. XLA fuses some of them away, and a broadcast always.
    """
    live: dict[Value, int] = {}
    now = peak = 0
    for node, last_read in graph.steps():
        if node in counted and node.name != "broadcast_in_dim":
            live.update(made := {y: _bytes(y) for y in node.outputs})
            now += sum(made.values())
            nested = map(flatten, compat.jaxprs(node.params))
            peak = max(peak, now + max((peak_bytes(g, set(g.nodes)) for g in nested), default=0))
        now -= sum(live.pop(x, 0) for x in last_read)
    return peak


def product_bytes(nodes: Iterable[Node]) -> int:
    """Return the bytes of all matrix products that `nodes` make, in every step of a scan."""
    return sum(
        _bytes(node.outputs[0])
        if node.name == "dot_general"
        else node.params.get("length", 1)
        * sum(product_bytes(flatten(jaxpr).nodes) for jaxpr in compat.jaxprs(node.params))
        for node in nodes
    )


def _carry_bytes(nodes: Iterable[Node]) -> int:
    """Return the bytes of the carries in all steps of the scans, which a backward pass stores."""
    scans = (node for node in nodes if node.name == "scan")
    return sum(
        node.params["length"] * _bytes(carry)
        for node in scans
        for carry in node.outputs[: compat.scan_counts(node.params)[1]]
    )


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def over_batch(
    graph: Graph, axes: Sequence[Axis], operands: Sequence[Array], target: Target | None
) -> list[Array]:
    """Evaluate `graph` under a `vmap` for each of `axes`, of which the first is the outermost.

    The batch axes lead in operands and in results. Without a `target`, there is no loop.
    """
    mapped = [x for i, x in enumerate(graph.inputs) if any(axis.operands[i] for axis in axes)]
    varying, traced = downstream(graph.nodes, mapped), downstream(graph.nodes, graph.inputs)
    batched = [
        k
        for k, y in enumerate(graph.outputs)
        if y.node in varying or any(axis.outputs[k] for axis in axes)
    ]
    shared = [k for k in range(len(graph.outputs)) if k not in batched]
    results = dict(zip(shared, only(graph, shared).evaluate(*operands), strict=True))
    if batched:
        graph = only(graph, batched)
        # Broadcasts and masks would be stored at their full size if they were made ahead.
        ahead, rest = split(
            graph, lambda n: n in varying or n not in traced or n.name == "broadcast_in_dim"
        )
        fixed = ahead.evaluate(*operands)
        axes = [axis.keeping(batched) for axis in axes]
        fn = _mapped(rest, fixed, varying.intersection(rest.nodes), axes, operands, target)
        results |= zip(batched, fn(*operands), strict=True)
    return [results[k] for k in sorted(results)]


def _mapped(
    graph: Graph,
    fixed: Sequence[Array],
    varying: Collection[Node],
    axes: Sequence[Axis],
    operands: Sequence[Array],
    target: Target | None,
) -> Function:
    """Return `graph` as a function of `operands`, mapped over `axes` with the loops `target` needs.

    Its last inputs are `fixed`. The innermost axes are taken whole while they fit in a block.
    """
    fn: Function = lambda *xs: graph.evaluate(*xs, *fixed)  # noqa: E731
    sizes = [x.shape[position] for x, position in batch_axes(axes, operands)]
    if not (target and _may_loop(target, sizes, varying)) or all(axis.whole for axis in axes):
        for axis in reversed(axes):
            fn = partial(_along, axis, jax.vmap, fn)
        return fn
    most, loop = target.block_size(graph, varying), python_map if target.eager else lax.map
    shards = [
        math.lcm(*(shard_count(x, position, target.devices) for x, position in found))
        for found in (_mapped_by(axes, n, operands) for n in range(len(axes)))
    ]
    keeps = math.prod(sizes) / math.prod(shards) * product_bytes(varying) <= _KEPT
    on_mesh = any(jax.typeof(x).sharding.mesh.explicit_axes for x in operands)
    # Without a checkpoint, `grad` would store every block's Jacobians.
    recomputed = target.differentiated and not target.eager

    def block(recomputed: bool, fn: Function, out_axes: Sequence[int | None]) -> Function:
        fn = _vmap(fn, out_axes)
        if recomputed and target.cpu and math.prod(shards) == 1 and not on_mesh:
            fn = partial(_with_flat_products, fn)
        policy = _is_real_product if keeps else None
        return jax.checkpoint(fn, prevent_cse=False, policy=policy) if recomputed else fn

    def blockwise(
        most: int, count: int, recomputed: bool, fn: Function, out_axes: list[int | None]
    ) -> Function:
        pad, vmap = not target.differentiated, partial(block, recomputed)
        return lambda *xs: in_blocks(fn, xs, out_axes, most, count, pad, loop, vmap)

    for axis, size, count in reversed(list(zip(axes, sizes, shards, strict=True))):
        own = size // count
        if axis.whole or own <= most:
            fn = partial(_along, axis, jax.vmap, fn)
        else:
            fn = partial(_along, axis, partial(blockwise, most, count, recomputed), fn)
            recomputed = False  # The innermost loop's checkpoint is enough.
        most = max(most // own, 1)
    return fn


def _with_flat_products(fn: Function, *args: Array) -> list[Array]:
    """Call `fn`, with each product of an array and a matrix turned into one of two matrices.

    The matrix's gradient then sums over a single axis. For several, XLA on a CPU would first make
    a transposed copy of the cotangent.
    """

    def bind(node: Node, *operands: Array) -> list[Array]:
        if node.name != "dot_general":
            return node.bind(*operands)
        (a, b), ((summed, other), (batch, _)) = operands, node.params["dimension_numbers"]
        if batch or a.ndim <= 2 or b.ndim != 2 or tuple(summed) != (a.ndim - 1,):
            return node.bind(a, b)
        params = node.params | {"dimension_numbers": (((1,), other), ((), ()))}
        flat = lax.dot_general_p.bind(lax.collapse(a, 0, a.ndim - 1), b, **params)
        return [flat.reshape(node.outputs[0].shape)]

    return flatten(jax.make_jaxpr(fn)(*args)).evaluate(*args, bind=bind)


def _may_loop(target: Target, sizes: Sequence[int], varying: Collection[Node]) -> bool:
    """Return whether a batch of these `sizes` can run in blocks, and give the same.

    A `custom_vjp` may clip a cotangent that is summed over the batch, and would see only a block's.
    """
    eqns = (eqn for node in varying for eqn in compat.equations(node.eqn))
    return not (
        any(is_symbolic_dim(size) or size == 0 for size in sizes)
        or compat.scan_is_unsound()
        or (target.differentiated and any(compat.name(eqn) == "custom_vjp_call" for eqn in eqns))
    )


def _is_real_product(primitive: Primitive, *avals: ShapedArray, **_: object) -> bool:
    """Tell `jax.checkpoint` to keep the results of real dots. It fails on complex ones."""
    return primitive is lax.dot_general_p and not any(x.dtype.kind == "c" for x in avals)


def _vmap(fn: Function, out_axes: Sequence[int | None]) -> Function:
    """Do what `jax.vmap` does, but give a single walker no batch axis, which would slow XLA."""

    def mapped(*xs: Array) -> list[Array]:
        if len(xs[0]) > 1:
            return jax.vmap(fn, 0, out_axes)(*xs)
        ys = map(jnp.asarray, fn(*(x[0] for x in xs)))
        return [y if axis is None else y[None] for y, axis in zip(ys, out_axes, strict=True)]

    return mapped


def _along(axis: Axis, mapper: Callable[..., Function], fn: Function, *args: Array) -> list[Array]:
    """Map `fn` over one axis, by `jax.vmap` or a `mapper` like it."""
    positions = [i for i, mapped in enumerate(axis.operands) if mapped]
    out_axes = [0 if mapped else None for mapped in axis.outputs]
    each = mapper(lambda *xs: fn(*replaced(args, positions, xs)), out_axes=out_axes)
    return each(*(args[i] for i in positions))


def _mapped_by(axes: Sequence[Axis], n: int, operands: Sequence[Array]) -> list[tuple[Array, int]]:
    """Return the operands that `axes[n]` maps, each with the position of that axis in it."""
    return [
        (x, sum(outer.operands[i] for outer in axes[:n]))
        for i, x in enumerate(operands)
        if axes[n].operands[i]
    ]


def batch_axes(axes: Sequence[Axis], operands: Sequence[Array]) -> list[tuple[Array, int]]:
    """Return for each of `axes` an operand that has it, and its position in that operand."""
    return [_mapped_by(axes, n, operands)[0] for n in range(len(axes))]


def only(graph: Graph, positions: Sequence[int]) -> Graph:
    """Return the part of `graph` that computes its outputs at `positions`."""
    outputs = [graph.outputs[k] for k in positions]
    return Graph(graph.inputs, ancestors(outputs), outputs)
