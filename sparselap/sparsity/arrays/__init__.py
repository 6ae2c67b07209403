"""These helpers work on plain arrays, and know nothing of Jacobians."""
