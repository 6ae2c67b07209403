"""sparselap computes the Laplacian of any JAX function in one pass, with sparse Jacobians."""

from typing import TYPE_CHECKING

from sparselap.batching import batched_vmap
from sparselap.custom import custom_laplacian
from sparselap.diagnostics.check import check
from sparselap.diagnostics.dependencies import jacobian_sparsity
from sparselap.diagnostics.explain import explain
from sparselap.diagnostics.kernel_trials import kernel_trials
from sparselap.diagnostics.tune import tune
from sparselap.frontend import folx
from sparselap.frontend.marked import make_laplacian_input
from sparselap.matrices import hessian, jacobian
from sparselap.operators import ForwardLaplacianOperator, LoopLaplacianOperator
from sparselap.pde import divergence, hessian_diagonal, second_order, stochastic_laplacian
from sparselap.transforms import (
    forward_laplacian,
    kinetic_energy,
    laplacian,
    value_grad_and_laplacian,
)
from sparselap.triple import Triple

__version__ = "0.3.0"
__all__ = [
    "ForwardLaplacianOperator",
    "LoopLaplacianOperator",
    "Triple",
    "batched_vmap",
    "check",
    "custom_laplacian",
    "divergence",
    "explain",
    "forward_laplacian",
    "hessian",
    "hessian_diagonal",
    "jacobian",
    "jacobian_sparsity",
    "kernel_trials",
    "kinetic_energy",
    "laplacian",
    "make_laplacian_input",
    "second_order",
    "stochastic_laplacian",
    "tune",
    "value_grad_and_laplacian",
]

if not TYPE_CHECKING:  # A type checker would take every misspelt name for an attribute.
    __getattr__ = folx.missing_attribute
