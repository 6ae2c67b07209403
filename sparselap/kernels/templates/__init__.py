"""This layer holds the rules that hand attention and determinants to hand-written kernels."""
