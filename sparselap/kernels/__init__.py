"""GPU kernels: their source text, and building, launching and trying them.

The files that write a source do not import Triton.
"""
