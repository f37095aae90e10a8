"""Walks the records of pcap and pcapng, as draft-ietf-opsawg-pcap and -pcapng have them."""

from typing import Final

from tiled.captures import layout as c
from tiled.captures.layout import Interface, Reader
from tiled.captures.native.datagrams import offer_frame
from tiled.captures.native.losses import MOST, begin_section, note_drop_count, note_statistics
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of

MICROSECONDS, NANOSECONDS, KUZNETZOV = 0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34  # pcap's magic numbers
FILE_HEADER: Final = 24
GOES_ON: Final = -1
OUR_NAME: Final = int.from_bytes(b"tiled ", "little")
UNKNOWN_DROPS: Final = 0xFFFF  # in the obsolete packet block


@inline
def _u16(reader: Reader, at: int) -> int:
    return raw.load_be16(at) if reader.is_big else raw.load16(at)


@inline
def _u32(reader: Reader, at: int) -> int:
    return raw.load_be32(at) if reader.is_big else raw.load32(at)


@inline
def _u64(reader: Reader, at: int) -> int:
    return raw.load_be64(at) if reader.is_big else raw.load64(at)


@inline
def _option(reader: Reader, at: int, end: int) -> tuple[int, int, int]:
    """The code and length of the option there, and where the next is. Code 0 ends the list."""
    length = _u16(reader, at + 2)
    return _u16(reader, at) if at + 4 + length <= end else 0, length, at + 4 + (length + 3 & ~3)


@export
def name_key(name: int, length: int) -> int:
    """A hash of an interface's name, which is never 0."""
    key = 1
    for at in range(name, name + min(length, c.NAME_BYTES)):
        if not raw.load8(at):
            break
        key = (key ^ raw.load8(at)) * 0x100000001B3
    return key | 1 << 62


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
    interface.name_key = reader.is_ours = 0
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
    reader.direction = c.UNMARKED
    offer_frame(reader, 0, frame, length, _u32(reader, at + 12))
    return GOES_ON


@routine
def _interface(reader: Reader, body: int, end: int) -> int:
    if end - body < 8 or reader.interface_count == c.MAX_INTERFACES:
        return c.DAMAGED
    interface = reader.interfaces[reader.interface_count]
    reader.interface_count += 1
    interface.link, interface.snap_length = _u16(reader, body), _u32(reader, body + 4)
    interface.resolution, interface.seconds, interface.name_key = 6, 0, 0
    begin_section(interface)
    at, code = body + 8, 1
    while code:
        value = at + 4
        code, length, at = _option(reader, at, end)
        if code == c.IF_TSRESOL and length == 1:
            interface.resolution = raw.load8(value)
        elif code == c.IF_TSOFFSET and length == 8:
            interface.seconds = _u64(reader, value)
        elif code == c.IF_NAME:
            interface.name_key = name_key(value, length)
            raw.fill(address_of(interface.name), 0, c.NAME_BYTES)
            raw.copy(address_of(interface.name), value, min(length, c.NAME_BYTES))
    return GOES_ON


@routine
def _section(reader: Reader, body: int, end: int) -> int:
    at, code, reader.is_ours = body + 16, 1, 0
    while code and at < end:
        value = at + 4
        code, length, at = _option(reader, at, end)
        if code == c.SHB_USERAPPL and length > 6:
            reader.is_ours = raw.load64(value) & 0xFFFFFFFFFFFF == OUR_NAME
    return GOES_ON


@routine
def _statistics(reader: Reader, body: int, end: int) -> int:
    at, code, started, received, dropped = body + 12, 1, 0, 0, 0
    while code and at < end:
        value = _u64(reader, at + 4)
        code, length, at = _option(reader, at, end)
        started = value if code == c.ISB_STARTTIME and length == 8 else started
        if length == 8 and raw.below(value, MOST):
            received = value if code == c.ISB_IFRECV else received
            dropped += value * (code in (c.ISB_IFDROP, c.ISB_OSDROP))
    if body + 12 <= end and _u32(reader, body) < reader.interface_count:
        note_statistics(reader, _u32(reader, body), started, received, dropped)
    return GOES_ON


@inline
def _packet_options(reader: Reader, number: int, at: int, end: int) -> None:
    code = 1
    while code and at + 4 < end:
        value = at + 4
        code, length, at = _option(reader, at, end)
        if code == c.EPB_FLAGS and length == 4:
            reader.direction = _u32(reader, value) & 3
        elif code == c.EPB_DROPCOUNT and length == 8:
            note_drop_count(reader, number, _u64(reader, value))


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
    interface, reader.direction = reader.interfaces[number], c.UNMARKED
    if kind == c.OLD_PACKET and _u16(reader, body + 2) != UNKNOWN_DROPS:
        note_drop_count(reader, number, _u16(reader, body + 2))
    if kind != c.SIMPLE_PACKET:
        _packet_options(reader, number, frame + (length + 3 & ~3), end)
        ticks = _u32(reader, body + 4) << 32 | _u32(reader, body + 8)
        reader.timestamp = _nanoseconds(interface, ticks)
    offer_frame(reader, number, frame, length, original)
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
    is_needed = kind in (c.PACKET, c.SIMPLE_PACKET, c.OLD_PACKET, c.INTERFACE)
    if not (is_needed or (kind in (c.SECTION, c.STATISTICS) and length <= c.FILE_ROOM)):
        reader.skip = length
        return GOES_ON
    if length > c.FILE_ROOM:
        return c.DAMAGED
    if at + length > reader.end:
        return c.WANTS_BYTES
    body, end = at + 8, at + length - 4
    if _u32(reader, end) != length:
        return c.DAMAGED
    if kind == c.INTERFACE:
        done = _interface(reader, body, end)
    elif is_needed:
        done = _packet(reader, kind, body, end)
    else:
        done = _section(reader, body, end) if kind == c.SECTION else _statistics(reader, body, end)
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
        if reader.head == last or reader.spill_end - reader.spill < 3 * c.LONGEST_DATAGRAM:
            done = c.IS_FULL
        elif reader.kind == c.PCAP:
            done = _record(reader)
        else:
            done = _block(reader) if reader.kind == c.PCAPNG else _file_header(reader)
    return done
