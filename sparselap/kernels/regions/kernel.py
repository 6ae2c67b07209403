"""A region's kernel runs in three steps: plain JAX before it, the launch, and plain JAX after it.

The first step transposes the arrays that the kernel reads, and computes the small ones. The last
gives what the kernel wrote the shapes of the region's outputs. Both are written for one walker.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from sparselap import compat
from sparselap.interpreter.flattening import flatten
from sparselap.interpreter.graph import Node, Value, downstream
from sparselap.interpreter.primitives import Trait
from sparselap.kernels.codegen.source import Shape, Source
from sparselap.kernels.codegen.writer import SourceBuilder
from sparselap.kernels.runtime import autotune, choice
from sparselap.kernels.runtime.chips import Device
from sparselap.kernels.runtime.launch import Launch
from sparselap.kernels.runtime.partition import ArrayFunction

# For each `vmap` around a region, the outermost first: which operands have its axis in front.
Batched = tuple[tuple[bool, ...], ...]
# `after(written, kept)` gives a region's outputs from what its kernel wrote, and from the arrays
# that the step before the kernel kept for it.
After = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
# `write(builder, values)` gives the source of a kernel that reads these values of a graph.
Write = Callable[[SourceBuilder, Sequence[Value]], Source]


@dataclass(frozen=True, eq=False)
class Template:
    """A template is a kernel that a rule has asked for, but whose source is not written yet.

    That has to wait until the whole walk is traced, since the kernel inlines the equations that
    make its operands.
    """

    name: str
    write: Write
    precise: bool  # Its dots need float32's accuracy.
    before: ClosedJaxpr  # From the region's operands to the kernel's arrays, and then `kept` more.
    kept: int
    after: After
    location: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel is a Triton source, with the plain JAX around it that makes it equal to `body`."""

    source: Source
    body: ClosedJaxpr  # The region's body for one walker.
    before: ClosedJaxpr  # From the region's operands to the source's inputs, and any kept arrays.
    after: After
    location: str

    def __repr__(self) -> str:
        return self.source.name

    def choose(
        self, batched: Batched, walkers: Shape, platform: str, devices: Sequence[Device]
    ) -> Launch | None:
        """Return the compiled kernel to launch, or None if the plain JAX `body` is to run.

        `walkers` has the size of each `vmap`. Autotuning treats them all as one.
        """
        own = tuple(map(any, zip(*batched, strict=True))) or (False,) * len(self.body.in_avals)
        once, count = (own,) if batched else (), len(self.source.inputs)
        dots = (
            e for eqn in self.body.eqns for e in compat.equations(eqn) if "precision" in e.params
        )
        candidate = autotune.Candidate(
            self.source,
            self._batched_inputs((own,))[0][:count],
            tuple(zip(self.body.in_avals, own, strict=True)),
            _vmapped(once, partial(_evaluate_off_mesh, self.body)),
            partial(self.run, once),
            str(self.body),
            all(e.params["precision"] == (lax.Precision.HIGHEST,) * 2 for e in dots),
            self.location,
        )
        return choice.choose(candidate, platform, devices, math.prod(walkers))

    def run(
        self, batched: Batched, launch: Launch, walkers: Shape, *operands: Array
    ) -> Sequence[Array]:
        """Compute the outputs with the compiled `launch`, for batch axes of the sizes `walkers`."""
        count, flags = len(self.source.inputs), self._batched_inputs(batched)
        before = _vmapped(batched, partial(_evaluate_off_mesh, self.before), flags, walkers)
        arrays = before(*operands)
        written = launch(walkers, arrays[:count])
        n = len(written)
        levels = tuple((True,) * n + level[count:] for level in flags)
        after = _vmapped(levels, lambda *xs: list(self.after(xs[:n], xs[n:])))
        return after(*written, *arrays[count:])

    def _batched_inputs(self, batched: Batched) -> Batched:
        """Say which outputs of `before` are batched, given which of the region's operands are.

        One that depends on any batched operand is broadcast over every `vmap` axis.
        """
        graph = flatten(self.before)
        moving = [x for x, *own in zip(graph.inputs, *batched, strict=True) if any(own)]
        nodes = downstream(graph.nodes, moving)
        return (tuple(x in moving or x.node in nodes for x in graph.outputs),) * len(batched)


def _vmapped(
    batched: Batched, fn: ArrayFunction, out: Batched | None = None, sizes: Shape | None = None
) -> ArrayFunction:
    """Wrap `fn` in one `vmap` for each level of `batched`.

    `out` says in the same way which results get each axis; by default, all do.
    """

    def axes(flags: Sequence[bool]) -> list[int | None]:
        return [0 if flag else None for flag in flags]

    for i in reversed(range(len(batched))):
        out_axes = axes(out[i]) if out else 0
        fn = jax.vmap(fn, tuple(axes(batched[i])), out_axes, axis_size=sizes[i] if sizes else None)
    return fn


def _evaluate_off_mesh(jaxpr: ClosedJaxpr, *arrays: Array) -> list[Array]:
    """Evaluate `jaxpr` on arrays that belong to no device mesh, even if it was traced on one."""

    def bind(node: Node, *args: Array) -> Sequence[Array]:
        """Evaluate `node` without its shardings. A cast between meshes does nothing."""
        if node.has(Trait.MESH_CAST):
            return args
        if node.name == "custom_jvp_call":
            return _evaluate_off_mesh(node.params["call_jaxpr"], *args)
        params = {k: None if k.endswith("sharding") else x for k, x in node.eqn.params.items()}
        return compat.bind(node.eqn.replace(params=params), args)

    return flatten(jaxpr).evaluate(*arrays, bind=bind)
