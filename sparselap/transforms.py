"""These transforms turn a function into one that returns its Laplacian or kinetic energy."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Inexact, PyTree, Real

from sparselap import sparsity
from sparselap.frontend import arguments, coefficients
from sparselap.frontend.call import Call, transform
from sparselap.frontend.coefficients import Coefficient
from sparselap.frontend.kinetic import kinetic
from sparselap.frontend.options import JacobianPrecision, Options
from sparselap.frontend.seeds import Seed, like_inputs
from sparselap.interpreter.graph import allowing_64_bits
from sparselap.interpreter.jet import Jet, is_jet, laplacian_of, value_of
from sparselap.sparsity import Threshold
from sparselap.triple import Triple, flatten_to_triples


def forward_laplacian(
    f: Callable[..., PyTree[ArrayLike]],
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    weights: PyTree[Real[ArrayLike, "..."]] | None = None,
    a: Coefficient = None,
    b: Coefficient = None,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Triple | Array]]:
    """Transform `f` to return a `Triple` of value, Jacobian and Laplacian for each output.

    >>> out = forward_laplacian(lambda x: (x**3).sum())(jnp.array([1.0, 2.0]))
    >>> print(out.x, out.jacobian.dense_array, out.laplacian)
    9.0 [ 3. 12.] 18.0

    Outputs without derivatives, such as integers or a real determinant's sign, stay plain arrays.
    `f` is traced at each call, so wrap the result in `jax.jit`. Arguments may be `Triple`s, to
    choose other directions or to chain results; plain arguments beside them are constants.

    Args:
        f: Any JAX function from pytrees to pytrees. Differentiated inputs are real.
        sparsity_threshold: When a Jacobian turns dense: `"auto"`, past a count of inputs per
            element, past a share of all inputs, or at once for 0. It never changes the answer.
        argnums: The positional arguments to differentiate; by default, all. Other arguments and all
            keyword arguments reach `f` untouched.
        has_aux: `f` returns `(output, aux)`, and the transform returns `(result, aux)`.
        weights: Scales the inputs, so the Jacobian is `wᵢ ∂ᵢ f` and the Laplacian `Σ wᵢ² ∂ᵢ² f`. It
            follows the input's pytree, in which one scalar may stand for a subtree. An array has
            its input's rank: `w[:, None]` for one weight per row. The shape `(n,)` is refused for
            an input `(n, 3)`, since at `n = 3` it would apply to the columns.
        a: With `b`, the coefficients of `second_order`, whose result then takes the Laplacian's
            place. Here `a` is 1 by default. The Jacobian stays the gradient along every input.
        b: See `a`. It may be complex.
        chunk_size: Holds dense Jacobians for at most this many directions at a time, in a loop,
            and leaves the batch to you. By default, a `vmap` runs in blocks of walkers that suit
            the platform, and a CPU also splits the directions of a large walker.
        jacobian_precision: `"tensorfloat32"` or `"bfloat16"` runs the products of a Jacobian with a
            constant matrix in that format, with sums in float32. Values are not affected.
        axis_name: An axis of an enclosing `jax.shard_map` or `jax.pmap`. Its devices, which all get
            the same arguments, split the dense Jacobians, and each returns the whole result.
        kernels: On an NVIDIA GPU, runs dense layers, attention and determinants as fused Triton
            kernels, which move far fewer bytes. It needs the `kernels` extra.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        seed = coefficients.seed_with_gradient(call, weights, a, b)
        outputs, aux = call.propagate(options, seed)
        return jax.tree.map(partial(_as_triple, seed), outputs, is_leaf=is_jet), aux

    return transform("forward_laplacian", compute, f, argnums, has_aux)


