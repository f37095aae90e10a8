"""Finds the UDP datagram in a captured frame.

Unlike the tile's parser it takes any link and any tunnel that it can undo, and checks no checksum:
a capture made on the sending host has those that were left to the card.
"""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.layout import CHUNK_SHIFT, IPV6, TO_MANY, Ring, Slot
from tiled.captures import layout as c
from tiled.captures.layout import Reader, Wanted
from tiled.captures.native.fragments import reassemble
from tiled.captures.native.links import BY_VERSION, after_gre, after_header, after_link
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.wire.addresses import destination_of, is_multicast

HOP_BY_HOP, IP_IN_IP, IPV6_IN_IP, ROUTING, FRAGMENT, AUTHENTICATION, OPTIONS = (
    0,
    4,
    41,
    43,
    44,
    51,
    60,
)
BROADCAST_LOW: Final = f.V4_MAPPED | -1 << 32


@inline
def _is_wanted(reader: Reader, high: int, low: int, port: int) -> bool:
    for index in range(reader.group_count):
        group = Wanted.at(reader.groups, index)
        is_its_port = group.port == port if group.port else reader.ports[port] != 0
        if group.low == low and group.high == high and is_its_port:
            return True
    return reader.group_count == 0 and reader.ports[port] != 0


@inline
def _publish(reader: Reader, frame: int, ip: int, six: bool, udp: int) -> int:
    """`frame` is 0 if it needs an Ethernet header. A record's own header leaves room for that."""
    high, low = destination_of(ip, six)
    if not _is_wanted(reader, high, low, raw.load_be16(udp + f.UDP_DESTINATION)):
        return c.FILTERED
    payload = udp + f.UDP
    if payload - ip > 0xFF:  # too far for a slot, so the extension headers go
        raw.move(udp - (f.IPV6 if six else f.IPV4), ip, f.IPV6 if six else f.IPV4)
        frame, ip = 0, udp - (f.IPV6 if six else f.IPV4)
    if not frame or payload - frame > 0x1000:
        frame = ip - f.ETHERNET
        raw.fill(frame, 0, f.ETHERNET_TYPE)
        raw.store_be16(ip - 2, f.TYPE_IPV6 if six else f.TYPE_IPV4)
    slot = Slot.at(reader.ring + Ring.SIZE, reader.head & (c.SLOTS - 1))
    slot.timestamp, slot.length = reader.timestamp, raw.load_be16(udp + f.UDP_LENGTH) - f.UDP
    slot.chunk = (frame - reader.ring) >> CHUNK_SHIFT
    slot.payload = payload - reader.ring - (slot.chunk << CHUNK_SHIFT)
    slot.frame_back, slot.ip_back = payload - frame, payload - ip
    slot.flags = six * IPV6 | (is_multicast(high, low) or low == BROADCAST_LOW) * TO_MANY
    reader.head += 1
    return c.DATAGRAM


@inline
def _ip_header(ip: int, six: bool) -> tuple[int, int, int]:
    """The next protocol, where that starts and where the packet ends; -1 if it is no header."""
    version = raw.load8(ip) >> 4
    if six:
        end = ip + f.IPV6 + raw.load_be16(ip + f.IPV6_LENGTH)
        return raw.load8(ip + f.IPV6_NEXT) if version == 6 else -1, ip + f.IPV6, end
    at, end = ip + 4 * (raw.load8(ip) & 15), ip + raw.load_be16(ip + f.IPV4_LENGTH)
    is_sound = version == 4 and ip + f.IPV4 <= at <= end
    return raw.load8(ip + f.IPV4_PROTOCOL) if is_sound else -1, at, end


@inline
def _after_extensions(protocol: int, at: int, end: int, six: bool) -> tuple[int, int]:
    while at + 8 <= end:
        if protocol == AUTHENTICATION:
            length = 4 * (raw.load8(at + 1) + 2)
        elif six and protocol in (HOP_BY_HOP, ROUTING, OPTIONS):
            length = 8 * (raw.load8(at + 1) + 1)
        else:
            break
        protocol, at = raw.load8(at), at + length
    return protocol, at


@inline
def _find(reader: Reader, kind: int, frame: int, at: int, end: int, too_short: int) -> int:
    is_reassembled = False
    while kind >= 0 and at < end:
        if kind not in (f.TYPE_IPV4, f.TYPE_IPV6):
            kind, at = after_header(kind, at)
            continue
        ip, six = at, kind == f.TYPE_IPV6
        if ip + (f.IPV6 if six else f.IPV4) > end:
            return too_short
        protocol, at, ip_end = _ip_header(ip, six)
        if protocol < 0:
            return c.MALFORMED
        protocol, at = _after_extensions(protocol, at, min(end, ip_end) if six else at, six)
        if (
            protocol == FRAGMENT
            if six
            else raw.load_be16(ip + f.IPV4_FRAGMENT) & f.IS_FRAGMENT != 0
        ):
            if ip_end > end or is_reassembled:
                return c.MALFORMED if is_reassembled else too_short
            at, end = reassemble(reader, ip, six, at, ip_end)
            if not at:
                return end
            frame, is_reassembled, too_short = 0, True, c.MALFORMED
            continue
        protocol, at = _after_extensions(protocol, at, min(end, ip_end), six)
        if protocol == f.PROTOCOL_UDP:
            if at + f.UDP > end:
                return too_short
            udp_end = at + raw.load_be16(at + f.UDP_LENGTH)
            if not at + f.UDP <= udp_end <= ip_end:
                return c.MALFORMED
            return too_short if udp_end > end else _publish(reader, frame, ip, six, at)
        end = min(end, ip_end)
        if protocol == f.PROTOCOL_GRE and at < end:
            kind, at = after_gre(at)
        else:
            kind = BY_VERSION if protocol in (IP_IN_IP, IPV6_IN_IP) else -1
    return c.NOT_UDP if kind < 0 else too_short


@routine
def offer_frame(reader: Reader, link: int, frame: int, length: int, original: int) -> None:
    """It may read a few bytes past the frame, and makes nothing of them."""
    if link in c.PKTAP and 12 <= raw.load32(frame) <= length:  # macOS's, around the real link
        header = raw.load32(frame)
        link, frame = raw.load32(frame + 8), frame + header
        length, original = length - header, original - header
    kind, at = after_link(link, frame)
    if kind < 0:
        reader.unknown_link, verdict = link, c.UNKNOWN_LINK
    else:
        too_short = c.TRUNCATED if length < original else c.MALFORMED
        verdict = _find(reader, kind, frame * (link == c.ETHERNET), at, frame + length, too_short)
    reader.counts[verdict] += 1
