"""The walk over a jaxpr that carries value, Jacobian and Laplacian, and its rules."""
