"""The interpreter and its rules carry value, Jacobian and Laplacian through a jaxpr."""
