"""From consumers' send rings to the provider's queue, another channel or the kernel."""

import time
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.providers.base import SEND_CHECKSUM
from tiled.providers.socket.messages import HEADROOM
from tiled.routing.answer import DROP, FAST, LOCAL
from tiled.routing.layout import LOOPBACK_INDEX
from tiled.shm import counters as c
from tiled.shm.counters import Counters
from tiled.shm.layout import IPV6, SEND_ALIGN, SENT, AccountTile, Send
from tiled.tile import provider
from tiled.tile.flows import expire_flows, find_flow, header_of
from tiled.tile.kernel_send import drop, gather, send_gathered
from tiled.tile.publish import Datagram, announce, tap
from tiled.tile.receive import deliver_staged
from tiled.tile.state import NEVER, Binding, Channel, Flow, Sender, Tile
from tiled.wire import formats as f
from tiled.wire.build import finish_ipv4, write_headers_before
from tiled.wire.checksum import fold, sum_bytes, udp_checksum

SEND_LENGTH: Final = offset_of(Send, "length")
KEY_WORDS: Final = SEND_LENGTH // 8  # what comes before a record's length names its flow
PACING_BURST_NS: Final = 1_000_000  # how far a paced channel may catch up after a pause
PACED_HEADERS: Final = f.ETHERNET + f.IPV4 + f.UDP
PARK_AFTER_NS: Final = 1_000_000
ALWAYS_HOT: Final = 8  # polling this few costs less than a doorbell would
HOT_LINK: Final = offset_of(Tile, "hot")
NEXT_LINK: Final = offset_of(Sender, "next_hot")


@inline
def _record_end(record: int, position: int, head: int) -> tuple[int, int]:
    """The payload's length and the position after the record. -1 if the record is impossible."""
    length = raw.load64_once(record + SEND_LENGTH)
    end = position + ((Send.SIZE + SEND_ALIGN - 1 + length) & -SEND_ALIGN)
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
def _finish_in_software(flow: Flow, frame: int, length: int) -> None:
    ip, udp = frame + flow.ip, frame + flow.header_length - f.UDP
    total = flow.udp_sum + 2 * raw.swap16(f.UDP + length) + sum_bytes(udp + f.UDP, length)
    raw.store16(udp + f.UDP_CHECKSUM, udp_checksum(total))
    if not flow.six:
        total = flow.ip_sum + raw.swap16(f.IPV4 + f.UDP + length)
        raw.store16(ip + f.IPV4_CHECKSUM, fold(total) ^ 0xFFFF)
    if flow.outer:
        finish_ipv4(frame + flow.outer, flow.header_length - flow.outer + length)


@inline
def _copy_payload(target: int, payload: int, length: int) -> None:
    """Short copies are rounded up: both sides have the slack."""
    if length <= 32:
        raw.copy(target, payload, 32)
    elif length <= 64:
        raw.copy(target, payload, 64)
    else:
        raw.copy(target, payload, length)


@inline
def _build(flow: Flow, frame: int, payload: int, length: int) -> int:
    """Returns the frame's length."""
    headers, ip, template = flow.header_length, frame + flow.ip, address_of(flow.template)
    raw.copy(frame, template, 64)
    if raw.unlikely(headers > 64):
        raw.copy(frame + 64, template + 64, 64)
    _copy_payload(frame + headers, payload, length)
    raw.store_be16(frame + headers - f.UDP + f.UDP_LENGTH, f.UDP + length)
    if flow.six:
        raw.store_be16(ip + f.IPV6_LENGTH, f.UDP + length)
    else:
        raw.store_be16(ip + f.IPV4_LENGTH, f.IPV4 + f.UDP + length)
    if not flow.submit_flags & SEND_CHECKSUM:
        _finish_in_software(flow, frame, length)
    if raw.unlikely(headers + length < f.MIN_FRAME):
        raw.fill(frame + headers + length, 0, 32)
        return f.MIN_FRAME
    return headers + length


@routine
def _tap(tile: Tile, channel: Channel, frame: int, ip: int, payload: int, length: int) -> None:
    flags = SENT | (raw.load8(ip) >> 4 == 6) * IPV6
    now = raw.clock_ns(time.CLOCK_REALTIME)
    datagram = Datagram(0, frame, ip, payload, length, flags, tile.interface, now)
    tap(tile, channel, datagram)


