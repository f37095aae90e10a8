"""Reading rings, in compiled code that needs no interpreter."""

from typing import Final

from tiled.abi.layout import AFTER_LOSS, CHUNK_SHIFT, IPV6, TO_MANY, Ring, Send, Slot
from tiled.abi.session import HEARD_PEERS, OBSERVER_ROOM, Packet, Reading, RxRing, Session
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.wire.addresses import ends_of, flow_hash, source_of

LONGEST_FRAME: Final = (1 << 16) + 512
LATEST: Final = (1 << 63) - 1
SLOTS_AHEAD, PAYLOADS_AHEAD = 64, 1024
LAP_MARGIN_SHIFT: Final = 3  # a lapped observer skips an eighth of the ring, to get ahead


@inline
def release(session: Session) -> None:
    """Let the tiles have back all that we were given so far."""
    session.generation += 1
    while session.unreleased:
        source = RxRing.at(session.sources, raw.trailing_zeros(session.unreleased))
        session.unreleased &= session.unreleased - 1
        raw.store64_release(source.release, source.cursor)  # after our reads of those chunks


@inline
def _unread(source: RxRing, wanted: int) -> int:
    if source.head - source.cursor < wanted:
        # Pairs with the tile's release store: the slots below it, and their chunks, are whole.
        source.head = Ring.at(source.ring).head.acquire()
    return source.head - source.cursor


@inline
def use_reading(session: Session, reading: Reading) -> None:
    session.source_count, session.sources = reading.source_count, reading.sources
    session.origin, session.scratch = reading.origin, reading.scratch
    session.frames, session.unreleased = reading.frames, 0


@routine
def _leave_backlog_if_read(session: Session) -> None:
    for index in range(session.source_count):
        if _unread(RxRing.at(session.sources, index), 1) > 0:
            return
    use_reading(session, Reading.at(session.next_reading))
    session.next_reading, session.leftovers_until = 0, session.generation


@inline
def _move_on(session: Session) -> None:
    """From the rings of a remade channel to the new ones, once nothing is left in the old."""
    if raw.unlikely(session.next_reading != 0):
        _leave_backlog_if_read(session)


@routine
def pending(session: Session, enough: int) -> int:
    """How many packets wait, up to `enough`."""
    _move_on(session)
    total = 0
    for index in range(session.source_count):
        total += _unread(RxRing.at(session.sources, index), enough)
    return min(total, enough)


@inline
def peer_slot(high: int, low: int) -> int:
    return flow_hash(high, low, 0) & (HEARD_PEERS - 1)


@routine
def _note_interface(session: Session, source: RxRing, packets: int, count: int) -> None:
    for index in range(count):
        packet = Packet.at(packets, index)
        ip = session.origin + packet.offset - packet.ip_back
        high, low = source_of(ip, packet.flags & IPV6 != 0)
        session.heard[peer_slot(high, low)] = source.first_sibling


@inline
def _take_in_place(origin: int, source: RxRing, packets: int, count: int) -> None:
    """Slots and payloads were last in the tile's cache, so many are asked for at once."""
    newest = source.head - 1  # the tile may be writing the slots beyond
    slots, mask, base, cursor = source.ring + Ring.SIZE, source.mask, source.base, source.cursor
    for index in range(count):
        slot, packet = Slot.at(slots, (cursor + index) & mask), Packet.at(packets, index)
        offset = base + (slot.chunk << CHUNK_SHIFT) + slot.payload
        raw.prefetch(slots + (min(cursor + index + SLOTS_AHEAD, newest) & mask) * Slot.SIZE)
        if index < PAYLOADS_AHEAD:
            raw.prefetch(origin + offset)
        raw.copy(address_of(packet), address_of(slot), Packet.SIZE)
        packet.offset = offset
    source.cursor = cursor + count


@routine
def _take_copies(
    session: Session, source: RxRing, packets: int, limit: int, used: int
) -> tuple[int, int]:
    """For an observer, whom no tile waits for. Returns the count, and the scratch now used."""
    count = 0
    while count < limit and source.cursor < source.head and used + LONGEST_FRAME <= OBSERVER_ROOM:
        slot = Slot.at(source.ring + Ring.SIZE, source.cursor & source.mask)
        packet = Packet.at(packets, count)
        # The fields are checked before they are used as an address, and again with the bytes.
        raw.copy(address_of(packet), address_of(slot), Packet.SIZE)
        raw.fence_acquire()
        if slot.sequence.load() == source.cursor:
            payload = source.base + (packet.chunk << CHUNK_SHIFT) + packet.payload
            length, target = packet.frame_back + packet.length, session.scratch + used
            raw.copy(session.origin + target, session.origin + payload - packet.frame_back, length)
            raw.fence_acquire()  # pairs with the fence after the tile's SLOT_BUSY
            if slot.sequence.load() == source.cursor:
                packet.offset = target + packet.frame_back
                packet.flags |= source.after_loss * AFTER_LOSS
                source.after_loss = 0
                used += (length + 63) & ~63
                count += 1
                source.cursor += 1
                continue
        source.head = Ring.at(source.ring).head.acquire()
        oldest = source.head - source.mask - 1
        margin = source.mask >> LAP_MARGIN_SHIFT if count or source.cursor >= oldest else 0
        skipped = max(1, oldest + margin - source.cursor)
        session.overwritten += skipped
        source.cursor += skipped
        source.after_loss = 1
    return count, used


