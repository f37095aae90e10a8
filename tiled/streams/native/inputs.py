"""Reading ahead in a batch, whose payloads another core wrote."""

from typing import Final

from tiled.abi.session import Packet
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.streams.layout.common import Input

AHEAD: Final = 6 * Packet.SIZE


@inline
def prefetch_ahead(given: Input) -> None:
    """A coming packet's headers and first bytes. Beyond those the CPU sees the pattern."""
    packet = Packet.at(min(given.packet + AHEAD, given.end - Packet.SIZE))
    start = given.origin + packet.offset
    for offset in -64, 0, 64, 128, 192:
        raw.prefetch(start + min(offset, packet.length))
