"""All that Python calls."""

from tiled.streams.native.arbitration import arbitrate
from tiled.streams.native.blocks import fill_blocks, settle_suspects
from tiled.streams.native.capture_files import read_capture
from tiled.streams.native.placing import place_counted, place_spead, place_vdif
from tiled.streams.native.recording import write_blocks

__all__ = [
    "arbitrate",
    "fill_blocks",
    "place_counted",
    "place_spead",
    "place_vdif",
    "read_capture",
    "settle_suspects",
    "write_blocks",
]
