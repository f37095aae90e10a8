"""Checks on a real card what the provider assumes, with libmlx5's own calls as the witness."""
