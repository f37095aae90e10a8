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
from tiled.providers.socket.native.calls import (
    join_pieces,
    overflow_of,
    read_control,
    receive_messages,
    replace_chunk,
    sender_of,
)
from tiled.ring.publishing import announce, note_loss
from tiled.routing.native.hints import hints_of, note_translated
from tiled.tile.delivery import Datagram, deliver
from tiled.tile.fairness import note_turn, turn_size
from tiled.tile.receive import count_batch
from tiled.wire.build import write_headers_before

SHORTEST_PIECE: Final = 1024  # below this, our copy costs less than the kernel's further vector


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


@routine
def _deliver_segments(
    tile: Tile, binding: Binding, index: int, total: int, segment: int, envelope: Envelope
) -> int:
    """A message that did not land in one chunk as one datagram. Returns how many it holds."""
    inbox, count = tile.inbox, (total + segment - 1) // segment
    Counters.at(tile.counters).rx_packets[c.BY_KERNEL] += count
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
    rx_socket.parts = rx_socket.piece = 0  # unless merged datagrams come again
    for index in range(count):
        message, name = Message.at(inbox.messages, index), inbox.incoming[index].name
        destination, interface, to_many, segment, tos, drops = read_control(
            message, (binding.high, binding.low), binding.interface
        )
        if raw.unlikely(drops != rx_socket.drops):
            _note_drops(rx_socket, drops)
        if to_many and not rx_socket.takes_broadcast:
            continue
        source, ports = sender_of(name, rx_socket.six != 0), (name.port, binding.port)
        if translates and not to_many:
            note_translated(tile.tables, source[0], source[1], binding.port << 16 | name.port)
        flags = KERNEL_PATH | rx_socket.six * IPV6 | to_many * TO_MANY
        envelope = Envelope(source, destination, ports, flags, interface, now, tos)
        total = message.length
        segment = segment if 0 < segment < total else total
        counters.rx_bytes[c.BY_KERNEL] += total
        if raw.likely(segment == total and total <= piece):
            landing = inbox.landings[index * inbox.parts]
            counters.rx_packets[c.BY_KERNEL] += 1
            deliver_bare(tile, binding, landing, landing.payload, total, envelope)
        else:
            held = _deliver_segments(tile, binding, index, total, segment, envelope)
            if SHORTEST_PIECE <= segment <= inbox.capacity:  # expect more of the same
                wanted = max(max(rx_socket.parts, inbox.parts - 1), held)
                rx_socket.parts = min(wanted, min(inbox.chunks, LARGEST // segment))
                rx_socket.piece = segment
        if tile.delivered >= tile.batch:
            announce(tile)
    if counters.rx_packets[c.BY_KERNEL] > before:
        count_batch(counters, counters.rx_packets[c.BY_KERNEL] - before)


@inline
def _receive_from(tile: Tile, rx_socket: RxSocket) -> int:
    """One turn. Returns how many messages came, and leaves a `cost_ns` if there may be more."""
    inbox, counters = tile.inbox, Counters.at(tile.counters)
    note_turn(tile, rx_socket.binding.channel)
    piece = rx_socket.piece if rx_socket.piece else inbox.capacity
    most, began = turn_size(tile, rx_socket.cost_ns), raw.clock_ns(time.CLOCK_MONOTONIC)
    # If we die before these are counted, our successor finds their lengths in the inbox.
    counters.receiving.store(counters.rx_packets[c.BY_KERNEL] + 1)
    count = receive_messages(inbox, rx_socket.fd, max(rx_socket.parts, 1), piece, most)
    is_full = count == min(most, inbox.limit)
    if count:
        _deliver_messages(tile, rx_socket, count)
    counters.receiving.release(0)
    raw.fence_release()
    for index in range(count):
        Message.at(inbox.messages, index).length = UNUSED
    if tile.touched:
        announce(tile)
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
