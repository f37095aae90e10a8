"""Reading several batches by time, and ahead in one, whose payloads another core wrote."""

from typing import Final

from tiled.abi.session import Packet
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.layout import address_of
from tiled.port.layout import Input

AHEAD: Final = 6 * Packet.SIZE


@inline
def oldest_input(first: Input, stride: int, count: int) -> tuple[int, bool]:
    """Which has the oldest packet, and whether each has one; -1 if none or one must be read first.

    They lie `stride` bytes apart.
    """
    oldest, time, have_all = -1, 0, True
    for index in range(count):
        given = Input.at(address_of(first) + index * stride)
        if given.packet < given.end:
            stamp = Packet.at(given.packet).timestamp
            if oldest < 0 or stamp < time:
                oldest, time = index, stamp
        elif given.has_more:
            return -1, False
        else:
            have_all = False
    return oldest, have_all


@inline
def prefetch_ahead(given: Input) -> None:
    """A coming packet's headers and first bytes. Beyond those the CPU sees the pattern."""
    packet = Packet.at(min(given.packet + AHEAD, given.end - Packet.SIZE))
    start = given.origin + packet.offset
    for offset in -64, 0, 64, 128, 192:
        raw.prefetch(start + min(offset, packet.length))
