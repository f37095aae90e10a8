"""Applies the firewall's verdicts to the fast path and the local path."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.formats import Words
from tiled.abi.frames import Frame
from tiled.abi.peers import DENIED, REDIRECTED, SIGN, Box, Entry
from tiled.abi.tile import Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.wire.addresses import destination_of, source_of
from tiled.wire.peers import (
    find_entry,
    holds,
    in_order,
    lists_peer,
    narrow_bound,
    narrow_rank,
    wide_bound,
    wide_rank,
)

SYS_WRITE: Final = syscall_number("write")

port_word = raw.stack(8)


@inline
def denied_sources(
    tile: Tile, channel: TileChannel, ip: int, six: bool, port: int, link: int
) -> int:
    """The set of sources whose frames to this address and port are dropped; 0 for none."""
    table = tile.inbound_verdicts
    if raw.likely(table == 0 or channel.bypasses_firewall != 0):
        return 0
    high, low = destination_of(ip, six)
    entry = find_entry(table, DENIED << 32 | link, high, low, port)
    return table + Box.at(table + Entry.at(entry).boxes).addresses if entry else 0


@inline
def is_denied(denied: int, ip: int, six: bool) -> bool:
    high, low = source_of(ip, six)
    return holds(denied, high, low, six)


@inline
def _source_at(frames: int, index: int, offset: int) -> int:
    return Frame.at(frames, index).start + f.ETHERNET + offset


@routine
def count_allowed_ipv4(denied: int, frames: int, limit: int) -> int:
    """Of untagged frames, up to the first that is denied. Neighbours share one search."""
    first = size = 0
    for index in range(limit):
        source = raw.load_be32(_source_at(frames, index, f.IPV4_SOURCE))
        if raw.unlikely(not raw.below(source - first, size)):
            rank = narrow_rank(denied, source)
            if rank & 1:
                return index
            first = narrow_bound(denied, rank)
            size = narrow_bound(denied, rank + 1) - first
    return limit


@routine
def count_allowed_ipv6(denied: int, frames: int, limit: int) -> int:
    """As for IPv4. What a search finds is kept as a part of one /64, and a span of whole ones."""
    subnet = first = size = first_subnet = subnets = 0
    for index in range(limit):
        at = _source_at(frames, index, f.IPV6_SOURCE)
        if raw.likely(raw.load64(at) == subnet and raw.below(raw.load_be64(at + 8) - first, size)):
            continue
        if raw.likely(raw.below(raw.load_be64(at) - first_subnet, subnets)):
            continue
        subnet, source = raw.load64(at), in_order(raw.load64(at), raw.load64(at + 8))
        rank = wide_rank(denied, source)
        if rank & 1:
            return index
        below, above = wide_bound(denied, rank), wide_bound(denied, rank + 1)
        first = below[1] ^ SIGN if below[0] == source[0] else 0
        size = (above[1] ^ SIGN if above[0] == source[0] else -1) - first
        first_subnet = (below[0] ^ SIGN) + 1
        subnets = above[0] - below[0] - 1 if above[0] != below[0] else 0
    return limit


@inline
def needs_kernel(
    tile: Tile,
    channel: TileChannel,
    question: int,
    link: int,
    ends: tuple[Words, Words],
    ports: int,
) -> bool:
    """`ends` are the channel's address and the peer's. `ports` is its port above the peer's."""
    if not tile.outbound_verdicts or channel.bypasses_firewall:
        return False
    return lists_peer(tile.outbound_verdicts, question << 32 | link, ends[0], ends[1], ports, True)


@routine
def awaits_steering(tile: Tile, channel: TileChannel, peer: Words, ports: int) -> bool:
    """Whether NAT may send this datagram elsewhere, and so must see the reply.

    Then it waits until its port receives by the kernel, and the control thread is asked for that.
    """
    if not tile.outbound_verdicts or channel.bypasses_firewall or channel.kernel_only:
        return False
    # These entries are all for any local address, so the peer stands in for ours.
    if not lists_peer(tile.outbound_verdicts, REDIRECTED << 32, peer, peer, ports, False):
        return False
    word = port_word()
    raw.store64(word, ports >> 16)
    raw.syscall(SYS_WRITE, tile.redirecting_ports, word, 8)
    return True