def laplacian(
    f: Callable[..., PyTree[ArrayLike]],
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Array]]:
    """Transform `f` to return the Laplacian of each output; zeros for one without derivatives.

    >>> print(laplacian(lambda w, x: w * (x**2).sum(), argnums=1)(2.0, jnp.ones(3)))
    12.0

    The options are those of `forward_laplacian`, but several positional arguments need `argnums`.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        outputs, aux = call.propagate(options)
        return jax.tree.map(laplacian_of, outputs, is_leaf=is_jet), aux

    return transform("laplacian", compute, f, argnums, has_aux)


def value_grad_and_laplacian(
    f: Callable[..., PyTree],
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree]:
    """Transform a scalar `f` to return `(value, gradient, laplacian)`.

    >>> print(*value_grad_and_laplacian(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    5.0 [2. 4.] 4.0

    The gradient has the input's structure and shapes; a complex `f` gets a complex one. The
    options are those of `laplacian`; with `has_aux` the result is `((value, gradient,
    laplacian), aux)`.
    """
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        arguments.refuse_triples(call.inputs, "value_grad_and_laplacian")
        out, aux = call.propagate(options)
        _check_scalar(out)
        leaves, structure = flatten_to_triples(call.inputs)
        count = sum(x.size for x in leaves)
        flat = (
            sparsity.densify(out.jacobian) if isinstance(out, Jet) else jnp.zeros(count, out.dtype)
        )
        parts = like_inputs(flat, leaves)
        return (value_of(out), structure.unflatten(parts), laplacian_of(out)), aux

    return transform("value_grad_and_laplacian", compute, f, argnums, has_aux)


def kinetic_energy(
    log_psi: Callable[..., PyTree],
    masses: PyTree[Real[ArrayLike, "..."]] = 1.0,
    sparsity_threshold: Threshold = "auto",
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree[Inexact[Array, "*states"]]]:
    """Transform `log_psi` to return the kinetic energy -½ Σᵢ (∂ᵢ² log ψ + (∂ᵢ log ψ)²) / mᵢ.

    >>> print(kinetic_energy(lambda x: -(x**2).sum() / 2)(jnp.zeros(3)))
    1.5

    `log_psi` returns one of these. Its output axes are kept, so several states get an energy each.

    - log ψ, real or complex. Return a pure phase as `1j * angle`.
    - `(sign, log|ψ|)`, as a real `slogdet` does. The energy is real. Take the sign by `jnp.sign`,
      since `psi / abs(psi)` has derivatives, and so gives a complex type.
    - `(phase, log|ψ|)`, with the complex ψ / |ψ| or the real angle. The energy is complex.

    A pair is refused if it looks like `(log|ψ|, sign)`, which `logsumexp(return_sign=True)`
    returns. The other options are those of `laplacian`.

    Args:
        log_psi: The wave function's logarithm.
        masses: Positive; `jnp.inf` holds a particle still. They are shaped like the `weights` of
            `forward_laplacian`, so one mass for each particle of an `x` of shape `(n, 3)` is
            `masses[:, None]`. A leaf with one more axis holds invertible matrices, as the `a` of
            `second_order` does.
    """
    arguments.check_masses([m for m in jax.tree.leaves(masses) if np.ndim(m) < 2])  # No matrices.
    options = Options(sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels)

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        outputs, aux = call.propagate(options, coefficients.seed_of_masses(call.inputs, masses))
        return kinetic(outputs), aux

    return transform("kinetic_energy", compute, log_psi, argnums, has_aux)


def _as_triple(seed: Seed, out: Jet | Array) -> Triple | Array:
    """Convert an output's jet to a `Triple`. An output without derivatives stays as it is."""
    if not isinstance(out, Jet):
        return out
    with allowing_64_bits([out.jacobian]):
        return Triple(out.value, seed.gradient(out), seed.operator(out))


def _check_scalar(out: PyTree) -> None:
    """Raise a `TypeError` unless the output is one floating scalar."""
    value = value_of(out)
    if not isinstance(value, Array):
        found = f"the pytree {jax.tree.structure(out, is_jet)}"
    elif value.shape or not jnp.issubdtype(value.dtype, jnp.inexact):
        found = f"an array of shape {value.shape} and dtype {value.dtype}"
    else:
        return
    raise arguments.error(
        TypeError,
        "value_grad_and_laplacian needs a floating scalar output, but the function returned "
        f"{found}. Use `forward_laplacian` for other outputs, or `has_aux=True` for extra ones.",
    )
