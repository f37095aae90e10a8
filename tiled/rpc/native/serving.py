"""The server's end of a session: it takes requests in, and remembers their responses."""

from typing import Final

from tiled.abi.session import HEADER_BYTES
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.rpc import wire
from tiled.rpc.layout import (
    ANSWERED,
    FINISHED,
    FREE,
    LONGEST_TIMEOUT,
    NEVER,
    PULLING,
    QUEUE_DEPTH,
    QUEUED,
    SERVING,
    UNUSED,
    Engine,
    Link,
    Reader,
    Slot,
    Waiting,
)
from tiled.rpc.native import foreign as c
from tiled.rpc.native import links, pulling, reading
from tiled.rpc.native.packets import (
    Arrival,
    clock,
    flush,
    is_small,
    send_about,
    send_control,
    send_message,
    send_step,
    step_word,
)
from tiled.rpc.native.regions import unpin

MOST_HELLOS: Final = 1024  # that wait for Python
SESSION_SHARE: Final = 4  # one session gets this part of the budget
OFFER_AGAIN: Final = LONGEST_TIMEOUT // 4  # to learn that a DONE was lost


@inline
def hold(engine: Engine, link: Link, size: int) -> None:
    engine.held += size
    link.held += size


@inline
def is_over_budget(engine: Engine, link: Link, more: int) -> bool:
    """A message that is larger than the budget is let in alone."""
    return (engine.held > 0 and engine.held + more > engine.budget) or (
        link.held > 0 and link.held + more > engine.budget // SESSION_SHARE
    )


@inline
def take_inbox(engine: Engine, link: Link, slot: Slot) -> int:
    inbox, slot.inbox = slot.inbox, 0
    if raw.unlikely(not is_small(link, slot.size)):
        hold(engine, link, -slot.size)
    return inbox


@inline
def empty(engine: Engine, link: Link, slot: Slot) -> None:
    """Free what the slot holds. Its index stays, so its request cannot run again."""
    unpin(link, slot)
    if raw.unlikely(slot.state == PULLING):
        pulling.stop_pull(engine, link, slot)
    elif slot.state == ANSWERED and raw.unlikely(not is_small(link, slot.length)):
        link.offers -= 1
        hold(engine, link, -slot.length if slot.owner else 0)
    if raw.unlikely(slot.inbox != 0):
        py.Py_DecRef(take_inbox(engine, link, slot))
    if slot.owner:
        py.Py_DecRef(slot.owner)
    slot.state, slot.owner, slot.due = FINISHED, 0, NEVER


@routine
def _empty_all(engine: Engine, link: Link) -> None:
    for number in range(link.capacity):
        empty(engine, link, Slot.at(link.slots, number))
    links.drop_table(engine, link)


@routine
def _end(engine: Engine, link: Link) -> None:
    _empty_all(engine, link)
    reading.forget_reads(engine, link)
    c.hand_over(engine.ended, py.PyLong_FromLongLong(link.session))
    link.state, link.session = UNUSED, 0


@inline
def send_answer(engine: Engine, link: Link, slot: Slot) -> None:
    if raw.likely(slot.status == wire.OK):
        send_message(engine, link, slot)
        return
    word = step_word(wire.FAILED, slot.status, 0)
    text = send_about(engine, link, slot, slot.length, word, slot.length)
    if text:
        raw.copy(text, slot.data, slot.length)


@inline
def _queue_is_full(engine: Engine) -> bool:
    return engine.queue_head - engine.queue_tail == QUEUE_DEPTH


@inline
def _enqueue(engine: Engine, link: Link, slot: Slot) -> None:
    waiting = Waiting.at(engine.queue, engine.queue_head & (QUEUE_DEPTH - 1))
    waiting.session, waiting.index = link.session, slot.index
    engine.queue_head += 1
    engine.events += 1
    slot.state = QUEUED


@routine
def _refuse(engine: Engine, link: Link, slot: Slot, status: int) -> None:
    slot.state, slot.status, slot.length = ANSWERED, status, 0
    send_answer(engine, link, slot)


