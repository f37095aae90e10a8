"""Loads the compiled half of `tiled.blocks`."""

from tiled import jit


def library() -> jit.Library:
    return jit.load("tiled.blocks.native.exports")
