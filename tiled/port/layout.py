"""One channel's batch, as a library's compiled code reads it."""

from tiled.jit.layout import I64, Layout


class Input(Layout):
    """What is left of one channel's batch."""

    packet: I64  # the address of its next `Packet`
    end: I64
    origin: I64
    has_more: I64  # so no other input's packets may go ahead once it is used up
