"""What a user's compiled function calls, with or without the interpreter lock.

While packets flow these stay in compiled code. Reconnecting and raising are left to
`tiled.compiled.callbacks`, in Python.
"""

import time
from typing import Final

from tiled.abi import session as state
from tiled.abi.session import (
    ANY_COUNT,
    CLOCK_COARSE,
    FAILED,
    MAX_COMPILED_BATCH,
    PACKETS,
    ROWS,
    TOO_LARGE,
    Packet,
    Session,
    ThreadContext,
    TxRequest,
)
from tiled.client.native import waiting
from tiled.client.native.locking import lock, unlock
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.ring import reading, writing

TURN_NS: Final = 5_000_000  # Python's own switch interval
LOOK_NS: Final = 50_000_000  # between looks for Ctrl-C and for an outage

_error = raw.stack(24)


@inline
def _set_error_aside(context: ThreadContext) -> None:
    """Compiled code may catch it and go on, so it must not stay set in the interpreter."""
    kind = _error()
    py.PyErr_Fetch(kind, kind + 8, kind + 16)
    py.PyErr_NormalizeException(kind, kind + 8, kind + 16)
    error, traceback = raw.load64(kind + 8), raw.load64(kind + 16)
    if traceback:
        py.PyException_SetTraceback(error, traceback)
    py.PyObject_SetAttr(context.errors, context.error_name, error)
    for index in range(3):
        py.Py_DecRef(raw.load64(kind + 8 * index))


@export
def ask_python(context: ThreadContext, request: int) -> int:
    """The answer, or FAILED."""
    held = py.PyGILState_Ensure()
    number = py.PyLong_FromLongLong(request)  # a small one, which takes no memory
    answer, result = py.PyObject_CallOneArg(context.serve, number), FAILED
    if answer:
        result = py.PyLong_AsLongLong(answer)
    else:
        _set_error_aside(context)
    py.Py_DecRef(answer)
    py.Py_DecRef(number)
    py.PyGILState_Release(held)
    return result


@routine
def _yield_to_python(context: ThreadContext, now: int) -> int:
    """Signal handlers run only in Python, and other threads only when we let go of the lock."""
    holds_lock = py.PyGILState_Check() & 0xFFFFFFFF != 0
    context.next_turn = now + (TURN_NS if holds_lock else LOOK_NS)
    return ask_python(context, state.TURN) if holds_lock or context.is_main_thread else 0


@inline
def _is_interrupted(context: ThreadContext) -> bool:
    now = raw.clock_ns(CLOCK_COARSE)
    return raw.unlikely(now >= context.next_turn) and _yield_to_python(context, now) == FAILED


@routine
def _take(context: ThreadContext, limit: int) -> int:
    """Releases the last batch, and takes nothing while fewer than `context.minimum` wait."""
    session = Session.at(context.session)
    lock(session)
    if context.minimum > 1 and reading.lacking(session, context.minimum):
        limit = 0
    count = reading.take_inline(session, context.packets, limit)
    context.origin, context.generation = session.origin, session.generation
    waiting.update_readiness(session)
    unlock(session)
    return count


@export
def receive(context: ThreadContext, limit: int, timeout_ns: int, spin_ns: int, minimum: int) -> int:
    """Returns how many packets are in `context.packets`, or FAILED."""
    if _is_interrupted(context):
        return FAILED
    limit = min(limit, MAX_COMPILED_BATCH)
    context.minimum = 1 if context.is_offline else min(minimum, limit)
    count = _take(context, limit)
    if count:
        return count
    now = context.since = raw.clock_ns(time.CLOCK_MONOTONIC)
    deadline, spin_until = now + timeout_ns, now + min(spin_ns, timeout_ns)
    while True:
        session, sleeps = Session.at(context.session), spin_until <= now < deadline
        asks = sleeps or now >= context.next_look or context.is_offline or not session.source_count
        if sleeps and waiting.can_sleep(session):
            has_gil = py.PyGILState_Check() & 0xFFFFFFFF != 0
            asks = not waiting.sleep(session, context.minimum, deadline - now, ANY_COUNT, has_gil)
            sleeps = False
        if asks:
            context.next_look, context.deadline = now + LOOK_NS, deadline if sleeps else 0
            if ask_python(context, state.WAIT_FOR_PACKETS) == FAILED:
                return FAILED
        elif _is_interrupted(context):
            return FAILED
        if now >= deadline:
            context.minimum = 1
        count = _take(context, limit)
        if count or now >= deadline:
            return count
        raw.pause()
        now = raw.clock_ns(time.CLOCK_MONOTONIC)