@routine
def _send_locally(tile: Tile, channel: Channel, flow: Flow, record: int, length: int) -> None:
    books, header, staging = Counters.at(tile.counters), header_of(flow), tile.inbox.incoming[0]
    books.accepted += 1
    books.tx_packets[c.BY_LOCAL] += 1
    books.tx_bytes[c.BY_LOCAL] += length
    books.rx_packets[c.BY_LOCAL] += 1
    books.rx_bytes[c.BY_LOCAL] += length
    fits = length <= tile.inbox.capacity
    payload = staging.chunk.base if fits else address_of(tile.scratch) + HEADROOM
    raw.copy(payload, record + Send.SIZE, length)
    source = flow.source_high, flow.source_low
    destination = header.destination_high, header.destination_low
    ports = flow.source_port, header.destination_port
    if channel.tap:
        ip = write_headers_before(payload, length, flow.six != 0, source, destination, ports)
        _tap(tile, channel, ip - f.ETHERNET, ip, payload, length)
    if not tile.delivered:
        tile.local_time = raw.clock_ns(time.CLOCK_REALTIME)
    binding, ends = Binding.at(flow.binding), (source, destination, ports)
    deliver_staged(
        tile,
        binding,
        staging,
        payload,
        length,
        ends,
        flow.six * IPV6,
        LOOPBACK_INDEX,
        tile.local_time,
    )


@inline
def _allowance(tile: Tile, channel: Channel) -> int:
    """Picoseconds of the channel's rate that are unused."""
    if not channel.pacer:
        return NEVER
    due = raw.load64_once(channel.pacer)
    if due < tile.now - PACING_BURST_NS:
        due = tile.now - PACING_BURST_NS
        raw.store64_once(channel.pacer, due)
    return (tile.now - due) * 1000


@routine
def _send_run(tile: Tile, sender: Sender, flow: Flow, head: int) -> tuple[int, int, int]:
    """Send the leading records that belong to `flow`, whose checksums the card fills in.

    This is `_serve` without its rare cases, small enough to live in registers. Returns the
    position after those records, their number and their payloads' bytes.
    """
    ring, mask, position, queues = sender.ring, sender.size - 1, sender.tail, tile.queues
    headers, key, flags = flow.header_length, flow.key, flow.submit_flags
    shortest = max(f.MIN_FRAME - headers, 0)
    lengths = max(flow.room + 1 - shortest, 0)
    ip_length = flow.ip + (f.IPV6_LENGTH if flow.six else f.IPV4_LENGTH)
    counted_headers = f.UDP if flow.six else f.IPV4 + f.UDP
    left = limit = tile.batch - tile.unflushed
    payload_bytes = 0
    while left > 0:
        record = ring + (position & mask)
        length = raw.load64_once(record + SEND_LENGTH)
        end = position + ((Send.SIZE + SEND_ALIGN - 1 + length) & -SEND_ALIGN)
        differs = 0
        for word in range(KEY_WORDS):  # only compared, so it does no harm if they change
            differs |= raw.load64(record + 8 * word) ^ key[word]
        if raw.unlikely(differs != 0 or end > head or not raw.below(length - shortest, lengths)):
            break
        frame = provider.reserve(queues)
        if raw.unlikely(frame == 0):
            break
        raw.copy(frame, address_of(flow.template), 64)
        _copy_payload(frame + headers, record + Send.SIZE, length)
        raw.store_be16(frame + headers - f.UDP + f.UDP_LENGTH, f.UDP + length)
        raw.store_be16(frame + ip_length, counted_headers + length)
        provider.submit(queues, frame, headers + length, flags | SEND_CHECKSUM)
        position, payload_bytes, left = end, payload_bytes + length, left - 1
    return position, limit - left, payload_bytes


