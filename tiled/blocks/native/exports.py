"""The compiled functions that Python calls."""

from tiled.blocks.native.filling import fill_blocks
from tiled.blocks.native.placing import place_counted, place_vdif
from tiled.blocks.native.spead import place_spead
from tiled.blocks.native.vita49 import place_vita49

__all__ = ["fill_blocks", "place_counted", "place_spead", "place_vdif", "place_vita49"]
