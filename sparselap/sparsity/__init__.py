"""This package holds sparse Jacobians and the operations on them. It knows nothing of jaxprs.

Its folders are layers, and each imports only from those before it:

- `arrays/` has helpers for plain arrays: an einsum, gathers and compiler barriers.
- `storage/` says what a Jacobian is: terms, their sparsity patterns, and when they turn dense.
- `operations/` has a file for each family of operations that a rule may call.
- `uneven/` has the segment sums of graphs, and the rows of uneven width that they leave.

Code outside imports from here alone, so the names below are the package's whole interface.
"""

# ruff: noqa: F401

from sparselap.sparsity.arrays.axes import other_axes, resized, shrink, unravel
from sparselap.sparsity.arrays.barriers import (
    cpu_barrier,
    cpu_copy,
    cpu_cotangent_barrier,
    cuda_barrier,
    identity,
)
from sparselap.sparsity.arrays.einsum import Contraction, unrolled_sum
from sparselap.sparsity.arrays.gathers import batched_like, keep, total
from sparselap.sparsity.operations.addition import add
from sparselap.sparsity.operations.concatenation import concatenation_key
from sparselap.sparsity.operations.contraction import contract, for_product, sum_over, sums_narrowly
from sparselap.sparsity.operations.fixed_slots import FixedSlots, can_flatten, flatten, unstack
from sparselap.sparsity.operations.forms import densify, partition, with_directions
from sparselap.sparsity.operations.indexing import scatter, take
from sparselap.sparsity.operations.inner import inner
from sparselap.sparsity.operations.matrix import as_matrix, entry_count
from sparselap.sparsity.operations.measures import (
    changes_along_rows,
    coo_axis,
    dense_bytes,
    dependencies,
    is_dense,
    is_indexed_at_run_time,
    is_local,
    reached,
    stored_bytes,
    width,
)
from sparselap.sparsity.operations.pointwise import (
    apply_scales,
    conjugate,
    convert,
    imaginary_part,
    real_part,
    scale,
)
from sparselap.sparsity.operations.rearrange import broadcast, cut, flip, reshape, transpose
from sparselap.sparsity.operations.tangents import as_tangents
from sparselap.sparsity.storage.directions import (
    Directions,
    Metric,
    Threshold,
    Window,
    is_threshold,
)
from sparselap.sparsity.storage.jacobian import Jacobian, from_dense, seed
from sparselap.sparsity.storage.patterns import MOST_ENTRIES
from sparselap.sparsity.uneven.static_segments import Edges, static_segment_sum
from sparselap.sparsity.uneven.traced_segments import traced_segment_sum
from sparselap.sparsity.uneven.wide_rows import concatenate, select
