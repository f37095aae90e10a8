"""Sending by the kernel path, straight from a consumer's send ring."""

import errno
import time
from typing import Final

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi.counters import Counters
from tiled.abi.layout import IPV6, KERNEL_PATH, SENT, Send, TileStatus
from tiled.abi.mmsg import HEADROOM, LARGEST, Vector
from tiled.abi.tile import Flow, Sender, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.providers.socket.native.calls import (
    add_message,
    merge_into_last,
    send_messages,
    set_tos_of_last,
)
from tiled.ring.sends import own_tos, scope_of
from tiled.tile.delivery import Datagram, tap
from tiled.tile.fairness import congestion_before, hold_if_it_added, must_wait, note_turn
from tiled.tile.flows import header_of
from tiled.wire.addresses import is_ipv4
from tiled.wire.build import write_headers_before

RETRY_NS: Final = 200_000  # after the socket's buffer was full
TRIES: Final = 4
MERGE_RETRY_NS: Final = 10_000_000_000

# Outgoing.note. The first five words are its flow's key.
END, REASON, SOURCE_PORT = 5, 6, 7


@inline
def drop(tile: Tile, sender: Sender, reason: int, count: int) -> None:
    counters = Counters.at(tile.counters)
    counters.accepted += count
    counters.tx_dropped[reason] += count
    TileStatus.at(sender.status).send_dropped[reason] += count


@routine
def gather(tile: Tile, sender: Sender, flow: Flow, payload: int, length: int, end: int) -> bool:
    """Add a datagram, whose record ends at `end`, to the next call. False if it needs its own."""
    outbox, header = tile.outbox, header_of(flow)
    if outbox.count:
        if outbox.fd != flow.fd:
            return False
        note, differs = outbox.outgoing[outbox.count - 1].note, 0
        for word in range(END):
            differs |= note[word] ^ flow.key[word]
        largest = sender.merge_limit if tile.now < sender.merge_limit_until else LARGEST
        if not differs and merge_into_last(outbox, payload, length, largest):
            note[END] = end
            return True
    outbox.fd = flow.fd
    to, source = (
        (header.destination_high, header.destination_low),
        (flow.source_high, flow.source_low),
    )
    add_message(outbox, payload, length, to, header.destination_port, source, scope_of(header))
    tos = own_tos(header, -1)
    if tos >= 0:
        set_tos_of_last(outbox, flow.six != 0, tos)
    note = outbox.outgoing[outbox.count - 1].note
    raw.copy(address_of(note), address_of(flow.key), 8 * END)
    note[END], note[REASON], note[SOURCE_PORT] = end, flow.reason, flow.source_port
    return True


@routine
def _tap(tile: Tile, channel: TileChannel, index: int) -> None:
    """Copy a sent message for a capture. A source that the kernel chose is shown as zeros."""
    message, outgoing = tile.outbox.messages[index], tile.outbox.outgoing[index]
    name, note, payload = outgoing.name, outgoing.note, address_of(tile.scratch) + HEADROOM
    six, ports = not is_ipv4(name.high, name.low), (note[SOURCE_PORT], name.port)
    flags, now = SENT | KERNEL_PATH | six * IPV6, raw.clock_ns(time.CLOCK_REALTIME)
    tos = own_tos(Send.at(address_of(note)), channel.tos)
    for segment in range(message.vector_count):
        vector = Vector.at(message.vectors, segment)
        raw.copy(payload, vector.base, vector.length)
        ip = write_headers_before(
            payload, vector.length, six, (note[2], note[3]), (name.high, name.low), ports, tos
        )
        tap(tile, channel, Datagram(0, ip - f.ETHERNET, ip, payload, vector.length, flags, 0, now))


@inline
def _drop_reason(error: int) -> int:
    if (error == errno.ENETUNREACH) | (error == errno.EHOSTUNREACH) | (error == errno.ENETDOWN):
        return c.TX_NO_ROUTE
    if (error == errno.EINVAL) | (error == errno.EACCES):  # a blackhole or a prohibit route
        return c.TX_NO_ROUTE
    if error == errno.EADDRNOTAVAIL:
        return c.TX_BAD_SOURCE
    if error == errno.EPERM:
        return c.TX_FIREWALL_DENIED
    return c.TX_TOO_LARGE if error == errno.EMSGSIZE else c.TX_KERNEL_REFUSED


@inline
def _send_from(tile: Tile, first: int) -> int:
    """An ICMP error for an earlier datagram fails one call on its socket, which sends nothing."""
    result = 0
    for _ in range(TRIES):
        result = send_messages(tile.outbox, first)
        if result >= 0 or result in (-errno.EAGAIN, -errno.ENOBUFS, -errno.EPERM):
            break
    return result


@inline
def _send_all(tile: Tile, sender: Sender) -> None:
    outbox, counters, status = tile.outbox, Counters.at(tile.counters), TileStatus.at(sender.status)
    channel = TileChannel.at(sender.channel)
    # If we die in the call, our successor skips these and counts them. None is sent twice.
    counters.in_hand = outbox.used_vectors
    status.send_taken = outbox.outgoing[outbox.count - 1].note[END]
    done = 0
    while done < outbox.count:
        result = _send_from(tile, done)
        if result in (-errno.EAGAIN, -errno.ECONNREFUSED):
            sender.not_before = tile.now + RETRY_NS
            break
        if result < 0 and result != -errno.ENOBUFS and outbox.messages[done].vector_count > 1:
            # Segments above the path's MTU are refused together, and accepted one by one.
            sender.merge_limit = Vector.at(outbox.messages[done].vectors).length - 1
            sender.merge_limit_until = tile.now + MERGE_RETRY_NS
            break
        for index in range(done, done + max(result, 1)):
            count, outgoing = outbox.messages[index].vector_count, outbox.outgoing[index]
            counters.in_hand -= count
            sender.tail = outgoing.note[END]
            if result < 0:
                drop(tile, sender, _drop_reason(-result), count)
                continue
            counters.accepted += count
            counters.tx_packets[c.BY_KERNEL] += count
            counters.tx_bytes[c.BY_KERNEL] += outgoing.bytes
            counters.kernel_reasons[outgoing.note[REASON]] += count
            if channel.tap:
                _tap(tile, channel, index)
        done += max(result, 1)


@routine
def send_gathered(tile: Tile, sender: Sender) -> None:
    """Make the call, and move the sender's tail past all that was sent or dropped."""
    outbox, congestion = tile.outbox, congestion_before(tile, sender)
    if must_wait(tile, sender, congestion):
        sender.not_before = tile.now + RETRY_NS
    else:
        note_turn(tile, sender.channel)
        began = raw.clock_ns(time.CLOCK_MONOTONIC)
        _send_all(tile, sender)
        sender.cost_ns = (raw.clock_ns(time.CLOCK_MONOTONIC) - began) // outbox.used_vectors
        if congestion:
            hold_if_it_added(tile, sender, congestion)
    TileStatus.at(sender.status).send_taken = sender.tail
    Counters.at(tile.counters).in_hand = outbox.count = outbox.used_vectors = 0
