"""From a doorbell to a work request and a frame."""

from tests.virtual_nic import layout
from tests.virtual_nic.completions import (
    OPCODE_SEND,
    SEND_ERROR,
    SENT,
    delay,
    injected,
    stage,
    translate,
)
from tests.virtual_nic.frames import fill_checksums
from tests.virtual_nic.layout import Card, WorkQueue
from tests.virtual_nic.port import transmit
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of

BLOCK = 64
REGISTER_HALF = 256
WANTS_COMPLETION = 0x08
L3_CHECKSUM, L4_CHECKSUM = 0x40, 0x80
INLINE_SEGMENT = 1 << 31
BURST = 64
request_copy = raw.stack(16 * BLOCK)


@routine
def listen(card: Card, queue: WorkQueue) -> None:
    """Notice a store to either half of the doorbell register."""
    for half in range(2):
        ring = raw.swap64(raw.load64_acquire(queue.register + half * REGISTER_HALF))
        if ring != queue.last_rings[half]:
            queue.last_rings[half] = ring
            ahead = ((ring >> 40) - queue.consumed) & 0xFFFF
            if ring >> 8 & 0xFFFFFF == queue.number and ahead < queue.count:
                if queue.rung <= queue.consumed:
                    queue.due = delay(card)
                queue.rung = max(queue.rung, queue.consumed + ahead + 1)


@routine
def gather(card: Card, queue: WorkQueue, request: int, size: int) -> tuple[int, int]:
    """Put the request's frame in `card.outgoing`. Return its length and a syndrome."""
    if raw.load_be32(request) != (queue.consumed & 0xFFFF) << 8 | OPCODE_SEND:
        return 0, layout.OPERATION_ERROR
    if raw.load_be32(request + 4) >> 8 != queue.number or size < 32:
        return 0, layout.OPERATION_ERROR
    reserved = raw.load32(request + 16) | raw.load32(request + 20) >> 8 | raw.load32(request + 24)
    frame, length = address_of(card.outgoing), raw.load_be16(request + 28)
    if reserved or length < card.inline_header or 30 + length > size:
        return 0, layout.OPERATION_ERROR
    raw.copy(frame, request + 30, length)
    segment, fetched = request + (30 + length + 15 & ~15), False
    while segment < request + size:
        count = raw.load_be32(segment)
        if count & INLINE_SEGMENT:
            count ^= INLINE_SEGMENT
            source, segment = segment + 4, segment + (4 + count + 15 & ~15)
            if segment > request + size:
                return 0, layout.OPERATION_ERROR
        else:  # a count of zero means 2 GB
            source = translate(card, queue, segment, count if count else 1 << 31, 0)
            segment, fetched = segment + 16, True
            if not source:
                return 0, layout.PROTECTION_ERROR
        if length + count > layout.MAX_FRAME:
            return 0, layout.LENGTH_ERROR
        raw.copy(frame + length, source, count)
        length += count
    if length < 14:
        return 0, layout.LENGTH_ERROR
    if not fetched:
        card.counters.sent_inline += 1
    return length, 0


@routine
def send_one(card: Card, queue: WorkQueue, blocks: int, size: int) -> None:
    request, length = request_copy(), 0
    for block in range(blocks):
        source = queue.ring + BLOCK * ((queue.consumed + block) % queue.count)
        raw.copy(request + BLOCK * block, source, BLOCK)
    syndrome = injected(queue)
    if not syndrome:
        length, syndrome = gather(card, queue, request, size)
    if syndrome:
        queue.state = layout.BROKEN
        stage(card, queue, SEND_ERROR, syndrome)
        return
    frame, flags = address_of(card.outgoing), raw.load8(request + 20)
    if flags and card.checksums:
        fill_checksums(card, frame, length, flags & L3_CHECKSUM, flags & L4_CHECKSUM)
        card.counters.checksums_filled += 1
    transmit(card, frame, length, queue.context)
    card.counters.sent += 1
    if raw.load8(request + 11) & WANTS_COMPLETION:
        stage(card, queue, SENT, 0)


@routine
def serve_sends(card: Card, queue: WorkQueue) -> int:
    """A request goes only once both the doorbell and the record cover it. Return how many went."""
    listen(card, queue)
    if queue.state == layout.OFF or card.now < queue.due or card.frozen:
        return 0
    for done in range(BURST):
        record = raw.swap32(raw.load32_acquire(queue.record))
        waiting = (record - queue.consumed) & 0xFFFF
        if queue.consumed >= queue.rung or not 0 < waiting <= queue.count or record > 0xFFFF:
            return done
        size = 16 * (raw.load8(queue.ring + BLOCK * (queue.consumed % queue.count) + 7) & 0x3F)
        blocks = max(1, (size + BLOCK - 1) // BLOCK)
        if blocks > waiting:
            queue.inject, queue.inject_after, blocks = layout.OPERATION_ERROR, 0, 1
        send_one(card, queue, blocks, size)
        queue.consumed += blocks
    return BURST
