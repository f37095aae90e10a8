"""From consumers' send rings to the provider's queue, another channel or the kernel."""

import time
from typing import Final

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi.counters import Counters
from tiled.abi.frames import SEND_CHECKSUM, QueueState
from tiled.abi.layout import IPV6, SEND_ALIGN, SENT, Send, TileStatus
from tiled.abi.mmsg import HEADROOM
from tiled.abi.routes import DROP, FAST, LOCAL
from tiled.abi.tile import NEVER, WAITING, Binding, Flow, Sender, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.ring.publishing import announce
from tiled.ring.sends import own_tos, record_size
from tiled.routing.layout import LOOPBACK_INDEX
from tiled.tile import provider
from tiled.tile.delivery import Datagram, tap
from tiled.tile.fairness import is_crowded, make_hot, turn_size
from tiled.tile.flows import expire_flows, find_flow, header_of
from tiled.tile.frames import (
    LEND_FROM,
    SEND_LENGTH,
    build,
    build_run,
    finish_for_a_capture,
    is_plain,
    lend,
    lend_run,
)
from tiled.tile.icmp import note_sender
from tiled.tile.kernel_receive import Envelope, deliver_bare
from tiled.tile.kernel_send import drop, gather, send_gathered
from tiled.tile.lending import release
from tiled.wire.build import write_headers_before

PACED_HEADERS: Final = f.ETHERNET + f.IPV4 + f.UDP
PARK_AFTER_NS: Final = 1_000_000
WAIT_NS: Final = 500_000  # before a flow that waits is looked at again
ALWAYS_HOT: Final = 8  # polling this few costs less than a doorbell would
HOT_LINK: Final = offset_of(Tile, "hot")
NEXT_LINK: Final = offset_of(Sender, "next_hot")
SENDERS_LINK: Final = offset_of(TileChannel, "senders")
SIBLING_LINK: Final = offset_of(Sender, "next_of_channel")


@inline
def _record_end(record: int, position: int, head: int) -> tuple[int, int]:
    """The payload's length and the position after the record. -1 if the record is impossible."""
    length = raw.load64_once(record + SEND_LENGTH)
    end = position + record_size(length)
    return (length, end) if raw.likely(raw.below(length, 1 << 16) and end <= head) else (-1, head)


@inline
def read_head(tile: Tile, sender: Sender) -> int:
    """How far the consumer has written. An impossible head is counted once, and ignored."""
    # Pairs with the consumer's release store: the records below it are complete.
    head = raw.load64_acquire(sender.head)
    if raw.likely(raw.below(head - sender.tail, sender.size + 1) and head % SEND_ALIGN == 0):
        return head
    if head != sender.bad_head:
        sender.bad_head = head
        drop(tile, sender, c.TX_MALFORMED, 1)
    return sender.tail


@routine
def _tap(tile: Tile, channel: TileChannel, frame: int, ip: int, payload: int, length: int) -> None:
    flags = SENT | (raw.load8(ip) >> 4 == 6) * IPV6
    now = raw.clock_ns(time.CLOCK_REALTIME)
    datagram = Datagram(0, frame, ip, payload, length, flags, tile.interface, now)
    tap(tile, channel, datagram)


@routine
def _send_locally(tile: Tile, channel: TileChannel, flow: Flow, record: int, length: int) -> None:
    counters, header, landing = Counters.at(tile.counters), header_of(flow), tile.inbox.landings[0]
    counters.accepted += 1
    counters.tx_packets[c.BY_LOCAL] += 1
    counters.tx_bytes[c.BY_LOCAL] += length
    counters.rx_packets[c.BY_LOCAL] += 1
    counters.rx_bytes[c.BY_LOCAL] += length
    fits = length <= tile.inbox.capacity
    payload = landing.payload if fits else address_of(tile.scratch) + HEADROOM
    raw.copy(payload, record + Send.SIZE, length)
    source = flow.source_high, flow.source_low
    destination = header.destination_high, header.destination_low
    ports, tos = (flow.source_port, header.destination_port), own_tos(header, channel.tos)
    if channel.tap:
        ip = write_headers_before(payload, length, flow.six != 0, source, destination, ports, tos)
        _tap(tile, channel, ip - f.ETHERNET, ip, payload, length)
    if not tile.delivered:
        tile.local_time = raw.clock_ns(time.CLOCK_REALTIME)
    flags = flow.six * IPV6
    envelope = Envelope(source, destination, ports, flags, LOOPBACK_INDEX, tile.local_time, tos)
    deliver_bare(tile, Binding.at(flow.binding), landing, payload, length, envelope)


