"""Splitting the windows of directions over the devices along a named axis.

With 12 directions and two devices, the first takes the directions 0-5 and the second 6-11. Each
runs its windows to the end. Then the Jacobians' rows are joined and the Laplacians are averaged, so
that every device has the whole result.

The user's function was traced for arrays that are the same on all those devices, and `shard_map`
would refuse to mix them with a window's. So a device's work keeps the types of a single device, and
only what goes in and what comes out is retyped to say that it varies.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from sparselap import compat, sparsity
from sparselap.interpreter.graph import Graph, is_inexact, named_axes
from sparselap.interpreter.location import user_line

# One output's value, with one device's rows of its Jacobian and that device's estimate of its
# Laplacian. The last two are None if the output has no derivatives.
Partial = tuple[Array, Array | None, Array | None]
# Computes a device's results from its position along the axis and the traced constants.
OnDevice = Callable[[Array, list[Array]], list[Partial]]

_retype = sparsity.identity(
    "retype",
    lambda aval, old, new: compat.with_varying(aval, new),
    lambda old, new: {"old": new, "new": old},
)


@dataclass(frozen=True)
class Devices:
    """These are the `count` devices along the mesh axes `names`, which split the directions."""

    names: tuple[Hashable, ...]
    count: int

    @classmethod
    def along(cls, axis_name: Hashable, graph: Graph) -> "Devices":
        """Return the devices along `axis_name`. Refuse an axis that `graph` itself uses."""
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        try:
            count = lax.axis_size(names)
        except (NameError, KeyError):
            raise ValueError(
                f"{user_line()}: axis_name={axis_name!r} is not the name of an enclosing axis. "
                "Call the transformed function inside a `jax.shard_map` or `jax.pmap` that has it."
            ) from None
        for node in graph.nodes:
            if any(named_axes(eqn).intersection(names) for eqn in compat.equations(node.eqn)):
                raise ValueError(
                    f"{node.location}: the function uses the axis {axis_name!r}, in a collective "
                    "or as a nested transform's `axis_name`, but that axis already splits this "
                    "transform's directions. Give each its own mesh axis, or drop one `axis_name`."
                )
        return cls(names, count)

    def combined(self, constants: Sequence[Array], on_device: OnDevice) -> list[Partial]:
        """Run `on_device` on each device, and give every one of them the results of all."""
        if any(compat.varying(jax.typeof(x)).intersection(self.names) for x in constants):
            raise ValueError(
                f"{user_line()}: an argument differs between the devices along "
                f"{', '.join(map(repr, self.names))}, but they split the directions of one input. "
                "Leave that axis out of `in_specs`, and shard walkers over another axis."
            )
        # Outside `jit`, `shard_map` would act on the types of the intermediate arrays.
        return jax.jit(partial(self._combined, on_device))(list(constants))

    def _combined(self, on_device: OnDevice, constants: list[Array]) -> list[Partial]:
        """Do the work of `combined`, inside a `jit`."""
        position = lax.axis_index(self.names)
        axes = compat.varying(jax.typeof(position))  # None under `pmap` or `check_vma=False`.

        def retyped(x: Array, change: Callable[..., frozenset[Hashable]]) -> Array:
            old = compat.varying(jax.typeof(x))
            return _retype.bind(x, old=old, new=change(old, axes)) if axes else x

        def entered(x: Array) -> Array:
            """Return `x`, with a gradient that takes in the work of all devices."""
            if not is_inexact(jax.typeof(x)):
                return x
            if not axes:
                return _averaging_tangents(self.names, x)
            return retyped(compat.vary_like(x, jax.typeof(position)), frozenset.difference)

        def total(x: Array) -> Array:
            return lax.psum(retyped(x, frozenset.union), self.names)

        local = retyped(position, frozenset.difference)

        def first(x: Array) -> Array:
            return total(jnp.where(local == 0, x, 0)) if is_inexact(jax.typeof(x)) else x

        def of_all(value: Array, rows: Array | None, laplacian: Array | None) -> Partial:
            if rows is None or laplacian is None:
                return first(value), None, None
            here = (jnp.arange(self.count) == local).reshape(-1, *(1,) * rows.ndim)
            joined = total(jnp.where(here, rows, 0)).reshape(self.count * len(rows), *value.shape)
            return first(value), joined, total(laplacian / self.count)

        results = [of_all(*parts) for parts in on_device(local, list(map(entered, constants)))]
        if axes or not constants:
            return results
        # Without types, different arguments show only at run time. They must not give a number.
        sums, tolerances = map(
            jnp.stack, zip(*map(_checksum, lax.stop_gradient(constants)), strict=True)
        )
        same = total((abs(sums - first(sums)) > tolerances).sum()) == 0
        return jax.tree.map(lambda y: _nan_unless(same, y), results)


def _nan_unless(good: Array, y: Array) -> Array:
    """Return `y` if `good`, and else NaN, as 0 / 0: a NaN constant would trip `jax_debug_nans`."""
    return y * good.astype(y.dtype) / good if is_inexact(jax.typeof(y)) else y


def _checksum(x: Array) -> tuple[Array, Array]:
    """Return a weighted sum of `x`, and how far rounding may move that between two GPUs."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if not is_inexact(jax.typeof(x)):  # Exact, in two halves that float32 can hold.
        odd = 2 * jnp.arange(x.size, dtype=jnp.uint32) + 1
        high, low = jnp.divmod((x.ravel().astype(jnp.uint32) * odd).sum(dtype=jnp.uint32), 2**16)
        return lax.complex(jnp.float32(high), jnp.float32(low)), jnp.float32(0)
    eps = jnp.finfo(x.dtype).eps
    flat = jnp.where(jnp.isfinite(x), x, 0).ravel().astype(jnp.complex64)
    weights = jnp.exp(1j * jnp.arange(x.size, dtype=jnp.float32))
    return (flat * weights).sum(), max(float(eps), 1e-8) ** 0.5 * jnp.linalg.norm(flat)


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _averaging_tangents(names: tuple[Hashable, ...], x: Array) -> Array:
    """Return `x`. Its tangent is the mean over the devices along `names`."""
    return x


_averaging_tangents.defjvp(
    lambda names, xs, ts: (_averaging_tangents(names, *xs), lax.pmean(ts[0], names))
)
