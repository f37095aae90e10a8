"""From a doorbell to a work request and a frame."""

from tests.card import bus, keys, layout
from tests.card.completions import SEND_ERROR, SENT, delay, injected, object_to, stage
from tests.card.frames import cut_segment, fill_checksums, headers_length
from tests.card.layout import Card, WorkQueue
from tests.card.port import transmit
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of

BLOCK = 64
REGISTER_HALF = 256
WANTS_COMPLETION = 0x08
INLINE_SEGMENT = 1 << 31
NOP, SEND, SEGMENTED_SEND, REGISTER_MEMORY, MULTI_PACKET = 0x00, 0x0A, 0x0E, 0x25, 0x29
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
    opcode, header = queue.opcode, raw.load_be16(request + 28)
    if raw.load_be32(request) >> 8 != queue.consumed & 0xFFFF:
        return layout.OPERATION_ERROR
    if raw.load_be32(request + 4) >> 8 != queue.number:
        return layout.OPERATION_ERROR
    if opcode in (NOP, REGISTER_MEMORY):
        return 0
    is_known = opcode in (SEND, SEGMENTED_SEND) or (
        opcode == MULTI_PACKET and card.multi_packet != 0
    )
    if not is_known or queue.is_pair or size < 32:
        return layout.OPERATION_ERROR
    reserved = raw.load32(request + 16) | raw.load8(request + 21) | raw.load32(request + 24)
    if reserved or (raw.load16(request + 22) != 0) != (opcode == SEGMENTED_SEND):
        return layout.OPERATION_ERROR
    if header < card.inline_header or 30 + header > size:
        return layout.OPERATION_ERROR
    return layout.OPERATION_ERROR if opcode == MULTI_PACKET and header else 0


@routine
def append(card: Card, queue: WorkQueue, segment: int, end: int, length: int) -> tuple[int, int]:
    """Add a segment's bytes to `card.outgoing`. Return the next one, and the new length or minus a
    syndrome."""
    count, target = raw.load_be32(segment), address_of(card.outgoing) + length
    room = (layout.MAX_SEGMENTED if queue.opcode == SEGMENTED_SEND else layout.MAX_FRAME) - length
    if count & INLINE_SEGMENT:
        count ^= INLINE_SEGMENT
        after = segment + (4 + count + 15 & ~15)
        if after > end:
            return end, -layout.OPERATION_ERROR
        if count > room:
            return end, -layout.LENGTH_ERROR
        raw.copy(target, segment + 4, count)
        return after, length + count
    key, address = raw.load_be32(segment + 4), raw.load_be64(segment + 8)
    count, card.fetched = count if count else 1 << 31, 1  # a count of zero means 2 GB
    if not keys.find(card, queue.domain, key, address, count):
        return end, -layout.PROTECTION_ERROR
    if count > room:
        return end, -layout.LENGTH_ERROR
    if not keys.copy(card, queue.domain, key, address, target, count, keys.FROM_HOST):
        return end, -layout.PROTECTION_ERROR
    bus.read(card, count)
    return segment + 16, length + count


@routine
def put_on_port(card: Card, queue: WorkQueue, frame: int, length: int, flags: int) -> None:
    if flags and card.checksums:
        fill_checksums(card, frame, length, flags)
        card.counters.checksums_filled += 1
    transmit(card, frame, length, queue.context)
    card.counters.sent += 1
    card.counters.sent_inline += not card.fetched


@routine
def emit(card: Card, queue: WorkQueue, request: int, length: int) -> int:
    if length < 14:
        return -length if length < 0 else layout.LENGTH_ERROR
    whole, flags = address_of(card.outgoing), raw.load8(request + 20)
    if queue.opcode != SEGMENTED_SEND:
        put_on_port(card, queue, whole, length, flags)
        return 0
    headers, size = headers_length(card, whole, length), raw.load_be16(request + 22)
    if not headers or headers + size > layout.MAX_FRAME:
        return layout.OPERATION_ERROR
    for offset in range(headers, length, size):
        piece = cut_segment(card, length, headers, offset, size)
        put_on_port(card, queue, address_of(card.segment), piece, flags)
    card.counters.segmented += 1
    return 0


@routine
def send_frames(card: Card, queue: WorkQueue, request: int, size: int) -> int:
    """One of all the segments, or one of each. Return a syndrome, or 0."""
    length, end = raw.load_be16(request + 28), request + size
    raw.copy(address_of(card.outgoing), request + 30, length)
    segment, card.fetched = request + (30 + length + 15 & ~15), 0
    if queue.opcode != MULTI_PACKET:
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
def carry_out(card: Card, queue: WorkQueue, request: int, size: int) -> int:
    """Return a syndrome, or 0."""
    syndrome = check_head(card, queue, request, size)
    if syndrome or queue.opcode == NOP:
        return syndrome
    if queue.opcode == REGISTER_MEMORY:
        return keys.register(card, queue.domain, request, size)
    return send_frames(card, queue, request, size)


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
    queue.opcode, syndrome = raw.load8(request + 3), injected(queue)
    if not syndrome:
        syndrome = object_to(card, carry_out(card, queue, request, size))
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
        is_too_wide = record > 0xFFFF and not queue.is_pair  # mlx5_ib does not cut its own
        if queue.consumed >= queue.rung or not 0 < waiting <= queue.count or is_too_wide:
            return done
        size = 16 * (raw.load8(queue.ring + BLOCK * (queue.consumed % queue.count) + 7) & 0x3F)
        blocks = max(1, (size + BLOCK - 1) // BLOCK)
        if blocks > waiting:
            queue.inject, queue.inject_after, blocks = layout.OPERATION_ERROR, 0, 1
        send_one(card, queue, blocks, size)
        queue.consumed += blocks
    return BURST
