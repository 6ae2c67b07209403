"""This layer holds the JAX primitive that runs as a kernel or as plain JAX."""