@inline
def _time_at(source: RxRing, ahead: int) -> int:
    return Slot.at(source.ring + Ring.SIZE, (source.cursor + ahead) & source.mask).timestamp


@routine
def _oldest_run(session: Session, limit: int) -> tuple[int, int]:
    """The ring with the oldest packet, and how many of its own come before any other ring's."""
    oldest, first, second = -1, LATEST, LATEST
    for index in range(session.source_count):
        source = RxRing.at(session.sources, index)
        if _unread(source, 1) > 0:
            time = _time_at(source, 0)
            if time < first or oldest < 0:
                oldest, first, second = index, time, first
            else:
                second = min(second, time)
    if oldest < 0:
        return 0, 0
    source = RxRing.at(session.sources, oldest)
    most = min(_unread(source, limit), limit)
    count = most if second == LATEST else 1
    while count < most and _time_at(source, count) <= second:
        count += 1
    return oldest, count


@inline
def take_inline(session: Session, packets: int, limit: int) -> int:
    release(session)
    _move_on(session)
    count = used = 0
    while count < limit and used + LONGEST_FRAME <= OBSERVER_ROOM:
        if raw.likely(session.source_count == 1):
            index, taken = 0, min(_unread(RxRing.at(session.sources), limit), limit - count)
        else:
            index, taken = _oldest_run(session, limit - count)
        if taken <= 0:
            break
        source, into = RxRing.at(session.sources, index), packets + count * Packet.SIZE
        if session.scratch:
            taken, used = _take_copies(session, source, into, taken, used)
        else:
            _take_in_place(session.origin, source, into, taken)
            session.unreleased |= 1 << index
            if raw.unlikely(source.after_loss != 0):
                Packet.at(into).flags |= AFTER_LOSS
                source.after_loss = 0
            if session.has_interfaces and not session.next_reading:
                _note_interface(session, source, into, taken)
        count += taken
        if session.source_count == 1:
            break
    return count


@routine
def take(session: Session, packets: int, limit: int) -> int:
    """Release the last batch, and describe up to `limit` more packets. Returns how many."""
    return take_inline(session, packets, limit)


@inline
def _half(source: RxRing) -> int:
    return max((source.mask + 1) // 2, 1)


@routine
def lacking(session: Session, minimum: int) -> int:
    """How many more packets it takes to have `minimum`; none once a ring is half full."""
    _move_on(session)
    if raw.unlikely(session.next_reading != 0):  # no more will come to these rings
        return 0
    for index in range(session.source_count):
        source = RxRing.at(session.sources, index)
        unread = _unread(source, minimum)
        minimum -= unread
        if minimum <= 0 or unread >= _half(source):
            return 0
    return minimum


@inline
def share_of(session: Session, minimum: int) -> int:
    """What one ring must gain before there can be `minimum` packets; 0 if they are there."""
    return (lacking(session, minimum) - 1) // max(session.source_count, 1) + 1


@inline
def wanted_head(source: RxRing, share: int) -> int:
    return min(source.head + share, source.cursor + _half(source))


@routine
def has_gained(session: Session, share: int) -> bool:
    """The last look before a sleep, after the tiles were asked for a wake-up."""
    raw.fence_full()  # pairs with the fence between a tile's head and its look at our request
    for index in range(session.source_count):
        source = RxRing.at(session.sources, index)
        if Ring.at(source.ring).head.load() >= wanted_head(source, share):
            return True
    return False


@inline
def reply_words(origin: int, packet: Packet) -> tuple[int, int, int, int, int]:
    """The first five words of the `Send` that would go back, from where the packet came to."""
    payload, six = origin + packet.offset, packet.flags & IPV6 != 0
    return ends_of(payload, payload - packet.ip_back, six, packet.interface)


@inline
def write_reply_header(header: Send, origin: int, packet: Packet) -> None:
    high, low, local_high, local_low, ports = reply_words(origin, packet)
    mask = -1 if packet.flags & TO_MANY == 0 else 0
    header.destination_high, header.destination_low = high, low
    header.source_high, header.source_low = local_high & mask, local_low & mask
    raw.store64(address_of(header) + 32, ports)
