"""A number in a header, and one channel's batch."""

from tiled.jit.layout import I64, Layout


class Field(Layout):
    offset: I64
    bits: I64  # 0 if the format has no such field
    is_big: I64


class Input(Layout):
    """What is left of one channel's batch."""

    packet: I64  # the address of its next `Packet`
    end: I64
    origin: I64
    has_more: I64  # so no other input's packets may go ahead once it is used up
