"""Sparse Jacobians and the seven operations on them. Knows nothing of jaxprs.

The operations: rearrange (`broadcast`, `reshape`, `transpose`, `cut`, `flip`, `take`,
`concatenate`), `scale`, `select`, `add`, `contract` (and `sum_over`, `sum_into`, `scatter`),
`inner` and `densify`.
"""

from sparselap.sparsity.aliases import Ledger
from sparselap.sparsity.boundary import Layout, changes_along_rows, is_dense, unstack
from sparselap.sparsity.bundle import Bundle
from sparselap.sparsity.concatenation import storage
from sparselap.sparsity.directions import Directions, Metric, Threshold, Window, is_threshold
from sparselap.sparsity.hints import apart, copied, hide_indices, identity, stored
from sparselap.sparsity.hubs import (
    add,
    broadcast,
    bundle,
    concatenate,
    conjugate,
    contract,
    convert,
    cut,
    dense_bytes,
    densify,
    dependencies,
    flip,
    for_product,
    imaginary_part,
    inner,
    is_local,
    real_part,
    reshape,
    scale,
    scatter,
    select,
    stored_bytes,
    sum_over,
    take,
    transpose,
    under,
    width,
)
from sparselap.sparsity.jacobian import Jacobian, from_dense, seed
from sparselap.sparsity.portable import is_portable, portable
from sparselap.sparsity.products import Contraction, unrolled_sum
from sparselap.sparsity.segments import Routes, sum_into

__all__ = [
    "Bundle",
    "Contraction",
    "Directions",
    "Jacobian",
    "Layout",
    "Ledger",
    "Metric",
    "Routes",
    "Threshold",
    "Window",
    "add",
    "apart",
    "broadcast",
    "bundle",
    "changes_along_rows",
    "concatenate",
    "conjugate",
    "contract",
    "convert",
    "copied",
    "cut",
    "dense_bytes",
    "densify",
    "dependencies",
    "flip",
    "for_product",
    "from_dense",
    "hide_indices",
    "identity",
    "imaginary_part",
    "inner",
    "is_dense",
    "is_local",
    "is_portable",
    "is_threshold",
    "portable",
    "real_part",
    "reshape",
    "scale",
    "scatter",
    "seed",
    "select",
    "storage",
    "stored",
    "stored_bytes",
    "sum_into",
    "sum_over",
    "take",
    "transpose",
    "under",
    "unrolled_sum",
    "unstack",
    "width",
]
