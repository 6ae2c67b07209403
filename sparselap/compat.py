"""This module holds all that differs between JAX's releases, and all uses of JAX's internals.

sparselap imports only public modules of JAX, but it relies on the following, which JAX does not
promise to keep. `tests/test_internals.py` fails when the package uses anything more.

| What | Why |
|---|---|
| The parameter `_prim`, and its `traced` and `in_avals` | JAX's upgrade flags turn primitives into classes. |
| A primitive's `impl` | It tells our primitives from others of the same name. |
| A stand-in for a trace, set by `take_current_trace` and `set_current_trace`, with `process_primitive`, `process_custom_jvp_call`, `process_custom_vjp_call` and `process_shard_map` | It notices a derivative rule whose variables change after the call. |
| A trace's `default_process_primitive` and `to_jaxpr_tracer`, and its tracers' `is_known` | Our rule for partial evaluation falls back to JAX's where it can. |
| The `stores` of a `WrappedFun`, and the `__closure__` of JAX's cache for a rule | The same check runs a rule twice. |
| The classes `CustomVJPException` and `NamedAxisEffect`, by name | JAX exports neither. |
| A type's `inner_aval`, `mat` and `vma` | They show a mutable array, and what varies inside `shard_map`. |
| A lowering's `module_context`: its `axis_context`, `device_assignment`, `num_devices`, `lowering_parameters` and `for_export` | Kernels and loops need their devices, and `jax.export` refuses a layout constraint. |

Outside this module there is one more: `kernels/runtime/launch.py` hands kernels to
`jaxlib.gpu_triton`.
"""  # noqa: E501

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.experimental
from jax.extend import core, linear_util, source_info_util

# JAX's next implementations of these, which its upgrade flags turn on, are classes.
_SUCCESSORS = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
}
_EXPORTED = {
    primitive
    for module in (core.primitives, jax.lax, jax.lax.linalg)
    for primitive in vars(module).values()
    if isinstance(primitive, core.Primitive)
}
# JAX's primitives that some release does not export, each with a parameter that it has.
_UNEXPORTED = {
    "bcoo_dot_general": "lhs_spinfo",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "name": "name",
    "pvary": "axes",
    "remat2": "prevent_cse",
}
# Before 0.12, XLA on a CPU drops an optimization barrier and then fuses across it.
HONOURS_BARRIERS = jax.__version_info__ >= (0, 12)
FOLDS_GATHERS_WRONGLY = jax.__version_info__ < (0, 8, 3)  # XLA does, if they read constants.
_TRACES: Any = core if hasattr(core, "take_current_trace") else jax.core  # Moved in 0.10.

# `_Watch` is on the stack of every equation, and must not pass for the user's line.
source_info_util.register_exclusion(__file__)


def name(eqn: core.JaxprEqn) -> str:
    """Return the name by which rules know an equation.

    Anyone may call a primitive `round`, so one that is neither JAX's nor ours gets a prefix.
    """
    primitive = eqn.primitive
    if found := successor(eqn.params):
        return found
    ours = (getattr(primitive.impl, "__module__", None) or "").startswith("sparselap.")
    known = ours or primitive in _EXPORTED or _UNEXPORTED.get(primitive.name) in eqn.params
    return primitive.name if known else f"other:{primitive.name}"


def successor(params: dict[str, Any]) -> str | None:
    """Return an equation's name if it is one of JAX's next implementations, and else None.

    These are classes, each of which is a parameter of one common primitive.
    """
    if "_prim" not in params:
        return None
    kind = type(params["_prim"])
    own, found = kind.__module__.startswith("jax."), kind.__name__
    return _SUCCESSORS.get(found, found) if own else f"other:{found}"


def closed_over(params: dict[str, Any]) -> int:
    """Count the operands that the body of a custom derivative's successor closes over."""
    first = params["_prim"].in_avals[0]
    return len(first) if isinstance(first, list) else 0


