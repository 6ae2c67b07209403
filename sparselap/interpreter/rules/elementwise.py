"""Elementwise functions, and chains of them. The derivatives come from JAX's own JVP rules."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.graph import Node, Value, replay
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.rules.arithmetic import spread
from sparselap.interpreter.rules.derivatives import through_jvp
from sparselap.interpreter.rules.generic import differentiating
from sparselap.interpreter.walk import Match, Rule, Site

# Real or holomorphic, so that one number describes each first derivative.
_SMOOTH = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 igamma igammac integer_pow lgamma log log1p log2
    logistic one_minus_square polygamma polynomial pow regularized_incomplete_beta rsqrt
    sin sinh sqrt square tan tanh zeta""".split()
)
_ARITHMETIC = frozenset({"add", "add_any", "sub", "neg", "mul", "div", "copy"})

Function = Callable[..., Array]


def _partial(fn: Function, position: int) -> Function:
    """∂fn / ∂(its argument at `position`), elementwise."""

    def derivative(*args: Any) -> Array:
        def along(x: Array) -> Array:
            return fn(*args[:position], x, *args[position + 1 :])

        return jax.jvp(along, (args[position],), (jnp.ones_like(args[position]),))[1]

    return derivative


def _smooth(site: Site, *operands: Jet, fn: Function | None = None) -> Jet:
    """J = Σᵢ fᵢ Jᵢ,  L = Σᵢ fᵢ Lᵢ + Σᵢⱼ fᵢⱼ Σ Jᵢ Jⱼ."""
    fn = fn or partial(_apply, site.node)
    args = [jet.value for jet in operands]
    jacobians = {i: spread(site, jet) for i, jet in enumerate(operands) if jet.tracked}
    with differentiating(site):
        slopes = {i: _partial(fn, i)(*args) for i in jacobians}
        # On a GPU, a kernel that made both a slope and the Laplacian would hold the new Jacobian
        # back until the sum over the old one is done, and so rule out one pass for both.
        slopes |= {i: sparsity.apart(slopes[i]) for i in slopes if sparsity.is_dense(jacobians[i])}
        parts = [times(slope, operands[i].laplacian) for i, slope in slopes.items()]
        for i, j in combinations_with_replacement(jacobians, 2):
            if (inner := site.inner(jacobians[i], jacobians[j])) is not None:
                curvature = _partial(_partial(fn, i), j)(*args)
                parts.append((curvature if i == j else 2 * curvature) * inner)
    jacobian = sparsity.add(*(sparsity.scale(jacobians[i], slope) for i, slope in slopes.items()))
    return Jet(site.value, jacobian, total(*parts))


def _piecewise_linear(site: Site, *operands: Jet, selects: bool = False) -> Jet:
    """No curvature. With `selects`, an operand that is not chosen is dropped, NaN or not."""
    args = [jet.value for jet in operands]
    jacobians, laplacians = [], []
    for i, jet in enumerate(operands):
        if jet.tracked:
            slope = _partial(partial(_apply, site.node), i)(*args)
            jacobian, laplacian = (
                sparsity.scale(spread(site, jet), slope),
                times(slope, jet.laplacian),
            )
            if selects:
                jacobian = sparsity.select(jacobian, slope != 0)
                laplacian = None if laplacian is None else jnp.where(slope != 0, laplacian, 0)
            jacobians.append(jacobian)
            laplacians.append(laplacian)
    return Jet(site.value, sparsity.add(*jacobians), total(*laplacians))


def _abs(site: Site, x: Jet) -> Any:
    holomorphic = not jnp.iscomplexobj(x.value)
    return _piecewise_linear(site, x) if holomorphic else through_jvp(site, x)


def _apply(node: Node, *args: Any) -> Array:
    return node.bind(*args)[0]


def chain(last: Node) -> Match | None:
    """Treat elementwise steps from one operand (x · sigmoid(x), gelu) as one function, so that
    they cost one sum over directions and not one for each step. Where the steps broadcast the
    operand, as exp(-distance · decay) does, that sum has the operand's small shape."""
    if last.name not in _SMOOTH | _ARITHMETIC:
        return None
    members: list[Node] = []
    frontier = {last.outputs[0]}
    curved: list[tuple[int, ...]] = []  # The shape of each step that has a second derivative.
    best: tuple[int, Value, list[Node]] | None = None
    while True:
        value = max(frontier, key=lambda v: v.node.position if v.node else -1)
        node = value.node
        if not (node and _can_join(node, last)) or (
            members and not set(value.users) <= set(members)
        ):
            break
        members.append(node)
        frontier = (frontier - {value}) | {v for v in node.inputs if v.tracked}
        curved += [node.outputs[0].shape] * _is_curved(node)
        if len(frontier) == 1:
            (root,) = frontier
            saved = len(curved) - all(shape == root.shape for shape in curved)
            if saved > (best[0] if best else 0):
                best = saved, root, members[::-1]
    if best is None:
        return None
    _, root, nodes = best
    operands = [root, *dict.fromkeys(v for node in nodes for v in node.inputs if not v.tracked)]
    return Match(partial(_smooth, fn=partial(_replay, nodes, operands)), operands)


def _can_join(node: Node, last: Node) -> bool:
    same_type = all(v.dtype == last.outputs[0].dtype for v in node.inputs if v.tracked)
    return same_type and node.name in _SMOOTH | _ARITHMETIC


def _is_curved(node: Node) -> bool:
    if node.name == "mul":
        return all(value.tracked for value in node.inputs)
    return node.inputs[1].tracked if node.name == "div" else node.name in _SMOOTH


def _replay(nodes: Sequence[Node], operands: Sequence[Value], *args: Any) -> Array:
    return replay(nodes, dict(zip(operands, args, strict=True)), nodes[-1].outputs)[0]


RULES: dict[str, Rule] = (
    dict.fromkeys(_SMOOTH, _smooth)
    | dict.fromkeys(("max", "min", "clamp"), partial(_piecewise_linear, selects=True))
    | {"abs": _abs, "rem": _piecewise_linear}
)
