"""Reads a feed's packet: its header, and the messages in it."""

from typing import Final

from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Message, Packet, Protocol, SessionField
from tiled.formats.native.fields import read
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of

RTP_HEADER, RTP_VERSION = 12, 2
FIRST_RTCP, LAST_RTCP = 192, 223  # in the second byte, on a port that both share (RFC 5761)
MACH_LENGTH, MACH_TYPE, MACH_SESSION, MACH_HEADER, MACH_MESSAGE = 8, 10, 11, 12, 3
LIES: Final = -1
_REST: Final = offset_of(Message, "length")


@routine
def _read_mach(arrival: Arrival) -> bool:
    """Its number and session are its first message's, or else its last control packet's."""
    packet = arrival.packet
    at, end, count = packet.payload, packet.payload + packet.length, 0
    while at + MACH_HEADER <= end:
        length, is_message = raw.load16(at + MACH_LENGTH), raw.load8(at + MACH_TYPE) == MACH_MESSAGE
        if length < MACH_HEADER or raw.load8(at + MACH_TYPE) > MACH_MESSAGE:
            return False
        if not count:
            arrival.number, arrival.session_high = raw.load64(at), raw.load8(at + MACH_SESSION)
        elif is_message and raw.load64(at) != arrival.number + count:
            return False
        count += is_message
        at += length
    is_whole = at == end
    packet.count, packet.length = count, packet.length if count else 0
    return is_whole


@inline
def read_session(field: SessionField, start: int) -> int:
    return raw.load64(start + field.offset) & field.mask


@inline
def _kind_index(protocol: Protocol, start: int) -> int:
    kind = read(protocol.kind, start)
    for index in range(protocol.kind_count):
        if protocol.kinds[index] == kind:
            return index
    return protocol.kind_count


@inline
def read_header(protocol: Protocol, arrival: Arrival, is_simple: bool) -> bool:
    """Fill in the arrival from its bytes; a heartbeat's length becomes 0. False if it has none."""
    packet = arrival.packet
    start, length = packet.payload, packet.length
    if length < protocol.shortest:
        return False
    arrival.number = read(protocol.sequence, start)
    arrival.session_high = read_session(protocol.session_high, start)
    arrival.session_low = read_session(protocol.session_low, start)
    arrival.stream = arrival.clock = arrival.is_resent = 0
    if not is_simple:
        arrival.stream, arrival.clock = read(protocol.stream, start), read(protocol.clock, start)
        if protocol.framing == k.MACH:
            return _read_mach(arrival)
        is_rtcp = FIRST_RTCP <= raw.load8(start + 1) <= LAST_RTCP
        if protocol.framing == k.RTP and (raw.load8(start) >> 6 != RTP_VERSION or is_rtcp):
            return False
        index = _kind_index(protocol, start)
        if index < protocol.heartbeat_kinds:
            packet.length = packet.count = 0
            return True
        arrival.is_resent = index < protocol.kind_count
    if length < protocol.header:
        return False
    if protocol.count.bits:
        count = read(protocol.count, start)
    else:
        count = 0 if protocol.length.bits and length == protocol.header else 1
    if count == 0 or (count == protocol.end_count and count > 0):
        packet.length = packet.count = 0
        return True
    packet.count = count if protocol.numbers_messages else 1
    return raw.below(count, length + 1)


@inline
def _rtp_payload(start: int, end: int) -> tuple[int, int]:
    """RFC 3550, 5.1: after the contributing sources and the extension, and before the padding."""
    first = raw.load8(start)
    at = start + RTP_HEADER + 4 * (first & 15)
    if first & 0x10:
        at += 4 + 4 * raw.load_be16(at + 2) if at + 4 <= end else 4
    if first & 0x20:
        end = end - raw.load8(end - 1) if raw.load8(end - 1) else start
    return at, end


@inline
def describe(message: Message, at: int, timestamp: int, sequence: int, rest: int) -> None:
    """`rest` is its last word: the length, the line, the way back and the stream."""
    message.offset, message.timestamp, message.sequence = at, timestamp, sequence
    raw.store64(address_of(message) + _REST, rest)


@inline
def _walk(protocol: Protocol, packet: Packet, skip: int, messages: int, is_usual: bool) -> int:
    """All that it needs is read first, since any store might change it for all that LLVM knows."""
    field, start, timestamp, tags = protocol.length, packet.payload, packet.timestamp, packet.tags
    prefix, covered = 2 if is_usual else field.offset + field.size, protocol.length_covers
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
            rest = length | tags | (at - start) << 32
            describe(Message.at(messages, count - skip), at, timestamp, sequence, rest)
        at += length
        sequence += step
        count += 1
    return count - skip if (count == wanted if protocol.count.bits else at == end) else LIES


@inline
def _walk_mach(packet: Packet, skip: int, messages: int) -> int:
    """`read_header` has checked the lengths. The bounds hold even if the bytes changed since."""
    at, end, count = packet.payload, packet.payload + packet.length, 0
    while count < packet.count:
        length = raw.load16(at + MACH_LENGTH) - MACH_HEADER if at + MACH_HEADER <= end else -1
        if length < 0 or at + MACH_HEADER + length > end:
            return LIES
        is_message = raw.load8(at + MACH_TYPE) == MACH_MESSAGE
        at += MACH_HEADER
        if is_message and count >= skip:
            rest = length | packet.tags | (at - packet.payload) << 32
            message = Message.at(messages, count - skip)
            describe(message, at, packet.timestamp, packet.sequence + count, rest)
        count += is_message
        at += length
    return count - skip


@routine
def split_any(protocol: Protocol, packet: Packet, skip: int, messages: int) -> int:
    """Describe all but a packet's first `skip` messages. Returns how many, or LIES."""
    if not packet.length:
        return 0
    if protocol.framing == k.MACH:
        return _walk_mach(packet, skip, messages)
    if protocol.length.bits:
        return _walk(protocol, packet, skip, messages, False)
    at, end = packet.payload + protocol.header, packet.payload + packet.length
    if protocol.framing == k.RTP:
        at, end = _rtp_payload(packet.payload, end)
    rest = end - at | packet.tags | (at - packet.payload) << 32
    describe(Message.at(messages), at, packet.timestamp, packet.sequence, rest)
    return 1 if at <= end else LIES


@inline
def split(protocol: Protocol, packet: Packet, skip: int, messages: int) -> int:
    """As `split_any`, with the usual framing compiled into the caller. Not for a heartbeat."""
    if protocol.is_usual:
        return _walk(protocol, packet, skip, messages, True)
    return split_any(protocol, packet, skip, messages)
