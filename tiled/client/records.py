"""The shared layouts that a library over the client needs, to use `reading` and `writing`."""

from tiled.abi.layout import TO_MANY, Ring, Send
from tiled.shm.mapping import HUGE_PAGE

__all__ = ["HUGE_PAGE", "TO_MANY", "Ring", "Send"]
