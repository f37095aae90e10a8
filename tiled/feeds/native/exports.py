"""The compiled functions that Python calls."""

from tiled.feeds.native.arbitration import arbitrate

__all__ = ["arbitrate"]
