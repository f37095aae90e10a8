"""From the provider's queues and the kernel's sockets to the rings."""

import time
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.providers import base
from tiled.providers.base import Frame
from tiled.providers.socket.calls import read_control, receive_messages, sender_of
from tiled.providers.socket.messages import HEADROOM, Incoming
from tiled.routing.lookup import tunnel_interface, vlan_interface
from tiled.shm import counters as c
from tiled.shm.counters import Counters
from tiled.shm.layout import HARDWARE_TIME, IPV6, KERNEL_PATH, TO_MANY
from tiled.tile import provider
from tiled.tile.publish import Datagram, announce, deliver, find_binding, swap_in
from tiled.tile.state import Binding, Inlet, Outlet, Tile
from tiled.wire import formats as f
from tiled.wire import parsed as verdicts
from tiled.wire.addresses import destination_of, is_loopback, is_multicast
from tiled.wire.build import Words, write_headers_before
from tiled.wire.parse import (
    check_udp,
    parse,
    plain_ipv4_header_is_intact,
    plain_ipv4_length,
    plain_ipv6_length,
)

PREFETCH: Final = 8  # frames ahead
UNUSABLE: Final = base.FRAME_TOO_LONG | base.FRAME_ERROR


@inline
def _count_batch(books: Counters, count: int) -> None:
    books.batches[min(64 - raw.leading_zeros(count - 1), c.BATCH_BUCKETS - 1)] += 1


@inline
def _drop_reason(verdict: int) -> int:
    if verdict == verdicts.BAD_CHECKSUM:
        return c.RX_CHECKSUM
    if verdict == verdicts.FRAGMENT:
        return c.RX_FRAGMENT
    if verdict == verdicts.BAD_SOURCE:
        return c.RX_BAD_SOURCE
    return c.RX_BAD_TUNNEL if verdict == verdicts.BAD_TUNNEL else c.RX_MALFORMED


@inline
def _datagram_in(
    frame: Frame, ip: int, udp: int, length: int, flags: int, interface: int, now: int
) -> Datagram:
    flags |= frame.flags & HARDWARE_TIME | (raw.load8(frame.start) & 1) * TO_MANY
    timestamp = frame.timestamp if flags & HARDWARE_TIME else now
    return Datagram(frame.chunk, frame.start, ip, udp + f.UDP, length, flags, interface, timestamp)


@routine
def _take_any(tile: Tile, frame: Frame, now: int) -> None:
    """Deliver or count any frame at all."""
    books, found = Counters.at(tile.counters), tile.parsed
    if frame.flags & UNUSABLE:
        books.rx_dropped[c.RX_CARD_ERROR if frame.flags & base.FRAME_ERROR else c.RX_TOO_LARGE] += 1
        return
    lenient = frame.flags & base.CHECKSUM_MAY_BE_UNFINISHED != 0
    verdict = parse(frame.start, frame.length, found, lenient)
    if verdict > verdicts.UNFINISHED:
        books.rx_dropped[_drop_reason(verdict)] += 1
        return
    books.unfinished_checksums += verdict == verdicts.UNFINISHED
    books.rx_bytes[c.BY_FAST] += found.length

    interface, six = tile.interface, found.six != 0
    high, low = destination_of(found.ip, six)
    if found.vlan:
        interface = vlan_interface(tile.tables, interface, found.vlan) if tile.tables else 0
    if found.outer and interface:
        local = raw.load32(found.outer + f.IPV4_DESTINATION)
        remote = raw.load32(found.outer + f.IPV4_SOURCE)
        interface = tunnel_interface(tile.tables, local, remote, found.key) if tile.tables else 0
        if not interface or is_loopback(high, low):
            books.rx_dropped[c.RX_BAD_TUNNEL] += 1
            return
        books.rx_tunnelled += 1
    port = raw.load_be16(found.udp + f.UDP_DESTINATION)
    binding = find_binding(tile, found.ip, six, port, interface) if interface else 0
    if not binding:
        books.rx_dropped[c.RX_NO_CHANNEL] += 1
        return
    flags = six * IPV6 | is_multicast(high, low) * TO_MANY
    datagram = _datagram_in(frame, found.ip, found.udp, found.length, flags, interface, now)
    frame.chunk = deliver(tile, Binding.at(binding), datagram)


@routine
def _checksums_hold(tile: Tile, frame: Frame, six: bool, length: int) -> bool:
    ip = frame.start + f.ETHERNET
    if not six and not plain_ipv4_header_is_intact(ip):
        return False
    lenient = frame.flags & base.CHECKSUM_MAY_BE_UNFINISHED != 0
    verdict = check_udp(ip, six, ip + (f.IPV6 if six else f.IPV4), length, lenient)
    Counters.at(tile.counters).unfinished_checksums += verdict == verdicts.UNFINISHED
    return verdict <= verdicts.UNFINISHED


