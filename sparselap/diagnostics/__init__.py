"""The diagnostics report on a Laplacian's sparsity, cost, speed and correctness."""
