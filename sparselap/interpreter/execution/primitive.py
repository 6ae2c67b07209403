"""One equation holds the program of one walker, until it is known how the batch should run.

In `jit(vmap(jit(energy)))`, the transform is traced before anything is known of the batch or the
platform. So its equations go into the *body* of this primitive, and `vmap` only records its axis.
Lowering knows both, and hands the body to `batches.py`.

Three things cannot wait for that. An eager call, and a derivative of a batch, take the batch that
they see and JAX's default platform. An outer transform of ours inlines the body.

The derivative of a single walker is held in another such equation, since a `vmap` may still follow.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from sparselap import compat
from sparselap.interpreter.execution.batches import (
    Axis,
    Target,
    batch_axes,
    only,
    over_batch,
)
from sparselap.interpreter.flattening import flatten, new_inputs
from sparselap.interpreter.graph import Graph, Node, Value, allowing_64_bits, downstream, named_axes
from sparselap.interpreter.pushforwards import jvp_of, replaced
from sparselap.interpreter.walk import default_settings

NAME = "sparselap_schedule"
# A `vmap` with this `axis_name` runs at once, whatever its size.
WHOLE_AXIS = "sparselap_batched_vmap"
# What these do under `vmap` depends on the whole batch, or on the `vmap`'s own arguments.
_SEE_THE_BATCH = frozenset(
    (
        "custom_lin",
        "custom_vmap_call",
        "pure_callback",
        "rng_bit_generator",
        "rng_uniform",
        "shard_map",
        "sharding_constraint",
    )
)


@dataclass(frozen=True)
class Schedule:
    """A schedule says which outputs of a body to compute, and over which batch axes.

    A body may compute its results twice: in windows of directions for a CPU, and without for other
    platforms. `on_cpu` and `elsewhere` are their positions among its outputs.
    """

    on_cpu: tuple[int, ...]
    elsewhere: tuple[int, ...]
    window: int | None  # The directions in each of a CPU's windows, if it has any.
    x64: bool  # JAX's setting when the body was traced.
    split: bool = True  # Partial evaluation may split the body. A derivative has done so already.
    axes: tuple[Axis, ...] = ()  # The outermost is first.

    def graph(self, body: ClosedJaxpr, cpu: bool, inputs: Sequence[Value] | None = None) -> Graph:
        """Return the part of `body` that a CPU runs, or that another platform does."""
        graph = only(flatten(body, inputs), self.on_cpu if cpu else self.elsewhere)
        graph.merge_equal()  # XLA would too, but only after each had been batched and lowered.
        return graph

    def keeping(self, positions: Sequence[int]) -> "Schedule":
        """Return the schedule of only the results at `positions`."""

        def kept(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(items[k] for k in positions)

        axes = tuple(axis.keeping(positions) for axis in self.axes)
        return replace(self, on_cpu=kept(self.on_cpu), elsewhere=kept(self.elsewhere), axes=axes)


def can_wait(jaxpr: ClosedJaxpr) -> bool:
    """Return whether `jaxpr` means the same in blocks of walkers as under one `vmap`.

    Prints and callbacks would run more often, a collective would see only its block, and keys other
    than JAX's default ones draw all of a batch's numbers from the first.
    """

    def is_plain(aval: Any) -> bool:
        other_key = (
            str(dtype := getattr(aval, "dtype", "")).startswith("key<") and str(dtype) != "key<fry>"
        )
        return not (other_key or any(map(is_symbolic_dim, getattr(aval, "shape", ()))))

    eqns = [eqn for outer in jaxpr.eqns for eqn in compat.equations(outer)]
    avals = {var.aval for eqn in eqns for var in (*eqn.invars, *eqn.outvars)}
    return (
        not jaxpr.effects
        and not any(eqn.primitive.name in _SEE_THE_BATCH or named_axes(eqn) for eqn in eqns)
        and all(map(is_plain, avals))
    )


def bind(jaxpr: ClosedJaxpr, window: int | None = None, split: bool = True) -> list[Array]:
    """Return the results of `jaxpr`, which has no inputs, from an equation that holds it.

    The tracers that it closes over become the equation's operands. With a `window`, it returns
    its results twice: first from windows of that many directions, and then without.
    """
    outputs = tuple(range(len(jaxpr.out_avals)))
    halves = (
        (outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :])
        if window
        else (outputs, outputs)
    )
    schedule = Schedule(halves[0], halves[1], window, jax.config.read("jax_enable_x64"), split)
    opened, constants = compat.opened(jaxpr)
    pairs = list(zip(opened.constvars, constants, strict=True))
    traced = {var: x for var, x in pairs if isinstance(x, jax.core.Tracer)}
    known = {var: x for var, x in pairs if var not in traced}
    names = opened.debug_info._replace(arg_names=("",) * len(traced))
    opened = opened.replace(constvars=list(known), invars=list(traced), debug_info=names)
    # The body is in a tuple, where JAX does not look for primitives that it would have to expand
    # before lowering. Lowering the body expands them anyway.
    body = (ClosedJaxpr(opened, list(known.values())),)
    return _primitive.bind(*traced.values(), body=body, schedule=schedule)


class Blocks(NamedTuple):
    """`Blocks` says how a plain `vmap` under `jit` runs a transform.

    Attributes:
        cpu: The most walkers that a CPU device takes at a time.
        window: The directions that it takes at a time, or None for all.
        accelerator: The most walkers that a GPU or TPU takes at a time. Without one at hand, this
            is for a device of 48 GiB.
    """

    cpu: int
    window: int | None
    accelerator: int


def blocks_of(jaxpr: ClosedJaxpr, mapped: int) -> Blocks | None:
    """Return the blocks that a `vmap` over the first `mapped` inputs of `jaxpr` would get."""
    eqn = next((eqn for eqn in jaxpr.eqns if eqn.primitive is _primitive), None)
    if eqn is None:
        return None
    schedule, walker = eqn.params["schedule"], set(jaxpr.jaxpr.invars[:mapped])

    def size(cpu: bool) -> int:
        graph = schedule.graph(*eqn.params["body"], cpu)
        inputs = (x for x, var in zip(graph.inputs, eqn.invars, strict=True) if var in walker)
        return Target(cpu).block_size(graph, downstream(graph.nodes, inputs))

    return Blocks(size(True), schedule.window, size(False))


@contextmanager
def _as_traced(schedule: Schedule, graph: Graph, operands: Sequence[Array]) -> Iterator[None]:
    """Restore the settings under which the body was traced."""
    avals = list(map(jax.typeof, operands))
    with (
        compat.x64(schedule.x64),
        allowing_64_bits((*graph.inputs, *graph.outputs)),
        default_settings(),
        compat.on_mesh_of(avals),
    ):
        yield


def _run(
    body: tuple[ClosedJaxpr], schedule: Schedule, target: Target | None, *operands: Array
) -> list[Array]:
    """Compute the results in the way that suits `target`. Without one, add no loop."""
    graph = schedule.graph(body[0], bool(target and target.cpu))
    with _as_traced(schedule, graph, operands):
        results = over_batch(graph, schedule.axes, operands, target)
        return [
            y if isinstance(y, Array) else jnp.asarray(y, like.dtype)
            for y, like in zip(results, graph.outputs, strict=True)
        ]


def _run_eagerly(*operands: Array, body: tuple[ClosedJaxpr], schedule: Schedule) -> list[Array]:
    return _run(body, schedule, Target.default(operands), *operands)


def _lower(cpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    target = Target(cpu, compat.device_count(ctx))
    return mlir.lower_fun(partial(_run, params["body"], params["schedule"], target))(ctx, *args)


def _types(*operands: Any, body: tuple[ClosedJaxpr], schedule: Schedule) -> list[ShapedArray]:
    """Return the results' types: the body's, with batch axes that are sharded as the operands'."""
    found: list[tuple[Any, int]] = batch_axes(schedule.axes, operands)

    def batched(k: int, aval: Any) -> ShapedArray:
        for axis, (x, position) in reversed(list(zip(schedule.axes, found, strict=True))):
            if axis.outputs[k]:
                mesh = (aval if x.sharding.mesh.empty else x).sharding.mesh
                spec = PartitionSpec(x.sharding.spec[position], *aval.sharding.spec)
                shape = (x.shape[position], *aval.shape)
                aval = aval.update(shape=shape, sharding=NamedSharding(mesh, spec))
        return aval

    avals = body[0].out_avals
    return [batched(k, avals[position]) for k, position in enumerate(schedule.elsewhere)]


