"""Loads the compiled half of `tiled.captures`."""

from tiled import jit


def library() -> jit.Library:
    return jit.load("tiled.captures.native.exports")
