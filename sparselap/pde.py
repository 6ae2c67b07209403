"""These transforms apply other differential operators.

Each runs the Laplacian's forward pass, with other initial derivatives: see `frontend/seeds.py`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Inexact, PRNGKeyArray, PyTree

from sparselap import compat, sparsity
from sparselap.frontend import arguments, coefficients, reverse
from sparselap.frontend.call import Call, transform
from sparselap.frontend.coefficients import Coefficient
from sparselap.frontend.options import JacobianPrecision, Options
from sparselap.frontend.seeds import Seed, like_inputs
from sparselap.interpreter.activity import may_be_singular
from sparselap.interpreter.graph import Graph
from sparselap.interpreter.jet import Jet, is_jet, laplacian_of, value_of
from sparselap.interpreter.primitives import Trait
from sparselap.sparsity import Metric, Threshold


def second_order(
    f: Callable[..., PyTree[ArrayLike]],
    a: Coefficient = None,
    b: Coefficient = None,
    c: Inexact[ArrayLike, "*out"] | Callable[..., PyTree] | None = None,
    sigma: Coefficient = None,
    *,
    sparsity_threshold: Threshold = "auto",
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Array]]:
    """Transform `f` to return Σᵢⱼ aᵢⱼ ∂ᵢ∂ⱼ f + Σᵢ bᵢ ∂ᵢ f + c f for each output.

    >>> wave = second_order(lambda x: x[0] ** 2 * x[1] ** 3, a=jnp.array([1.0, -1.0]))
    >>> print(wave(jnp.array([1.0, 2.0])))
    4.0

    A coefficient that is left out is zero. Each may be a function of the differentiated arguments,
    which the operator evaluates and does not differentiate. An outer `jax.grad` does reach it. The
    options are those of `laplacian`.

    `a` is real, may be indefinite, singular or not symmetric, and has one of three forms:

    - A diagonal: a scalar, `(D,)`, or like the input. It costs what the Laplacian does, and less
      for each zero that is known while tracing.
    - A matrix for each particle: a leaf with one more axis than its input, as `(n, 3, 3)` for
      `(n, 3)`, or `A[None]` for one matrix that all share. It costs a little more.
    - One matrix `(D, D)`. It makes all Jacobians dense, takes a product at each nonlinearity, and
      excludes `chunk_size` and `axis_name`.

    For a square input, such as three particles, a `(3, 3)` array is a diagonal, but may be meant as
    a matrix. So one that is symmetric, not uniform and known while tracing is refused: write
    `A[None]` for the matrix, or `A[..., None] * np.eye(3)` for the diagonal.

    Args:
        f: Any JAX function, of `D` differentiated scalars.
        a: The coefficient of the second derivatives.
        b: Shaped like a diagonal `a`. It costs next to nothing. If it is complex, the zeros of `a`
            save no work.
        c: A scalar, or like the output.
        sigma: Real, in place of `a = sigma @ sigma.T`. It is `(D, r)`, or like the input with a
            last axis `r`, and 0 for an input without noise. It costs `r` dense directions. So
            `(n, 3, 3)` means three sources of noise that all particles share.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)
    if a is not None and sigma is not None:
        raise arguments.error(
            ValueError,
            "second_order got both `a` and `sigma`, but `sigma` stands for a = sigma @ sigma.T. "
            "Pass one of them, or add the results of two operators.",
        )
    if all(coefficient is None for coefficient in (a, b, c, sigma)):
        raise arguments.error(
            ValueError,
            "second_order got no coefficient, and one that is left out is zero. Pass `a=1` for "
            "the Laplacian.",
        )

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        arguments.refuse_triples(call.inputs, "second_order")

        given = {"a": a, "b": b, "c": c, "sigma": sigma}
        at = {name: coefficients.evaluated(x, call.positional, name) for name, x in given.items()}
        seed = coefficients.seed_of(call.inputs, at["a"], at["b"], at["sigma"])
        outputs, aux = call.propagate(options, seed)
        results = jax.tree.map(seed.operator, outputs, is_leaf=is_jet)
        if c is not None:
            values = jax.tree.map(value_of, outputs, is_leaf=is_jet)
            results = coefficients.plus_multiple(results, at["c"], values)
        return results, aux

    return transform("second_order", compute, f, argnums, has_aux)


