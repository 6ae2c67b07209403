"""This rule serves any primitive, by a `vmap` of nested `jax.jvp` over the stored derivatives.

It keeps sparsity only along axes that the primitive treats independently. For `cholesky` of a stack
of matrices, each matrix keeps its own directions, and all its elements get all of them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax import Array

from sparselap import compat, sparsity
from sparselap.interpreter.graph import Params, is_inexact
from sparselap.interpreter.jet import Jet, Loss, Result, lossy, total
from sparselap.interpreter.pushforwards import Pushforward, forward, restricted
from sparselap.interpreter.walk import Rule, Site

Axes = Sequence[int]


@contextmanager
def differentiating(site: Site) -> Iterator[None]:
    """Report JAX's refusal to differentiate the node at the user's line, with a remedy."""
    try:
        with compat.keeping_matmul_precision():
            yield
    except jax.errors.UnexpectedTracerError:
        raise
    except (NotImplementedError, TypeError, ValueError) as error:
        raise site.error(
            f"JAX cannot differentiate `{site.node.label}` twice "
            f"({str(error).strip().rstrip('.') or type(error).__name__})",
            "Give the function that calls it a `jax.custom_jvp` rule, or, if no derivative "
            "should flow, pass its operands through `jax.lax.stop_gradient`.",
        ) from error


def floating_outputs(site: Site) -> list[int]:
    """Return the positions of the node's floating and complex outputs."""
    return [k for k, out in enumerate(site.node.outputs) if is_inexact(out.aval)]


def nested_jvp(
    site: Site,
    *operands: Jet,
    inputs: Sequence[Axes] | None = None,
    outputs: Sequence[Axes] | None = None,
    first: Pushforward = forward,
    second: Pushforward = forward,
    loss: Loss | None = "primitive",
) -> Sequence[Result]:
    """Compute J = f′ J and L = f′ L + Σ f″[J, J] by differentiating the node twice with JAX.

    `inputs` and `outputs` list, for each operand and output, the axes whose positions the primitive
    treats on their own. Jacobians stay sparse along those. `loss` says why they cannot along the
    others, and is None if the primitive really mixes all those positions. `first` and `second` take
    the two derivatives.
    """
    moving = [i for i, jet in enumerate(operands) if jet.tracked]
    # A user's rule may index a constant by a tracer, which a NumPy array would refuse.
    fn = restricted(
        site.node, moving, [x if isinstance(x, Array) else jnp.asarray(x) for x in site.arguments]
    )
    xs = tuple(operands[i].value for i in moving)

    def typed(tangents: Sequence[Array]) -> tuple[Array, ...]:
        """Make each tangent vary over the same mesh axes as its primal."""
        return tuple(map(compat.vary_like, tangents, map(jax.typeof, xs)))

    def slope(at: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        """Return the first derivative f′(at) applied to `tangents`."""
        return first(fn, tuple(at), typed(tangents))

    def curvature(u: Sequence[Array], v: Sequence[Array]) -> list[Array]:
        """Return the second derivative f″[u, v] at the operands."""
        return second(lambda *at: slope(at, u), xs, typed(v))

    slots = sparsity.as_tangents(
        [operands[i].jacobian for i in moving], [inputs[i] if inputs else () for i in moving]
    )
    parts = []
    with differentiating(site):
        tangents = jax.vmap(lambda ts: slope(xs, ts))(slots.arrays)
        if site.interpreter.second_order:
            parts.append(slots.inner(curvature))
            if any(operands[i].laplacian is not None for i in moving):
                parts.append(slope(xs, [operands[i].full_laplacian() for i in moving]))
    results: list[Result] = list(site.values)
    for n, k in enumerate(floating_outputs(site)):
        jacobian = slots.jacobian(tangents[n], outputs[k] if outputs else ())
        results[k] = Jet(site.values[k], jacobian, total(*(part[n] for part in parts)))
    return lossy(loss, results)


def _independent(axes_of: Callable[[Params, int], Iterable[int]], loss: Loss | None) -> Rule:
    """Return the rule for a primitive whose operands and outputs have the same independent axes.

    `axes_of(params, rank)` gives them, from the parameters and the first operand's rank.
    """

    def rule(site: Site, *operands: Jet) -> Sequence[Result]:
        axes = list(axes_of(site.params, len(site.node.inputs[0].shape)))
        inputs, outputs = [axes] * len(operands), [axes] * len(site.node.outputs)
        return nested_jvp(site, *operands, inputs=inputs, outputs=outputs, loss=loss)

    return rule


RULES: dict[str, Rule] = (
    dict.fromkeys(
        ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
        _independent(lambda p, rank: sparsity.other_axes(p["axis"], rank), "primitive"),
    )
    | dict.fromkeys(
        ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"),
        _independent(lambda _, rank: range(rank - 2), None),
    )
    | {"fft": _independent(lambda p, rank: range(rank - len(p["fft_lengths"])), None)}
)
