"""What numba inlines into a user's compiled function."""
