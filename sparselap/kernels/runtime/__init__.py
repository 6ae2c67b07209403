"""This layer compiles, autotunes and launches a kernel's source."""
