"""Which channel a datagram belongs to, and the delivery of a single one."""

from typing import Final, NamedTuple

from tiled.abi import formats as f
from tiled.abi.counters import RX_SOURCE_DENIED, RX_TOO_LARGE, Counters, GroupCount
from tiled.abi.layout import (
    HEADER_ROOM,
    IPV6,
)
from tiled.abi.mmsg import HEADROOM
from tiled.abi.tile import BUCKET_BITS, Binding, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.ring.publishing import offer
from tiled.ring.run import Run, shape_of
from tiled.tile.handling import handle_run
from tiled.tile.shards import shard_of
from tiled.tile.sockets import publish_to
from tiled.wire.addresses import destination_of, is_multicast, source_of
from tiled.wire.networks import contains

_SPREAD: Final = 0x2545F4914F6CDD1D


class Datagram(NamedTuple):
    chunk: int  # 0 if it owns no chunk; then every ring copies it
    frame: int
    ip: int
    payload: int
    length: int
    flags: int
    interface: int
    timestamp: int


@inline
def _bucket(high: int, low: int, port: int) -> int:
    return raw.shift_right(
        (high + low + raw.shift_right(low, 32) + port) * _SPREAD, 64 - BUCKET_BITS
    )


@export
def bucket_of(high: int, low: int, port: int) -> int:
    return _bucket(high, low, port)


@inline
def find_binding(tile: Tile, ip: int, six: bool, port: int, interface: int) -> int:
    """A binding to the datagram's own destination if there is one, else one to any address."""
    high, low = destination_of(ip, six)
    address = tile.exact[_bucket(high, low, port)] if tile.has_exact else 0
    while address:
        binding = Binding.at(address)
        same = (binding.low ^ low) | (binding.high ^ high) | (binding.port ^ port) == 0
        if raw.likely(same and (binding.interface == 0 or binding.interface == interface)):
            wanted = binding.source_high, binding.source_low
            if not wanted[0] | wanted[1] or wanted == source_of(ip, six):
                return address
        address = binding.next
    address = 0 if is_multicast(high, low) else tile.wildcards[2 * port + six]
    while address:
        binding = Binding.at(address)
        if raw.likely(binding.interface == 0 or binding.interface == interface):
            break
        address = binding.next
    return address


@inline
def count_for_group(binding: Binding, packets: int, now: int) -> None:
    if binding.count:
        group = GroupCount.at(binding.count)
        group.packets, group.last_arrival = group.packets + packets, now


@inline
def admits(sources: int, ip: int, six: bool) -> bool:
    return contains(sources, ip + (f.IPV6_SOURCE if six else f.IPV4_SOURCE), six)


@inline
def takes_runs(channel: TileChannel) -> bool:
    return channel.shards == 1 or channel.hook != 0


@inline
def deliver_run(tile: Tile, binding: Binding, run: Run) -> None:
    """To a channel that `takes_runs`."""
    channel = TileChannel.at(binding.channel)
    if raw.unlikely(channel.hook != 0):
        handle_run(tile, binding, run)
    else:
        publish_to(tile, channel, 0, run)


@inline
def _run_of_one(tile: Tile, datagram: Datagram) -> Run:
    frame = tile.single
    frame.chunk, frame.start = datagram.chunk, datagram.frame
    frame.length, frame.timestamp = datagram.length, datagram.timestamp
    shape = shape_of(
        datagram.payload - datagram.frame, datagram.payload - datagram.ip, datagram.flags
    )
    return Run(address_of(frame), 1, shape, datagram.interface, datagram.timestamp)


@routine
def deliver(tile: Tile, binding: Binding, datagram: Datagram) -> int:
    """Publish one datagram, or count the drop. Returns the chunk that is free."""
    channel, shard, length = TileChannel.at(binding.channel), 0, datagram.length
    counters, six = Counters.at(tile.counters), datagram.flags & IPV6 != 0
    count_for_group(binding, 1, datagram.timestamp)
    if channel.sources and not admits(channel.sources, datagram.ip, six):
        counters.rx_dropped[RX_SOURCE_DENIED] += 1
        return datagram.chunk
    # Behind unusually long headers, a copy ring's chunk holds a little less.
    headers = datagram.payload - datagram.frame
    room = channel.max_datagram + min(0, HEADER_ROOM - headers)
    if raw.unlikely(not datagram.chunk) and channel.max_datagram <= tile.inbox.capacity:
        room = min(room, tile.inbox.capacity + HEADROOM - headers)  # and so does one of the pool
    if length > room:
        counters.too_large_port, counters.too_large_length = binding.port, length
        counters.rx_dropped[RX_TOO_LARGE] += 1
        return datagram.chunk
    if raw.unlikely(channel.hook != 0):
        handle_run(tile, binding, _run_of_one(tile, datagram))
        return tile.single.chunk
    if channel.shards > 1:
        shard = shard_of(channel, binding.position, datagram.ip, six, datagram.payload, length)
    publish_to(tile, channel, shard, _run_of_one(tile, datagram))
    return tile.single.chunk


@routine
def tap(tile: Tile, channel: TileChannel, datagram: Datagram) -> None:
    """Copy a sent frame for a capture."""
    offer(tile, channel.tap, _run_of_one(tile, datagram))
