"""Walks the records of pcap and pcapng, as draft-ietf-opsawg-pcap and -pcapng have them."""

from typing import Final

from tiled.captures import layout as c
from tiled.captures.layout import Interface, Reader
from tiled.captures.native.datagrams import offer_frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine

MICROSECONDS, NANOSECONDS, KUZNETZOV = 0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34  # pcap's magic numbers
FILE_HEADER: Final = 24
GOES_ON: Final = -1


@inline
def _u16(reader: Reader, at: int) -> int:
    return raw.load_be16(at) if reader.is_big else raw.load16(at)


@inline
def _u32(reader: Reader, at: int) -> int:
    return raw.load_be32(at) if reader.is_big else raw.load32(at)


@routine
def _nanoseconds(interface: Interface, ticks: int) -> int:
    digits = interface.resolution & 0x7F
    if interface.resolution & 0x80:  # a power of two
        dropped = min(max(digits - 32, 0), 63)
        ticks, digits = raw.shift_right(ticks, dropped), min(digits, 32)
        fraction = (ticks & ((1 << digits) - 1)) * 1_000_000_000 >> digits
        return (raw.shift_right(ticks, digits) + interface.seconds) * 1_000_000_000 + fraction
    for _ in range(digits, 9):
        ticks *= 10
    for _ in range(9, digits):
        ticks = raw.shift_right(ticks, 1) // 5
    return ticks + interface.seconds * 1_000_000_000


@routine
def _file_header(reader: Reader) -> int:
    if reader.end - reader.cursor < 4:
        return c.WANTS_BYTES
    if raw.load32(reader.cursor) == c.SECTION:
        reader.kind = c.PCAPNG
        return GOES_ON
    reader.is_big = raw.load8(reader.cursor) == 0xA1
    magic, interface = _u32(reader, reader.cursor), reader.interfaces[0]
    if magic not in (MICROSECONDS, NANOSECONDS, KUZNETZOV):
        return c.NO_CAPTURE
    if reader.end - reader.cursor < FILE_HEADER:
        return c.WANTS_BYTES
    interface.resolution = 9 if magic == NANOSECONDS else 6
    interface.link = _u32(reader, reader.cursor + 20) & 0xFFFF  # the rest tells of check sequences
    reader.kind, reader.record_header = c.PCAP, 24 if magic == KUZNETZOV else 16
    reader.cursor += FILE_HEADER
    return GOES_ON


@inline
def _record(reader: Reader) -> int:
    at, interface = reader.cursor, reader.interfaces[0]
    frame = at + reader.record_header
    if frame > reader.end:
        return c.WANTS_BYTES
    length = _u32(reader, at + 8)
    if length > c.FILE_ROOM - reader.record_header:
        return c.DAMAGED
    if frame + length > reader.end:
        return c.WANTS_BYTES
    fraction = _u32(reader, at + 4) * (1 if interface.resolution == 9 else 1000)
    reader.timestamp, reader.cursor = _u32(reader, at) * 1_000_000_000 + fraction, frame + length
    offer_frame(reader, interface.link, frame, length, _u32(reader, at + 12))
    return GOES_ON


@routine
def _interface(reader: Reader, body: int, end: int) -> int:
    if end - body < 8 or reader.interface_count == c.MAX_INTERFACES:
        return c.DAMAGED
    interface = reader.interfaces[reader.interface_count]
    reader.interface_count += 1
    interface.link, interface.snap_length = _u16(reader, body), _u32(reader, body + 4)
    interface.resolution, interface.seconds = 6, 0
    option = body + 8
    while option + 4 <= end and _u16(reader, option):
        code, length = _u16(reader, option), _u16(reader, option + 2)
        if option + 4 + length > end:
            return c.DAMAGED
        if code == c.IF_TSRESOL and length == 1:
            interface.resolution = raw.load8(option + 4)
        elif code == c.IF_TSOFFSET and length == 8:
            seconds = raw.load64(option + 4)
            interface.seconds = raw.swap64(seconds) if reader.is_big else seconds
        option += 4 + (length + 3 & ~3)
    return GOES_ON


@inline
def _packet(reader: Reader, kind: int, body: int, end: int) -> int:
    frame = body + (4 if kind == c.SIMPLE_PACKET else 20)
    if frame > end:
        return c.DAMAGED
    if kind == c.SIMPLE_PACKET:  # it has no time, and keeps that of the one before
        number, original, snap = 0, _u32(reader, body), reader.interfaces[0].snap_length
        length = min(original, end - frame, snap if snap else original)
    else:
        number = _u32(reader, body) if kind == c.PACKET else _u16(reader, body)
        length, original = _u32(reader, body + 12), _u32(reader, body + 16)
    if number >= reader.interface_count or frame + length > end:
        return c.DAMAGED
    interface = reader.interfaces[number]
    if kind != c.SIMPLE_PACKET:
        ticks = _u32(reader, body + 4) << 32 | _u32(reader, body + 8)
        reader.timestamp = _nanoseconds(interface, ticks)
    offer_frame(reader, interface.link, frame, length, original)
    return GOES_ON


@inline
def _block(reader: Reader) -> int:
    at = reader.cursor
    if reader.end - at < 12:
        return c.WANTS_BYTES
    if raw.load32(at) == c.SECTION:
        reader.is_big, reader.interface_count = raw.load_be32(at + 8) == c.BYTE_ORDER, 0
        if _u32(reader, at + 8) != c.BYTE_ORDER:
            return c.DAMAGED
    kind, length = _u32(reader, at), _u32(reader, at + 4)
    if length < 12 or length & 3:
        return c.DAMAGED
    if kind not in (c.PACKET, c.SIMPLE_PACKET, c.OLD_PACKET, c.INTERFACE):
        reader.skip = length
        return GOES_ON
    if length > c.FILE_ROOM:
        return c.DAMAGED
    if at + length > reader.end:
        return c.WANTS_BYTES
    body, end = at + 8, at + length - 4
    if _u32(reader, end) != length:
        return c.DAMAGED
    done = (
        _interface(reader, body, end) if kind == c.INTERFACE else _packet(reader, kind, body, end)
    )
    reader.cursor += length * (done == GOES_ON)
    return done


@export
def read_capture(reader: Reader) -> int:
    """Put the datagrams from `cursor` on into the ring's slots. It writes to their headers."""
    done, last = GOES_ON, reader.head + c.SLOTS
    while done == GOES_ON:
        skipped = min(reader.skip, reader.end - reader.cursor)
        reader.cursor += skipped
        reader.skip -= skipped
        if reader.head == last or reader.spill_end - reader.spill < 2 * c.LONGEST_DATAGRAM:
            done = c.IS_FULL
        elif reader.kind == c.PCAP:
            done = _record(reader)
        else:
            done = _block(reader) if reader.kind == c.PCAPNG else _file_header(reader)
    return done
