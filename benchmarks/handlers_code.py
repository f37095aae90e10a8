"""The handlers that `benchmarks.handlers` times."""

import numpy as np

import tiled


@tiled.handler
def echo(packet):
    return tiled.REPLY


@tiled.handler
def look(packet):
    return tiled.DROP if packet.read_be(np.uint64, 0) == 7 else tiled.PASS
