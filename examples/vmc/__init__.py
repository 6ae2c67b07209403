"""This example runs variational Monte Carlo for He, H2 or LiH: `python -m examples.vmc He`."""
