"""Everything that differs between JAX releases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.experimental
from jax.extend import core, linear_util, source_info_util

from sparselap import sparsity

if jax.__version_info__ < (0, 8, 3):  # XLA folds a gather of constants wrongly.
    sparsity.hide_indices()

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
_TRACES: Any = core if hasattr(core, "take_current_trace") else jax.core  # Moved in 0.10.

# `_Watch` is on the stack of every equation, and must not pass for the user's line.
source_info_util.register_exclusion(__file__)


def name(eqn: core.JaxprEqn) -> str:
    """What rules know an equation by. Anyone may call a primitive `round`, so the name of one that
    is neither JAX's nor ours gets a prefix."""
    primitive = eqn.primitive
    if found := successor(eqn.params):
        return found
    ours = (getattr(primitive.impl, "__module__", None) or "").startswith("sparselap.")
    known = ours or primitive in _EXPORTED or _UNEXPORTED.get(primitive.name) in eqn.params
    return primitive.name if known else f"other:{primitive.name}"


def successor(params: dict[str, Any]) -> str | None:
    """The name of an operation that is a class, and so a parameter of one common primitive."""
    if "_prim" not in params:
        return None
    kind = type(params["_prim"])
    own, found = kind.__module__.startswith("jax."), kind.__name__
    return _SUCCESSORS.get(found, found) if own else f"other:{found}"


def closed_over(params: dict[str, Any]) -> int:
    """How many operands of a successor with a custom derivative its body closes over."""
    first = params["_prim"].in_avals[0]
    return len(first) if isinstance(first, list) else 0


def params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """An equation's parameters; for a successor, under the keys of the primitive it replaces."""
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
    """Under `jax_scan3` a carry is a mutable array, and `jit` can drop the loop that writes it."""
    return bool(jax.config.values.get("jax_scan3"))


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to new operands."""
    got: Any = eqn.primitive.get_bind_params(eqn.params)
    subfunctions, keywords = got if isinstance(got, tuple) else ((), got)  # A pair before 0.10.
    result = eqn.primitive.bind(*subfunctions, *args, **keywords)
    return list(result) if eqn.primitive.multiple_results else [result]


def opened(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not. From 0.11 on, all are closed."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def jaxprs(params: dict[str, Any]) -> list[Any]:
    """The jaxprs among a primitive's parameters."""
    values = (params["_prim"].params if "_prim" in params else params).values()
    return [item for item in jax.tree.leaves(list(values)) if hasattr(item, "eqns")]


def equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """An equation, and all that are nested in it."""
    yield eqn
    for jaxpr in jaxprs(params(eqn)):
        for nested in opened(jaxpr)[0].eqns:
            yield from equations(nested)


def inlined_body(eqn: core.JaxprEqn) -> Any | None:
    """The jaxpr of an equation that is nothing more than a call."""
    if name(eqn) == "jit":
        return eqn.params["jaxpr"]
    if name(eqn) in ("closed_call", "core_call", "eval_jaxpr"):
        return eqn.params["call_jaxpr"]
    return None


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # Before 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def top_k_axis(params: dict[str, Any], rank: int) -> int:
    return params.get("axis", -1) % rank  # Always the last before 0.8.


def on_mesh_of(avals: Sequence[Any]) -> AbstractContextManager[Any]:
    """Inside, new arrays belong to the mesh that these types are explicitly sharded over."""
    meshes = [aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes]
    use = getattr(jax.sharding, "use_abstract_mesh", None)  # Missing in 0.7.0.
    return use(meshes[0]) if meshes and use else nullcontext()


def without_explicit_axes() -> AbstractContextManager[Any]:
    """Inside, the compiler chooses how new arrays are sharded."""
    mesh, use = jax.sharding.get_abstract_mesh(), getattr(jax.sharding, "use_abstract_mesh", None)
    auto = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    return use(mesh.update_axis_types(auto)) if auto and use else nullcontext()


def x64(enabled: bool) -> AbstractContextManager[Any]:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # Moved in 0.8.
    return home.enable_x64(enabled)


def keeping_matmul_precision() -> AbstractContextManager[Any]:
    """In 0.7, differentiating `svd` twice would leave the default precision at "float32"."""
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"])


def varying(aval: Any) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which arrays of this type may differ."""
    return aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", frozenset())


def with_varying(aval: Any, axes: frozenset[Any]) -> Any:
    if hasattr(aval, "mat"):
        return aval.update(manual_axis_type=aval.mat.update(varying=axes))
    return aval.update(vma=axes)


def vary_like(array: Any, like: Any) -> Any:
    """Mark `array` as varying over the mesh axes that the type `like` does."""
    return vary(array, varying(like))


def vary(array: Any, over: frozenset[Any]) -> Any:
    if not (over and (axes := tuple(over - varying(jax.typeof(array))))):
        return array
    lax: Any = jax.lax
    return lax.pcast(array, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(array, axes)


def devices(ctx: Any) -> Sequence[Any]:
    """The devices that a lowering rule's program is for. JAX has no public way to ask."""
    context = ctx.module_context.axis_context
    if isinstance(mesh := getattr(context, "mesh", None), jax.sharding.Mesh):
        return mesh.local_devices
    return getattr(context, "device_assignment", None) or ()


def require_triton_calls(location: str) -> None:
    if jax.__version_info__ < (0, 8, 2):  # Before that, jaxlib describes a kernel in other terms.
        raise RuntimeError(
            f"{location}: kernels=True needs jax 0.8.2 or later on a GPU, and this is "
            f"{jax.__version__}. Upgrade JAX, or pass kernels=False."
        )


def triton_call(types: Sequence[Any], opaque: bytes) -> Any:
    """The custom call that launches a Triton kernel. It joined XLA's typed interface in 0.11."""
    if jax.__version_info__ >= (0, 11):
        return partial(jax.ffi.ffi_call("triton_kernel_call_ffi", types), opaque=opaque)
    config: Any = opaque
    return jax.ffi.ffi_call(
        "triton_kernel_call", types, custom_call_api_version=2, legacy_backend_config=config
    )
