"""IPv4 options and IPv6 extension headers, accepted where Linux accepts them.

The rules are those of net/ipv4/ip_options.c and net/ipv6/exthdrs.c, on a host that refuses source
routes, as hosts do by default.
"""

from typing import Final

from tiled.abi import formats as f
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

IPOPT_END, IPOPT_NOOP, IPOPT_RR, IPOPT_TIMESTAMP = 0, 1, 7, 68
IPOPT_LSRR, IPOPT_CIPSO, IPOPT_SSRR, IPOPT_RA = 131, 134, 137, 148
IPOPT_TS_TSANDADDR, IPOPT_TS_PRESPEC = 1, 3

NEXTHDR_HOP, NEXTHDR_ROUTING, NEXTHDR_FRAGMENT, NEXTHDR_DEST = 0, 43, 44, 60
TLV_PAD1, TLV_PADN, TLV_ROUTERALERT, TLV_CALIPSO = 0, 1, 5, 7
MAX_PADDING: Final = 7
MAX_TLVS: Final = 8

BAD_HEADER: Final = -1
A_FRAGMENT: Final = -2


@inline
def _record_route_is_sound(option: int, length: int) -> bool:
    pointer = raw.load8(option + 2)
    return length >= 3 and pointer >= 4 and not pointer <= length < pointer + 3


@inline
def _timestamp_is_sound(option: int, length: int) -> bool:
    pointer, flags = raw.load8(option + 2), raw.load8(option + 3)
    if length < 4 or pointer < 5:
        return False
    kind = flags & 0xF
    if pointer > length:  # full: the count of those that found no room must not overflow
        return kind == IPOPT_TS_PRESPEC or flags >> 4 != 15
    with_address = (kind == IPOPT_TS_TSANDADDR) | (kind == IPOPT_TS_PRESPEC)
    return pointer + (7 if with_address else 3) <= length


@routine
def ipv4_options_are_sound(option: int, end: int) -> bool:
    routes = timestamps = 0
    while option < end and raw.load8(option) != IPOPT_END:
        kind, length = raw.load8(option), 1
        if kind != IPOPT_NOOP:
            length = raw.load8(option + 1)
            if length < 2 or option + length > end:
                return False
        if kind == IPOPT_RR:
            routes += 1
            if routes > 1 or not _record_route_is_sound(option, length):
                return False
        elif kind == IPOPT_TIMESTAMP:
            timestamps += 1
            if timestamps > 1 or not _timestamp_is_sound(option, length):
                return False
        refused = (kind == IPOPT_LSRR) | (kind == IPOPT_SSRR) | (kind == IPOPT_CIPSO)
        if refused or (kind == IPOPT_RA and length < 4):
            return False
        option += length
    return True


@inline
def _tlvs_are_sound(option: int, end: int, hop_by_hop: bool) -> bool:
    padding = count = 0
    while option < end:
        kind = raw.load8(option)
        length = 1 if kind == TLV_PAD1 else raw.load8(option + 1) + 2
        if option + length > end:
            return False
        if kind <= TLV_PADN:
            padding += length
            for at in range(option + 2, option + length):
                if raw.load8(at):
                    return False
        else:
            padding = 0
            count += 1
            if kind >> 6:  # "discard the packet if you do not know this option"
                return False
            if hop_by_hop and (kind == TLV_CALIPSO or (kind == TLV_ROUTERALERT and length != 4)):
                return False
        if padding > MAX_PADDING or count > MAX_TLVS:
            return False
        option += length
    return True


@routine
def find_udp_in_ipv6(ip: int, end: int) -> int:
    """Where the UDP header starts; else BAD_HEADER or A_FRAGMENT."""
    kind, header = raw.load8(ip + f.IPV6_NEXT), ip + f.IPV6
    while kind != f.PROTOCOL_UDP:
        if header + 8 > end:
            return BAD_HEADER
        after = header + (8 if kind == NEXTHDR_FRAGMENT else 8 * raw.load8(header + 1) + 8)
        if after > end:
            return BAD_HEADER
        if kind == NEXTHDR_FRAGMENT:
            if raw.load_be16(header + 2) & 0xFFF9:
                return A_FRAGMENT
        elif kind == NEXTHDR_ROUTING:
            if raw.load8(header + 3):  # segments left
                return BAD_HEADER
        elif kind == NEXTHDR_DEST or (kind == NEXTHDR_HOP and header == ip + f.IPV6):
            if not _tlvs_are_sound(header + 2, after, kind == NEXTHDR_HOP):
                return BAD_HEADER
        else:
            return BAD_HEADER
        kind, header = raw.load8(header), after
    return header
