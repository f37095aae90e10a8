"""From a frame to a rule, a queue and a buffer."""

from tests.card import bus, keys, layout
from tests.card.completions import RECEIVE_ERROR, RECEIVED, injected, object_to, stage
from tests.card.frames import GRE, TCP, UDP, flow_hash, ones_sum, parse, version_of
from tests.card.layout import Card, Match, Rule, Table, Target, WorkQueue
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of

UNMATCHED, TAKEN, WAIT = range(3)
FROM_WIRE, FROM_HOST = -1, -2  # any other origin is a context
END_OF_LIST_KEY = 0x100
L2_OK = 1
FILLER = 1 << 31
MAY_PAD = 1 << 31  # in a buffer's size
REQUESTS_IN_A_READ = 4


@routine
def find_rule(card: Card, table: Table) -> int:
    seen = address_of(card.match)
    for index in range(table.count):
        rule = Rule.at(table.rules, index)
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
def next_request(queue: WorkQueue) -> int:
    index = queue.head if queue.is_linked else queue.consumed
    return queue.ring + queue.stride * (index % queue.count)


@routine
def scatter(card: Card, queue: WorkQueue, frame: int, length: int) -> int:
    """Copy the frame into the next request's buffers. Return a syndrome, or 0."""
    request = next_request(queue)
    for segment in range(request + 16 * queue.is_linked, request + queue.stride, 16):
        key, address = raw.load_be32(segment + 4), raw.load_be64(segment + 8)
        if length == 0 or key == END_OF_LIST_KEY:
            break
        room = raw.load_be32(segment) & ~MAY_PAD
        part = min(room, length)
        if not keys.find(card, queue.domain, key, address, room):
            return layout.PROTECTION_ERROR
        if not keys.copy(card, queue.domain, key, address, frame, part, keys.TO_HOST):
            return layout.PROTECTION_ERROR
        frame, length = frame + part, length - part
    return layout.LENGTH_ERROR if length else 0


@routine
def stride_into(card: Card, queue: WorkQueue, frame: int, length: int) -> int:
    """The same for a striding queue, whose request's second segment covers all of its strides."""
    segment = next_request(queue) + 16
    key, start = raw.load_be32(segment + 4), raw.load_be64(segment + 8)
    start += queue.strides_used * queue.stride_size + queue.shift
    if raw.load_be32(segment) != queue.strides * queue.stride_size:
        return layout.PROTECTION_ERROR
    if not keys.copy(card, queue.domain, key, start, frame, length, keys.TO_HOST):
        return layout.PROTECTION_ERROR
    card.counters.strided += 1
    return 0


@routine
def complete(card: Card, queue: WorkQueue, entry: int, length: int, strides: int) -> None:
    if queue.strides:
        raw.store_be16(entry + 2, queue.head if queue.is_linked else queue.consumed)
        raw.store_be16(entry + 60, queue.strides_used)
        length |= strides << 16
        queue.strides_used = (queue.strides_used + strides) % queue.strides
    raw.store_be32(entry + 44, length)
    if not queue.strides_used:
        if queue.consumed % REQUESTS_IN_A_READ == 0:
            bus.read(card, REQUESTS_IN_A_READ * queue.stride)
        queue.head = raw.load_be16(next_request(queue) + 2)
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
def describe(card: Card, entry: int, is_tunnelled: bool, good: int, is_stripped: bool) -> None:
    """The kinds of a frame's headers, and the verdicts on them."""
    headers = card.match.inner if is_tunnelled else card.match.outer
    version, is_whole = version_of(headers), not headers.flags & layout.IS_FRAGMENT
    transport = is_whole * (1 if headers.protocol == TCP else 2 if headers.protocol == UDP else 0)
    network = 2 if version == 4 else 1 if version == 6 else 0
    raw.store8(entry, is_tunnelled)
    raw.store8(entry + 28, L2_OK | (good if card.checksums else 0))
    raw.store8(entry + 29, transport << 4 | network << 2 | is_stripped)
    raw.store_be16(entry + 30, card.match.outer.vlan_tag * is_stripped)


