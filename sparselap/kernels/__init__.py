"""GPU kernels: their source text, and building, launching and trying them.

Only `build.py` and `trial.py` import Triton, and only when a program is lowered.
"""
