"""The compiled functions that Python calls."""

from tiled.feeds.native.arbitration import arbitrate
from tiled.feeds.native.decoding import count_rows, fill_rows
from tiled.feeds.native.delivery import list_holes

__all__ = ["arbitrate", "count_rows", "fill_rows", "list_holes"]
