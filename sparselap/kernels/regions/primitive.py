"""A region: a part of the walked program that one kernel can stand for.

Its plain-JAX `body` defines it. The body is what is differentiated, what an outer walk sees, and
what runs wherever the region's `plan` offers nothing better.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from sparselap.interpreter import compat
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.pushforwards import jvp_of
from sparselap.interpreter.walk import PrimitiveWithRule, Site, plain

NAME = "sparselap_region"
# For each `vmap` around a region, the outermost first: which operands have its axis in front.
Mapped = tuple[tuple[bool, ...], ...]


class Target(NamedTuple):
    """What a region is being lowered for."""

    platform: str
    devices: Sequence[Any]  # Empty if JAX does not say.
    walkers: tuple[int, ...]  # The size of each `vmap` around it.
    sharding: NamedSharding | None  # Of those axes over several devices, if that is known.


class Plan(Protocol):
    def replacement(self, target: Target, mapped: Mapped) -> Callable[..., Sequence[Array]] | None:
        """A function of the operands that is faster than the body, if there is one."""

    def differentiated(self) -> None:
        """Hear that the region has been replaced by the derivative of its body."""


def bind(body: Any, plan: Plan, operands: Sequence[Array], mapped: Mapped = ()) -> list[Array]:
    return _region.bind(*operands, body=body, plan=plan, mapped=mapped, decoy=_decoy())


@cache
def _decoy() -> Any:
    """Kernels are launched through `custom_partitioning`. JAX tells a lowering its devices only if
    it has seen that primitive in the jaxpr."""
    call: Any = custom_partitioning(lambda x: x)
    call.def_partition(None)
    return jax.make_jaxpr(call)(0)


def _lower(
    platform: str, ctx: Any, *args: Any, body: Any, plan: Plan, mapped: Mapped, **_: Any
) -> Any:
    walkers = ctx.avals_out[0].shape[: len(mapped)]
    known = not any(map(jax.export.is_symbolic_dim, walkers))
    mesh = jax.sharding.get_abstract_mesh()
    # JAX cannot partition a call inside a `shard_map` over only some of the devices' axes.
    partitionable = len(mesh.manual_axes) in (0, len(mesh.axis_names))
    fn = None
    if known and partitionable and all(walkers):
        sharding = _sharding(ctx.avals_out[0], walkers)
        fn = plan.replacement(Target(platform, compat.devices(ctx), walkers, sharding), mapped)
    if not fn:
        return mlir.lower_fun(jaxpr_as_fun(body))(ctx, *args)
    # A kernel's outputs have types that say nothing of meshes, so its operands' must not either.
    bare = [
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    ]
    with compat.without_explicit_axes():
        return mlir.lower_fun(fn)(ctx.replace(avals_in=bare[0], avals_out=bare[1]), *args)


def _sharding(result: Any, walkers: tuple[int, ...]) -> NamedSharding | None:
    """An explicit mesh says how the walkers are sharded. On an automatic one they are taken to be
    sharded in the only way that they can be, if there is just one."""
    mesh, spec = result.sharding.mesh, result.sharding.spec[: len(walkers)]
    several = [name for name, size in mesh.shape.items() if size > 1]
    if mesh.manual_axes or not several:
        return None
    if not set(several) <= set(mesh.explicit_axes):
        if len(several) > 1 or len(walkers) != 1 or walkers[0] % mesh.size:
            return None
        spec = several
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    return NamedSharding(automatic, PartitionSpec(*spec))


def _run(*args: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_region.bind, **params))(*args)


def _batch(args: Any, axes: Any, *, body: Any, plan: Plan, mapped: Mapped, **_: Any) -> Any:
    own = tuple(isinstance(axis, int) for axis in axes)
    args = [jnp.moveaxis(x, a, 0) if m else x for x, a, m in zip(args, axes, own, strict=True)]
    batched = jax.vmap(jaxpr_as_fun(body), tuple(0 if m else None for m in own))
    outputs = bind(jax.make_jaxpr(batched)(*args), plan, args, (own, *mapped))
    return outputs, [0] * len(outputs)


def _jvp(primals: Any, tangents: Any, *, body: Any, plan: Plan, **_: Any) -> Any:
    plan.differentiated()
    return jvp_of(jaxpr_as_fun(body), primals, tangents)


def _walk_body(site: Site, *operands: Jet) -> list[Result]:
    site.params["plan"].differentiated()
    return site.call(site.params["body"], list(map(plain, operands)), site.node.inputs)


_region = PrimitiveWithRule(NAME, _walk_body)
_region.multiple_results = True
_region.is_high = lambda *_, **__: False  # type: ignore[method-assign]  # Lowering expands the body.
_region.def_impl(_run)
_region.def_effectful_abstract_eval(lambda *_, body, **__: (body.out_avals, body.effects))
mlir.register_lowering(_region, partial(_lower, ""))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_region, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_region] = _jvp
batching.primitive_batchers[_region] = _batch
