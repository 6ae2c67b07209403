"""Everything that differs between JAX releases."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.experimental
from jax.extend import core

from sparselap import sparsity

if jax.__version_info__ < (0, 8, 3):  # XLA folds a gather of constants wrongly.
    sparsity.hide_indices()


def bind(eqn: core.JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to new operands."""
    got: Any = eqn.primitive.get_bind_params(eqn.params)
    subfunctions, params = got if isinstance(got, tuple) else ((), got)  # A pair before 0.10.
    result = eqn.primitive.bind(*subfunctions, *args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def opened(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not. From 0.11 on, all are closed."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """An equation, and all that are nested in it."""
    yield eqn
    for param in jax.tree.leaves(eqn.params):
        if hasattr(param, "eqns"):
            for inner in opened(param)[0].eqns:
                yield from equations(inner)


def inlined_body(eqn: core.JaxprEqn) -> Any | None:
    """The jaxpr of an equation that is nothing more than a call."""
    if eqn.primitive.name == "jit":
        return eqn.params["jaxpr"]
    if eqn.primitive.name in ("closed_call", "core_call", "eval_jaxpr"):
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
