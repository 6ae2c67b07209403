"""A region is one equation that runs either as a kernel or as its plain-JAX body.

The body defines the region. It is what JAX differentiates and what an outer transform walks, so
either of those loses the kernel. `vmap` batches the body and keeps the kernel, whose grid then has
the batch as its slowest axis. The choice between the two is made when the program is lowered.
"""

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from sparselap import compat
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.location import user_line
from sparselap.interpreter.pushforwards import jvp_of
from sparselap.interpreter.walk import PrimitiveWithRule, Site, plain
from sparselap.kernels.regions.kernel import Batched, Kernel, Template

NAME = "sparselap_region"


def bind(
    body: ClosedJaxpr, kernel: Kernel | Template, operands: Sequence[Array], batched: Batched = ()
) -> list[Array]:
    """Return `body(*operands)`, computed by a region. One with a `Template` runs its body."""
    # The body is in a tuple, where JAX does not look for primitives that it would have to expand
    # before lowering. Lowering the body expands them anyway.
    return _region.bind(*operands, body=(body,), kernel=kernel, batched=batched, probe=_probe())


@cache
def _probe() -> ClosedJaxpr:
    """Return a jaxpr that holds a `custom_partitioning`, and never runs.

    Kernels are launched through that primitive, but only once they are lowered. JAX tells a
    lowering rule its devices only if it has seen the primitive in the program beforehand.
    """
    call: Any = custom_partitioning(lambda x: x)
    call.def_partition(None)
    return jax.make_jaxpr(call)(0)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *args: object, **params: Any) -> Any:
    """Lower a region as its kernel if that can run here and is chosen, or else as its body."""
    kernel, batched, result = params["kernel"], params["batched"], ctx.avals_out[0]
    walkers = result.shape[: len(batched)]
    known = not any(map(jax.export.is_symbolic_dim, walkers))
    mesh = jax.sharding.get_abstract_mesh()
    # JAX cannot partition a call inside a `shard_map` over only some of the devices' axes.
    partitionable = len(mesh.manual_axes) in (0, len(mesh.axis_names))
    launch = None
    if isinstance(kernel, Kernel) and known and partitionable and all(walkers):
        launch = kernel.choose(batched, walkers, platform, compat.devices(ctx))
    if not launch:
        return mlir.lower_fun(jaxpr_as_fun(*params["body"]))(ctx, *args)
    launch = launch._replace(sharding=_batch_sharding(result, walkers))
    # A kernel's outputs have types that say nothing of meshes, so its operands' must not either.
    avals: Any = ctx.avals_in, ctx.avals_out
    ins, outs = ([ShapedArray(x.shape, x.dtype) for x in xs] for xs in avals)
    with compat.without_explicit_axes():
        run = partial(kernel.run, batched, launch, walkers)
        return mlir.lower_fun(run)(ctx.replace(avals_in=ins, avals_out=outs), *args)


def _batch_sharding(result: ShapedArray, walkers: tuple[int, ...]) -> NamedSharding | None:
    """Return how the batch axes of `result` are sharded over several devices, if that is known.

    On an explicit mesh its type says so. On an automatic mesh with one axis, a single batch axis is
    taken to be sharded over it.
    """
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


def _run_eagerly(*args: Array, **params: object) -> list[Array]:
    """Run a region outside `jit`. It is compiled alone, since only lowering can launch a kernel."""
    with jax.disable_jit(False):
        return jax.jit(partial(_region.bind, **params))(*args)


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    """Apply `vmap` to a region: batch its body, and record which operands have the new axis."""
    own = tuple(isinstance(axis, int) for axis in axes)
    args = [
        jnp.moveaxis(x, a, 0) if isinstance(a, int) else x for x, a in zip(args, axes, strict=True)
    ]
    body = jax.vmap(jaxpr_as_fun(*params["body"]), tuple(0 if m else None for m in own))
    outputs = bind(jax.make_jaxpr(body)(*args), params["kernel"], args, (own, *params["batched"]))
    return outputs, [0] * len(outputs)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> object:
    """Differentiate a region by differentiating its body."""
    _warn_that_it_is_lost(params["kernel"])
    return jvp_of(jaxpr_as_fun(*params["body"]), primals, tangents)


def _walk_body(site: Site, *operands: Jet) -> list[Result]:
    """Walk a region's body. This is its rule in an outer transform, with or without kernels."""
    _warn_that_it_is_lost(site.params["kernel"])
    return site.call(site.params["body"][0], list(map(plain, operands)), site.node.inputs)


def _warn_that_it_is_lost(kernel: Kernel | Template) -> None:
    """Warn that differentiating a region drops its kernel, if it has one."""
    if isinstance(kernel, Kernel):
        warnings.warn(
            f"{user_line()}: a transform with kernels=True is being differentiated, so its kernels "
            "are replaced by plain JAX. If you need no derivative of its result, pass its "
            "arguments through `jax.lax.stop_gradient`; stopping the result's gradient comes too "
            "late. Otherwise pass kernels=False.",
            stacklevel=1,
        )


_region = PrimitiveWithRule(NAME, _walk_body)
_region.multiple_results = True
_region.def_impl(_run_eagerly)
_region.def_effectful_abstract_eval(lambda *_, body, **__: (body[0].out_avals, body[0].effects))
mlir.register_lowering(_region, partial(_lower, ""))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_region, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_region] = _jvp
batching.primitive_batchers[_region] = _batch
