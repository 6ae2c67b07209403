"""This layer writes a kernel's Triton source as text. It does not import Triton."""
