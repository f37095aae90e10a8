"""Finds the UDP datagram in a captured frame.

Unlike the tile's parser it takes any link and any tunnel that it can undo, and checks no checksum
of a whole frame: a capture made on the sending host has those that were left to the card.
"""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.layout import AFTER_LOSS, CHUNK_SHIFT, IPV6, TO_MANY, Ring, Slot
from tiled.captures import layout as c
from tiled.captures.layout import BY_VERSION, Reader
from tiled.captures.native.choosing import choose_frame, is_copy, is_wanted
from tiled.captures.native.fragments import reassemble
from tiled.captures.native.links import (
    BRIDGED,
    MPLS,
    TUNNEL_PORTS,
    after_gre,
    after_header,
    after_link,
    inside_udp,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.wire.addresses import destination_of, is_multicast
from tiled.wire.checksum import fold, sum_addresses, sum_bytes

HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, OPTIONS = 0, 43, 44, 51, 60
IP_IN_IP, IPV6_IN_IP, ETHER_IP, MPLS_IN_IP, ETHERNET_IN_IP = 4, 41, 97, 137, 143
BROADCAST_LOW: Final = f.V4_MAPPED | -1 << 32
NESTED_FRAGMENTS: Final = 2  # a tunnel's packets, and those inside


@inline
def _publish(reader: Reader, frame: int, ip: int, six: bool, udp: int, end: int) -> int:
    """`frame` is 0 if it needs an Ethernet header. A record's own header leaves room for that."""
    high, low = destination_of(ip, six)
    if not is_wanted(reader, ip, six, raw.load_be16(udp + f.UDP_DESTINATION)):
        return c.FILTERED
    if reader.place and is_copy(reader, ip, six, udp, end, False):
        return c.COPY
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
    slot.flags |= reader.after_loss * AFTER_LOSS
    reader.head, reader.after_loss = reader.head + 1, 0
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
def _has_bad_checksum(ip: int, six: bool, udp: int, end: int) -> bool:
    """No card finishes the checksum of a datagram in fragments, so a wrong one shows a splice."""
    pseudo_header = sum_addresses(ip, six) + raw.load16(udp + f.UDP_LENGTH)
    is_wrong = fold(pseudo_header + sum_bytes(udp, end - udp)) != 0xFFFF
    return is_wrong and raw.load16(udp + f.UDP_CHECKSUM) != 0


@inline
def _inside_ip(protocol: int, at: int) -> tuple[int, int]:
    if protocol == f.PROTOCOL_GRE:
        return after_gre(at)
    if protocol in (ETHER_IP, ETHERNET_IN_IP):
        return BRIDGED, at + 2 * (protocol == ETHER_IP)
    if protocol in (IP_IN_IP, IPV6_IN_IP):
        return BY_VERSION, at
    return MPLS[0] if protocol == MPLS_IN_IP else ~(c.IP_PROTOCOL + protocol), at


@inline
def _may_be_tunnel(reader: Reader, port: int) -> bool:
    """Whoever names the port wants the tunnel's own packets, as did a recorded channel."""
    return (
        port in TUNNEL_PORTS and not reader.is_ours and not (reader.has_ports & reader.ports[port])
    )


@inline
def _find(reader: Reader, kind: int, frame: int, at: int, end: int, too_short: int) -> int:
    joined = joined_ip = 0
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
        has_offset = raw.load_be16(ip + f.IPV4_FRAGMENT) & f.IS_FRAGMENT != 0
        if protocol == FRAGMENT if six else has_offset:
            if ip_end > end or at + 8 * six > ip_end or joined == NESTED_FRAGMENTS:
                return too_short if ip_end > end else c.MALFORMED
            if reader.place and is_copy(reader, ip, six, at, ip_end, True):
                return c.COPY
            at, end = reassemble(reader, ip, six, at, ip_end)
            if not at:
                return end
            frame, joined, joined_ip, too_short = 0, joined + 1, at, c.MALFORMED
            continue
        protocol, at = _after_extensions(protocol, at, min(end, ip_end), six)
        if protocol != f.PROTOCOL_UDP:
            end = min(end, ip_end)
            kind, at = _inside_ip(protocol, min(at, end))
            continue
        if at + f.UDP > end:
            return too_short
        udp, port = at, raw.load_be16(at + f.UDP_DESTINATION)
        udp_end = udp + raw.load_be16(udp + f.UDP_LENGTH)
        if not udp + f.UDP <= udp_end <= ip_end:
            return c.MALFORMED
        if raw.unlikely(ip == joined_ip) and _has_bad_checksum(ip, six, udp, udp_end):
            return c.BAD_CHECKSUM
        kind = -1
        if raw.unlikely(_may_be_tunnel(reader, port)):
            kind, at = inside_udp(port, udp + f.UDP, min(end, udp_end))
        if kind < 0:
            return too_short if udp_end > end else _publish(reader, frame, ip, six, udp, udp_end)
        end = min(end, udp_end)
    if kind >= 0:
        return too_short
    reader.passed_over[~kind] += 1
    return c.UNKNOWN_LINK if c.LINK_TYPE <= ~kind < c.PPP_PROTOCOL else c.NOT_UDP


@routine
def offer_frame(reader: Reader, number: int, frame: int, length: int, original: int) -> None:
    """`number` is its interface's. This may read a few bytes past it, and makes nothing of them."""
    interface = reader.interfaces[number]
    link, verdict = interface.link, choose_frame(reader, interface, number, frame)
    interface.packets += 1
    reader.first_timestamp = reader.first_timestamp or reader.timestamp
    if verdict == c.DATAGRAM:
        too_short, end = c.TRUNCATED if length < original else c.MALFORMED, frame + length
        if link in c.PKTAP and 12 <= raw.load32(frame) <= length:  # macOS's, around the real link
            link, frame = raw.load32(frame + 8), frame + raw.load32(frame)
        elif link == c.PPI and 8 <= raw.load16(frame + 2) <= length:
            link, frame = raw.load32(frame + 4), frame + raw.load16(frame + 2)
        kind, at = after_link(link, frame)
        verdict = _find(reader, kind, frame * (link == c.ETHERNET), at, end, too_short)
    reader.counts[verdict] += 1