@inline
def _take_plain(tile: Tile, frame: Frame, six: bool, length: int, now: int) -> int:
    """Deliver a frame with the usual headers. Returns 1 if the caller is to count it as
    delivered, 0 if it is counted, and -1 if it is left for `_take_any`."""
    ip = frame.start + f.ETHERNET
    udp = ip + (f.IPV6 if six else f.IPV4)
    address = find_binding(tile, ip, six, raw.load_be16(udp + f.UDP_DESTINATION), tile.interface)
    if raw.unlikely(address == 0):
        return -1
    if not frame.flags & base.CHECKSUM_GOOD and not _checksums_hold(tile, frame, six, length):
        return -1
    binding = Binding.at(address)
    datagram = _datagram_in(frame, ip, udp, length, six * IPV6, tile.interface, now)
    if raw.likely(binding.only_outlet != 0 and length <= binding.max_datagram):
        outlet = Outlet.at(binding.only_outlet)
        if raw.likely(outlet.head < outlet.limit):
            frame.chunk = swap_in(tile, outlet, datagram)
            return 1
    frame.chunk = deliver(tile, binding, datagram)
    return 0


@routine
def _take_frames(tile: Tile, count: int, now: int) -> None:
    delivered = payload_bytes = 0
    for index in range(min(count, PREFETCH)):
        raw.prefetch(tile.frames[index].start)
    for index in range(count):
        frame = tile.frames[index]
        raw.prefetch(tile.frames[index + PREFETCH].start)
        taken = length = -1
        if raw.likely(frame.flags & UNUSABLE == 0):
            length = plain_ipv4_length(frame.start, frame.length)
            if raw.likely(length >= 0):
                taken = _take_plain(tile, frame, False, length, now)
            else:
                length = plain_ipv6_length(frame.start, frame.length)
                if length >= 0:
                    taken = _take_plain(tile, frame, True, length, now)
        if raw.likely(taken >= 0):
            delivered += taken
            payload_bytes += length
        else:
            _take_any(tile, frame, now)
    tile.delivered += delivered
    Counters.at(tile.counters).rx_bytes[c.BY_FAST] += payload_bytes


@routine
def receive_fast(tile: Tile) -> int:
    count: int = provider.receive(tile.queues, address_of(tile.frames), tile.batch)
    if count:
        books = Counters.at(tile.counters)
        books.rx_packets[c.BY_FAST] += count
        _count_batch(books, count)
        _take_frames(tile, count, raw.clock_ns(time.CLOCK_REALTIME))
        announce(tile)
        provider.refill(tile.queues, address_of(tile.frames), count)
    return count


@inline
def deliver_staged(
    tile: Tile,
    binding: Binding,
    staging: Incoming,
    payload: int,
    length: int,
    ends: tuple[Words, Words, Words],
    flags: int,
    interface: int,
    now: int,
) -> None:
    """Write headers before a payload and deliver it. `ends` are source, destination and ports.

    The payload is in the chunk of `staging`, which then gets another, or is too large for one.
    """
    ip = write_headers_before(payload, length, flags & IPV6 != 0, ends[0], ends[1], ends[2])
    chunk = payload - HEADROOM if payload == staging.chunk.base else 0
    datagram = Datagram(chunk, ip - f.ETHERNET, ip, payload, length, flags, interface, now)
    free = deliver(tile, binding, datagram)
    if chunk:
        staging.chunk.base = free + HEADROOM


@routine
def _receive_from(tile: Tile, inlet: Inlet) -> int:
    """Returns how many messages came. One may hold many datagrams, merged by the kernel."""
    inbox, books, binding = tile.inbox, Counters.at(tile.counters), inlet.binding
    count = receive_messages(inbox, inlet.fd, tile.batch)
    if not count:
        return 0
    now, before = raw.clock_ns(time.CLOCK_REALTIME), books.rx_packets[c.BY_KERNEL]
    for index in range(count):
        message, incoming = inbox.messages[index], inbox.incoming[index]
        destination, interface, to_many, segment = read_control(
            message, (binding.high, binding.low), binding.interface
        )
        if to_many and not inlet.takes_broadcast:
            continue
        ends = (
            sender_of(incoming.name, inlet.six != 0),
            destination,
            (incoming.name.port, binding.port),
        )
        flags = KERNEL_PATH | inlet.six * IPV6 | to_many * TO_MANY
        left, payload = message.length, incoming.chunk.base
        books.rx_packets[c.BY_KERNEL] += (left + segment - 1) // segment if segment else 1
        books.rx_bytes[c.BY_KERNEL] += left
        rest = incoming.overflow.base - inbox.capacity
        if segment or left > inbox.capacity:
            raw.copy(rest, payload, min(left, inbox.capacity))  # now all of it is in one piece
        length = segment if 0 < segment < left else left
        while True:
            if length > inbox.capacity:
                payload = rest
            deliver_staged(tile, binding, incoming, payload, length, ends, flags, interface, now)
            left -= length
            if not left:
                break
            rest, payload, length = rest + length, incoming.chunk.base, min(segment, left)
            if length <= inbox.capacity:
                raw.copy(payload, rest, length)
        if tile.delivered >= tile.batch:
            announce(tile)
    if books.rx_packets[c.BY_KERNEL] > before:
        _count_batch(books, books.rx_packets[c.BY_KERNEL] - before)
    return count


@routine
def receive_kernel(tile: Tile) -> int:
    """One batch from each ready socket. Those that filled it stay ready."""
    total = kept = 0
    for index in range(tile.ready_count):
        count = _receive_from(tile, Inlet.at(tile.ready[index]))
        total += count
        if count == tile.batch:
            tile.ready[kept] = tile.ready[index]
            kept += 1
    tile.ready_count = kept
    if tile.touched:
        announce(tile)
    return total
