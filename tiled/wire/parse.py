"""Finds the UDP datagram in a frame, and refuses what the kernel would refuse.

Nothing here reads more than 64 bytes past the end of a frame.
"""

from typing import Final, NamedTuple

from tiled.abi import formats as f
from tiled.abi.parsed import (
    BAD_CHECKSUM,
    BAD_SOURCE,
    BAD_TUNNEL,
    FRAGMENT,
    MALFORMED,
    SOUND,
    UNFINISHED,
    Parsed,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.wire.addresses import is_ipv4, is_loopback, is_multicast, source_of
from tiled.wire.checksum import is_intact, sum_addresses, sum_bytes, sum_plain_ipv4
from tiled.wire.options import A_FRAGMENT, find_udp_in_ipv6, ipv4_options_are_sound

MAX_IP_HEADERS: Final = 240  # so that a slot can say in one byte where they start
_PLAIN_IPV4: Final = f.IPV4_PLAIN << 16 | 0x0008  # the Ethernet type and the byte after it
_PLAIN_IPV6: Final = 0x60 << 16 | 0xDD86
_WHOLE_UDP_MASK: Final = 0xFF00FF3F  # of the fragment field, the TTL and the protocol


class Pattern(NamedTuple):
    start: int  # the Ethernet type, and the first two bytes of the IP header
    addresses: tuple[int, int, int, int]
    port: int


@inline
def is_ordinary_source(ip: int, six: bool) -> bool:
    if six:
        return raw.below(raw.load8(ip + f.IPV6_SOURCE) - 1, 254)
    source = raw.load32(ip + f.IPV4_SOURCE)
    first, is_own = source & 0xFF, source == raw.load32(ip + f.IPV4_DESTINATION)
    return raw.below(first - 1, 223) and first != 127 and not is_own


@inline
def _addresses(ip: int, six: bool) -> tuple[int, int, int, int]:
    """For IPv6 the source's words and the destination's; for IPv4 one word with both."""
    if not six:
        return raw.load64(ip + f.IPV4_SOURCE), 0, 0, 0
    at = ip + f.IPV6_SOURCE
    return raw.load64(at), raw.load64(at + 8), raw.load64(at + 16), raw.load64(at + 24)


@inline
def pattern_of(frame: int, six: bool) -> Pattern:
    """What the frames that follow must have, to share this one's look-up."""
    ip = frame + f.ETHERNET
    port = raw.load16(ip + (f.IPV6 if six else f.IPV4) + f.UDP_DESTINATION)
    return Pattern(raw.load32(frame + f.ETHERNET_TYPE), _addresses(ip, six), port)


@inline
def _is_plain(frame: int, six: bool) -> bool:
    start = raw.load32(frame + f.ETHERNET_TYPE)
    return start & 0xF0FFFF == _PLAIN_IPV6 if six else start & 0xFFFFFF == _PLAIN_IPV4


@inline
def starts_a_run(frame: int, six: bool) -> bool:
    """Whether it may be the usual kind of frame: untagged, with no options. Else ask `parse`."""
    return _is_plain(frame, six) and is_ordinary_source(frame + f.ETHERNET, six)


@inline
def _is_whole_udp(ip: int, six: bool) -> bool:
    if six:
        has_checksum = raw.load16(ip + f.IPV6 + f.UDP_CHECKSUM) != 0
        return raw.load8(ip + f.IPV6_NEXT) == f.PROTOCOL_UDP and has_checksum
    return raw.load32(ip + f.IPV4_FRAGMENT) & _WHOLE_UDP_MASK == f.PROTOCOL_UDP << 24


@inline
def length_in_run(frame: int, length: int, six: bool, pattern: Pattern, any_source: bool) -> int:
    """The payload's length if the frame is sound, but for its checksums, and like the pattern.

    Else below 0. The pattern is that of a frame that `starts_a_run`.
    """
    ip = frame + f.ETHERNET
    udp = ip + (f.IPV6 if six else f.IPV4)
    if raw.unlikely(raw.load32(frame + f.ETHERNET_TYPE) != pattern.start):
        return -1
    if raw.unlikely(raw.load16(udp + f.UDP_DESTINATION) != pattern.port):
        return -1
    found, wanted = _addresses(ip, six), pattern.addresses
    if raw.unlikely(found != wanted):
        elsewhere = (
            (found[2] ^ wanted[2]) | (found[3] ^ wanted[3]) if six else (found[0] ^ wanted[0]) >> 32
        )
        if elsewhere or not any_source or not is_ordinary_source(ip, six):
            return -1
    return _length_of_whole(ip, six, frame + length)


@inline
def length_if_usual(frame: int, length: int, ip: int, six: bool) -> int:
    """The same but for its source, of a frame that is like no other. `ip` may follow a tag."""
    if raw.unlikely(not _is_plain(ip - f.ETHERNET, six)):
        return -1
    return _length_of_whole(ip, six, frame + length)


@inline
def _length_of_whole(ip: int, six: bool, end: int) -> int:
    udp = ip + (f.IPV6 if six else f.IPV4)
    if raw.unlikely(not _is_whole_udp(ip, six)):
        return -1
    total = raw.load_be16(ip + f.IPV6_LENGTH) if six else raw.load_be16(ip + f.IPV4_LENGTH) - f.IPV4
    if raw.unlikely(udp + total > end):
        return -1
    if raw.unlikely(raw.load_be16(udp + f.UDP_LENGTH) != total):
        return -1
    return total - f.UDP


@inline
def check_udp(ip: int, six: bool, udp: int, length: int, may_be_unfinished: bool) -> int:
    """The verdict on the checksum of a datagram with `length` bytes of payload."""
    checksum = raw.load16(udp + f.UDP_CHECKSUM)
    if checksum == 0:
        return BAD_CHECKSUM if six else SOUND
    pseudo = sum_addresses(ip, six) + raw.swap16(f.UDP + length)
    if may_be_unfinished and is_intact(pseudo + (checksum ^ 0xFFFF)):
        return UNFINISHED
    return SOUND if is_intact(pseudo + sum_bytes(udp, f.UDP + length)) else BAD_CHECKSUM


@inline
def plain_ipv4_header_is_intact(ip: int) -> bool:
    return is_intact(sum_plain_ipv4(ip))


@routine
def _check_ipv4(ip: int, end: int) -> int:
    header = 4 * (raw.load8(ip) & 0xF)
    if raw.load8(ip) >> 4 != 4 or header < f.IPV4:
        return MALFORMED
    if not header <= raw.load_be16(ip + f.IPV4_LENGTH) <= end - ip:
        return MALFORMED
    if not is_intact(sum_bytes(ip, header)):
        return BAD_CHECKSUM
    if raw.load_be16(ip + f.IPV4_FRAGMENT) & f.IS_FRAGMENT:
        return FRAGMENT
    source, destination = raw.load_be32(ip + f.IPV4_SOURCE), raw.load_be32(ip + f.IPV4_DESTINATION)
    if source == 0:  # a host that has no address yet may speak to its own link
        if destination != 0xFFFFFFFF and destination >> 8 != 0xE00000:
            return BAD_SOURCE
    elif (source >> 28 == 0xE) | (source == 0xFFFFFFFF) | (source >> 24 == 127):
        return BAD_SOURCE
    if source == destination:
        return BAD_SOURCE
    return SOUND if ipv4_options_are_sound(ip + f.IPV4, ip + header) else MALFORMED


@inline
def _parse_ip(kind: int, ip: int, end: int, found: Parsed, may_be_unfinished: bool) -> int:
    six = kind == f.TYPE_IPV6
    if six:
        if raw.load8(ip) >> 4 != 6 or ip + f.IPV6 + raw.load_be16(ip + f.IPV6_LENGTH) > end:
            return MALFORMED
        end = ip + f.IPV6 + raw.load_be16(ip + f.IPV6_LENGTH)
        high, low = source_of(ip, True)
        if is_ipv4(high, low) or is_multicast(high, low) or is_loopback(high, low):
            return BAD_SOURCE
        udp = find_udp_in_ipv6(ip, end)
        if udp < 0:
            return FRAGMENT if udp == A_FRAGMENT else MALFORMED
    else:
        verdict = _check_ipv4(ip, end) if kind == f.TYPE_IPV4 else MALFORMED
        if verdict != SOUND:
            return verdict
        if raw.load8(ip + f.IPV4_PROTOCOL) != f.PROTOCOL_UDP:
            return MALFORMED
        end = ip + raw.load_be16(ip + f.IPV4_LENGTH)
        udp = ip + 4 * (raw.load8(ip) & 0xF)

    length = raw.load_be16(udp + f.UDP_LENGTH)
    if not f.UDP <= length <= end - udp or udp - ip > MAX_IP_HEADERS:
        return MALFORMED
    found.ip, found.six, found.udp, found.length = ip, six, udp, length - f.UDP
    return check_udp(ip, six, udp, length - f.UDP, may_be_unfinished)


@routine
def parse(frame: int, length: int, found: Parsed, may_be_unfinished: bool) -> int:
    """Any frame: tagged, tunnelled, with options. Verifies every checksum. Returns a verdict."""
    kind, ip, end = raw.load_be16(frame + f.ETHERNET_TYPE), frame + f.ETHERNET, frame + length
    found.vlan = found.outer = 0
    if kind == f.TYPE_VLAN:
        found.vlan, kind = raw.load_be16(ip) & 0xFFF, raw.load_be16(ip + 2)
        ip += f.VLAN_TAG
    if kind == f.TYPE_IPV4 and raw.load8(ip + f.IPV4_PROTOCOL) == f.PROTOCOL_GRE:
        verdict = _check_ipv4(ip, end)
        if verdict != SOUND:
            return verdict
        end, gre = ip + raw.load_be16(ip + f.IPV4_LENGTH), ip + 4 * (raw.load8(ip) & 0xF)
        flags, kind = raw.load_be16(gre), raw.load_be16(gre + 2)
        found.outer, found.key = ip, raw.load_be32(gre + f.GRE) if flags else -1
        ip = gre + f.GRE + (4 if flags else 0)
        if flags & ~f.GRE_HAS_KEY or ip > end:
            return BAD_TUNNEL
    return _parse_ip(kind, ip, end, found, may_be_unfinished)
