"""Variational Monte Carlo for He, H2 and LiH. Run it as `python -m examples.vmc He`."""
