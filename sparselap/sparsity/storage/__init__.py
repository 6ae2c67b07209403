"""These modules say what a Jacobian is: its terms, their sparsity patterns and its directions."""
