"""These transforms return whole Jacobians and Hessians, as arrays or as sparse matrices.

Both walk first derivatives only. A Hessian is the Jacobian of JAX's own gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from sparselap import sparsity
from sparselap.frontend import arguments, reverse
from sparselap.frontend.call import Call, transform
from sparselap.frontend.options import JacobianPrecision, Options
from sparselap.frontend.sparse_matrix import sparse_jacobian
from sparselap.interpreter.graph import allowing_64_bits
from sparselap.interpreter.jet import Jet, Result, is_jet
from sparselap.sparsity import Threshold


def jacobian(
    f: Callable[..., PyTree[ArrayLike]],
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    *,
    sparse: bool = False,
    sparsity_threshold: Threshold = "auto",
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree]:
    """Transform `f` to return its Jacobian, as `jax.jacfwd` does, or as one sparse matrix.

    >>> matrix = jacobian(lambda x: x[1:] * x[:-1], sparse=True)(jnp.array([1.0, 2.0, 3.0]))
    >>> print(matrix.nse, matrix.todense()[1])
    4 [0. 3. 2.]

    As in JAX, `argnums` comes second, and is 0 by default. The other options are those of
    `laplacian`. An output without derivatives, such as an integer, gets zeros.

    Args:
        f: Any JAX function from pytrees to pytrees. Inputs are real, and outputs may be complex.
        sparse: Returns a `jax.experimental.sparse.BCOO` with a row for each output scalar and a
            column for each input scalar, both in flattening order. If the sparsity pattern is known
            while tracing, the indices are sorted, unique and the same at every point. If it depends
            on traced indices, they are unsorted, repeats add up, and zeros pad them to a fixed
            number. `sparsity_threshold`, `chunk_size` and `axis_name` govern dense Jacobians, so
            they have no effect then.
    """
    options = Options(
        sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels, sparse
    )
    return transform("jacobian", partial(_jacobian, "jacobian", options), f, argnums, has_aux)


def hessian(
    f: Callable[..., PyTree[ArrayLike]],
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    *,
    sparse: bool = False,
    sparsity_threshold: Threshold = "auto",
    chunk_size: int | None = None,
    jacobian_precision: JacobianPrecision = None,
    axis_name: Hashable | None = None,
    kernels: bool = False,
) -> Callable[..., PyTree]:
    """Transform `f` to return its Hessian, as `jax.hessian` does, or as one sparse matrix.

    >>> springs = hessian(lambda x: (jnp.diff(x) ** 2).sum() / 2, sparse=True)(jnp.zeros(3))
    >>> print(springs.nse, springs.todense()[1])
    7 [-1.  2. -1.]

    The options are those of `jacobian`. For `D` input scalars, the sparse matrix of a scalar `f` is
    `D` by `D`, with both triangles. Each further output scalar adds `D` rows below those, and costs
    as much again.

    It differentiates `jax.grad(f)`. So like `jax.hessian`, it takes no `lax.while_loop`, and it is
    NaN where a `jnp.where` only hides an infinite slope.
    """
    options = Options(
        sparsity_threshold, chunk_size, jacobian_precision, axis_name, kernels, sparse
    )

    def compute(call: Call) -> tuple[PyTree, PyTree]:
        instead = "`sparselap.jacobian(jax.jacfwd(f))`"
        gradients = partial(reverse.jacrev, call.fn, name="hessian", instead=instead)
        return _jacobian("hessian", options, replace(call, fn=gradients))

    return transform("hessian", compute, f, argnums, has_aux)


def _jacobian(name: str, options: Options, call: Call) -> tuple[PyTree, PyTree]:
    """Return the Jacobian of `call` and its aux, for the transform called `name`."""
    arguments.refuse_triples(call.inputs, name)
    if options.sparse:
        return sparse_jacobian(call, options)
    outputs, aux = call.propagate(options, adapt=partial(replace, second_order=False))
    return jax.tree.map(partial(_blocks, call.inputs), outputs, is_leaf=is_jet), aux


def _blocks(inputs: PyTree, y: Result) -> PyTree:
    """Return one output's derivatives by each leaf of `inputs`, with the output's axes first."""
    leaves, structure = jax.tree.flatten(inputs)
    if not isinstance(y, Jet):
        inexact = jnp.issubdtype(y.dtype, jnp.inexact)
        return jax.tree.map(
            lambda x: jnp.zeros(y.shape + x.shape, (y if inexact else x).dtype), inputs
        )
    with allowing_64_bits([y.jacobian]):
        columns = jnp.moveaxis(sparsity.densify(y.jacobian), 0, -1)
        return jax.tree.unflatten(
            structure,
            [
                columns[..., end - x.size : end].reshape(y.jacobian.shape + x.shape)
                for x, end in zip(leaves, accumulate(x.size for x in leaves), strict=True)
            ],
        )
