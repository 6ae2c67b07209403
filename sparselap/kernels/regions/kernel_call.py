"""How a region runs as a kernel: plain JAX before it, the kernel, and plain JAX after it."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from sparselap.interpreter import compat
from sparselap.interpreter.graph import Value, downstream, flatten
from sparselap.interpreter.location import user_line
from sparselap.kernels.codegen.source import Shape, Source
from sparselap.kernels.regions.primitive import Mapped, Target
from sparselap.kernels.runtime import autotune, choice
from sparselap.kernels.runtime.launch import Launch

# These only change what a type says of a mesh.
_MESH_CASTS = frozenset({"mesh_cast", "pvary", "reshard", "sharding_constraint"})


@dataclass(frozen=True, eq=False)
class Fused:
    """All for one walker. `before` is a jaxpr from the operands to the kernel's inputs and then to
    some more arrays, and `after(written, more)` gives the outputs."""

    source: Source
    body: Any
    before: Any
    after: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    location: str

    def __repr__(self) -> str:
        return self.source.name

    def replacement(self, target: Target, mapped: Mapped) -> Callable[..., Sequence[Array]] | None:
        own = tuple(map(any, zip(*mapped, strict=True))) or (False,) * len(self.body.in_avals)
        once, count = (own,) if mapped else (), len(self.source.inputs)
        dots = (
            e for eqn in self.body.eqns for e in compat.equations(eqn) if "precision" in e.params
        )
        candidate = autotune.Candidate(
            self.source,
            self._varying((own,))[0][:count],
            tuple(zip(self.body.in_avals, own, strict=True)),
            _over(once, partial(_evaluate, self.body)),
            partial(self._run, once),
            str(self.body),
            all(e.params["precision"] == (lax.Precision.HIGHEST,) * 2 for e in dots),
            self.location,
        )
        platform, devices, walkers, sharding = target
        launch = choice.choose(candidate, platform, devices, math.prod(walkers))
        return launch and partial(self._run, mapped, launch._replace(sharding=sharding), walkers)

    def differentiated(self) -> None:
        warnings.warn(
            f"{user_line()}: a transform with kernels=True is being differentiated, so its kernels "
            "are replaced by plain JAX. If you need no derivative of its result, pass its "
            "arguments through `jax.lax.stop_gradient`; stopping the result's gradient comes too "
            "late. Otherwise pass kernels=False.",
            stacklevel=1,
        )

    def _varying(self, mapped: Mapped) -> Mapped:
        """`mapped`, for the outputs of `before`. One that any `vmap` reaches gets all the axes."""
        graph = flatten(self.before, [Value(aval) for aval in self.before.in_avals])
        moving = [x for x, *own in zip(graph.inputs, *mapped, strict=True) if any(own)]
        nodes = downstream(graph.nodes, moving)
        return (tuple(x in moving or x.node in nodes for x in graph.outputs),) * len(mapped)

    def _run(self, mapped: Mapped, launch: Launch, walkers: Shape, *operands: Array) -> Any:
        count, varying = len(self.source.inputs), self._varying(mapped)
        arrays = _over(mapped, partial(_evaluate, self.before), varying, walkers)(*operands)
        written = launch(walkers, arrays[:count])
        n = len(written)
        levels = tuple((True,) * n + level[count:] for level in varying)
        return _over(levels, lambda *xs: list(self.after(xs[:n], xs[n:])))(
            *written, *arrays[count:]
        )


def _over(
    mapped: Mapped, fn: Callable[..., Any], out: Mapped | None = None, sizes: Shape | None = None
) -> Callable[..., Any]:
    def axes(flags: Sequence[bool]) -> list[int | None]:
        return [0 if flag else None for flag in flags]

    for i in reversed(range(len(mapped))):
        out_axes = axes(out[i]) if out else 0
        fn = jax.vmap(fn, tuple(axes(mapped[i])), out_axes, axis_size=sizes[i] if sizes else None)
    return fn


def _evaluate(jaxpr: Any, *arrays: Any) -> list[Any]:
    """A jaxpr's values on arrays that belong to no mesh, wherever it was traced."""
    graph = flatten(jaxpr, [Value(var.aval) for var in compat.opened(jaxpr)[0].invars])
    env = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        args = [env.get(x, x.constant) for x in node.inputs]
        if node.name in _MESH_CASTS:
            results = args
        elif node.name == "custom_jvp_call":
            results = _evaluate(node.params["call_jaxpr"], *args)
        else:
            params = {k: None if k.endswith("sharding") else x for k, x in node.eqn.params.items()}
            results = compat.bind(node.eqn.replace(params=params), args)
        env.update(zip(node.outputs, results, strict=True))
    return [env.get(x, x.constant) for x in graph.outputs]
