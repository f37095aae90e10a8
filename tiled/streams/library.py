"""Loads the compiled half of the streams."""

from tiled import jit


def library() -> jit.Library:
    return jit.load("tiled.streams.native.exports")
