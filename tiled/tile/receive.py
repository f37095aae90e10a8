"""From the provider's queues to the rings."""

import time
from typing import Final

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi import parsed as verdicts
from tiled.abi.counters import Counters
from tiled.abi.frames import CHECKSUM_GOOD, CHECKSUM_MAY_BE_UNFINISHED, FRAME_ERROR, Frame
from tiled.abi.layout import HARDWARE_TIME, IPV6, TO_MANY
from tiled.abi.tile import Binding, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.ring.publishing import end_batch
from tiled.ring.run import Run, part_of, shape_of
from tiled.routing.native.lookup import tunnel_interface, vlan_interface
from tiled.tile import provider
from tiled.tile.delivery import (
    Datagram,
    admits,
    count_for_group,
    deliver,
    deliver_run,
    find_binding,
    takes_runs,
)
from tiled.tile.firewall import count_allowed_ipv4, count_allowed_ipv6, denied_sources, is_denied
from tiled.tile.mixed import UNUSABLE, take_mixed
from tiled.tile.sockets import own_binding
from tiled.wire.addresses import destination_of, is_loopback, is_multicast
from tiled.wire.ecn import decapsulate
from tiled.wire.parse import (
    check_udp,
    length_in_run,
    parse,
    pattern_of,
    plain_ipv4_header_is_intact,
    starts_a_run,
)

SHORTEST_RUN: Final = 8  # after a shorter one, the rest of the batch is taken as mixed


@inline
def count_batch(counters: Counters, count: int) -> None:
    counters.batches[min(64 - raw.leading_zeros(count - 1), c.BATCH_BUCKETS - 1)] += 1


@inline
def _drop_reason(verdict: int) -> int:
    if verdict == verdicts.BAD_CHECKSUM:
        return c.RX_CHECKSUM
    if verdict == verdicts.FRAGMENT:
        return c.RX_FRAGMENT
    if verdict == verdicts.BAD_SOURCE:
        return c.RX_BAD_SOURCE
    return c.RX_BAD_TUNNEL if verdict == verdicts.BAD_TUNNEL else c.RX_MALFORMED


@routine
def _take_any(tile: Tile, frame: Frame, now: int) -> None:
    """Deliver or count any frame at all."""
    counters, found = Counters.at(tile.counters), tile.parsed
    if frame.flags & UNUSABLE:
        counters.rx_dropped[c.RX_CARD_ERROR if frame.flags & FRAME_ERROR else c.RX_TOO_LARGE] += 1
        return
    lenient = frame.flags & CHECKSUM_MAY_BE_UNFINISHED != 0
    verdict = parse(frame.start, frame.length, found, lenient)
    if verdict > verdicts.UNFINISHED:
        counters.rx_dropped[_drop_reason(verdict)] += 1
        return
    counters.unfinished_checksums += verdict == verdicts.UNFINISHED
    counters.rx_bytes[c.BY_FAST] += found.length

    interface, six = tile.interface, found.six != 0
    high, low = destination_of(found.ip, six)
    if found.vlan:
        interface = vlan_interface(tile.tables, interface, found.vlan) if tile.tables else 0
    if found.outer and interface:
        local = raw.load32(found.outer + f.IPV4_DESTINATION)
        remote = raw.load32(found.outer + f.IPV4_SOURCE)
        interface = tunnel_interface(tile.tables, local, remote, found.key) if tile.tables else 0
        if not interface or is_loopback(high, low) or not decapsulate(found.outer, found.ip, six):
            counters.rx_dropped[c.RX_BAD_TUNNEL] += 1
            return
        counters.rx_tunnelled += 1
    port = raw.load_be16(found.udp + f.UDP_DESTINATION)
    binding = find_binding(tile, found.ip, six, port, interface) if interface else 0
    if not binding and interface:
        binding = own_binding(tile, port)
    if not binding:
        counters.rx_dropped[c.RX_NO_CHANNEL] += 1
        return
    denied = denied_sources(
        tile, TileChannel.at(Binding.at(binding).channel), found.ip, six, port, interface
    )
    if denied and is_denied(denied, found.ip, six):
        counters.rx_dropped[c.RX_FIREWALL_DENIED] += 1
        return
    to_many = is_multicast(high, low) or raw.load8(frame.start) & 1 != 0
    flags = six * IPV6 | to_many * TO_MANY | frame.flags & HARDWARE_TIME
    place = frame.chunk, frame.start, found.ip, found.udp + f.UDP
    timestamp = frame.timestamp if flags & HARDWARE_TIME else now
    datagram = Datagram(*place, found.length, flags, interface, timestamp)
    frame.chunk = deliver(tile, Binding.at(binding), datagram)


@inline
def _measure_run(
    tile: Tile, frames: int, limit: int, binding: Binding, six: bool, verify: bool
) -> int:
    """How many frames from here on are sound, usual and for this binding.

    Their `length` becomes that of their payload, and their bytes are counted.
    """
    frame, end = Frame.at(frames), frames + limit * Frame.SIZE
    flags, pattern = frame.flags, pattern_of(frame.start, six)
    too_long = TileChannel.at(binding.channel).max_datagram + 1
    lenient = flags & CHECKSUM_MAY_BE_UNFINISHED != 0
    any_source = binding.source_high | binding.source_low == 0
    payload_bytes = unfinished = 0
    while address_of(frame) != end:
        if raw.unlikely(frame.flags != flags):
            break
        length = length_in_run(frame.start, frame.length, six, pattern, any_source)
        if raw.unlikely(not raw.below(length, too_long)):
            break
        if verify:
            ip = frame.start + f.ETHERNET
            if raw.unlikely(not (six or plain_ipv4_header_is_intact(ip))):
                break
            verdict = check_udp(ip, six, ip + (f.IPV6 if six else f.IPV4), length, lenient)
            if raw.unlikely(verdict > verdicts.UNFINISHED):
                break
            unfinished += verdict
        frame.length = length
        payload_bytes += length
        frame = Frame.at(address_of(frame), 1)
    counters = Counters.at(tile.counters)
    counters.rx_bytes[c.BY_FAST] += payload_bytes
    if verify:
        counters.unfinished_checksums += unfinished
    return (address_of(frame) - frames) // Frame.SIZE


