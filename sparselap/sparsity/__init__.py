"""Sparse Jacobians and the seven operations on them. Knows nothing of jaxprs.

The operations: rearrange (`broadcast`, `reshape`, `transpose`, `cut`, `flip`, `take`,
`concatenate`), `scale`, `select`, `add`, `contract` (and `sum_over`), `inner` and `densify`.
"""

from sparselap.sparsity.addition import add
from sparselap.sparsity.boundary import Layout, changes_along_rows, is_dense, unstack
from sparselap.sparsity.bundle import Bundle, bundle
from sparselap.sparsity.concatenation import concatenate, storage
from sparselap.sparsity.contraction import contract, for_product, sum_over
from sparselap.sparsity.directions import Directions, Metric, Threshold, Window, is_threshold
from sparselap.sparsity.hints import identity, stored
from sparselap.sparsity.inner import inner
from sparselap.sparsity.jacobian import (
    Jacobian,
    dense_bytes,
    densify,
    dependencies,
    from_dense,
    is_local,
    seed,
    stored_bytes,
    width,
)
from sparselap.sparsity.pointwise import (
    conjugate,
    convert,
    imaginary_part,
    real_part,
    scale,
    select,
)
from sparselap.sparsity.products import Contraction, unrolled_sum
from sparselap.sparsity.rearrange import broadcast, cut, flip, reshape, take, transpose

__all__ = [
    "Bundle",
    "Contraction",
    "Directions",
    "Jacobian",
    "Layout",
    "Metric",
    "Threshold",
    "Window",
    "add",
    "broadcast",
    "bundle",
    "changes_along_rows",
    "concatenate",
    "conjugate",
    "contract",
    "convert",
    "cut",
    "dense_bytes",
    "densify",
    "dependencies",
    "flip",
    "for_product",
    "from_dense",
    "identity",
    "imaginary_part",
    "inner",
    "is_dense",
    "is_local",
    "is_threshold",
    "real_part",
    "reshape",
    "scale",
    "seed",
    "select",
    "storage",
    "stored",
    "stored_bytes",
    "sum_over",
    "take",
    "transpose",
    "unrolled_sum",
    "unstack",
    "width",
]
