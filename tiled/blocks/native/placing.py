"""What all placers share, and the formats with a fixed header: a plain counter, and VDIF.

A placer describes each packet of a batch as a `Placement`. It takes no byte from beyond a packet.
"""

from tiled.abi.layout import AFTER_LOSS, IPV6
from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import Format, Placement
from tiled.formats.native.fields import read
from tiled.formats.native.hashing import mix
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.wire.addresses import source_of

VDIF_HEADER, VDIF_LEGACY_HEADER = 32, 16


@inline
def address_key(packet: Packet, payload: int) -> int:
    """A hash of the address that a packet came from. It is never 0."""
    high, low = source_of(payload - packet.ip_back, packet.flags & IPV6 != 0)
    return mix(mix(1, high), low) | 1


@inline
def begin(into: Placement, packet: Packet, payload: int) -> None:
    into.timestamp, into.after_loss, into.head = (
        packet.timestamp,
        packet.flags & AFTER_LOSS,
        payload,
    )
    into.sender = into.source = into.offset = into.heap = into.may_be_short = into.on_board = 0


@inline
def refuse(into: Placement, verdict: int, wrong_value: int) -> None:
    into.verdict, into.counter = verdict, wrong_value


@inline
def whole_row(into: Placement, counter: int, header: int, length: int) -> None:
    """The packet has all of a row's data: `length` bytes after `header`."""
    into.verdict, into.counter, into.head_length = b.PLACED, counter, header
    into.data, into.length, into.size = into.head + header, length, length


@inline
def source_index(shape: Format, value: int) -> int:
    """Which of the format's sources has that number on the wire; -1 for none."""
    which, odd = value - shape.first_source, 0
    if shape.source_step != 1:
        which, odd = divmod(which, shape.source_step)
    return which if odd == 0 and raw.below(which, shape.sources) else -1


@export
def place_counted(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    counter, source = shape.counter, shape.source
    needed = max(shape.header + 1, counter.offset + counter.size, source.offset + source.size)
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        start = origin + packet.offset
        begin(into, packet, start)
        if packet.length < needed:
            refuse(into, b.TOO_SHORT, max(packet.length - shape.header, 0))
            continue
        whole_row(into, read(counter, start), shape.header, packet.length - shape.header)
        into.source = source_index(shape, read(source, start)) if source.bits else 0
        if into.source < 0:
            refuse(into, b.UNKNOWN_SOURCE, read(source, start))
    return 0


@inline
def _place_vdif(shape: Format, start: int, length: int, into: Placement) -> None:
    """VDIF 1.1.1, section 5."""
    refuse(into, b.MALFORMED, length + shape.header)
    if length < VDIF_LEGACY_HEADER:
        return
    word, frame = raw.load32(start), raw.load32(start + 4) & 0xFFFFFF
    header = VDIF_LEGACY_HEADER if word >> 30 & 1 else VDIF_HEADER
    into.source = shape.threads[raw.load32(start + 12) >> 16 & 0x3FF] - 1
    if word >> 31:  # marked invalid
        into.verdict = b.SKIPPED
    elif not header < length == 8 * (raw.load32(start + 8) & 0xFFFFFF):
        return
    elif frame >= shape.frames_per_second:
        refuse(into, b.OUT_OF_RANGE, frame)
    elif into.source < 0:
        into.verdict = b.SKIPPED
    else:
        counter = (word & 0x3FFFFFFF) * shape.frames_per_second + frame
        whole_row(into, counter, shape.header + header, length - header)


@export
def place_vdif(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        begin(into, packet, origin + packet.offset)
        _place_vdif(shape, into.head + shape.header, packet.length - shape.header, into)
    return 0
