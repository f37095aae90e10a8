"""Compiled questions about addresses, and the hash of a flow."""

from typing import Final

from tiled.abi import formats as f
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline

_MIX_A: Final = 0x9E3779B97F4A7C15 - (1 << 64)
_MIX_B: Final = 0x2545F4914F6CDD1D


@inline
def mapped(address: int) -> int:
    """The low word of an IPv4 address as `load32` reads it."""
    return f.V4_MAPPED | address << 32


@inline
def unmapped(low: int) -> int:
    return raw.shift_right(low, 32)


@inline
def is_ipv4(high: int, low: int) -> bool:
    return (high == 0) & (low & 0xFFFFFFFF == f.V4_MAPPED)


@inline
def is_multicast(high: int, low: int) -> bool:
    if is_ipv4(high, low):
        return unmapped(low) & 0xF0 == 0xE0
    return high & 0xFF == 0xFF


@inline
def is_loopback(high: int, low: int) -> bool:
    if is_ipv4(high, low):
        return unmapped(low) & 0xFF == 127
    return (high == 0) & (low == f.V6_LOOPBACK_LOW)


@inline
def is_link_local(high: int) -> bool:
    return high & 0xC0FF == 0x80FE


@inline
def source_of(ip: int, six: bool) -> tuple[int, int]:
    if six:
        return raw.load64(ip + f.IPV6_SOURCE), raw.load64(ip + f.IPV6_SOURCE + 8)
    return 0, mapped(raw.load32(ip + f.IPV4_SOURCE))


@inline
def destination_of(ip: int, six: bool) -> tuple[int, int]:
    if six:
        return raw.load64(ip + f.IPV6_DESTINATION), raw.load64(ip + f.IPV6_DESTINATION + 8)
    return 0, mapped(raw.load32(ip + f.IPV4_DESTINATION))


@inline
def ends_of(payload: int, ip: int, six: bool, interface: int) -> tuple[int, int, int, int, int]:
    """A datagram's source and destination, and then their ports and scope as a `Send` has them."""
    high, low = source_of(ip, six)
    local_high, local_low = destination_of(ip, six)
    ports = raw.load_be32(payload - f.UDP)
    scope = interface if is_link_local(high) | is_link_local(local_high) else 0
    return high, low, local_high, local_low, ports >> 16 | (ports & 0xFFFF) << 16 | scope << 32


@inline
def tos_of(ip: int, six: bool) -> int:
    return raw.load_be16(ip) >> 4 & 0xFF if six else raw.load8(ip + f.IPV4_TOS)


@inline
def flow_hash(high: int, low: int, ports: int) -> int:
    """32 well-mixed bits."""
    mixed = (high * _MIX_B + low) * _MIX_A
    mixed = (mixed ^ raw.shift_right(mixed, 32) ^ ports) * _MIX_B
    mixed = (mixed ^ raw.shift_right(mixed, 29)) * _MIX_A
    return raw.shift_right(mixed, 32)


@inline
def pick(hashed: int, count: int) -> int:
    """One of `count`, by a 32-bit hash, with no division."""
    return hashed * count >> 32
