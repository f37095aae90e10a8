"""Keeps each interface's worker running, and up to date with the state."""
