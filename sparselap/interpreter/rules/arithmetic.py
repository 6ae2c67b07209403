"""These are the rules for sums, products, quotients, selects, and the parts of a complex number."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from sparselap import sparsity
from sparselap.interpreter.activity_masks import masked
from sparselap.interpreter.jet import Jet, times, total
from sparselap.interpreter.magnitudes import has_extreme_factor
from sparselap.interpreter.rules.linear import linear
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Jacobian, add, scale


def like_output(site: Site, jet: Jet) -> Jacobian:
    """Return an operand's Jacobian with the output's shape and type. This copies nothing."""
    return sparsity.broadcast(
        sparsity.convert(jet.jacobian, site.node.outputs[0].dtype), site.shape
    )


def safe_to_square(site: Site, jet: Jet) -> Jacobian:
    """Return an operand's Jacobian, in a form that is safe to square or to scale by a huge factor.

    It has the output's shape. Large terms of opposite sign have been added up, so they cancel
    first, and each term's scale has been multiplied into its data.
    """
    return sparsity.apply_scales(add(like_output(site, jet), cancelling=True))


def _for_a_constant_factor(site: Site, jet: Jet) -> Jacobian:
    """Return an operand's Jacobian in the output's shape, ready to be scaled by a constant."""
    jacobian = like_output(site, jet)
    return sparsity.apply_scales(jacobian) if has_extreme_factor(site.node) else jacobian


def combination(*coefficients: complex) -> Callable[..., Jet]:
    """Return the rule for the linear combination y = Σ cᵢ xᵢ of the operands."""

    def rule(site: Site, *operands: Jet) -> Jet:
        jacobians, laplacians = [], []
        for c, jet in zip(coefficients, operands, strict=True):
            jet = jet.astype(site.node.outputs[0].dtype) if jet.tracked else jet
            jacobians.append(like_output(site, jet) if c == 1 else scale(like_output(site, jet), c))
            laplacians.append(jet.laplacian if c == 1 else times(c, jet.laplacian))
        jacobian = add(*jacobians, cancelling=site.node.name == "sub")
        return Jet(site.value, jacobian, total(*laplacians))

    return rule


def _mul(site: Site, a: Jet, b: Jet) -> Jet:
    """Apply the product rule:  J = Ja b + a Jb,  L = La b + a Lb + 2 Σ Ja Jb."""
    same = a.jacobian is b.jacobian
    a, b = (jet.astype(site.node.outputs[0].dtype) for jet in (a, b))
    read = safe_to_square if a.tracked and b.tracked else _for_a_constant_factor
    ja = read(site, a)
    jb = ja if same else read(site, b)
    halves = [
        (j, jet.laplacian, other.value)
        for j, jet, other in ((ja, a, b), (jb, b, a))
        if not other.value_is_zero
    ]
    jacobian = add(
        Jacobian(ja.directions, ja.shape, ja.dtype), *(scale(j, by) for j, _, by in halves)
    )
    laplacian = total(*(times(by, part) for _, part, by in halves), times(2, site.inner(ja, jb)))
    return Jet(site.value, jacobian, laplacian)


def _div(site: Site, a: Jet, b: Jet) -> Jet:
    """Apply the quotient rule to y = a / b:  J = (Ja - y Jb) / b,  L = (La - y Lb - 2 Σ J Jb) / b.

    `y` is the last scale on `Jb`, so a denominator that is broadcast keeps its small Jacobian.
    """
    active = None if a.tracked else b.active
    reciprocal, y, jb = (
        masked(1 / b.value, active),
        masked(site.value, active),
        safe_to_square(site, b),
    )
    ja = safe_to_square(site, a) if b.tracked else _for_a_constant_factor(site, a)
    jacobian, laplacian = scale(ja, reciprocal), a.laplacian
    if b.tracked and not a.value_is_zero:
        jacobian = add(jacobian, scale(sparsity.apply_scales(scale(jb, -reciprocal)), y))
        laplacian = total(laplacian, times(-y, b.laplacian))
    laplacian = total(laplacian, times(-2, site.inner(jacobian, jb)))
    return Jet(
        site.value, jacobian, None if laplacian is None else masked(laplacian / b.value, active)
    )


def _select(site: Site, _: Jacobian, *cases: Jacobian) -> Jacobian:
    """Return the Jacobian of `select_n`, in which each element has that of its chosen case."""
    known = site.static(0)
    which = jnp.asarray(site.arguments[0]) if known is None else known

    def chosen(k: int) -> Array | np.ndarray:
        if which.dtype == bool:
            return which if k else ~which
        return which.clip(0, len(cases) - 1) == k

    return add(
        *(
            case if case.is_zero else sparsity.select(case, chosen(k))
            for k, case in enumerate(cases)
        )
    )


def _unary(operation: Callable[[Jacobian], Jacobian]) -> Rule:
    """Return the rule for a linear primitive that applies `operation` to its one operand."""
    return linear(lambda _, jacobian: operation(jacobian))


RULES: dict[str, Rule] = {
    "add": combination(1, 1),
    "add_any": combination(1, 1),
    "sub": combination(1, -1),
    "neg": combination(-1),
    "complex": combination(1, 1j),
    "mul": _mul,
    "div": _div,
    "select_n": linear(_select),
    "conj": _unary(sparsity.conjugate),
    "real": _unary(sparsity.real_part),
    "imag": _unary(sparsity.imaginary_part),
    "convert_element_type": linear(lambda s, j: sparsity.convert(j, s.params["new_dtype"])),
}
