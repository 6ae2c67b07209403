"""The interpreter, which carries value, Jacobian and Laplacian through a jaxpr, and its rules."""
