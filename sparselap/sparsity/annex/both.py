"""The operations that treat hubs and lists of entries alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from sparselap.sparsity.annex.entries import Entries
from sparselap.sparsity.annex.hubs import Hubs
from sparselap.sparsity.forms import as_terms
from sparselap.sparsity.jacobian import Jacobian, Shape
from sparselap.sparsity.measures import is_local, stored_bytes
from sparselap.sparsity.pointwise import (
    conjugate,
    convert,
    imaginary_part,
    real_part,
    scale,
    select,
)
from sparselap.sparsity.rearrange import broadcast, resized


def _pointwise(operation: Callable[..., Jacobian], jacobian: Jacobian, *args: Any) -> Jacobian:
    """Arrays among `args` broadcast to the Jacobian's shape."""
    terms, annex = operation(jacobian._without_annex, *args), jacobian._annex
    assert annex is not None
    axis = annex.axis - len(jacobian.shape)
    own = [annex.read(x, axis) if isinstance(x, Array | np.ndarray) else x for x in args]
    return annex.holding(operation(annex.data, *own)).beside(terms)


def _broadcast(jacobian: Jacobian, shape: Shape, axes: Sequence[int] | None = None) -> Jacobian:
    annex = jacobian._annex
    assert annex is not None
    to = len(shape) - len(jacobian.shape) + annex.axis if axes is None else int(axes[annex.axis])
    if shape[to] != jacobian.shape[annex.axis]:  # One row becomes many.
        return broadcast(as_terms(jacobian), shape, axes)
    terms = broadcast(jacobian._without_annex, shape, axes)
    data = broadcast(annex.data, resized(shape, to, len(annex)), axes)
    return annex.holding(data, to).beside(terms)


for _kind in (Hubs, Entries):
    for _operation in (scale, select, convert, conjugate, real_part, imaginary_part):
        _operation.case(_kind)(partial(_pointwise, _operation))
    broadcast.case(_kind)(_broadcast)
    stored_bytes.case(_kind)(lambda j: stored_bytes(j._without_annex) + stored_bytes(j._annex.data))
    is_local.case(_kind)(lambda *_: False)