@routine
def _take_over(tile: Tile, sender: Sender, flow: Flow) -> None:
    header, flow.sender_number = header_of(flow), sender.number
    to = header.destination_high, header.destination_low
    note_sender(tile, sender, to, flow.source_port << 16 | header.destination_port)


@inline
def _allowance(tile: Tile, channel: TileChannel) -> int:
    """Picoseconds of the channel's rate that are unused."""
    if not channel.pacer:
        return NEVER
    due = raw.load64_once(channel.pacer)
    if due < tile.now - channel.burst_ns:
        due = tile.now - channel.burst_ns
        raw.store64_once(channel.pacer, due)
    return (tile.now - due) * 1000


@routine
def _serve(tile: Tile, sender: Sender, head: int) -> int:
    """Take at most one batch, in order. Returns whether the tail moved."""
    channel, outbox, start = TileChannel.at(sender.channel), tile.outbox, sender.tail
    allowance, spent = _allowance(tile, channel), 0
    if allowance <= 0:
        sender.not_before = tile.now - allowance // 1000
        return 0
    ring, mask, queues, is_tapped = sender.ring, sender.size - 1, tile.queues, channel.tap
    left = min(tile.batch - tile.unflushed, (head - start) // Send.SIZE + 1)
    if raw.unlikely(sender.cost_ns != 0) and is_crowded(tile):
        left = min(left, turn_size(tile, sender.cost_ns))
    sender.cost_ns = 0
    reserved = provider.reserve(queues, address_of(tile.frames), left) if queues else 0
    position, flow, built, built_bytes = start, tile.flows[0], 0, 0
    key, has_lent = 0 if is_tapped else sender.key, False
    while left > 0 and position != head:
        record, previous = ring + (position & mask), address_of(flow)
        length, end = _record_end(record, position, head)
        flow = find_flow(tile, channel, record, flow)
        left -= 1
        if raw.unlikely(flow.sender_number != sender.number):
            _take_over(tile, sender, flow)
        if raw.likely(flow.path == FAST and 0 <= length <= flow.room and not outbox.count):
            if raw.unlikely(built == reserved):
                break
            frame = tile.frames[built]
            lends = length >= LEND_FROM and key != 0 and flow.submit_flags & SEND_CHECKSUM != 0
            if lends:
                lend(flow, frame, record + Send.SIZE, length, key)
                has_lent = True
            else:
                build(flow, frame, record + Send.SIZE, length)
            built, built_bytes = built + 1, built_bytes + length
            if raw.unlikely(flow.outer != 0):
                Counters.at(tile.counters).tx_tunnelled += 1
            if raw.unlikely(is_tapped != 0):
                finish_for_a_capture(flow, frame, length)
                ip, payload = frame.start + flow.ip, frame.start + flow.header_length
                _tap(tile, channel, frame.start, ip, payload, length)
            elif address_of(flow) == previous and allowance == NEVER and (lends or is_plain(flow)):
                first, limit = ring + (end & mask), min(left, reserved - built)
                last = first + min(head - end, sender.size - (end & mask))
                frame = tile.frames[built]
                if lends:
                    after, count, payloads = lend_run(flow, first, last, frame, limit, key)
                else:
                    after, count, payloads = build_run(flow, first, last, frame, limit, key)
                end, left = end + after - first, left - count
                built, built_bytes = built + count, built_bytes + payloads
        elif raw.unlikely(flow.path == WAITING):
            sender.not_before = tile.now + WAIT_NS
            break
        else:
            is_sound = raw.below(length, channel.max_datagram + 1) and flow.path != DROP
            if is_sound and flow.path != LOCAL and (flow.path != FAST or length > flow.room):
                if not outbox.count:
                    sender.tail = position
                if not gather(tile, sender, flow, record + Send.SIZE, length, end):
                    break
            elif outbox.count:  # those go first
                break
            elif is_sound:
                _send_locally(tile, channel, flow, record, length)
            else:
                reason = c.TX_TOO_LARGE if length > channel.max_datagram else flow.reason
                drop(tile, sender, c.TX_MALFORMED if length < 0 else reason, 1)
        position = end
        if raw.unlikely(allowance != NEVER):
            spent += channel.packet_cost + channel.byte_cost * (PACED_HEADERS + length)
            if spent >= allowance:
                break

    status = TileStatus.at(sender.status)
    if built:
        provider.submit(queues, address_of(tile.frames), built)
        Counters.at(tile.counters).accepted += built
        tile.unflushed += built
        tile.unflushed_bytes += built_bytes
        if has_lent:
            sender.lent_until = QueueState.at(queues).submitted
    if outbox.count:
        send_gathered(tile, sender)
    else:
        sender.tail = status.send_taken = position
    release(tile, sender)
    if spent:
        raw.fetch_add(channel.pacer, (spent + 500) // 1000)
    return sender.tail != start or (sender.not_before <= tile.now and position != start)


@inline
def _complete(tile: Tile) -> None:
    """A frame counts as sent once it has left the queue, which dies with this worker."""
    tile.outstanding = provider.complete(tile.queues)
    unsent = QueueState.at(tile.queues).unsent
    Counters.at(tile.counters).tx_packets[c.BY_FAST] += tile.unsent - unsent
    tile.unsent = unsent


@inline
def _flush(tile: Tile) -> None:
    provider.flush(tile.queues)
    Counters.at(tile.counters).tx_bytes[c.BY_FAST] += tile.unflushed_bytes
    tile.unsent += tile.unflushed
    tile.unflushed = tile.unflushed_bytes = 0
    _complete(tile)


@routine
def _park(tile: Tile, sender: Sender) -> bool:
    """Tell the consumer to ring from now on. False if it has just written."""
    parked = TileStatus.at(sender.status).parked
    parked.store(parked.load() + 1)
    raw.fence_full()  # pairs with the fence between the consumer's head and its look at `parked`
    return read_head(tile, sender) == sender.tail


@routine
def send(tile: Tile, park_all: bool) -> int:
    """Give each hot sender one turn, and park the idle ones. Returns how many got on."""
    if tile.outstanding:  # or a sender was starved, which takes no queues
        tile.outstanding = 0
        if tile.queues:
            _complete(tile)
    tile.wake_at = NEVER
    if not tile.hot:
        return 0
    expire_flows(tile)
    link = address_of(tile) + HOT_LINK
    served = kept = starved = 0
    while raw.load64(link):
        sender = Sender.at(raw.load64(link))
        head = read_head(tile, sender)
        if raw.unlikely(sender.lent_until != 0):
            release(tile, sender)
        if head == sender.tail:
            is_stale = kept >= ALWAYS_HOT and tile.now - sender.last_active > PARK_AFTER_NS
            if (park_all or is_stale) and not sender.lent_until and _park(tile, sender):
                sender.is_hot = 0
                raw.store64(link, sender.next_hot)
                continue
            served += park_all and not sender.lent_until
        elif tile.now >= sender.not_before and _serve(tile, sender, head):
            served += 1
            sender.last_active = tile.now
            if tile.unflushed >= tile.batch:
                _flush(tile)
        elif tile.now < sender.not_before:
            tile.wake_at = min(tile.wake_at, sender.not_before)
        elif not starved:  # the provider's queue is full
            starved = link
        kept += 1
        link = address_of(sender) + NEXT_LINK
    if starved:
        tile.outstanding = max(tile.outstanding, 1)
        if served and starved != address_of(tile) + HOT_LINK:  # it goes first next time
            raw.store64(link, tile.hot)
            tile.hot = raw.load64(starved)
            raw.store64(starved, 0)
    if tile.unflushed:
        _flush(tile)
    if tile.touched:
        announce(tile)
    return served


@inline
def add_sender(tile: Tile, sender: Sender) -> None:
    channel = TileChannel.at(sender.channel)
    sender.next_of_channel, channel.senders = channel.senders, address_of(sender)
    make_hot(tile, sender)


@inline
def _unlink(link: int, sender: Sender, next_link: int) -> None:
    while raw.load64(link) and raw.load64(link) != address_of(sender):
        link = raw.load64(link) + next_link
    if raw.load64(link):
        raw.store64(link, raw.load64(address_of(sender) + next_link))


@routine
def remove_sender(tile: Tile, sender: Sender, keeps_unsent: bool) -> None:
    """Stop serving it. What is left in its ring is dropped and counted, unless it keeps that."""
    _unlink(address_of(tile) + HOT_LINK, sender, NEXT_LINK)
    _unlink(sender.channel + SENDERS_LINK, sender, SIBLING_LINK)
    if keeps_unsent:
        return
    head, left = read_head(tile, sender), 0
    while sender.tail != head:
        _, sender.tail = _record_end(
            sender.ring + (sender.tail & (sender.size - 1)), sender.tail, head
        )
        left += 1
    status = TileStatus.at(sender.status)
    status.send_taken = head
    status.send_tail.release(head)
    drop(tile, sender, c.TX_CONSUMER_GONE, left)
