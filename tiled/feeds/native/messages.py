"""Reads a feed's packet: its header, and the messages in it."""

from typing import Final

from tiled.feeds.layout import Arrival, Message, Protocol
from tiled.formats.native.fields import read
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.layout import address_of, offset_of

RTP_HEADER, RTP_VERSION = 12, 2
FIRST_RTCP, LAST_RTCP = 192, 223  # in the second byte, on a port that both share (RFC 5761)
LIES: Final = -1
_REST: Final = offset_of(Message, "length")


@inline
def read_header(protocol: Protocol, packet: Arrival) -> bool:
    """False if it has none."""
    start = packet.payload
    if packet.length < protocol.header:
        return False
    packet.sequence, packet.count = read(protocol.sequence, start), 1
    packet.session_high = read(protocol.session_high, start)
    packet.session_low = read(protocol.session_low, start)
    if protocol.numbers_messages:
        count = read(protocol.count, start)
        packet.count = 0 if count == protocol.end_count else count
    if protocol.is_rtp:
        is_control = FIRST_RTCP <= raw.load8(start + 1) <= LAST_RTCP
        return raw.load8(start) >> 6 == RTP_VERSION and not is_control
    return raw.below(packet.count, packet.length + 1)


@inline
def _rtp_payload(start: int, end: int) -> tuple[int, int]:
    """RFC 3550, 5.1: after the contributing sources and the extension, and before the padding."""
    first = raw.load8(start)
    at = start + RTP_HEADER + 4 * (first & 15)
    if first & 0x10:
        at += 4 + 4 * raw.load_be16(at + 2)
    if first & 0x20:
        end = end - raw.load8(end - 1) if raw.load8(end - 1) else start
    return at, end


@inline
def _describe(message: Message, at: int, timestamp: int, sequence: int, rest: int) -> None:
    """`rest` is its last word: the length, the line and the way back."""
    message.offset, message.timestamp, message.sequence = at, timestamp, sequence
    raw.store64(address_of(message) + _REST, rest)


@inline
def _walk(protocol: Protocol, packet: Arrival, skip: int, messages: int, is_usual: bool) -> int:
    """All that it needs is read first, since any store might change it for all that LLVM knows."""
    field, start, timestamp, line = protocol.length, packet.payload, packet.timestamp, packet.line
    prefix, covered = 2 if is_usual else field.offset + field.bits // 8, protocol.length_covers
    at, end, is_big = start + protocol.header, start + packet.length, field.is_big
    step, sequence, count, wanted = protocol.numbers_messages, packet.sequence, 0, -1
    if protocol.count.bits:
        wanted = packet.count if step else read(protocol.count, start)
    while count != wanted and at + prefix <= end:
        if is_usual:
            length = (raw.load_be16(at) if is_big else raw.load16(at)) - covered
        else:
            length = read(field, at) - covered
        at += prefix
        if not raw.below(length, end - at + 1):
            return LIES
        if count >= skip:
            rest = length | line << 16 | (at - start) << 32
            _describe(Message.at(messages, count - skip), at, timestamp, sequence, rest)
        at += length
        sequence += step
        count += 1
    return count - skip if (count == wanted if protocol.count.bits else at == end) else LIES


@inline
def split(protocol: Protocol, packet: Arrival, skip: int, messages: int) -> int:
    """Describe all but its first `skip` messages. Returns how many, or LIES."""
    if protocol.length.bits == 16 and not protocol.length.offset:
        return _walk(protocol, packet, skip, messages, True)
    if protocol.length.bits:
        return _walk(protocol, packet, skip, messages, False)
    at, end = packet.payload + protocol.header, packet.payload + packet.length
    if protocol.is_rtp:
        at, end = _rtp_payload(packet.payload, end)
    rest = end - at | packet.line << 16 | (at - packet.payload) << 32
    _describe(Message.at(messages), at, packet.timestamp, packet.sequence, rest)
    return 1 if at <= end else LIES
