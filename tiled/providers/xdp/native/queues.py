"""The compiled half: the rings of a tile's AF_XDP sockets.

Each ring that we fill has room for every chunk that could be in it, so nothing checks for space.
"""

from tiled.providers.xdp.native.receiving import arm, disarm, receive, refill
from tiled.providers.xdp.native.sending import complete, flush, reserve, submit

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]
