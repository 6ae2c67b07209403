"""The Laplacian of any JAX function in one forward pass, with sparse Jacobians."""

from sparselap.custom import custom_laplacian
from sparselap.transforms import (
    forward_laplacian,
    kinetic_energy,
    laplacian,
    value_grad_and_laplacian,
)
from sparselap.triple import Triple

__all__ = [
    "Triple",
    "custom_laplacian",
    "forward_laplacian",
    "kinetic_energy",
    "laplacian",
    "value_grad_and_laplacian",
]
