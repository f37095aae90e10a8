"""Running handlers.

Other threads may use the engine while a handler runs, so no slot is remembered across one.
"""

from typing import Final

from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.layout import address_of
from tiled.rdma.verbs import ACCESS_REMOTE_READ
from tiled.rpc import wire
from tiled.rpc.layout import (
    ANSWERED,
    FREE,
    MILLISECOND,
    QUEUE_DEPTH,
    QUEUED,
    RUNNING,
    SERVING,
    Engine,
    Handler,
    Link,
    Slot,
    Waiting,
)
from tiled.rpc.native import foreign as c
from tiled.rpc.native import links
from tiled.rpc.native.packets import clock, flush, is_small
from tiled.rpc.native.regions import pin
from tiled.rpc.native.serving import (
    OFFER_AGAIN,
    empty,
    hold,
    is_over_budget,
    send_answer,
    take_inbox,
)

SLICE: Final = MILLISECOND
QUICK: Final = 50_000  # responses are not kept waiting behind a handler that takes longer
TIMED_EVERY: Final = 8


@inline
def _find(engine: Engine, session: int, index: int, state: int) -> int:
    """The address of the request's slot, or 0 if the client has given it up."""
    link = links.link_of(engine, session)
    number = links.slot_number(link, index)
    if link.session != session or number >= link.capacity:
        return 0
    slot = Slot.at(link.slots, number)
    return address_of(slot) if slot.index == index and slot.state == state else 0


@inline
def _answer(engine: Engine, status: int, owner: int, data: int, length: int, spare: int) -> None:
    """Takes over `owner` or `spare`. With no owner, `data` is copied unless it is lent."""
    invocation = engine.invocation
    found = _find(engine, invocation.session, invocation.index, RUNNING)
    if raw.unlikely(not found):
        py.Py_DecRef(owner | spare)
        return
    link, slot = links.link_of(engine, invocation.session), Slot.at(found)
    if raw.unlikely(status != wire.OK):
        length = min(length, link.packet - wire.CONTROL)
    if spare and raw.unlikely(not (is_small(link, length) and is_small(link, slot.size))):
        py.Py_DecRef(spare)
        spare = 0
    if not owner and (is_small(link, length) or not invocation.is_lent or link.reader):
        owner = c.refill(spare, data, length)
        if owner:
            data = py.PyBytes_AS_STRING(owner)
        else:
            status, length = wire.RAISED, 0
    if (
        raw.unlikely(link.reader != 0)
        and not is_small(link, length)
        and not pin(link, slot, data, length, ACCESS_REMOTE_READ)
    ):
        py.Py_DecRef(owner)
        status, owner, length = wire.NOT_PINNED, 0, 0
    slot.state, slot.status = ANSWERED, status
    slot.owner, slot.data, slot.length = owner, data, length
    if raw.unlikely(not is_small(link, length)):
        link.offers += 1
        hold(engine, link, length if owner else 0)
        slot.due = engine.now + OFFER_AGAIN
        links.wake_at(engine, link, slot.due)
    send_answer(engine, link, slot)


@inline
def _run_python(engine: Engine, handler: Handler, request: int) -> bool:
    result = py.PyObject_CallOneArg(handler.function, request)
    py.Py_DecRef(request)
    if result and raw.unlikely(
        py.type_of(result) != engine.bytes_type or py.PyBytes_GET_SIZE(result) > wire.MAX_MESSAGE
    ):
        given, result = result, py.PyObject_CallOneArg(engine.to_response, result)
        py.Py_DecRef(given)
    if result:
        _answer(
            engine, wire.OK, result, py.PyBytes_AS_STRING(result), py.PyBytes_GET_SIZE(result), 0
        )
    return result != 0


@inline
def _run_native(engine: Engine, handler: Handler, request: int, length: int) -> bool:
    invocation = engine.invocation
    invocation.request, invocation.request_length = py.PyBytes_AS_STRING(request), length
    invocation.response, invocation.response_length, invocation.is_lent = engine.scratch, 0, 0
    status = raw.call_pointer(handler.native, handler.context, address_of(invocation))
    if status >= 0:
        _answer(engine, status, 0, invocation.response, invocation.response_length, request)
    else:
        py.Py_DecRef(request)
    return status >= 0


@export
def run_handlers(engine: Engine) -> None:
    """For a slice of time. If one raises, so does this, and `answer_failure` must follow."""
    began = flushed_at = engine.now = clock()
    while engine.queue_tail != engine.queue_head and engine.now - began < SLICE:
        waiting = Waiting.at(engine.queue, engine.queue_tail & (QUEUE_DEPTH - 1))
        engine.queue_tail += 1
        found = _find(engine, waiting.session, waiting.index, QUEUED)
        if not found:
            continue
        link, slot = links.link_of(engine, waiting.session), Slot.at(found)
        if raw.unlikely(link.offers > 0) and is_over_budget(engine, link, 0):
            empty(engine, link, slot)  # until the client has fetched the responses that it is owed
            slot.state = FREE
            engine.counters.deferred += 1
            continue
        handler, before = engine.handlers[slot.request_type], engine.now
        if not handler.is_quick or before - flushed_at > QUICK:
            flush(engine)
            flushed_at = before = clock()
        engine.invocation.session, engine.invocation.index = link.session, slot.index
        engine.counters.handled += 1
        slot.state, request = RUNNING, take_inbox(engine, link, slot)
        if handler.native:
            has_answered = _run_native(engine, handler, request, slot.size)
        else:
            has_answered = _run_python(engine, handler, request)
        if not has_answered:
            return
        # Reading the clock costs as much as a small compiled handler does.
        if not (handler.native and handler.is_quick and engine.queue_tail % TIMED_EVERY):
            engine.now = clock()
            handler.is_quick = engine.now - before < QUICK
    if engine.queue_tail == engine.queue_head:  # so that only the queue's start is ever touched
        engine.queue_tail = engine.queue_head = 0
    engine.invocation.session = 0
    flush(engine)


@export
def answer_failure(engine: Engine, status: int, text: int) -> None:
    engine.invocation.is_lent = 0
    _answer(engine, status, 0, py.PyBytes_AS_STRING(text), py.PyBytes_GET_SIZE(text), 0)
    engine.invocation.session = 0
    flush(engine)


@export
def recall_loans(engine: Engine) -> None:
    """Copy the responses that are still being pulled from memory that a handler lent."""
    for place in range(engine.link_count):
        link = Link.at(engine.links, place)
        for number in range(link.capacity if link.state == SERVING and link.offers else 0):
            slot = Slot.at(link.slots, number)
            if slot.state != ANSWERED or slot.owner or is_small(link, slot.length):
                continue
            owner = c.bytes_of(slot.data, slot.length)
            if owner:
                slot.owner, slot.data = owner, py.PyBytes_AS_STRING(owner)
                hold(engine, link, slot.length)
            else:
                empty(engine, link, slot)
                slot.state, slot.status, slot.length = ANSWERED, wire.RAISED, 0
                send_answer(engine, link, slot)
    flush(engine)
