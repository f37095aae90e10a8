"""Writes headers. Lengths and checksums are set apart, so that the rest can be a template."""

from tiled.abi import formats as f
from tiled.abi.formats import Words
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.wire.addresses import destination_of, source_of, tos_of, unmapped
from tiled.wire.checksum import fold, sum_plain_ipv4

DEFAULT_TTL = 64


@inline
def write_ipv4(
    ip: int, source: int, destination: int, protocol: int, tos: int, ttl: int, fragment: int
) -> None:
    raw.store32(ip, f.IPV4_PLAIN | tos << 8)
    raw.store32(ip + 4, raw.swap16(fragment) << 16)
    raw.store32(ip + f.IPV4_TTL, ttl | protocol << 8)
    raw.store32(ip + f.IPV4_SOURCE, source)
    raw.store32(ip + f.IPV4_DESTINATION, destination)


@inline
def write_ip(
    ip: int, six: bool, source: Words, destination: Words, tos: int, ttl: int, extra: int
) -> int:
    """An IP header for UDP, and the type field in front of it. Returns where UDP starts.

    `extra` is IPv4's fragment field, or IPv6's flow label.
    """
    if not six:
        raw.store_be16(ip - 2, f.TYPE_IPV4)
        ends = unmapped(source[1]), unmapped(destination[1])
        write_ipv4(ip, ends[0], ends[1], f.PROTOCOL_UDP, tos, ttl, extra)
        return ip + f.IPV4
    raw.store_be16(ip - 2, f.TYPE_IPV6)
    raw.store_be32(ip, 6 << 28 | tos << 20 | extra)
    raw.store_be32(ip + f.IPV6_LENGTH, f.PROTOCOL_UDP << 8 | ttl)
    raw.store64(ip + f.IPV6_SOURCE, source[0])
    raw.store64(ip + f.IPV6_SOURCE + 8, source[1])
    raw.store64(ip + f.IPV6_DESTINATION, destination[0])
    raw.store64(ip + f.IPV6_DESTINATION + 8, destination[1])
    return ip + f.IPV6


@inline
def write_udp(udp: int, source_port: int, destination_port: int, length: int) -> None:
    raw.store_be64(udp, source_port << 48 | destination_port << 32 | length << 16)


@inline
def finish_ipv4(ip: int, length: int) -> None:
    """Set the length and the checksum of a header in which both are 0."""
    total = sum_plain_ipv4(ip) + raw.swap16(length)
    raw.store_be16(ip + f.IPV4_LENGTH, length)
    raw.store16(ip + f.IPV4_CHECKSUM, fold(total) ^ 0xFFFF)


@inline
def write_headers_before(
    payload: int, length: int, six: bool, source: Words, destination: Words, ports: Words, tos: int
) -> int:
    """Make a frame of a datagram that had none. Returns where its IP header starts.

    Nobody told us the MACs, the TTL or the UDP checksum: they are 0, 64 and absent.
    """
    ip = payload - f.UDP - (f.IPV6 if six else f.IPV4)
    raw.fill(ip - f.ETHERNET, 0, f.ETHERNET_TYPE)
    udp = write_ip(ip, six, source, destination, tos, DEFAULT_TTL, 0 if six else f.DONT_FRAGMENT)
    write_udp(udp, ports[0], ports[1], f.UDP + length)
    if six:
        raw.store_be16(ip + f.IPV6_LENGTH, f.UDP + length)
    else:
        finish_ipv4(ip, f.IPV4 + f.UDP + length)
    return ip


@inline
def write_headers_like(payload: int, length: int, six: bool, frame: int, ip: int, was: int) -> int:
    """As `write_headers_before`, with the MACs, ends and TOS of the frame whose payload `was`."""
    ports = raw.load_be16(was - f.UDP), raw.load_be16(was - f.UDP + f.UDP_DESTINATION)
    ends = source_of(ip, six), destination_of(ip, six)
    new = write_headers_before(payload, length, six, ends[0], ends[1], ports, tos_of(ip, six))
    raw.copy(new - f.ETHERNET, frame, f.ETHERNET_TYPE)
    return new
