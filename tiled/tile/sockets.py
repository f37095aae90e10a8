"""Chooses among the sockets that programs under `tiled exec` have on a port, as the kernel does."""

from tiled.abi import formats as f
from tiled.abi.counters import RX_NO_CHANNEL, RX_RING_FULL, RX_TOO_LARGE, Counters
from tiled.abi.frames import Frame
from tiled.abi.layout import HEADER_ROOM, TO_MANY
from tiled.abi.tile import GroupFilter, Tile, TileChannel, TileSocket
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.ring.publishing import offer, publish
from tiled.ring.run import Run, flags_of, frame_back_of, ip_back_of, part_of
from tiled.wire.addresses import destination_of, flow_hash, is_multicast, source_of

# What `_offer_to_sockets` returns. The highest that any socket gives counts.
UNWANTED, TOO_LARGE, REFUSED, TAKEN = range(4)


@inline
def own_binding(tile: Tile, port: int) -> int:
    """For a frame that no channel takes: the binding of sockets on ports of their own, or 0."""
    return address_of(tile.own_sockets) if tile.sockets[port] and tile.own_sockets.channel else 0


@routine
def _hears_group(each: TileSocket, ip: int, six: bool, interface: int) -> bool:
    group, source = destination_of(ip, six), source_of(ip, six)
    for index in range(each.filter_count):
        rule = GroupFilter.at(each.filters, index)
        is_here = interface in (0, rule.interface) and (rule.high, rule.low) == group
        wanted = rule.source_high, rule.source_low
        if is_here and (not wanted[0] | wanted[1] or wanted == source):
            return rule.hears != 0
    return each.hears_other_groups[1 if six else 0] != 0


@inline
def _wants(each: TileSocket, ip: int, six: bool, udp: int, interface: int) -> bool:
    high, low = destination_of(ip, six)
    if not each.takes_any[1 if six else 0] and (each.high, each.low) != (high, low):
        return False
    if each.peer_port and (
        each.peer_port != raw.load_be16(udp)
        or (each.peer_high, each.peer_low) != source_of(ip, six)
    ):
        return False
    if each.interface and interface and each.interface != interface:
        return False
    return not is_multicast(high, low) or _hears_group(each, ip, six, interface)


@routine
def _offer(tile: Tile, each: TileSocket, run: Run, size: int) -> int:
    if size > each.max_datagram + HEADER_ROOM:
        return TOO_LARGE
    return TAKEN if offer(tile, each.producer, run) else REFUSED


@routine
def _offer_to_sockets(tile: Tile, channel: int, run: Run) -> int:
    """Copy the one frame of `run` to the ring of each socket that is to get it.

    One to a group or a broadcast address goes to all that want it. Any other goes to the most
    specific, and among equals with SO_REUSEPORT to the one that its flow draws.
    """
    frame, headers = Frame.at(run.frames), frame_back_of(run.shape)
    ip, udp = frame.start + headers - ip_back_of(run.shape), frame.start + headers - f.UDP
    size, to_many = headers + frame.length, flags_of(run.shape) & TO_MANY
    six, outcome, chosen, highest = raw.load8(ip) >> 4 == 6, UNWANTED, 0, -1
    address = tile.sockets[raw.load_be16(udp + f.UDP_DESTINATION)]
    while address:
        each, current = TileSocket.at(address), address
        address = each.next
        if chosen and each.rank != TileSocket.at(chosen).rank:
            break
        if each.channel != channel or not _wants(each, ip, six, udp, run.interface):
            continue
        if to_many:
            outcome = max(outcome, _offer(tile, each, run, size))
        elif each.salt:
            high, low = source_of(ip, six)
            drawn = flow_hash(high ^ each.salt, low, raw.load16(udp))
            if drawn > highest:
                chosen, highest = current, drawn
        elif not chosen:
            chosen = current
            break
    return _offer(tile, TileSocket.at(chosen), run, size) if chosen else outcome


@routine
def _publish_with_sockets(tile: Tile, channel: TileChannel, producer: int, run: Run) -> None:
    """The sockets' rings copy each frame before the shard's first lane may take its chunk."""
    for index in range(run.size):
        one = part_of(run, index, 1)
        outcome = _offer_to_sockets(tile, address_of(channel), one)
        if offer(tile, producer, one) or outcome == TAKEN:
            tile.delivered += 1
        elif producer or outcome == REFUSED:
            Counters.at(tile.counters).rx_dropped[RX_RING_FULL] += 1
        else:
            reason = RX_TOO_LARGE if outcome == TOO_LARGE else RX_NO_CHANNEL
            Counters.at(tile.counters).rx_dropped[reason] += 1


@inline
def publish_to(tile: Tile, channel: TileChannel, shard: int, run: Run) -> None:
    """To the lanes of that shard, and to the channel's sockets, which have no shards."""
    if raw.unlikely(channel.sockets != 0):
        _publish_with_sockets(tile, channel, channel.producers[shard], run)
    else:
        publish(tile, channel.producers[shard], run)
