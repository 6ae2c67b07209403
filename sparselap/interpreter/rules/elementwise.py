"""These are the rules for elementwise functions and chains of them, which use JAX's JVP rules.

Step by step, `x * sigmoid(x)` would take two sums over directions, one for the sigmoid and one for
the product. `chain` finds that both steps are a function of `x` alone, whose rule takes one sum.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import combinations

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import sparsity
from sparselap.interpreter import magnitudes
from sparselap.interpreter.activity import multiplies_by_a_mask
from sparselap.interpreter.activity_masks import masked
from sparselap.interpreter.graph import Graph, Node, Value
from sparselap.interpreter.jet import Jet, Result, times, total
from sparselap.interpreter.primitives import Trait, named
from sparselap.interpreter.rules import modulus
from sparselap.interpreter.rules.arithmetic import like_output
from sparselap.interpreter.rules.generic import differentiating
from sparselap.interpreter.static import cheap_value
from sparselap.interpreter.walk import Match, Rule, Site
from sparselap.sparsity import Jacobian

Function = Callable[..., Array]


def _partial(fn: Function, position: int, tangent: Array | None = None) -> Function:
    """Return the elementwise derivative of `fn` by one argument, times `tangent`."""

    def derivative(*args: Array) -> Array:
        def along(x: Array) -> Array:
            return fn(*args[:position], x, *args[position + 1 :])

        x = args[position]
        step = jnp.ones_like(x) if tangent is None else jnp.ones_like(x) * tangent
        return jax.jvp(along, (x,), (step,))[1]

    return derivative


def _smooth(site: Site, *operands: Jet) -> Jet:
    """Apply the chain rule to one smooth primitive, such as `exp`."""
    return _curved(partial(_in_range, site.node), [site.node], site, *operands)


def _curved(fn: Function, steps: Sequence[Node], site: Site, *operands: Jet) -> Jet:
    """Apply the chain rule to the elementwise function `fn`, which computes the nodes `steps`.

    With its partial derivatives fᵢ and fᵢⱼ:  J = Σᵢ fᵢ Jᵢ,  L = Σᵢ fᵢ Lᵢ + Σᵢⱼ fᵢⱼ Σ Jᵢ Jⱼ.
    """
    args = [jet.value for jet in operands]
    dtype = site.node.outputs[0].dtype
    jacobians = {
        i: sparsity.apply_scales(
            sparsity.add(sparsity.convert(jet.jacobian, dtype), cancelling=True)
        )
        for i, jet in enumerate(operands)
        if jet.tracked
    }
    with differentiating(site):
        slopes = {i: masked(_partial(fn, i)(*args), operands[i].active) for i in jacobians}
        # On a GPU, a kernel that made both a slope and the Laplacian would hold the new Jacobian
        # back until the sum over the old one is done, and so rule out one pass for both.
        slopes |= {
            i: sparsity.cuda_barrier(slopes[i]) for i in slopes if sparsity.is_dense(jacobians[i])
        }
        parts = [times(slope, operands[i].laplacian) for i, slope in slopes.items()]
        if site.interpreter.second_order:
            gains = _gains(steps, args, slopes)
            parts += _curvature_terms(fn, operands, jacobians, gains, site.shape)
    scaled = (
        sparsity.scale(sparsity.broadcast(jacobians[i], site.shape), slopes[i]) for i in slopes
    )
    return Jet(site.value, sparsity.add(*scaled), total(*parts))


def _gains(
    steps: Sequence[Node], args: Sequence[Array], slopes: dict[int, Array]
) -> dict[int, Array]:
    """Return the factor that brings each operand's Jacobian into range, if `steps` need one."""
    if all(map(magnitudes.is_mild, steps)):
        return {}
    smooth = all(map(magnitudes.is_smooth_at_zero, steps))
    return {i: sparsity.cuda_barrier(magnitudes.gain(args[i], slopes[i], smooth)) for i in slopes}


