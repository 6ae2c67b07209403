"""The Laplacian of any JAX function in one forward pass, with sparse Jacobians."""

from typing import TYPE_CHECKING

from sparselap import from_folx
from sparselap.batching import batched_vmap
from sparselap.custom import custom_laplacian
from sparselap.operators import ForwardLaplacianOperator, LoopLaplacianOperator
from sparselap.transforms import (
    forward_laplacian,
    kinetic_energy,
    laplacian,
    value_grad_and_laplacian,
)
from sparselap.triple import Triple

__all__ = [
    "ForwardLaplacianOperator",
    "LoopLaplacianOperator",
    "Triple",
    "batched_vmap",
    "custom_laplacian",
    "forward_laplacian",
    "kinetic_energy",
    "laplacian",
    "value_grad_and_laplacian",
]

if not TYPE_CHECKING:  # A type checker would take every misspelt name for an attribute.
    __getattr__ = from_folx.missing_attribute
