"""The shared layouts that a library over the client needs, to use `reading` and `writing`."""

from tiled.shm.layout import TO_MANY, Ring, Send

__all__ = ["TO_MANY", "Ring", "Send"]
