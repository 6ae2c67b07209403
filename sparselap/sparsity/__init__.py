"""Sparse Jacobians and the operations on them. Knows nothing of jaxprs.

Each operation is one function, written for a sum of terms. `annex/` adds its cases for graphs.
"""

from sparselap.sparsity.addition import add
from sparselap.sparsity.aliases import Ledger
from sparselap.sparsity.annex.entries import listed_axis
from sparselap.sparsity.annex.listing import sum_edges
from sparselap.sparsity.annex.segments import Routes, sum_into
from sparselap.sparsity.bundle import Bundle, bundle
from sparselap.sparsity.concatenation import concatenate, storage
from sparselap.sparsity.contraction import contract, for_product, sum_over, sums_narrowly
from sparselap.sparsity.directions import Directions, Metric, Threshold, Window, is_threshold
from sparselap.sparsity.einsum import Contraction, unrolled_sum
from sparselap.sparsity.forms import densify, partition, under
from sparselap.sparsity.hints import (
    apart,
    copied,
    hide_indices,
    identity,
    stored,
    stored_cotangent,
)
from sparselap.sparsity.indexing import scatter, take
from sparselap.sparsity.inner import inner
from sparselap.sparsity.jacobian import Jacobian, from_dense, seed
from sparselap.sparsity.masks import shrink
from sparselap.sparsity.measures import (
    changes_along_rows,
    dense_bytes,
    dependencies,
    is_dense,
    is_indexed_at_run_time,
    is_local,
    reached,
    stored_bytes,
    width,
)
from sparselap.sparsity.packing import Packing, is_portable, portable, unstack
from sparselap.sparsity.pointwise import (
    conjugate,
    convert,
    imaginary_part,
    real_part,
    scale,
    select,
)
from sparselap.sparsity.rearrange import broadcast, cut, flip, reshape, transpose
from sparselap.sparsity.slots import batched_like, keep

__all__ = [
    "Bundle",
    "Contraction",
    "Directions",
    "Jacobian",
    "Ledger",
    "Metric",
    "Packing",
    "Routes",
    "Threshold",
    "Window",
    "add",
    "apart",
    "batched_like",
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
    "is_indexed_at_run_time",
    "is_local",
    "is_portable",
    "is_threshold",
    "keep",
    "listed_axis",
    "partition",
    "portable",
    "reached",
    "real_part",
    "reshape",
    "scale",
    "scatter",
    "seed",
    "select",
    "shrink",
    "storage",
    "stored",
    "stored_bytes",
    "stored_cotangent",
    "sum_edges",
    "sum_into",
    "sum_over",
    "sums_narrowly",
    "take",
    "transpose",
    "under",
    "unrolled_sum",
    "unstack",
    "width",
]