@routine
def deliver(
    card: Card, target: Target, tag: int, frame: int, length: int, origin: int, checked: int
) -> int:
    """`checked` has the outer headers' checksum flags, and above them the inner ones'."""
    takes_own = target.own_multicast if raw.load8(frame) & 1 else target.own_unicast
    if origin == target.context and not takes_own:
        return TAKEN
    hashed = 0 if card.ignores_hash else flow_hash(target, card.match)
    queue = WorkQueue.at(raw.load64(target.queues + 8 * (hashed % target.count)))
    if queue.state != layout.READY:
        return TAKEN
    is_stripped = queue.strips_tags != 0 and card.match.outer.flags & layout.CUSTOMER_TAG != 0
    if is_stripped:
        raw.copy(address_of(card.untagged), frame, 12)
        raw.copy(address_of(card.untagged) + 12, frame + 16, length - 16)
        frame, length = address_of(card.untagged), length - 4
    strides = -(-(queue.shift + length) // queue.stride_size) if queue.strides else 0
    if posted(queue) and queue.strides_used + strides > queue.strides:
        rest = queue.strides - queue.strides_used
        filler = stage(card, queue, RECEIVED, 0)
        raw.store32(filler + 28, queue.last_flags)
        raw.store_be32(filler + 56, tag)
        complete(card, queue, filler, FILLER, rest)
        if card.scrambles_fillers:
            raw.store32(filler + 28, 0)  # so that it joins no session
            raw.store16(filler + 60, 0xFFFF)
        card.counters.fillers += 1
    if not posted(queue):
        if not queue.starved_since:
            queue.starved_since = card.now
        if origin == FROM_WIRE and card.now - queue.starved_since < card.patience_ns:
            return WAIT
        card.counters.out_of_buffer += 1
        queue.out_of_buffer += 1
        return TAKEN
    queue.starved_since = 0
    syndrome = injected(queue)
    if not syndrome and queue.strides:
        syndrome = object_to(card, stride_into(card, queue, frame, length))
    elif not syndrome:
        syndrome = object_to(card, scatter(card, queue, frame, length))
    if syndrome:
        fail(card, queue, syndrome)
        return TAKEN
    entry = stage(card, queue, RECEIVED, 0)
    complete(card, queue, entry, queue.shift + length, strides)
    bus.write(card, queue.shift + length)
    is_tunnelled = target.tunnels != 0 and card.match.outer.protocol == GRE
    describe(card, entry, is_tunnelled, checked >> 8 * is_tunnelled & 0xFF, is_stripped)
    raw.store_be32(entry + 12, hashed)
    if card.reports_sums:
        raw.store_be16(entry + 20, ones_sum(frame + 14, length - 14, 0))
    raw.store_be32(entry + 56, tag)
    queue.last_flags = raw.load32(entry + 28)
    card.counters.received += 1
    return TAKEN


@routine
def steer(card: Card, frame: int, length: int, origin: int) -> int:
    """Walk the flow tables. A frame that falls off their end is UNMATCHED."""
    if not card.root:
        return UNMATCHED
    good, good_inside = parse(card, frame, length)
    table, tag, outcome, checked = card.root, 0, UNMATCHED, good | good_inside << 8
    while table:
        found = find_rule(card, Table.at(table))
        if not found:
            table = Table.at(table).miss
            continue
        rule = Rule.at(found)
        if rule.drops:
            card.counters.dropped_by_rule += 1
            return TAKEN
        slot, table, tag = rule.targets, rule.table, rule.tag if rule.tag else tag
        while raw.load64(slot):
            result = deliver(card, Target.at(raw.load64(slot)), tag, frame, length, origin, checked)
            if result == WAIT and outcome == UNMATCHED:  # nobody has had a copy yet
                return WAIT
            slot, outcome = slot + 8, TAKEN
    return outcome
