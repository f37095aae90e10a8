"""Loads the compiled half of `tiled.feeds`."""

from tiled import jit


def library() -> jit.Library:
    return jit.load("tiled.feeds.native.exports")