@routine
def _admit_large(engine: Engine, link: Link, slot: Slot, offer: Arrival) -> bool:
    """False leaves it for the client to offer again."""
    size = slot.size
    inbox = 0 if is_over_budget(engine, link, size) else c.new_bytes(size)
    if not inbox:
        return False
    if link.reader:
        if not reading.start_read(engine, link, slot, offer, py.PyBytes_AS_STRING(inbox)):
            py.Py_DecRef(inbox)
            _refuse(engine, link, slot, wire.NOT_PINNED)
            return True
    elif not pulling.start_pull(engine, link, slot, size, py.PyBytes_AS_STRING(inbox)):
        py.Py_DecRef(inbox)
        return False
    slot.inbox = inbox
    hold(engine, link, size)
    return True


@inline
def _admit(engine: Engine, link: Link, slot: Slot, arrival: Arrival) -> None:
    """A slot that is left FREE takes the same request when the client sends it again."""
    was_pulling, handler = slot.state == PULLING, engine.handlers[arrival.request_type]
    spare = 0  # a compiled handler sees no object, so the last response's serves again
    if handler.native and slot.owner and is_small(link, slot.length) and not arrival.step:
        spare, slot.owner = slot.owner, 0
    empty(engine, link, slot)
    if raw.unlikely(was_pulling):
        pulling.spend_credits(engine, link)
    slot.index, slot.request_type, slot.state = arrival.index, arrival.request_type, FREE
    slot.size = arrival.length
    link.highest = max(link.highest, arrival.index)
    if raw.unlikely(not handler.function | handler.native):
        engine.counters.unknown_type += 1
        _refuse(engine, link, slot, wire.NO_HANDLER)
    elif raw.unlikely(arrival.step == wire.OFFER):
        engine.counters.deferred += not _admit_large(engine, link, slot, arrival)
    elif raw.unlikely(_queue_is_full(engine)):
        py.Py_DecRef(spare)
        engine.counters.deferred += 1
    else:
        slot.inbox = c.refill(spare, arrival.body, arrival.length)
        if slot.inbox:
            _enqueue(engine, link, slot)
        else:
            engine.counters.deferred += 1


@inline
def _take_call(engine: Engine, link: Link, arrival: Arrival) -> None:
    number = links.slot_number(link, arrival.index)
    if number >= link.window or is_small(link, arrival.length) == (arrival.step == wire.OFFER):
        engine.counters.malformed += 1
        return
    if raw.unlikely(number >= link.capacity) and not links.grow(engine, link, number):
        engine.counters.deferred += 1
        return
    slot = Slot.at(link.slots, number)
    if arrival.index > slot.index or (arrival.index == slot.index and slot.state == FREE):
        _admit(engine, link, slot, arrival)
    elif arrival.index < slot.index or slot.state == FINISHED:
        engine.counters.stale += 1
    else:
        engine.counters.duplicates += 1
        if slot.state == ANSWERED:
            send_answer(engine, link, slot)


@routine
def _take_step(engine: Engine, link: Link, arrival: Arrival) -> None:
    step, number = arrival.step, links.slot_number(link, arrival.index)
    slot = Slot.at(link.slots, number)
    if step != wire.PIECE and step != wire.PULL and step != wire.DONE:
        engine.counters.malformed += 1
    elif number >= link.capacity or slot.index != arrival.index:
        engine.counters.stale += 1
    elif step == wire.DONE:
        empty(engine, link, slot)
        pulling.spend_credits(engine, link)
    elif step == wire.PULL and slot.state == ANSWERED:
        pulling.send_pieces(engine, link, slot, arrival)
        if slot.due != NEVER:
            slot.due = engine.now + OFFER_AGAIN
    elif step == wire.PULL or slot.state != PULLING:
        engine.counters.duplicates += 1
    elif _queue_is_full(engine):
        engine.counters.deferred += 1
    elif pulling.take_piece(engine, link, slot, arrival):
        _enqueue(engine, link, slot)


@routine
def _take_ping(engine: Engine, link: Link, floor: int, attempt: int) -> None:
    link.floor = max(link.floor, floor)
    if link.floor >= link.highest:
        link.highest = link.floor
        _empty_all(engine, link)
    send_step(engine, link, floor, step_word(wire.PONG, attempt, 0), 0)