@routine
def _serve(tile: Tile, sender: Sender, head: int) -> int:
    """Take at most one batch, in order. Returns whether the tail moved."""
    channel, outbox, start = Channel.at(sender.channel), tile.outbox, sender.tail
    allowance, spent = _allowance(tile, channel), 0
    if allowance <= 0:
        sender.not_before = tile.now - allowance // 1000
        return 0
    ring, mask, queues, is_tapped = sender.ring, sender.size - 1, tile.queues, channel.tap
    position, flow, submitted, submitted_bytes = start, tile.flows[0], 0, 0
    if not is_tapped and allowance == NEVER:
        flow = find_flow(tile, channel, ring + (position & mask), flow)
        if flow.path == FAST and flow.submit_flags & SEND_CHECKSUM and flow.header_length <= 64:
            position, submitted, submitted_bytes = _send_run(tile, sender, flow, head)
    for _ in range(tile.batch - tile.unflushed - submitted if position != head else 0):
        record = ring + (position & mask)
        length, end = _record_end(record, position, head)
        flow = find_flow(tile, channel, record, flow)
        if raw.likely(flow.path == FAST and 0 <= length <= flow.room and not outbox.count):
            frame = provider.reserve(queues)
            if raw.unlikely(frame == 0):
                break
            frame_length = _build(flow, frame, record + Send.SIZE, length)
            if raw.unlikely(is_tapped != 0):
                _tap(tile, channel, frame, frame + flow.ip, frame + flow.header_length, length)
            provider.submit(queues, frame, frame_length, flow.submit_flags)
            submitted += 1
            submitted_bytes += length
            if raw.unlikely(flow.outer != 0):
                Counters.at(tile.counters).tx_tunnelled += 1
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
        if position == head:
            break

    account = AccountTile.at(sender.account)
    Counters.at(tile.counters).accepted += submitted
    tile.unflushed += submitted
    tile.unflushed_bytes += submitted_bytes
    if outbox.count:
        send_gathered(tile, sender)
    else:
        sender.tail = account.send_taken = position
    account.send_tail.release(sender.tail)
    if spent:
        raw.fetch_add(channel.pacer, (spent + 500) // 1000)
    return sender.tail != start or (sender.not_before <= tile.now and position != start)


@inline
def _flush(tile: Tile) -> None:
    books = Counters.at(tile.counters)
    provider.flush(tile.queues)
    books.tx_packets[c.BY_FAST] += tile.unflushed
    books.tx_bytes[c.BY_FAST] += tile.unflushed_bytes
    tile.unflushed = tile.unflushed_bytes = 0
    tile.outstanding = provider.complete(tile.queues)


@inline
def make_hot(tile: Tile, sender: Sender) -> None:
    sender.last_active = tile.now
    if not sender.is_hot:
        sender.is_hot, sender.next_hot, tile.hot = 1, tile.hot, address_of(sender)


@routine
def _park(tile: Tile, sender: Sender) -> bool:
    """Tell the consumer to ring from now on. False if it has just written."""
    parked = AccountTile.at(sender.account).parked
    parked.store(parked.load() + 1)
    raw.fence_full()  # pairs with the fence between the consumer's head and its look at `parked`
    return read_head(tile, sender) == sender.tail


@routine
def send(tile: Tile, park_all: bool) -> int:
    """Give each hot sender one turn, and park the idle ones. Returns how many got on."""
    if tile.outstanding:
        tile.outstanding = provider.complete(tile.queues)
    tile.wake_at = NEVER
    if not tile.hot:
        return 0
    expire_flows(tile)
    link = address_of(tile) + HOT_LINK
    served = kept = starved = 0
    while raw.load64(link):
        sender = Sender.at(raw.load64(link))
        head = read_head(tile, sender)
        if head == sender.tail:
            is_stale = kept >= ALWAYS_HOT and tile.now - sender.last_active > PARK_AFTER_NS
            if (park_all or is_stale) and _park(tile, sender):
                sender.is_hot = 0
                raw.store64(link, sender.next_hot)
                continue
            served += park_all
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


@routine
def remove_sender(tile: Tile, sender: Sender) -> None:
    """Stop serving it, and count what it had not got rid of."""
    link = address_of(tile) + HOT_LINK
    while raw.load64(link) and raw.load64(link) != address_of(sender):
        link = raw.load64(link) + NEXT_LINK
    if raw.load64(link):
        raw.store64(link, sender.next_hot)
    head, left = read_head(tile, sender), 0
    while sender.tail != head:
        _, sender.tail = _record_end(
            sender.ring + (sender.tail & (sender.size - 1)), sender.tail, head
        )
        left += 1
    account = AccountTile.at(sender.account)
    account.send_taken = head
    account.send_tail.release(head)
    drop(tile, sender, c.TX_CONSUMER_GONE, left)
