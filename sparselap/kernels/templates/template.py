"""How a rule offers its work to a kernel: as a region whose body is what the rule does anyway."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, lax

from sparselap import sparsity
from sparselap.interpreter.graph import Node
from sparselap.interpreter.walk import Interpreter, Site
from sparselap.kernels.regions import primitive
from sparselap.sparsity import Jacobian

# `report(node, fused, text)` hears which kernel a node is in, or why it is in none.
Report = Callable[[Node, bool, str], None]


@dataclass(frozen=True, eq=False)
class Offer:
    """`prepare` is a jaxpr from the operands to the kernel's arrays and then to `kept` more.
    `finish(written, kept)` gives the region's outputs."""

    kernel: str
    precise: bool
    prepare: Any
    kept: int
    finish: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
    location: str

    def replacement(self, *_: Any) -> None:
        """An offer that nobody has taken up runs its body."""

    def differentiated(self) -> None:
        """It has no kernel to lose."""


def obstacle(site: Site, jacobians: Sequence[Jacobian], *types: str) -> str | None:
    """Why a kernel for `types` cannot take these Jacobians."""
    directions = site.interpreter.directions
    if other := {str(j.dtype) for j in jacobians} - set(types):
        return f"its kernel takes {' or '.join(types)}, not {min(other)}"
    sizes = [n for j in jacobians for n in (directions.slots, *j.shape)]
    if not all(isinstance(n, int) and n for n in sizes):
        return "a size is symbolic or zero"
    if not site.interpreter.second_order:
        return "only first derivatives are needed"
    if directions.metric:
        return "the operator weights its sum over directions"
    if not all(map(sparsity.is_portable, jacobians)):
        return "a Jacobian follows run-time indices, or has a few far wider rows"
    return None


def is_precise(node: Node) -> bool:
    """Whether a dot must have float32's accuracy. XLA gives TF32 to any below HIGHEST."""
    loose = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
    asked = jax.tree.leaves(node.params["precision"])
    return any(x not in loose for x in asked) or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def offered(
    site: Site,
    kernel: str,
    precise: bool,
    operands: tuple[Sequence[Jacobian], Sequence[Array]],
    body: Callable[[Site, list[Jacobian], list[Array]], Sequence[Array]],
    prepare: Callable[[list[Jacobian], list[Array]], tuple[Sequence[Array], Sequence[Array]]],
    finish: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]],
) -> list[Array]:
    """`body`, on Jacobians whose directions are those of a dense term. A sum over them is still
    to be scaled by `over_all_windows`. Neither function may close over a tracer."""
    jacobians, arrays = operands
    directions, parts, rebuild = sparsity.portable(jacobians)
    leaves, structure = jax.tree.flatten((parts, list(arrays)))
    quiet = Interpreter(site.interpreter.rules, directions, site.interpreter.jacobian_precision)

    def traced(fn: Callable[..., Any]) -> tuple[Any, Any]:
        def flat(*leaves: Array) -> Any:
            parts, arrays = jax.tree.unflatten(structure, leaves)
            return fn(rebuild(parts), arrays)

        return jax.make_jaxpr(flat, return_shape=True)(*leaves)

    plain, _ = traced(lambda *args: body(replace(site, interpreter=quiet), *args))
    prepared, (_, kept) = traced(prepare)
    offer = Offer(kernel, precise, prepared, len(kept), finish, site.node.location)
    return primitive.bind(plain, offer, leaves)
