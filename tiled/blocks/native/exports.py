"""The compiled functions that Python calls."""

from tiled.blocks.native.blocks import fill_blocks, settle_suspects
from tiled.blocks.native.placing import place_counted, place_spead, place_vdif

__all__ = ["fill_blocks", "place_counted", "place_spead", "place_vdif", "settle_suspects"]