def _curvature_terms(
    fn: Function,
    operands: Sequence[Jet],
    jacobians: dict[int, Jacobian],
    gains: dict[int, Array],
    shape: tuple[int, ...],
) -> Iterator[Array]:
    """Yield the Laplacian's term fᵢⱼ Σ Jᵢ Jⱼ for each pair of operands.

    With `gains`, both factors are kept in range as `magnitudes.py` describes.
    """
    args = [jet.value for jet in operands]
    jacobians, sizes = dict(jacobians), {}
    for i, k in gains.items():
        jacobians[i] = sparsity.scale(sparsity.convert(jacobians[i], k.dtype), k)
    sums = {(i, i): sparsity.inner(jacobian, jacobian) for i, jacobian in jacobians.items()}
    for i, k in gains.items():
        if (squares := sums[i, i]) is not None:
            sizes[i] = magnitudes.size(squares, k, args[i].dtype)
    for i, j in combinations(jacobians, 2):
        left, right = (sparsity.broadcast(jacobians[n], shape) for n in (i, j))
        sums[i, j] = sparsity.inner(left, right)
    for pair, products in sums.items():
        if products is not None:
            second = fn
            for i in pair:
                second = _partial(second, i, sizes[i].tangent if i in sizes else None)
                products = products * sizes[i].reciprocal if i in sizes else products
            curvature = reduce(masked, (operands[i].active for i in set(pair)), second(*args))
            term = curvature * magnitudes.unless_flat(products, curvature)
            if sizes and term.shape == products.shape:
                term = sparsity.cuda_barrier(term)
            yield term if pair[0] == pair[1] else 2 * term


def _piecewise_linear(site: Site, *operands: Jet, selects: bool = False) -> Jet:
    """Apply the chain rule to a function without curvature, such as `abs`.

    With `selects`, an operand that is not chosen is dropped, even if its derivatives are NaN.
    """
    args = [jet.value for jet in operands]
    jacobians, laplacians = [], []
    for i, jet in enumerate(operands):
        if jet.tracked:
            slope = _linear_slope(site.node, i, args)
            jacobian, laplacian = (
                sparsity.scale(like_output(site, jet), slope),
                times(slope, jet.laplacian),
            )
            if selects:
                jacobian = sparsity.select(jacobian, slope != 0)
                laplacian = None if laplacian is None else jnp.where(slope != 0, laplacian, 0)
            jacobians.append(jacobian)
            laplacians.append(laplacian)
    return Jet(site.value, sparsity.add(*jacobians), total(*laplacians))


def _linear_slope(node: Node, position: int, args: Sequence[Array]) -> Array:
    """Return the derivative by one operand.

    It is JAX's, except that `max` and `min` compare their operands, and not one with the result.
    """
    if node.name not in ("max", "min") or jnp.iscomplexobj(args[0]):
        return _partial(partial(_apply, node), position)(*args)
    x, other = args[position], args[1 - position]
    wins = x > other if node.name == "max" else x < other
    return jnp.where(x == other, 0.5, wins.astype(x.dtype))


def _abs(site: Site, x: Jet) -> Jet:
    """Differentiate the absolute value of a real or a complex number."""
    return modulus.modulus(site, x) if jnp.iscomplexobj(x.value) else _piecewise_linear(site, x)


def _sign(site: Site, z: Jet) -> Sequence[Result]:
    """Differentiate z / |z| for a complex z, which some releases of JAX give a zero derivative."""

    def phase(z: Array) -> Array:
        nonzero = jnp.where(z == 0, 1, z)
        return jnp.where(z == 0, 0, nonzero / jnp.abs(nonzero))

    return site.interpret(phase, z)


def _fma(site: Site, *operands: Jet) -> Jet:
    """Differentiate a fused multiply-add as a product and a sum."""
    return site.rewritten(lambda a, b, c: a * b + c, *operands)