def _batch(
    vmap: Any, operands: Sequence[Array], positions: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    """Apply `vmap`, by recording which operands and which results have the new axis."""
    body, schedule = params["body"], params["schedule"]
    mapped = tuple(isinstance(position, int) for position in positions)
    if not any(mapped):
        results = _primitive.bind(*operands, **params)
        return results, [None] * len(results)
    operands = [
        batching.bdim_at_front(x, position, 1) if isinstance(position, int) else x
        for x, position in zip(operands, positions, strict=True)
    ]
    graph = flatten(body[0])
    reached = {x for x, has_axis in zip(graph.inputs, mapped, strict=True) if has_axis}
    with _as_traced(schedule, graph, operands):
        for node in graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(_batched_outputs(node, reached))
    pairs = zip(schedule.on_cpu, schedule.elsewhere, strict=True)
    outputs = tuple(any(graph.outputs[k] in reached for k in pair) for pair in pairs)
    axis = Axis(mapped, outputs, vmap.name == WHOLE_AXIS)
    schedule = replace(schedule, axes=(axis, *schedule.axes))
    results = _primitive.bind(*operands, body=body, schedule=schedule)
    return results, [0 if has_axis else None for has_axis in axis.outputs]


def _batched_outputs(node: Node, batched: set[Value]) -> list[Value]:
    """Return the outputs of `node` that `vmap` gives an axis, if the values `batched` have one.

    A loop's counter has none, and the user may return it with `out_axes=None`.
    """
    if len(node.inputs) == 1 or len(node.outputs) == 1:
        return node.outputs
    found: list[Value] = []

    @custom_vmap
    def probe(outputs: list[Array]) -> None:
        pass

    @probe.def_vmap
    def _(_size: int, has_axis: list[list[bool]], _outputs: list[Array]) -> tuple[None, None]:
        found.extend(y for y, has in zip(node.outputs, has_axis[0], strict=True) if has)
        return None, None

    def run(*xs: Array) -> None:
        axes = [0 if value in batched else None for value in node.inputs]
        stacked = (x if axis is None else x[None] for x, axis in zip(xs, axes, strict=True))
        jax.vmap(lambda *xs: probe(node.bind(*xs)), axes)(*stacked)

    jax.make_jaxpr(run)(*(value.aval for value in node.inputs))
    return found


def _held(fn: Callable[[], list[Array]]) -> list[Array]:
    """Return `fn()`, from an equation of its own if it can wait for its batch."""
    jaxpr = jax.make_jaxpr(fn)()
    return bind(jaxpr, split=False) if can_wait(jaxpr) else jaxpr_as_fun(jaxpr)()


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], body: tuple[ClosedJaxpr], schedule: Schedule
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """Differentiate the loop over blocks. A result that no tangent reaches gets a symbolic zero.

    The tangents of a single walker come from an equation that computes the results again, so that
    only the operands pass from the forward to the backward pass. Without a loop, XLA merges both.
    """
    target = Target.default(primals, differentiated=True)
    run = partial(_run, body, schedule, target)
    inputs = new_inputs(body[0])
    for value, tangent in zip(inputs, tangents, strict=True):
        value.tracked = not isinstance(tangent, ad.Zero)
    moving = [k for k, y in enumerate(schedule.graph(body[0], False, inputs).outputs) if y.tracked]
    if schedule.axes or target.eager or not moving:
        ys, every = jvp_of(run, primals, tangents)
        ts = [every[k] for k in moving]
    else:
        ys = _primitive.bind(*primals, body=body, schedule=replace(schedule, split=False))
        run = partial(_run, body, schedule.keeping(moving), target)
        ts = _held(lambda: jvp_of(run, primals, tangents)[1])
    return ys, replaced((ad.Zero(jax.typeof(y).to_tangent_aval()) for y in ys), moving, ts)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, body: tuple[ClosedJaxpr], schedule: Schedule
) -> list[Array | None]:
    """Transpose the results that have a cotangent, which are linear in the undefined operands."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    used = [k for k, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def transposed() -> list[Array]:
        return jax.linear_transpose(
            lambda *xs: _run(body, schedule.keeping(used), None, *replaced(operands, linear, xs)),
            *(operands[i].aval for i in linear),
        )([cotangents[k] for k in used])

    results = transposed() if schedule.axes else _held(transposed)
    return replaced([None] * len(operands), linear, results)


def _split_by_inlining(trace: Any, *operands: Array, **params: Any) -> list[Array]:
    """Hand partial evaluation the body's equations, if some results are known and others not.

    Otherwise the equation stays whole, and so keeps its blocks.
    """
    body, schedule = params["body"], params["schedule"]
    if schedule.split:
        graph = schedule.graph(body[0], False)
        pairs = zip(graph.inputs, operands, strict=True)
        unknown = {value for value, x in pairs if compat.is_unknown(trace, x)}
        reached = downstream(graph.nodes, unknown)
        if unknown and any(y.node not in reached for y in graph.outputs):
            with compat.under_trace(trace):
                return _run(body, schedule, None, *operands)
    return compat.evaluate_whole(trace, _primitive, operands, params)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drop the results that nothing reads, so that no loop stacks them."""
    eqn = rest[-1]  # The newest JAX passes another argument ahead of it.
    kept = [k for k, is_used in enumerate(used) if is_used]
    params = eqn.params | {"schedule": eqn.params["schedule"].keeping(kept)}
    smaller = eqn.replace(outvars=[eqn.outvars[k] for k in kept], params=params)
    return [bool(kept)] * len(eqn.invars), smaller if kept else None


class _Inlinable(Primitive):
    def inlined(self, eqn: JaxprEqn) -> ClosedJaxpr:
        """Return the equations that `eqn` stands for, under plain `vmap`s, for `flatten`."""
        run = partial(_run, eqn.params["body"], eqn.params["schedule"], None)
        with eqn.ctx.manager:
            return jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))


_primitive = _Inlinable(NAME)
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, partial(_lower, False))
mlir.register_lowering(_primitive, partial(_lower, True), platform="cpu")
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
partial_eval.custom_partial_eval_rules[_primitive] = _split_by_inlining
partial_eval.dce_rules[_primitive] = _drop_unused
