"""From a frame to a rule, a queue and a buffer."""

from tests.virtual_nic import bus, layout
from tests.virtual_nic.completions import RECEIVE_ERROR, RECEIVED, injected, stage, translate
from tests.virtual_nic.frames import flow_hash, parse
from tests.virtual_nic.layout import Card, Match, Rule, Target, WorkQueue
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of

UNMATCHED, TAKEN, WAIT = range(3)
FROM_WIRE, FROM_HOST = -1, -2  # any other origin is a context
END_OF_LIST_KEY = 0x100
L2_OK = 1
FILLER = 1 << 31
REQUESTS_IN_A_READ = 4


@routine
def find_rule(card: Card) -> int:
    seen = address_of(card.match)
    for index in range(card.rule_count):
        rule = Rule.at(card.rules, index)
        value, mask, offset = address_of(rule.value), address_of(rule.mask), 0
        while raw.load64(seen + offset) & raw.load64(mask + offset) == raw.load64(value + offset):
            offset += 8
            if offset == Match.SIZE:
                return address_of(rule)
    return 0


@routine
def posted(queue: WorkQueue) -> int:
    """How many requests wait. A record that names more than the ring holds is not believed.

    Only its low 16 bits count: DPDK leaves the others set.
    """
    record = raw.swap32(raw.load32_acquire(queue.record))
    waiting = (record - queue.consumed) & 0xFFFF
    return waiting if waiting <= queue.count else 0


@routine
def scatter(card: Card, queue: WorkQueue, frame: int, length: int) -> int:
    """Copy the frame into the next request's buffers. Return a syndrome, or 0."""
    request = queue.ring + queue.stride * (queue.consumed % queue.count)
    for segment in range(request, request + queue.stride, 16):
        if length == 0 or raw.load_be32(segment + 4) == END_OF_LIST_KEY:
            break
        room = raw.load_be32(segment)
        buffer = translate(card, queue, segment, room, 1)
        if not buffer:
            return layout.PROTECTION_ERROR
        part = min(room, length)
        raw.copy(buffer, frame, part)
        frame, length = frame + part, length - part
    return layout.LENGTH_ERROR if length else 0


@routine
def stride_into(card: Card, queue: WorkQueue, frame: int, length: int) -> int:
    """The same for a striding queue, whose request's second segment covers all of its strides."""
    segment = queue.ring + queue.stride * (queue.consumed % queue.count) + 16
    buffer = translate(card, queue, segment, raw.load_be32(segment), 1)
    if not buffer or raw.load_be32(segment) != queue.strides * queue.stride_size:
        return layout.PROTECTION_ERROR
    start = buffer + queue.strides_used * queue.stride_size
    raw.fill(start, 0, queue.shift)
    raw.copy(start + queue.shift, frame, length)
    card.counters.strided += 1
    return 0


@routine
def complete(card: Card, queue: WorkQueue, entry: int, length: int, strides: int) -> None:
    if queue.strides:
        raw.store_be16(entry + 2, queue.consumed)
        raw.store_be16(entry + 60, queue.strides_used)
        length |= strides << 16
        queue.strides_used = (queue.strides_used + strides) % queue.strides
    raw.store_be32(entry + 44, length)
    if not queue.strides_used:
        if queue.consumed % REQUESTS_IN_A_READ == 0:
            bus.read(card, REQUESTS_IN_A_READ * queue.stride)
        queue.consumed += 1


@routine
def fail(card: Card, queue: WorkQueue, syndrome: int) -> None:
    complete(card, queue, stage(card, queue, RECEIVE_ERROR, syndrome), 0, 1)
    if syndrome in (layout.OPERATION_ERROR, layout.PROTECTION_ERROR, layout.FLUSHED):
        queue.state = layout.BROKEN


@routine
def flush_receives(card: Card, queue: WorkQueue) -> None:
    if queue.state == layout.BROKEN:
        queue.strides = 0  # one entry flushes a whole request
        for _ in range(posted(queue)):
            fail(card, queue, layout.FLUSHED)


@routine
def follow(card: Card, rule: int, frame: int, length: int, origin: int, checked: int) -> int:
    """`checked` has the outer headers' checksum flags, and above them the inner ones'."""
    if not Rule.at(rule).target:
        card.counters.dropped_by_rule += 1
        return TAKEN
    target = Target.at(Rule.at(rule).target)
    takes_own = target.own_multicast if raw.load8(frame) & 1 else target.own_unicast
    if origin == target.context and not takes_own:
        return TAKEN
    slot = 0 if card.ignores_hash else flow_hash(target, card.match) % target.count
    queue = WorkQueue.at(raw.load64(target.queues + 8 * slot))
    if queue.state != layout.READY:
        return TAKEN
    strides = -(-(queue.shift + length) // queue.stride_size) if queue.strides else 0
    if posted(queue) and queue.strides_used + strides > queue.strides:
        rest = queue.strides - queue.strides_used
        filler = stage(card, queue, RECEIVED, 0)
        raw.store32(filler + 28, queue.last_flags)
        complete(card, queue, filler, FILLER, rest)
        card.counters.fillers += 1
    if not posted(queue):
        if not queue.starved_since:
            queue.starved_since = card.now
        if origin == FROM_WIRE and card.now - queue.starved_since < card.patience_ns:
            return WAIT
        card.counters.out_of_buffer += 1
        return TAKEN
    queue.starved_since = 0
    syndrome = injected(queue)
    if not syndrome and queue.strides:
        syndrome = stride_into(card, queue, frame, length)
    elif not syndrome:
        syndrome = scatter(card, queue, frame, length)
    if syndrome:
        fail(card, queue, syndrome)
        return TAKEN
    entry = stage(card, queue, RECEIVED, 0)
    complete(card, queue, entry, queue.shift + length, strides)
    bus.write(card, queue.shift + length)
    checked = checked >> 8 if target.tunnels else checked & 0xFF
    raw.store8(entry + 28, L2_OK | (checked if card.checksums else 0))
    version = card.match.outer.ip_version
    raw.store8(entry + 29, (2 if version == 4 else 1 if version == 6 else 0) << 2)
    queue.last_flags = raw.load32(entry + 28)
    card.counters.received += 1
    return TAKEN


@routine
def steer(card: Card, frame: int, length: int, origin: int) -> int:
    if not card.rule_count:
        return UNMATCHED
    good, good_inside = parse(card, frame, length)
    rule = find_rule(card)
    if not rule:
        return UNMATCHED
    outcome = follow(card, rule, frame, length, origin, good | good_inside << 8)
    while outcome == TAKEN and Rule.at(rule).twin:
        rule = Rule.at(rule).twin
        follow(card, rule, frame, length, origin, good | good_inside << 8)
    return outcome
