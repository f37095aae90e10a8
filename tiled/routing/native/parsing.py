"""Compiled: RTM_NEWROUTE and RTM_DELROUTE messages, of which a dump may hold millions."""

from socket import AF_INET, AF_INET6
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import I32, U8, U16, U32, Layout, address_of
from tiled.routing.layout import (
    IPV4,
    IPV6,
    MAPPED,
    MAX_HOPS,
    OVERSHADOWS,
    UNKNOWN_HOPS,
    UNMODELLED,
    FibInfo,
    Hop,
    Message,
)
from tiled.routing.native.reading import mix

# From linux/rtnetlink.h.
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PRIORITY, RTA_PREFSRC = 1, 4, 5, 6, 7
RTA_METRICS, RTA_MULTIPATH, RTA_FLOW, RTA_CACHEINFO, RTA_TABLE = 8, 9, 11, 12, 15
RTA_VIA, RTA_PREF, RTA_PAD, RTA_NH_ID = 18, 20, 24, 30
RTAX_LOCK, RTAX_MTU, RTAX_HOPLIMIT = 1, 2, 10
RTNH_F_DEAD, RTNH_F_ONLINK, RTM_F_CLONED = 1, 4, 0x200
NLA_TYPE_MASK: Final = 0x3FFF
FAMILY4, FAMILY6 = int(AF_INET), int(AF_INET6)

PARSED, IGNORED, MALFORMED = range(3)


class RouteHeader(Layout):  # struct rtmsg
    family: U8
    length: U8
    source_length: U8
    tos: U8
    table: U8
    protocol: U8
    scope: U8
    type: U8
    flags: U32


class HopHeader(Layout):  # struct rtnexthop
    size: U16
    flags: U8
    extra_weight: U8
    link: U32


class CacheInfo(Layout):  # the start of struct rta_cacheinfo
    users: U32
    last_use: U32
    expires: I32


@inline
def attribute(start: int, end: int) -> tuple[int, int, int, int]:
    """Its type, content and size, and where the next starts. The size is -1 if it does not fit."""
    size = raw.load16(start) if end - start >= 4 else 0
    if size < 4 or size > end - start:
        return 0, 0, -1, end
    return raw.load16(start + 2) & NLA_TYPE_MASK, start + 4, size - 4, start + ((size + 3) & -4)


@inline
def address_bytes(family: int) -> int:
    return 4 if family == IPV4 else 16


@inline
def read_address(content: int, size: int) -> tuple[int, int]:
    if size == 4:
        return 0, MAPPED | raw.load_be32(content)
    return raw.load_be64(content), raw.load_be64(content + 8)


@routine
def digest_of(state: int, kind: int, content: int, size: int) -> int:
    state = mix(state, kind)
    for position in range(size):
        state = mix(state, raw.load8(content + position))
    return state


@routine
def read_hop_attribute(message: Message, hop: Hop, kind: int, content: int, size: int) -> bool:
    if kind == RTA_GATEWAY:
        if size != address_bytes(message.family):
            return False
        hop.high, hop.low = read_address(content, size)
    elif kind == RTA_VIA:
        if size != 2 + 16:
            return False
        hop.high, hop.low = read_address(content + 2, 16)
    else:
        message.fib_info.digest = digest_of(message.fib_info.digest, kind, content, size)
        if kind != RTA_FLOW:  # an encapsulation, or something newer than this code
            message.fib_info.flags |= UNMODELLED
    return True


@inline
def start_hop(message: Message, link: int, weight: int, flags: int) -> Hop:
    hop = message.hops[message.fib_info.hops]
    hop.high, hop.low, hop.link, hop.weight, hop.dead = 0, 0, link, weight, flags & RTNH_F_DEAD
    message.fib_info.hops += 1
    if message.family == IPV4:
        message.fib_info.digest = mix(message.fib_info.digest, flags & RTNH_F_ONLINK)
    return hop


