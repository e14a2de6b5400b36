"""Sparse Cholesky: `tree` and `plan` analyse a pattern on the host, and `sweeps` runs the plan."""
