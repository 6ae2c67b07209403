"""Tracking speed across JAX releases and commits. docs/how-to/jax-releases.md gives the method."""