def divergence(
    f: Callable[..., PyTree[ArrayLike]],
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., Inexact[Array, ""]]:
    """Transform a vector field `f`, whose output is like its input, to return Σᵢ ∂ᵢ fᵢ.

    >>> print(divergence(lambda x: x**2)(jnp.array([1.0, 2.0])))
    6.0

    It takes first derivatives only. The options are those of `laplacian`.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        arguments.refuse_triples(call.inputs, "divergence")

        def paired_with_input(inputs: PyTree) -> tuple[PyTree, PyTree]:
            """Pair each leaf of the vector field with its input, whose shape it must have."""
            field, aux = call.fn(inputs)
            got, wanted = (jax.tree.map(jnp.shape, tree) for tree in (field, inputs))
            if got != wanted:
                raise arguments.error(
                    ValueError,
                    f"a divergence needs an output like the input, of the shape {wanted}, but the "
                    f"function returned {got}. Reshape it, or choose the input with `argnums`.",
                )
            return list(zip(*map(jax.tree.leaves, (field, inputs)), strict=True)), aux

        pairs, aux = replace(call, fn=paired_with_input).propagate(
            options, adapt=lambda interpreter: replace(interpreter, second_order=False)
        )
        firsts = accumulate((x.value.size for _, x in pairs), initial=0)
        traces = [
            _jacobian_trace(y, x, first) for (y, x), first in zip(pairs, firsts, strict=False)
        ]
        return sum(traces), aux

    return transform("divergence", compute, f, argnums, has_aux)


def _jacobian_trace(y: Jet | Array, x: Jet, first: int) -> Array:
    """Return Σᵢ ∂yᵢ/∂xᵢ for one leaf `x` of the input, whose directions start at `first`.

    The Jacobian of `x` is the identity, so its inner product with that of `y` picks the diagonal.
    """
    dtype = jnp.result_type(value_of(y), x.value)
    if isinstance(y, Jet) and sparsity.is_dense(x.jacobian):  # Avoids 0 · inf.
        size = x.value.size
        return jnp.trace(sparsity.densify(y.jacobian)[first : first + size].reshape(size, size))
    if isinstance(y, Jet):
        diagonal = sparsity.inner(y.astype(dtype).jacobian, x.astype(dtype).jacobian)
        if diagonal is not None:
            return jnp.broadcast_to(diagonal, x.value.shape).sum()
    return jnp.zeros((), dtype)


def hessian_diagonal(
    f: Callable[..., PyTree[ArrayLike]],
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Inexact[Array, "..."]]]:
    """Transform `f` to return ∂ᵢ² f for each input scalar.

    >>> print(hessian_diagonal(lambda x: (x**3).sum())(jnp.array([1.0, 2.0])))
    [ 6. 12.]

    The result is laid out as `jax.jacrev`'s: like the input for a scalar `f`, and otherwise with
    the output's axes first. The options are those of `laplacian`.

    It is the gradient of `second_order` in a diagonal `a`. So it takes a backward pass for each
    output element, and keeps the Jacobians for that, unless a `chunk_size` has them recomputed.
    `f` may hold no `lax.while_loop`, and no `fori_loop` with traced bounds.

    Where a mask or an index hides an infinite slope, such as the norm's on the diagonal of
    `r[:, None] - r`, it notices at run time and takes one forward pass for each input instead.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        arguments.refuse_triples(call.inputs, "hessian_diagonal")
        leaves, structure = jax.tree.flatten(call.inputs)

        def operator(a: Array) -> tuple[PyTree, PyTree]:
            outputs, aux = call.propagate(options, Seed(metric=Metric(a)))
            return jax.tree.map(laplacian_of, outputs, is_leaf=is_jet), aux

        ones = jnp.ones_like(jnp.concatenate([x.ravel() for x in leaves]))
        if jax.sharding.get_abstract_mesh().manual_axes:  # Or the gradient would sum over devices.
            for aval in jax.make_jaxpr(lambda x: call.fn(x)[0])(call.inputs).out_avals:
                ones = compat.vary_like(ones, aval)
        instead = "`jax.jacfwd` of `second_order` with respect to a diagonal `a`"
        rows, aux = reverse.jacrev(operator, ones, "hessian_diagonal", instead)
        if any(_may_mask_a_nan(traced.graph) for traced, *_ in call.traces.values()):
            rows = _recompute_non_finite(
                rows, partial(_diagonal_by_forward_passes, call, options, ones)
            )
        return jax.tree.map(
            lambda y: jax.tree.unflatten(structure, like_inputs(y, leaves)), rows
        ), aux

    return transform("hessian_diagonal", compute, f, argnums, has_aux)


