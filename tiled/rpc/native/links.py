"""What both ends of a session have: a table of slots, and timers."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.rpc import wire
from tiled.rpc.layout import (
    FIRST_TIMEOUT,
    MAX_LINKS,
    NEVER,
    NONE,
    SHORTEST_TIMEOUT,
    Engine,
    Link,
    Slot,
)
from tiled.rpc.native.foreign import free, realloc
from tiled.rpc.native.packets import Arrival

MOST_BYTES_ASKED: Final = 2 << 20  # large datagrams fill a socket's buffer with fewer credits
# A time-out starts to double only after so many. Chance loss often takes a few repeats in a row,
# and seldom more; a path that has really become slow takes them all.
PLAIN_REPEATS: Final = 4
PIECE_ALIGN: Final = 8  # so that no item of up to 64 bits lies in two pieces


@inline
def link_of(engine: Engine, session: int) -> Link:
    return Link.at(engine.links, session & (MAX_LINKS - 1))


@inline
def is_from_peer(link: Link, arrival: Arrival) -> bool:
    ours, theirs = link.route, arrival.route
    return (
        (link.session == arrival.session)
        & (ours.destination_low == theirs.destination_low)
        & (ours.destination_high == theirs.destination_high)
        & (ours.destination_port == theirs.destination_port)
    )


@inline
def slot_number(link: Link, index: int) -> int:
    return index & (link.stride - 1)


@inline
def wake_at(engine: Engine, link: Link, due: int) -> None:
    place = engine.dues + 8 * (link.session & (MAX_LINKS - 1))
    if due < raw.load64(place):
        raw.store64(place, due)
        engine.next_due = min(engine.next_due, due)


@routine
def begin(engine: Engine, link: Link, first_index: int, window: int, packet: int) -> None:
    """The handshake is over, and these are its terms."""
    link.first_index = link.floor = link.confirmed = link.highest = first_index
    link.window, link.packet, link.stride = window, packet, wire.LEAST_STRIDE
    while link.stride < window:
        link.stride *= 2
    link.piece = (packet - wire.CONTROL) & -PIECE_ALIGN
    link.allowance = link.credits = min(link.credits, MOST_BYTES_ASKED // link.piece)
    link.first_free = link.first_pull = NONE
    link.active_at = link.probed_at = engine.now


@inline
def forget_path(link: Link) -> None:
    link.round_trip = link.deviation = link.unanswered = 0
    link.timeout = min(FIRST_TIMEOUT, link.longest_timeout)


@routine
def grow(engine: Engine, link: Link, number: int) -> bool:
    """Make room for slot `number`. The table may move."""
    capacity = min(max(number + 1, 2 * link.capacity), link.window)
    slots = realloc(link.slots, capacity * Slot.SIZE)
    if not slots:
        return False
    added = (capacity - link.capacity) * Slot.SIZE
    raw.fill(slots + link.capacity * Slot.SIZE, 0, added)
    for fresh in range(capacity - 1, link.capacity - 1, -1):
        Slot.at(slots, fresh).due = NEVER
        Slot.at(slots, fresh).next, link.first_free = link.first_free, fresh
    engine.slot_bytes += added
    link.slots, link.capacity = slots, capacity
    return True


@routine
def drop_table(engine: Engine, link: Link) -> None:
    """Its slots must hold nothing."""
    free(link.slots)
    engine.slot_bytes -= link.capacity * Slot.SIZE
    link.slots = link.capacity = 0
    link.first_free = NONE


@inline
def start_timer(engine: Engine, link: Link, slot: Slot) -> None:
    slot.sent_at, slot.timeout, slot.repeats = engine.now, link.timeout, 0
    slot.due = engine.now + link.timeout
    wake_at(engine, link, slot.due)


@inline
def back_off(engine: Engine, link: Link, slot: Slot) -> None:
    slot.is_timed = 0
    slot.repeats += 1
    if slot.repeats > PLAIN_REPEATS:
        slot.timeout = min(2 * slot.timeout, link.longest_timeout)
    slot.due = engine.now + slot.timeout
    if link.sampled_at <= slot.sent_at:  # nothing else gets through in time either
        link.timeout = max(link.timeout, slot.timeout)
    engine.counters.retransmissions += 1


@inline
def measure(engine: Engine, link: Link, sent_at: int) -> None:
    """The estimator of RFC 6298."""
    sample = max(1, engine.now - sent_at)
    if link.round_trip:
        link.deviation += (abs(link.round_trip - sample) - link.deviation) >> 2
        link.round_trip += (sample - link.round_trip) >> 3
    else:
        link.round_trip, link.deviation = sample, sample >> 1
    margin = max(4 * link.deviation, SHORTEST_TIMEOUT)
    link.timeout = min(link.round_trip + margin, link.longest_timeout)
    link.sampled_at = engine.now


@inline
def note_answer(engine: Engine, link: Link, slot: Slot) -> None:
    if slot.is_timed:
        slot.is_timed = 0
        measure(engine, link, slot.sent_at)
