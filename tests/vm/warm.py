"""Compiles all that the guest's tests load."""

from tiled.jit import warm

for module in ("tiled.routing.editing", "tiled.routing.lookup"):
    warm(module)