@inline
def _count_admitted(sources: int, run: Run, first: int, six: bool) -> int:
    index = first
    while index < run.size and admits(sources, Frame.at(run.frames, index).start + f.ETHERNET, six):
        index += 1
    return index - first


@routine
def _publish_admitted(tile: Tile, binding: Binding, run: Run, six: bool) -> None:
    sources, first = TileChannel.at(binding.channel).sources, 0
    while first < run.size:
        if six:
            count = _count_admitted(sources, run, first, True)
        else:
            count = _count_admitted(sources, run, first, False)
        if count:
            deliver_run(tile, binding, part_of(run, first, count))
        first += count + 1
        Counters.at(tile.counters).rx_dropped[c.RX_SOURCE_DENIED] += first <= run.size


@inline
def _publish_run(tile: Tile, binding: Binding, run: Run, six: bool) -> None:
    count_for_group(binding, run.size, run.now)
    if raw.unlikely(TileChannel.at(binding.channel).sources != 0):
        _publish_admitted(tile, binding, run, six)
    else:
        deliver_run(tile, binding, run)


@routine
def _publish_allowed(tile: Tile, binding: Binding, run: Run, six: bool, denied: int) -> None:
    first = 0
    while first < run.size:
        frames, left = run.frames + first * Frame.SIZE, run.size - first
        if six:
            count = count_allowed_ipv6(denied, frames, left)
        else:
            count = count_allowed_ipv4(denied, frames, left)
        if count:
            _publish_run(tile, binding, part_of(run, first, count), six)
        first += count + 1
        Counters.at(tile.counters).rx_dropped[c.RX_FIREWALL_DENIED] += first <= run.size


@inline
def _take_run(tile: Tile, frames: int, limit: int, six: bool, now: int) -> int:
    """Publish the frames from here on that are alike. Returns how many; 0 if the first is odd
    or its channel has shards.
    """
    first, ip_back = Frame.at(frames), (f.IPV6 if six else f.IPV4) + f.UDP
    ip = first.start + f.ETHERNET
    port = raw.load_be16(ip + ip_back - f.UDP + f.UDP_DESTINATION)
    address = find_binding(tile, ip, six, port, tile.interface)
    if raw.unlikely(address == 0):
        address = own_binding(tile, port)
    if raw.unlikely(address == 0 or not starts_a_run(first.start, six)):
        return 0
    binding = Binding.at(address)
    if not takes_runs(TileChannel.at(binding.channel)):
        return 0
    if first.flags & CHECKSUM_GOOD:
        count = _measure_run(tile, frames, limit, binding, six, False)
    else:
        count = _measure_run(tile, frames, limit, binding, six, True)
    if raw.likely(count != 0):
        flags = six * IPV6 | first.flags & HARDWARE_TIME | (raw.load8(first.start) & 1) * TO_MANY
        run = Run(
            frames, count, shape_of(f.ETHERNET + ip_back, ip_back, flags), tile.interface, now
        )
        denied = denied_sources(
            tile, TileChannel.at(binding.channel), ip, six, port, tile.interface
        )
        if raw.unlikely(denied != 0):
            _publish_allowed(tile, binding, run, six, denied)
        else:
            _publish_run(tile, binding, run, six)
    return count


@routine
def _take_ipv6_run(tile: Tile, frames: int, limit: int, now: int) -> int:
    return _take_run(tile, frames, limit, True, now)


@routine
def _take_frames(tile: Tile, count: int, now: int) -> None:
    index, is_mixed = 0, False
    while index < count:
        frame, taken = tile.frames[index], 0
        if raw.likely(frame.flags & UNUSABLE == 0):
            was_mixed = is_mixed
            if not is_mixed:
                if raw.load_be16(frame.start + f.ETHERNET_TYPE) == f.TYPE_IPV6:
                    taken = _take_ipv6_run(tile, address_of(frame), count - index, now)
                else:
                    taken = _take_run(tile, address_of(frame), count - index, False, now)
                is_mixed = taken < SHORTEST_RUN
            if not taken:
                taken = take_mixed(tile, address_of(frame), count - index, now)
            if raw.unlikely(taken == 0) and was_mixed:  # a handler's frames come only in runs
                is_mixed = False
                continue
        if raw.unlikely(taken == 0):
            _take_any(tile, frame, now)
            taken = 1
        index += taken


@routine
def receive_fast(tile: Tile) -> int:
    count: int = provider.receive(tile.queues, address_of(tile.frames), tile.batch)
    if count:
        counters = Counters.at(tile.counters)
        counters.rx_packets[c.BY_FAST] += count
        count_batch(counters, count)
        _take_frames(tile, count, raw.clock_ns(time.CLOCK_REALTIME))
        end_batch(tile)
        provider.refill(tile.queues, address_of(tile.frames), count)
    return count
