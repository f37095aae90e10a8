"""Compiled: a tile's loop. Start at `loop`; its records are in `tiled.abi.tile`."""
