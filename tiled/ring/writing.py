"""Writing send rings, in compiled code that needs no interpreter."""

import errno
from typing import Final

from tiled.abi.layout import Send, TileControl, TileStatus
from tiled.abi.session import (
    ANNOUNCE_EVERY,
    BUFFERS,
    CLOCK_COARSE,
    FULL,
    HEADER_BYTES,
    PACKETS,
    TOO_LARGE,
    Packet,
    Session,
    TxRequest,
    TxRing,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.cpython import Buffer
from tiled.jit.layout import address_of
from tiled.ring.doorbell import ring_doorbell
from tiled.ring.reading import peer_slot, write_reply_header
from tiled.ring.sends import record_size
from tiled.wire.addresses import flow_hash, pick

RING_EVERY_NS: Final = 100_000_000  # a tile that is killed never says that it has stopped looking

_header = raw.stack(Send.SIZE)


@inline
def _tile_for(session: Session, header: Send) -> int:
    """On the interface where the peer was last heard, and the same one for all of a flow."""
    if session.sink_count == 1:
        return 0
    high, low = header.destination_high, header.destination_low
    first = session.heard[peer_slot(high, low)] if session.has_interfaces else 0
    siblings = TxRing.at(session.sinks, first).siblings
    return first + pick(flow_hash(high, low, header.destination_port), siblings)


@inline
def reserve(session: Session, header: Send, length: int) -> int:
    """Add a datagram, and return where to write its payload; else FULL or TOO_LARGE.

    No tile sees it before `announce`. The `length` of `header` is not read.
    """
    if raw.unlikely(not raw.below(length, session.max_datagram + 1)):
        return TOO_LARGE
    if raw.unlikely(session.sink_count == 0):
        return FULL
    index = _tile_for(session, header)
    sink = TxRing.at(session.sinks, index)
    end = sink.head + record_size(length)
    if raw.unlikely(end > sink.limit):
        # Pairs with the tile's release store: it has finished reading those bytes.
        sink.limit = TileStatus.at(sink.status).send_tail.acquire() + sink.size
        if end > sink.limit:
            return FULL
    record = sink.ring + (sink.head & (sink.size - 1))
    raw.copy(record, address_of(header), HEADER_BYTES)
    Send.at(record).length = length
    sink.head = end
    session.unannounced |= 1 << index
    return record + Send.SIZE


@inline
def put(session: Session, header: Send, payload: int, length: int) -> int:
    """`reserve`, and copy the payload. Returns its length; else FULL or TOO_LARGE."""
    target = reserve(session, header, length)
    if raw.unlikely(target < 0):
        return target
    raw.copy(target, payload, length)
    return length


@routine
def announce(session: Session) -> None:
    """Show the tiles what was written, and ring for those that have stopped looking."""
    written = session.unannounced
    while written:
        sink = TxRing.at(session.sinks, raw.trailing_zeros(written))
        written &= written - 1
        TileControl.at(sink.control).send_head.release(sink.head)
    raw.fence_full()  # pairs with the fence between the tile's `parked` and its look at the head
    now = raw.clock_ns(CLOCK_COARSE)
    while session.unannounced:
        sink = TxRing.at(session.sinks, raw.trailing_zeros(session.unannounced))
        session.unannounced &= session.unannounced - 1
        ticket = TileStatus.at(sink.status).parked.load()
        if ticket != sink.rang_for or now >= sink.ring_by:
            sink.rang_for, sink.ring_by = ticket, now + RING_EVERY_NS
            result = ring_doorbell(sink.doorbell)
            if result < 0 and result != -errno.EAGAIN:
                session.doorbell_failed = 1


@inline
def new_request(at: int) -> TxRequest:
    raw.fill(at, 0, TxRequest.SIZE)
    return TxRequest.at(at)


@inline
def put_many(session: Session, request: TxRequest, index: int, kind: int, answers: bool) -> int:
    """`put` from `index` on, and announce. Returns the first that found no room, or TOO_LARGE.

    With `answers`, each header is the reply to a packet. A caller that passes constants for that
    and for `kind` gets a loop with no test of them.
    """
    count, headers, step = request.count, request.headers, request.header_step
    packets, origin = request.packets, request.origin
    rows, width, lengths = request.rows, request.width, request.lengths
    reply, result, head_width = _header(), 0, request.head_width
    while index < count:
        header, packet = Send.at(headers + index * step), Packet.at(packets, index)
        if answers:
            header = Send.at(reply)
            write_reply_header(header, origin, packet)
            header.interface |= request.marks
        if kind == PACKETS:
            payload, length = origin + packet.offset, packet.length
        elif kind == BUFFERS:
            payload, length = Buffer.at(rows, index).start, Buffer.at(rows, index).length
        else:  # another thread may have changed `lengths` since it was checked
            payload = rows + index * width
            length = min(raw.load64(lengths + 8 * index), width) if lengths else width
        result = reserve(session, header, head_width + length)
        if raw.unlikely(result < 0):
            break
        if head_width:
            raw.copy(result, request.heads + index * request.head_step, head_width)
        raw.copy(result + head_width, payload, length)
        index += 1
        if index % ANNOUNCE_EVERY == 0:
            announce(session)
    if session.unannounced:
        announce(session)
    return TOO_LARGE if result == TOO_LARGE else index