def _in_range(node: Node, *args: Array) -> Array:
    """Compute the node in a form whose derivatives stay within the range of their type."""
    return magnitudes.near_one(node, partial(_apply, node), args)


def _apply(node: Node, *args: Array) -> Array:
    """Apply the node's primitive, with a guard if it is a power that may be x⁰ or x¹."""
    return _power(node, *args) if _may_be_affine(node) else node.bind(*args)[0]


def _may_be_affine(node: Node) -> bool:
    """Tell whether the node is a power whose constant exponent may be 0 or 1."""
    if node.name != "pow" or node.inputs[1].tracked:
        return False
    exponent = cheap_value(node.inputs[1])
    return exponent is None or bool(((exponent == 0) | (exponent == 1)).any())


def _power(node: Node, x: Array, y: Array) -> Array:
    """Compute xʸ so that x⁰ and x¹ have derivatives at 0, where y (y - 1) xʸ⁻² is 0 · inf."""
    affine = (x == 0) & ((y == 0) | (y == 1))
    power = node.bind(jnp.where(affine, 1, x), y)[0]
    return jnp.where(affine & (y == 1), x, power)


# A search starts at each node, so unbounded ones would take quadratic time for a long sum.
_WIDEST_CHAIN, _LONGEST_CHAIN = 16, 128


def chain(last: Node) -> Match | None:
    """Match the elementwise steps that lead from a single operand to `last`, as one function.

    They then cost one sum over directions. Where the steps broadcast the operand, as
    exp(-distance · decay) does, that sum has the operand's small shape. A chain does not reach from
    a curved step through a factor of unknown size: in 1e-21 · log(1e25), their slope underflows.
    """
    if not last.has(Trait.SMOOTH | Trait.ARITHMETIC):
        return None
    members: list[Node] = []
    frontier = {last.outputs[0]}
    multiplied: set[Value] = set()  # A factor of unknown size lies between these and `last`.
    curved: list[tuple[int, ...]] = []  # The shape of each step that has a second derivative.
    best: tuple[int, Value, list[Node]] | None = None
    while len(frontier) <= _WIDEST_CHAIN and len(members) < _LONGEST_CHAIN:
        value = max(frontier, key=lambda v: v.node.position if v.node else -1)
        node = value.node
        if not (node and _can_join(node, last)) or (
            members and not set(value.users) <= set(members)
        ):
            break
        if value in multiplied and _is_curved(node):
            break
        if value in multiplied or magnitudes.has_extreme_factor(node):
            multiplied.update(node.inputs)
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
    return Match(
        partial(_curved, partial(_composed, Graph(operands, nodes, last.outputs)), nodes), operands
    )


def _can_join(node: Node, last: Node) -> bool:
    """Tell whether `node` may be a step of the chain that ends in `last`."""
    same_type = all(v.dtype == last.outputs[0].dtype for v in node.inputs if v.tracked)
    joins = same_type and node.has(Trait.SMOOTH | Trait.ARITHMETIC)
    return joins and not (multiplies_by_a_mask(node) or modulus.power(node))


def _is_curved(node: Node) -> bool:
    """Tell whether an elementwise node has a second derivative."""
    if node.name == "mul":
        return all(value.tracked for value in node.inputs)
    return node.inputs[1].tracked if node.name == "div" else node.has(Trait.SMOOTH)


def _composed(steps: Graph, *args: Array) -> Array:
    """Evaluate a chain, with each step in a form whose derivatives stay in range."""
    return steps.evaluate(*args, bind=lambda node, *xs: [_in_range(node, *xs)])[0]


RULES: dict[str, Rule] = (
    dict.fromkeys(named(Trait.SMOOTH), _smooth)
    | dict.fromkeys(("max", "min", "clamp"), partial(_piecewise_linear, selects=True))
    | dict.fromkeys(("rem", "Ldexp"), _piecewise_linear)
    | {"abs": _abs, "fma": _fma, "sign": _sign}
)
