"""Looking into a function's Laplacian: its sparsity, its cost, its speed and its correctness."""
