"""How a tile puts a packet's data straight into a consumer's block.

The blocks lie on a *board*, which both write. The packet still takes its slot in the consumer's
copy ring, with the flag PLACED and a hole in place of that data. Its UDP length then says where
in the payload the hole starts, and the hole starts with a `Hole`.
"""

from typing import Final

from tiled.jit.layout import I64, Atomic, Layout

MODULE: Final = "tiled.blocks.native.in_tile"  # has the code, which reads formats
EXPORT: Final = "place"
SHORTEST_HOLE: Final = 512
LARGEST_BOARD: Final = 4 << 30
PLACER_BYTES: Final = 4 << 20  # a `Placer`, and room for its code to keep a format


class Hole(Layout):
    offset: I64  # of the data, on the board
    length: I64


class BoardStart(Layout, size=64):
    is_paused: Atomic  # set by the supervisor, when another reader comes to the ring


class Placer(Layout, size=64):
    """One board on one tile, in private memory. Its code is called as

        place(placer, payload, shape, timestamp)

    with the last word of the packet's slot. It returns 0, or the start of the hole.
    """

    code: I64
    board: I64
    size: I64
    hole: Hole
