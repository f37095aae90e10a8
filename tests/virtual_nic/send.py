"""From a doorbell to a work request and a frame."""

from tests.virtual_nic import bus, layout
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
OPCODE_MULTI_PACKET = 0x29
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
                bus.write(card, 8)
                queue.rung = max(queue.rung, queue.consumed + ahead + 1)


@routine
def check_head(card: Card, queue: WorkQueue, request: int, size: int) -> int:
    """A syndrome, or 0."""
    opcode, header = raw.load8(request + 3), raw.load_be16(request + 28)
    is_known = opcode == OPCODE_SEND or (opcode == OPCODE_MULTI_PACKET and card.multi_packet != 0)
    if not is_known or raw.load_be32(request) >> 8 != queue.consumed & 0xFFFF:
        return layout.OPERATION_ERROR
    if raw.load_be32(request + 4) >> 8 != queue.number or size < 32:
        return layout.OPERATION_ERROR
    reserved = raw.load32(request + 16) | raw.load32(request + 20) >> 8 | raw.load32(request + 24)
    if reserved or header < card.inline_header or 30 + header > size:
        return layout.OPERATION_ERROR
    return layout.OPERATION_ERROR if opcode == OPCODE_MULTI_PACKET and header else 0


@routine
def append(card: Card, queue: WorkQueue, segment: int, end: int, length: int) -> tuple[int, int]:
    """Add a segment's bytes to `card.outgoing`. Return the next one, and the new length or minus a
    syndrome."""
    count = raw.load_be32(segment)
    if count & INLINE_SEGMENT:
        count ^= INLINE_SEGMENT
        source, segment = segment + 4, segment + (4 + count + 15 & ~15)
        if segment > end:
            return end, -layout.OPERATION_ERROR
    else:  # a count of zero means 2 GB
        source = translate(card, queue, segment, count if count else 1 << 31, 0)
        segment, card.fetched = segment + 16, 1
        if not source:
            return end, -layout.PROTECTION_ERROR
        bus.read(card, count)
    if length + count > layout.MAX_FRAME:
        return end, -layout.LENGTH_ERROR
    raw.copy(address_of(card.outgoing) + length, source, count)
    return segment, length + count


@routine
def emit(card: Card, queue: WorkQueue, request: int, length: int) -> int:
    if length < 14:
        return -length if length < 0 else layout.LENGTH_ERROR
    frame, flags = address_of(card.outgoing), raw.load8(request + 20)
    if flags and card.checksums:
        fill_checksums(card, frame, length, flags & L3_CHECKSUM, flags & L4_CHECKSUM)
        card.counters.checksums_filled += 1
    transmit(card, frame, length, queue.context)
    card.counters.sent += 1
    card.counters.sent_inline += not card.fetched
    return 0


@routine
def send_frames(card: Card, queue: WorkQueue, request: int, size: int) -> int:
    """One of all the segments, or one of each. Return a syndrome, or 0."""
    length, end = raw.load_be16(request + 28), request + size
    raw.copy(address_of(card.outgoing), request + 30, length)
    segment, card.fetched = request + (30 + length + 15 & ~15), 0
    if raw.load8(request + 3) == OPCODE_SEND:
        while segment < end:
            segment, length = append(card, queue, segment, end, length)
        return emit(card, queue, request, length)
    card.counters.multi_packet_round_the_end += (
        BLOCK * (queue.consumed % queue.count) + size > BLOCK * queue.count
    )
    syndrome = layout.LENGTH_ERROR if segment == end else 0
    while segment < end and not syndrome:
        card.fetched = 0
        segment, length = append(card, queue, segment, end, 0)
        syndrome = emit(card, queue, request, length)
        card.counters.multi_packet += not syndrome
    return syndrome


@routine
def came_by_blueflame(queue: WorkQueue, request: int, blocks: int) -> bool:
    """Whether a half of the register holds the whole request, as the ring has it."""
    for half in range(2 if BLOCK * blocks <= REGISTER_HALF else 0):
        if not raw.differ(queue.register + half * REGISTER_HALF, request, BLOCK * blocks):
            return True
    return False


@routine
def send_one(card: Card, queue: WorkQueue, blocks: int, size: int) -> None:
    request = request_copy()
    for block in range(blocks):
        source = queue.ring + BLOCK * ((queue.consumed + block) % queue.count)
        raw.copy(request + BLOCK * block, source, BLOCK)
    if came_by_blueflame(queue, request, blocks):
        card.counters.blueflame += 1
        card.counters.bus_bytes += BLOCK * blocks - 8
    else:
        bus.read(card, BLOCK * blocks)
    syndrome = injected(queue)
    if not syndrome:
        syndrome = check_head(card, queue, request, size)
    if not syndrome:
        syndrome = send_frames(card, queue, request, size)
    if syndrome:
        queue.state = layout.BROKEN
        stage(card, queue, SEND_ERROR, syndrome)
    elif raw.load8(request + 11) & WANTS_COMPLETION:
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
