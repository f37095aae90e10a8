"""The compiled functions that Python calls."""

from tiled.blocks.native.board import close_buffer, find_placed, offer_buffer, publish_description
from tiled.blocks.native.filling import fill_blocks
from tiled.blocks.native.placing import place_counted, place_vdif
from tiled.blocks.native.spead import place_spead
from tiled.blocks.native.vita49 import place_vita49

__all__ = [
    "close_buffer",
    "fill_blocks",
    "find_placed",
    "offer_buffer",
    "place_counted",
    "place_spead",
    "place_vdif",
    "place_vita49",
    "publish_description",
]