def params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Return an equation's parameters. A successor's get the keys of the primitive it replaces."""
    if (prim := eqn.params.get("_prim")) is None:
        return eqn.params
    if name(eqn) not in ("custom_jvp_call", "custom_vjp_call"):
        return {"prevent_cse": True} | prim.params
    return {"call_jaxpr": prim.traced.jaxpr, "num_consts": closed_over(eqn.params)}


@contextmanager
def watching_jaxprs(hear: Callable[[Any], None]) -> Iterator[None]:
    """Inside, call `hear(jaxpr)` for each `jit`, loop or branch that reaches the current trace.

    A call with a custom derivative, or a `shard_map`, comes as a jaxpr that holds only that call.
    """
    with _TRACES.take_current_trace() as trace, _TRACES.set_current_trace(_Watch(trace, hear)):
        yield


class _Watch:
    """This stands in for a trace. It hands everything on, and shows `hear` the jaxprs that pass."""

    def __init__(self, trace: Any, hear: Callable[[Any], None]) -> None:
        self._trace, self._hear = trace, hear
        self._seen: dict[int, object] = {}  # Jaxprs, by their identity.

    def __getattr__(self, name: str) -> Any:
        if name in ("process_custom_jvp_call", "process_custom_vjp_call", "process_shard_map"):
            return partial(self._process_twice, name)
        return getattr(self._trace, name)

    def process_primitive(self, primitive: core.Primitive, operands: Any, params: Any) -> Any:
        if successor(params) in ("custom_jvp_call", "custom_vjp_call"):
            return self._process_twice("process_primitive", primitive, operands, params)
        for jaxpr in jaxprs(params):
            if id(jaxpr) not in self._seen:
                self._seen[id(jaxpr)] = jaxpr
                with _TRACES.set_current_trace(self._trace):
                    self._hear(jaxpr)
        return self._trace.process_primitive(primitive, operands, params)

    def _process_twice(self, method: str, *args: Any, **params: Any) -> Any:
        """Process a call of Python functions, first in a trace of its own to get its jaxpr."""

        def alone() -> list[object]:
            with _TRACES.take_current_trace() as trace:
                return list(getattr(trace, method)(*args, **params))

        with _TRACES.set_current_trace(self._trace):
            self._hear(jax.make_jaxpr(alone)())
        # JAX's wrapper of a function keeps the structure of its result, and refuses to run twice.
        wrapped = (x for x in args if isinstance(x, linear_util.WrappedFun))
        for store in (store for fn in wrapped for store in fn.stores if store is not None):
            store.reset()
        return getattr(self._trace, method)(*args, **params)


def forget_traces(eqn: core.JaxprEqn) -> None:
    """Make the rule of a custom derivative run again. JAX caches its jaxpr in a closure, and wraps
    that in another for each `vmap`. Its next implementations cache nothing."""
    keys = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"
    pending: list[Any] = [nested.params.get(key) for nested in equations(eqn) for key in keys]
    seen = set()
    while pending:
        fn = pending.pop()
        fn = fn.f if isinstance(fn, linear_util.WrappedFun) else fn
        home = fn.__globals__.get("__name__", "") if isinstance(fn, FunctionType) else ""
        if home.startswith("jax.") and fn not in seen:
            seen.add(fn)
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
                with suppress(ValueError):  # Not assigned.
                    pending.append(cell.cell_contents)
                    if (fn.__code__.co_name, name) == ("memoized", "cells"):
                        cell.cell_contents.clear()


def scan_is_unsound() -> bool:
    """Tell whether `jax_scan3` is on, under which `jit` can drop a loop from the program."""
    return bool(jax.config.values.get("jax_scan3"))


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to new operands."""
    got: Any = eqn.primitive.get_bind_params(eqn.params)
    subfunctions, keywords = got if isinstance(got, tuple) else ((), got)  # A pair before 0.10.
    result = eqn.primitive.bind(*subfunctions, *args, **keywords)
    return list(result) if eqn.primitive.multiple_results else [result]