@routine
def read_hops(message: Message, start: int, end: int) -> bool:
    message.fib_info.hops, message.multipath = 0, 1
    while start < end:
        header = HopHeader.at(start)
        if end - start < HopHeader.SIZE or not HopHeader.SIZE <= header.size <= end - start:
            return False
        if message.fib_info.hops == MAX_HOPS:
            message.fib_info.flags |= UNMODELLED | UNKNOWN_HOPS
            return True
        hop = start_hop(message, header.link, header.extra_weight + 1, header.flags)
        position = start + HopHeader.SIZE
        while position < start + header.size:
            kind, content, size, position = attribute(position, start + header.size)
            if size < 0 or not read_hop_attribute(message, hop, kind, content, size):
                return False
        start += (header.size + 3) & -4
    return message.fib_info.hops > 0


@routine
def read_metrics(message: Message, start: int, end: int) -> bool:
    fib_info = message.fib_info
    fib_info.digest = digest_of(fib_info.digest, RTA_METRICS, start, end - start)
    while start < end:
        kind, content, size, start = attribute(start, end)
        if size < 0:
            return False
        value = raw.load32(content) if size == 4 else 0
        if kind == RTAX_MTU:
            fib_info.mtu = min(value, 0xFFFF)
        elif kind == RTAX_HOPLIMIT:
            fib_info.ttl = value
        elif kind == RTAX_LOCK and value >> RTAX_MTU & 1 and message.family == IPV4:
            fib_info.flags |= UNMODELLED  # the kernel sends these without "don't fragment"
    return True


@inline
def read_attribute(message: Message, kind: int, content: int, size: int) -> bool:
    fib_info = message.fib_info
    if kind in (RTA_DST, RTA_PREFSRC):
        if size != address_bytes(message.family):
            return False
        high, low = read_address(content, size)
        if kind == RTA_PREFSRC:
            fib_info.source_high, fib_info.source_low = high, low
        else:
            message.high, message.low = (low << 32, 0) if size == 4 else (high, low)
    elif kind in (RTA_TABLE, RTA_PRIORITY, RTA_OIF, RTA_NH_ID):
        if size != 4:
            return False
        if kind == RTA_TABLE:
            message.table = raw.load32(content)
        elif kind == RTA_PRIORITY:
            message.metric = raw.load32(content)
        elif kind == RTA_OIF:
            message.hops[0].link = raw.load32(content)
        else:
            fib_info.nexthop = raw.load32(content)
    elif kind == RTA_METRICS:
        return read_metrics(message, content, content + size)
    elif kind == RTA_CACHEINFO:
        message.expires = CacheInfo.at(content).expires if size >= CacheInfo.SIZE else 0
    elif kind == RTA_PREF:
        fib_info.preference = (raw.load8(content) & 3) ^ 2 if size else 0  # IPV6_DECODE_PREF
    elif fib_info.nexthop or kind == RTA_PAD:
        pass  # the kernel repeats the next-hop object, which we hold as a record
    elif kind == RTA_MULTIPATH:
        return read_hops(message, content, content + size)
    else:
        return read_hop_attribute(message, message.hops[0], kind, content, size)
    return True


@routine
def parse_route(message: Message, start: int, end: int) -> int:
    """Fill in `message` from the bytes after a netlink header."""
    header = RouteHeader.at(start)
    if end - start < RouteHeader.SIZE:
        return MALFORMED
    if (header.family != FAMILY4 and header.family != FAMILY6) or header.flags & RTM_F_CLONED:
        return IGNORED
    message.family = IPV4 if header.family == FAMILY4 else IPV6
    message.table, message.length, message.tos = header.table, header.length, header.tos
    message.high = message.low = message.metric = message.multipath = message.expires = 0
    fib_info = message.fib_info
    raw.fill(address_of(fib_info), 0, FibInfo.SIZE)
    fib_info.type, fib_info.scope = header.type, header.scope
    start_hop(message, 0, 1, header.flags)

    position = start + RouteHeader.SIZE
    while position < end:
        kind, content, size, position = attribute(position, end)
        if size < 0 or not read_attribute(message, kind, content, size):
            return MALFORMED
    if message.length > 8 * address_bytes(message.family) or message.table == 0:
        return MALFORMED
    fib_info.digest = mix(fib_info.digest, header.protocol)
    if fib_info.nexthop:
        fib_info.hops = 0
    if header.source_length or message.expires < 0:
        fib_info.flags |= OVERSHADOWS  # an expired route may be renewed without a message
    return PARSED
