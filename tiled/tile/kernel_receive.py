"""From the kernel's sockets to the rings."""

import time
from typing import Final, NamedTuple

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi.counters import Counters
from tiled.abi.formats import Words
from tiled.abi.layout import IPV6, KERNEL_PATH, TO_MANY
from tiled.abi.mmsg import HEADROOM, LARGEST, UNUSED, Landing, Message
from tiled.abi.tile import Binding, RingProducer, RxSocket, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.providers.socket.native.calls import (
    arrange,
    join_pieces,
    overflow_of,
    read_control,
    receive_messages,
    replace_chunk,
    sender_of,
)
from tiled.ring.publishing import end_batch, note_loss
from tiled.ring.run import Run, shape_of
from tiled.routing.native.hints import hints_of, note_translated
from tiled.tile.delivery import Datagram, count_for_group, deliver, deliver_run, takes_runs
from tiled.tile.fairness import note_turn, turn_size
from tiled.tile.receive import count_batch
from tiled.wire.build import write_headers_before

SHORTEST_PIECE: Final = 4096  # below this, our copy costs less than the kernel's further vector


class Envelope(NamedTuple):
    """What is known of a datagram that has no headers."""

    source: Words
    destination: Words
    ports: Words
    flags: int
    interface: int
    timestamp: int
    tos: int


@inline
def deliver_bare(
    tile: Tile, binding: Binding, landing: Landing, payload: int, length: int, envelope: Envelope
) -> None:
    """Write headers before a payload and deliver it.

    The payload is in the chunk of `landing`, which then gets another, or is too large for one.
    """
    source, destination, ports, flags, interface, timestamp, tos = envelope
    ip = write_headers_before(payload, length, flags & IPV6 != 0, source, destination, ports, tos)
    chunk = payload - HEADROOM if payload == landing.payload else 0
    datagram = Datagram(chunk, ip - f.ETHERNET, ip, payload, length, flags, interface, timestamp)
    free = deliver(tile, binding, datagram)
    if chunk:
        replace_chunk(landing, free)


@inline
def _takes_runs(binding: Binding, length: int) -> bool:
    """Whether such datagrams can be delivered together."""
    channel = TileChannel.at(binding.channel)
    return takes_runs(channel) and not channel.sources and length <= channel.max_datagram


@inline
def _make_frame(tile: Tile, number: int, length: int, envelope: Envelope) -> None:
    """Of the payload in the landing with that number."""
    source, destination, ports, flags, _, _, tos = envelope
    payload, frame = tile.inbox.landings[number].payload, tile.frames[number]
    ip = write_headers_before(payload, length, flags & IPV6 != 0, source, destination, ports, tos)
    frame.chunk, frame.start, frame.length = payload - HEADROOM, ip - f.ETHERNET, length


@routine
def _publish_frames(
    tile: Tile, binding: Binding, first: int, end: int, kind: int, now: int
) -> None:
    """`kind` has their interface above their flags."""
    ip_back = (f.IPV6 if kind & IPV6 else f.IPV4) + f.UDP
    shape = shape_of(f.ETHERNET + ip_back, ip_back, kind & 0xFF)
    count_for_group(binding, end - first, now)
    run = Run(address_of(tile.frames[first]), end - first, shape, kind >> 8, now)
    deliver_run(tile, binding, run)
    for number in range(first, end):
        replace_chunk(tile.inbox.landings[number], tile.frames[number].chunk)


@routine
def _cut_into_chunks(
    tile: Tile, binding: Binding, start: int, total: int, segment: int, envelope: Envelope
) -> None:
    inbox, kind, number = tile.inbox, envelope.interface << 8 | envelope.flags, 0
    for at in range(0, total, segment):
        length = min(segment, total - at)
        raw.copy(inbox.landings[number].payload, start + at, length)
        _make_frame(tile, number, length, envelope)
        number += 1
        if number == inbox.chunks or at + length == total:
            _publish_frames(tile, binding, 0, number, kind, envelope.timestamp)
            number = 0


@routine
def _deliver_segments(
    tile: Tile, binding: Binding, index: int, total: int, segment: int, envelope: Envelope
) -> int:
    """A message that did not land in one chunk as one datagram. Returns how many it holds."""
    inbox, count = tile.inbox, (total + segment - 1) // segment
    Counters.at(tile.counters).rx_packets[c.BY_KERNEL] += count
    if not inbox.parts and segment <= inbox.capacity and _takes_runs(binding, segment):
        _cut_into_chunks(tile, binding, overflow_of(inbox, index), total, segment, envelope)
        return count
    in_place = inbox.parts
    if segment != inbox.piece:
        join_pieces(inbox, index, total)
        in_place = 1 if segment < inbox.piece else 0
    for number in range(count):
        length, at = min(segment, total - number * segment), overflow_of(inbox, index)
        landing = inbox.landings[index * inbox.parts + (number if number < in_place else 0)]
        payload = landing.payload if length <= inbox.capacity else at + number * segment
        if number >= in_place and length <= inbox.capacity:
            raw.copy(payload, at + number * segment, length)
        deliver_bare(tile, binding, landing, payload, length, envelope)
    return count