@inline
def _ready_ones(contexts: int, count: int) -> int:
    ready = 0
    for index in range(count):
        context = ThreadContext.at(raw.load64(contexts + 8 * index))
        session = Session.at(context.session)
        lock(session)
        ready |= (context.is_offline or reading.pending(session, 1)) << index
        unlock(session)
    return ready


@export
def wait_for_any(contexts: int, count: int, timeout_ns: int, spin_ns: int) -> int:
    """A bit for each of up to 62 contexts on which a receive would not wait, or FAILED."""
    context = ThreadContext.at(raw.load64(contexts))
    context.others, context.other_count = contexts, count
    now = context.since = raw.clock_ns(time.CLOCK_MONOTONIC)
    deadline, spin_until = now + timeout_ns, now + min(spin_ns, timeout_ns)
    while True:
        if _is_interrupted(context):
            return FAILED
        ready, sleeps = _ready_ones(contexts, count), spin_until <= now < deadline
        if not ready and (sleeps or now >= context.next_look):
            context.next_look, context.deadline = now + LOOK_NS, deadline if sleeps else 0
            if ask_python(context, state.WAIT_FOR_ANY) == FAILED:
                return FAILED
        elif ready or now >= deadline:
            return ready
        raw.pause()
        now = raw.clock_ns(time.CLOCK_MONOTONIC)


@inline
def _length(request: TxRequest, index: int) -> int:
    if request.kind == PACKETS:
        return Packet.at(request.packets, index).length
    return raw.load64(request.lengths + 8 * index) if request.lengths else request.width


@routine
def _put(session: Session, request: TxRequest, first: int) -> int:
    if request.kind == PACKETS:
        return writing.put_many(session, request, first, PACKETS, True)
    return writing.put_many(session, request, first, ROWS, request.headers == 0)


@export
def send(context: ThreadContext, request: TxRequest, timeout_ns: int) -> int:
    """Returns how many were accepted in time, or FAILED."""
    session, sent, deadline = Session.at(context.session), 0, -1
    if _is_interrupted(context):
        return FAILED
    context.longest = 0
    for index in range(request.count):
        length = _length(request, index)
        if raw.unlikely(request.kind != PACKETS and not raw.below(length, request.width + 1)):
            return ask_python(context, state.BAD_LENGTHS)
        context.longest = max(context.longest, request.head_width + length)
    if context.longest > session.max_datagram:
        return ask_python(context, state.REFUSE)
    if session.doorbell_failed and ask_python(context, state.BEFORE_SENDING) == FAILED:
        return FAILED
    while True:
        lock(session)
        before, sent = sent, _put(session, request, sent)
        unlock(session)
        if raw.likely(sent == request.count):
            break
        if sent == TOO_LARGE:
            return ask_python(context, state.REFUSE)
        if deadline < 0 or sent > before:
            context.since = raw.clock_ns(time.CLOCK_MONOTONIC)
            context.deadline = deadline = context.since + timeout_ns if deadline < 0 else deadline
        answer = ask_python(context, state.WAIT_FOR_ROOM)
        if answer <= 0:
            return FAILED if answer == FAILED else sent
    if session.doorbell_failed and ask_python(context, state.AFTER_SENDING) == FAILED:
        return FAILED
    return sent
