"""This layer finds equations of the transformed jaxpr that can be fused, and gives them kernels."""