def stochastic_laplacian(
    f: Callable[..., PyTree[ArrayLike]],
    samples: int,
    key: PRNGKeyArray,
    distribution: Literal["rademacher", "coordinates"] = "rademacher",
    *,
    sparsity_threshold: Threshold = "auto",
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Array]]:
    """Transform `f` to return an unbiased estimate of each output's Laplacian.

    >>> estimate = stochastic_laplacian(lambda x: (x**2).sum(), samples=2, key=jax.random.key(0))
    >>> print(f"{estimate(jnp.ones(1000)):.0f}")
    2000

    The options are those of `laplacian`.

    Args:
        f: Any JAX function, of `D` differentiated scalars.
        samples: How many random directions it takes. Time and memory grow as `samples * D`.
        key: The same key gives the same directions, also for all points of a `vmap`. For
            independent ones, build the transform inside the mapped function.
        distribution: `"rademacher"` draws random signs, and suits a Hessian `H` with small
            off-diagonal entries: for `k` samples the variance is `2 Σ_{i≠j} Hᵢⱼ² / k`.
            `"coordinates"` draws those without replacement, and suits an even diagonal: the
            variance is `D² s² (1 - k / D) / k`, with `s²` the sample variance of the `Hᵢᵢ`. It
            is exact from `k = D` on.
    """
    arguments.check_count(samples, "samples")
    if distribution not in ("rademacher", "coordinates"):
        raise arguments.invalid("distribution", distribution, "'rademacher' or 'coordinates'")
    try:
        jax.eval_shape(jax.random.bits, key)
    except (TypeError, ValueError):
        raise arguments.error(
            TypeError, f"key={key!r} is not one random key. Pass `jax.random.key(seed)`."
        ) from None
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        arguments.refuse_triples(call.inputs, "stochastic_laplacian")
        leaves = jax.tree.leaves(call.inputs)
        count, dtype = sum(x.size for x in leaves), jnp.result_type(float, *leaves)
        if distribution == "rademacher":
            rows, weight = jax.random.rademacher(key, (samples, count), dtype), 1 / samples
        else:
            drawn = jax.random.permutation(key, count)[:samples]
            rows, weight = jax.nn.one_hot(drawn, count, dtype=dtype), count / max(len(drawn), 1)
        outputs, aux = call.propagate(options, Seed(columns=weight**0.5 * rows.T))
        return jax.tree.map(laplacian_of, outputs, is_leaf=is_jet), aux

    return transform("stochastic_laplacian", compute, f, argnums, has_aux)


def _may_mask_a_nan(graph: Graph) -> bool:
    """Say whether the graph may compute an infinite or NaN derivative that it later discards."""
    tracked = (node for node in graph.nodes if any(value.tracked for value in node.outputs))
    return any(may_be_singular(node) or node.has(Trait.CONTROL_FLOW) for node in tracked)


def _recompute_non_finite(rows: PyTree, again: Callable[[], PyTree]) -> PyTree:
    """Return `rows`, with what is not finite taken from `again()`, which runs only if needed.

    A mask drops a NaN in the forward pass, but the backward pass multiplies that NaN by zero.
    """

    def mend() -> PyTree:
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.isfinite(a), a, b.astype(a.dtype)), rows, again()
        )

    finite = [jnp.isfinite(row).all() for row in jax.tree.leaves(rows)]
    return lax.cond(_all_over_batch(jnp.array(finite).all()), lambda: rows, mend)


@custom_vmap
def _all_over_batch(holds: Array) -> Array:
    """Return `holds`, and under `vmap` whether it holds for the whole batch.

    A `cond` on a batched predicate would run both of its branches.
    """
    return holds


_all_over_batch.def_vmap(lambda _, __, holds: (_all_over_batch(holds.all()), False))


def _diagonal_by_forward_passes(call: Call, options: Options, ones: Array) -> PyTree:
    """Compute the Hessian's diagonal by one forward pass along each input coordinate.

    Each output gets the coordinates on its last axis.
    """
    alone = replace(options, chunk_size=None, axis_name=None)

    @jax.checkpoint
    def along(i: Array) -> PyTree:
        column = jnp.where(jnp.arange(len(ones)) == i, ones, 0)[:, None]
        outputs, _ = call.propagate(alone, Seed(columns=column))
        return jax.tree.map(laplacian_of, outputs, is_leaf=is_jet)

    rows = lax.map(along, jnp.arange(len(ones)))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, -1), rows)