@routine
def _take_from_stranger(engine: Engine, arrival: Arrival) -> None:
    """No answer here, or from `handshake`, is longer than the packet that it answers."""
    if arrival.step == wire.HELLO and not arrival.session:
        too_long = wire.GREETING + wire.PAIR_ADDRESS + 1
        size = min(wire.CONTROL + arrival.body_length, too_long)
        has_room = engine.is_serving and py.PyList_Size(engine.hellos) < MOST_HELLOS
        hello = c.new_bytes(HEADER_BYTES + size) if has_room else 0
        if hello:
            raw.copy(py.PyBytes_AS_STRING(hello), address_of(arrival.route), HEADER_BYTES)
            raw.copy(py.PyBytes_AS_STRING(hello) + HEADER_BYTES, arrival.body - wire.CONTROL, size)
            c.hand_over(engine.hellos, hello)
        else:
            engine.counters.handshakes_dropped += 1
        return
    engine.counters.unknown_session += 1
    if arrival.step == wire.PING:
        low, word = arrival.value << 32, step_word(wire.RESET, 0, wire.FORGOTTEN)
        send_control(engine, arrival.route, wire.LARGE_RESPONSE, low, arrival.index, word, 0)


@inline
def take_request(engine: Engine, arrival: Arrival) -> None:
    link, step, index = links.link_of(engine, arrival.session), arrival.step, arrival.index
    if raw.unlikely(link.state != SERVING or not links.is_from_peer(link, arrival)):
        _take_from_stranger(engine, arrival)
        return
    is_of_session = step == wire.PING or step == wire.CLOSE
    lowest = link.first_index if is_of_session else link.floor + 1
    if raw.unlikely(not lowest <= index <= link.highest + wire.INDEX_REACH * link.stride):
        if step == wire.PING:  # of an earlier session that had the same number
            _take_from_stranger(engine, arrival)
        else:
            engine.counters.stale += 1
        return
    link.active_at = engine.now
    if step == 0 or step == wire.OFFER:
        _take_call(engine, link, arrival)
    elif step == wire.PING:
        _take_ping(engine, link, index, arrival.detail)
    elif step == wire.CLOSE:
        _end(engine, link)
    else:
        _take_step(engine, link, arrival)


@routine
def take_read_requests(engine: Engine, link: Link) -> None:
    while not _queue_is_full(engine):
        found = reading.next_read(engine, link)
        if not found:
            break
        unpin(link, Slot.at(found))
        _enqueue(engine, link, Slot.at(found))
    if Reader.at(link.reader).is_broken:
        send_step(engine, link, link.floor, step_word(wire.RESET, 0, wire.READ_FAILED), 0)
        _end(engine, link)


@routine
def tend_server(engine: Engine, link: Link) -> int:
    """Do what is due, and return when to look again."""
    due = link.active_at + link.lease
    if engine.now >= due:
        _end(engine, link)
        return NEVER
    for number in range(link.capacity if link.pulls or link.offers else 0):
        slot = Slot.at(link.slots, number)
        if slot.due > engine.now:
            pass
        elif slot.index <= link.floor:
            empty(engine, link, slot)
            pulling.spend_credits(engine, link)
        elif slot.state == PULLING:
            pulling.ask_again(engine, link, slot)
        else:
            send_message(engine, link, slot)
            slot.due = engine.now + LONGEST_TIMEOUT
        due = min(due, slot.due)
    return due


@export
def accept(engine: Engine, link: Link, first_index: int) -> None:
    """Python has filled in the link, from a HELLO with a good cookie."""
    engine.now = clock()
    links.forget_path(link)
    links.begin(engine, link, first_index, link.window, link.packet)
    link.state = SERVING
    links.wake_at(engine, link, engine.now + link.lease)


@export
def stop_serving(engine: Engine) -> None:
    engine.is_serving = engine.is_choked = 0
    for number in range(engine.link_count):
        link = Link.at(engine.links, number)
        if link.state == SERVING:
            word = step_word(wire.RESET, 0, wire.SERVER_CLOSED)
            send_step(engine, link, link.floor, word, 0)
            _end(engine, link)
    engine.queue_tail = engine.queue_head
    flush(engine)
