"""The compiled module: one turn of receiving and timers, and all that Python calls.

Every export is called with the interpreter lock held, which makes it atomic.
"""

from typing import Final

from tiled.abi.layout import TO_MANY
from tiled.abi.session import Packet
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import CACHE_LINE
from tiled.port.native import port
from tiled.rpc import wire
from tiled.rpc.layout import (
    BATCH,
    CONNECTING,
    MILLISECOND,
    NEVER,
    READ_GRAIN,
    SERVING,
    UP,
    Engine,
    Link,
    Reader,
)
from tiled.rpc.native.calling import (
    cancel,
    cancel_call,
    longest_request,
    send_held,
    submit,
    take_read_responses,
    take_response,
)
from tiled.rpc.native.dispatch import answer_failure, recall_loans, run_handlers
from tiled.rpc.native.packets import Arrival, clock, flush, is_pack, parse, size_of_small
from tiled.rpc.native.serving import (
    accept,
    stop_serving,
    take_read_requests,
    take_request,
    tend_server,
)
from tiled.rpc.native.session import close_client, greet_again, tend_client

__all__ = [  # exports of other modules
    "accept",
    "answer_failure",
    "cancel",
    "cancel_call",
    "close_client",
    "greet_again",
    "longest_request",
    "recall_loans",
    "run_handlers",
    "send_held",
    "stop_serving",
    "submit",
]

SLICE: Final = MILLISECOND  # then other threads and signal handlers get their turn
TIMER_GRAIN: Final = MILLISECOND // 2
PREFETCH: Final = 8
USUAL_PACK: Final = 1536
CROWDED: Final = MILLISECOND  # a yield that takes this long went to a thread that never sleeps
SPIN_BAN: Final = 100 * MILLISECOND

_arrival = raw.stack(Arrival.SIZE)


@inline
def _prefetch_pack(origin: int, packet: Packet) -> None:
    for place in range(CACHE_LINE, min(packet.length, USUAL_PACK), CACHE_LINE):
        raw.prefetch(origin + packet.offset + place)


@routine
def _take_batch(engine: Engine, origin: int, count: int) -> None:
    arrival = Arrival.at(_arrival())
    for number in range(count):
        ahead = origin + Packet.at(engine.packets, min(number + PREFETCH, count - 1)).offset
        raw.prefetch(ahead - wire.CONTROL)
        raw.prefetch(ahead + wire.CONTROL)
        packet = Packet.at(engine.packets, number)
        message = origin + packet.offset
        end = message + packet.length
        if number + 1 < count:  # in a pack, each header is found from the one before
            _prefetch_pack(origin, Packet.at(engine.packets, number + 1))
        has_many = is_pack(message, packet.length)
        port.write_reply_header(arrival.route, origin, packet)
        while True:
            size = size_of_small(message) if has_many else packet.length
            # The memory is shared, so a length that was good a moment ago is checked again.
            packet_type = parse(arrival, message, size) if size <= end - message else -1
            if raw.unlikely(packet_type < 0 or packet.flags & TO_MANY != 0):
                engine.counters.malformed += 1
                break
            if packet_type < wire.SMALL_RESPONSE:
                take_request(engine, arrival)
            else:
                take_response(engine, arrival)
            message += size
            if message == end:
                break


@routine
def _run_timers(engine: Engine) -> None:
    soonest = NEVER
    for number in range(engine.link_count):
        place = engine.dues + 8 * number
        if raw.load64(place) <= engine.now:
            raw.store64(place, NEVER)
            link, due = Link.at(engine.links, number), NEVER
            if link.reader and link.state == SERVING:
                take_read_requests(engine, link)
            elif link.reader and link.state == UP:
                take_read_responses(engine, link)
            if link.state == SERVING:
                due = tend_server(engine, link)
            elif link.state == UP or link.state == CONNECTING:
                due = tend_client(engine, link)
            if due != NEVER and link.reader and Reader.at(link.reader).reads:
                due = engine.now
            raw.store64(place, min(due, raw.load64(place)))
        soonest = min(soonest, raw.load64(place))
    engine.next_due = max(soonest, engine.now + (READ_GRAIN if engine.reads else TIMER_GRAIN))


@export
def turn(engine: Engine) -> bool:
    """Receive, and then run the timers. True if a job ended or a request is ready."""
    before = engine.events
    began = engine.now = clock()
    engine.is_choked = 0
    while True:
        count, origin = port.take(engine.port, engine.packets, BATCH)
        if not count:
            break
        _take_batch(engine, origin, count)
        flush(engine)
        engine.now = clock()
        if engine.now - began > SLICE:
            break
    # What waits in the ring may be the answer, but a flood must not stop the timers.
    if engine.now >= engine.next_due + (10 * SLICE if count else 0):
        _run_timers(engine)
        flush(engine)
    return engine.events != before


@export
def spin(engine: Engine, nanoseconds: int) -> bool:
    """Whether a packet came in that time. The caller holds the port's `memory`."""
    now = clock()
    if now < engine.no_spin_until:
        return False
    patience = min(nanoseconds, READ_GRAIN) if engine.reads else nanoseconds
    found, last_yield = port.wait(engine.port, now, now + patience)
    if last_yield > CROWDED:  # the scheduler favours a thread that sleeps
        engine.no_spin_until = clock() + SPIN_BAN
    return found


@export
def count_link(engine: Engine, number: int) -> None:
    engine.link_count = max(engine.link_count, number + 1)
