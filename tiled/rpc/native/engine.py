"""The compiled module: one turn of receiving and timers, and all that Python calls.

Every export is called with the interpreter lock held, which makes it atomic.
"""

from typing import Final

from tiled.abi.layout import TO_MANY
from tiled.abi.session import Packet
from tiled.client.native import port
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.rpc import wire
from tiled.rpc.layout import BATCH, CONNECTING, MILLISECOND, NEVER, SERVING, UP, Engine, Link
from tiled.rpc.native.calling import cancel, longest_request, submit, take_response
from tiled.rpc.native.dispatch import answer_failure, recall_loans, run_handlers
from tiled.rpc.native.packets import Arrival, clock, flush, parse
from tiled.rpc.native.serving import accept, stop_serving, take_request, tend_server
from tiled.rpc.native.session import close_client, tend_client

__all__ = [  # exports of other modules
    "accept",
    "answer_failure",
    "cancel",
    "close_client",
    "longest_request",
    "recall_loans",
    "run_handlers",
    "stop_serving",
    "submit",
]

SLICE: Final = MILLISECOND  # then other threads and signal handlers get their turn
TIMER_GRAIN: Final = MILLISECOND // 2
PREFETCH: Final = 8
CROWDED: Final = MILLISECOND  # a yield that takes this long went to a thread that never sleeps
SPIN_BAN: Final = 100 * MILLISECOND

_arrival = raw.stack(Arrival.SIZE)


@routine
def _take_batch(engine: Engine, origin: int, count: int) -> None:
    arrival = Arrival.at(_arrival())
    for number in range(count):
        ahead = origin + Packet.at(engine.packets, min(number + PREFETCH, count - 1)).offset
        raw.prefetch(ahead - wire.CONTROL)
        raw.prefetch(ahead + wire.CONTROL)
        packet = Packet.at(engine.packets, number)
        packet_type = parse(arrival, origin + packet.offset, packet.length)
        if raw.unlikely(packet_type < 0 or packet.flags & TO_MANY != 0):
            engine.counters.malformed += 1
            continue
        port.write_reply_header(arrival.route, origin, packet)
        if packet_type < wire.SMALL_RESPONSE:
            take_request(engine, arrival)
        else:
            take_response(engine, arrival)


@routine
def _run_timers(engine: Engine) -> None:
    soonest = NEVER
    for number in range(engine.link_count):
        place = engine.dues + 8 * number
        if raw.load64(place) <= engine.now:
            raw.store64(place, NEVER)
            link, due = Link.at(engine.links, number), NEVER
            if link.state == SERVING:
                due = tend_server(engine, link)
            elif link.state == UP or link.state == CONNECTING:
                due = tend_client(engine, link)
            raw.store64(place, min(due, raw.load64(place)))
        soonest = min(soonest, raw.load64(place))
    engine.next_due = max(soonest, engine.now + TIMER_GRAIN)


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
    found, last_yield = port.wait(engine.port, now, now + nanoseconds)
    if last_yield > CROWDED:  # the scheduler favours a thread that sleeps
        engine.no_spin_until = clock() + SPIN_BAN
    return found


@export
def count_link(engine: Engine, number: int) -> None:
    engine.link_count = max(engine.link_count, number + 1)
