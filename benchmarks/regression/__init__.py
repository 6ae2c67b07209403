"""Tracking speed across JAX releases and commits. docs/versions.md gives the method."""