def opened(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Return the equations and the constants of a jaxpr, closed or not. From 0.11, all are."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def jaxprs(params: dict[str, Any]) -> list[Any]:
    """Return the jaxprs among a primitive's parameters."""
    values = (params["_prim"].params if "_prim" in params else params).values()
    return [item for item in jax.tree.leaves(list(values)) if hasattr(item, "eqns")]


def equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yield an equation, and all that are nested in it."""
    yield eqn
    for jaxpr in jaxprs(params(eqn)):
        for nested in opened(jaxpr)[0].eqns:
            yield from equations(nested)


def inlined_body(eqn: core.JaxprEqn) -> Any | None:
    """Return the jaxpr of an equation that is nothing more than a call."""
    if name(eqn) == "sparselap_schedule":
        return eqn.primitive.inlined(eqn)  # type: ignore[attr-defined]
    if name(eqn) == "jit":
        return eqn.params["jaxpr"]
    if name(eqn) in ("closed_call", "core_call", "eval_jaxpr"):
        return eqn.params["call_jaxpr"]
    return None


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # Before 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def top_k_axis(params: dict[str, Any], rank: int) -> int:
    return params.get("axis", -1) % rank  # Always the last before 0.8.


def on_mesh_of(avals: Sequence[Any]) -> AbstractContextManager[object]:
    """Inside, new arrays belong to the mesh that these types are explicitly sharded over."""
    meshes = [aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes]
    use = getattr(jax.sharding, "use_abstract_mesh", None)  # Missing in 0.7.0.
    return use(meshes[0]) if meshes and use else nullcontext()


def without_explicit_axes() -> AbstractContextManager[object]:
    """Inside, the compiler chooses how new arrays are sharded."""
    mesh, use = jax.sharding.get_abstract_mesh(), getattr(jax.sharding, "use_abstract_mesh", None)
    auto = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    return use(mesh.update_axis_types(auto)) if auto and use else nullcontext()


def x64(enabled: bool) -> AbstractContextManager[object]:
    """Inside, `jax_enable_x64` has this setting."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # Moved in 0.8.
    return home.enable_x64(enabled)


def keeping_matmul_precision() -> AbstractContextManager[object]:
    """Restore the default matmul precision on exit. In 0.7, the Hessian of `svd` changes it."""
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"])


def varying(aval: Any) -> frozenset[Hashable]:
    """Return the mesh axes along which arrays of this type may differ inside `shard_map`."""
    return aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", frozenset())


def with_varying(aval: Any, axes: frozenset[Hashable]) -> Any:
    """Return the type `aval`, but varying over just these mesh axes."""
    if hasattr(aval, "mat"):
        return aval.update(manual_axis_type=aval.mat.update(varying=axes))
    return aval.update(vma=axes)


def vary_like(array: Any, like: Any) -> Any:
    """Mark `array` as varying over the mesh axes that the type `like` does."""
    return vary(array, varying(like))


def vary(array: Any, over: frozenset[Hashable]) -> Any:
    """Mark `array` as varying over these mesh axes too, inside `shard_map`."""
    if not (over and (axes := tuple(over - varying(jax.typeof(array))))):
        return array
    lax: Any = jax.lax
    return lax.pcast(array, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(array, axes)


def devices(ctx: Any) -> Sequence[Any]:
    """Return the devices that a lowering rule's program is for. JAX has no public way to ask."""
    context = ctx.module_context.axis_context
    if isinstance(mesh := getattr(context, "mesh", None), jax.sharding.Mesh):
        return mesh.local_devices
    return getattr(context, "device_assignment", None) or ()


def under_trace(trace: Any) -> AbstractContextManager[Any]:
    """Return a context in which `trace` gets every primitive that is bound."""
    return _TRACES.set_current_trace(trace)


def is_unknown(trace: Any, operand: Any) -> bool:
    """Tell whether partial evaluation has to stage whatever reads this operand."""
    return not trace.to_jaxpr_tracer(operand).is_known()


def evaluate_whole(trace: Any, primitive: core.Primitive, operands: Any, params: Any) -> Any:
    """Let partial evaluation run an equation if all its operands are known, and else stage it."""
    return trace.default_process_primitive(primitive, operands, params)


def device_count(ctx: Any) -> int:
    """Return how many devices the compiler may split a lowering rule's arrays over."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_for_export(ctx: Any) -> bool:
    """Tell whether a lowering rule is running for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def is_reference(aval: object) -> bool:
    """Tell whether this is the type of a mutable array."""
    return hasattr(aval, "inner_aval")


def only_names_an_axis(effect: object) -> bool:
    """Tell whether an effect says no more than that a mesh axis is used."""
    return type(effect).__name__ == "NamedAxisEffect"


def is_about_a_closure(error: Exception) -> bool:
    """Tell whether JAX refuses to differentiate by what a `custom_vjp` function closes over."""
    return type(error).__name__ == "CustomVJPException"


def require_triton_calls(location: str) -> None:
    """Raise an error at the user's `location` if this jaxlib cannot launch our kernels."""
    if jax.__version_info__ < (0, 8, 2):  # Before that, jaxlib describes a kernel in other terms.
        raise RuntimeError(
            f"{location}: kernels=True needs jax 0.8.2 or later on a GPU, and this is "
            f"{jax.__version__}. Upgrade JAX, or pass kernels=False."
        )


def triton_call(types: Sequence[Any], opaque: bytes) -> Any:
    """Return the custom call that launches a Triton kernel. It is a typed one from 0.11 on."""
    if jax.__version_info__ >= (0, 11):
        return partial(jax.ffi.ffi_call("triton_kernel_call_ffi", types), opaque=opaque)
    config: Any = opaque
    return jax.ffi.ffi_call(
        "triton_kernel_call", types, custom_call_api_version=2, legacy_backend_config=config
    )