@routine
def _note_drops(rx_socket: RxSocket, drops: int) -> None:
    """The socket's count, which wraps, has changed since the datagram before this one."""
    channel = TileChannel.at(rx_socket.binding.channel)
    for shard in range(channel.shards if rx_socket.drops >= 0 else 0):
        producer = channel.producers[shard]
        while producer:
            note_loss(RingProducer.at(producer))
            producer = RingProducer.at(producer).next
    rx_socket.drops = drops


@routine
def _deliver_messages(tile: Tile, rx_socket: RxSocket, count: int) -> None:
    """One may hold many datagrams, merged by the kernel."""
    inbox, counters, binding = tile.inbox, Counters.at(tile.counters), rx_socket.binding
    now, before = raw.clock_ns(time.CLOCK_REALTIME), counters.rx_packets[c.BY_KERNEL]
    piece, translates = inbox.piece, tile.tables and hints_of(tile.tables).translates.load()
    rx_socket.parts, rx_socket.piece = 1, inbox.capacity  # unless merged datagrams come again
    first = end = run_kind = 0  # of the messages that wait to be published together
    for index in range(count):
        message, name = Message.at(inbox.messages, index), inbox.incoming[index].name
        destination, interface, to_many, segment, tos, drops = read_control(
            message, (binding.high, binding.low), binding.interface
        )
        flags, total = KERNEL_PATH | rx_socket.six * IPV6 | to_many * TO_MANY, message.length
        segment, kind = segment if 0 < segment < total else total, interface << 8 | flags
        is_single = segment == total and total <= piece
        joins = is_single and inbox.parts == 1 and _takes_runs(binding, total)
        if raw.unlikely(not joins or kind != run_kind or drops != rx_socket.drops or end != index):
            if first < end:
                _publish_frames(tile, binding, first, end, run_kind, now)
            first, end, run_kind = index, index, kind
            if drops != rx_socket.drops:
                _note_drops(rx_socket, drops)
        if to_many and not rx_socket.takes_broadcast:
            continue
        source, ports = sender_of(name, rx_socket.six != 0), (name.port, binding.port)
        if translates and not to_many:
            note_translated(tile.tables, source[0], source[1], binding.port << 16 | name.port)
        envelope = Envelope(source, destination, ports, flags, interface, now, tos)
        counters.rx_bytes[c.BY_KERNEL] += total
        if raw.likely(joins):
            counters.rx_packets[c.BY_KERNEL] += 1
            _make_frame(tile, index, total, envelope)
            end = index + 1
        elif is_single or rx_socket.is_plain:
            landing = inbox.landings[index * inbox.parts]
            counters.rx_packets[c.BY_KERNEL] += 1
            deliver_bare(tile, binding, landing, landing.payload, total, envelope)
        else:
            held = _deliver_segments(tile, binding, index, total, segment, envelope)
            if held > 1 and segment < SHORTEST_PIECE:  # expect more of the same
                rx_socket.parts = rx_socket.piece = 0
            elif held > 1 and segment <= inbox.capacity:
                wanted = max(max(rx_socket.parts, inbox.parts - 1), held)
                rx_socket.parts = min(wanted, min(inbox.chunks, LARGEST // segment))
                rx_socket.piece = segment
        if tile.delivered >= tile.batch:
            end_batch(tile)
    if first < end:
        _publish_frames(tile, binding, first, end, run_kind, now)
    if counters.rx_packets[c.BY_KERNEL] > before:
        count_batch(counters, counters.rx_packets[c.BY_KERNEL] - before)


@inline
def _receive_from(tile: Tile, rx_socket: RxSocket) -> int:
    """One turn. Returns how many messages came, and leaves a `cost_ns` if there may be more."""
    inbox, counters = tile.inbox, Counters.at(tile.counters)
    note_turn(tile, rx_socket.binding.channel)
    most, began = turn_size(tile, rx_socket.cost_ns), raw.clock_ns(time.CLOCK_MONOTONIC)
    # If we die before these are counted, our successor finds their lengths in the inbox.
    counters.receiving.store(counters.rx_packets[c.BY_KERNEL] + 1)
    arrange(inbox, rx_socket.parts, rx_socket.piece, rx_socket.is_plain)
    count = receive_messages(inbox, rx_socket.fd, most)
    is_full = count == min(most, inbox.limit)
    if count:
        _deliver_messages(tile, rx_socket, count)
    counters.receiving.release(0)
    raw.fence_release()
    for index in range(count):
        Message.at(inbox.messages, index).length = UNUSED
    end_batch(tile)
    rx_socket.cost_ns = 1 + (raw.clock_ns(time.CLOCK_MONOTONIC) - began) // count if is_full else 0
    return count


@routine
def receive_kernel(tile: Tile) -> int:
    """A turn for each ready socket. Those that filled it stay ready."""
    total = kept = 0
    for index in range(tile.ready_count):
        rx_socket = RxSocket.at(tile.ready[index])
        total += _receive_from(tile, rx_socket)
        if rx_socket.cost_ns:
            tile.ready[kept] = tile.ready[index]
            kept += 1
    tile.ready_count = kept
    return total
