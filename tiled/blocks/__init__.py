"""`tiled.assemble`: an instrument's packets as arrays."""
