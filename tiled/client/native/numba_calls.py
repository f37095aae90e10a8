"""What a user's compiled function calls, with or without the interpreter lock.

While packets flow these stay in compiled code. Sleeping, reconnecting and raising are left to
`tiled.client.visits`, in Python.
"""

import time
from typing import Final

from tiled.client import state
from tiled.client.native import cpython as py
from tiled.client.native import reading, writing
from tiled.client.native.locking import lock, unlock
from tiled.client.state import (
    CLOCK_COARSE,
    FAILED,
    MAX_COMPILED_BATCH,
    TOO_LARGE,
    Packet,
    Parcel,
    Session,
    Visit,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.shm.layout import Send

TURN_NS: Final = 5_000_000  # Python's own switch interval
LOOK_NS: Final = 50_000_000  # between looks for Ctrl-C and for an outage

_header, _error = raw.stack(Send.SIZE), raw.stack(24)


@inline
def _set_error_aside(visit: Visit) -> None:
    """Compiled code may catch it and go on, so it must not stay set in the interpreter."""
    kind = _error()
    py.PyErr_Fetch(kind, kind + 8, kind + 16)
    py.PyErr_NormalizeException(kind, kind + 8, kind + 16)
    error, traceback = raw.load64(kind + 8), raw.load64(kind + 16)
    if traceback:
        py.PyException_SetTraceback(error, traceback)
    py.PyObject_SetAttr(visit.errors, visit.error_name, error)
    for index in range(3):
        py.Py_DecRef(raw.load64(kind + 8 * index))


@export
def ask_python(visit: Visit, request: int) -> int:
    """The answer, or FAILED."""
    held = py.PyGILState_Ensure()
    number = py.PyLong_FromLongLong(request)  # a small one, which takes no memory
    answer, result = py.PyObject_CallOneArg(visit.serve, number), FAILED
    if answer:
        result = py.PyLong_AsLongLong(answer)
    else:
        _set_error_aside(visit)
    py.Py_DecRef(answer)
    py.Py_DecRef(number)
    py.PyGILState_Release(held)
    return result


@routine
def _give_a_turn(visit: Visit, now: int) -> int:
    """Signal handlers run only in Python, and other threads only when we let go of the lock."""
    holds_lock = py.PyGILState_Check() & 0xFFFFFFFF != 0
    visit.next_turn = now + (TURN_NS if holds_lock else LOOK_NS)
    return ask_python(visit, state.TURN) if holds_lock or visit.is_main_thread else 0


@inline
def _is_interrupted(visit: Visit) -> bool:
    now = raw.clock_ns(CLOCK_COARSE)
    return raw.unlikely(now >= visit.next_turn) and _give_a_turn(visit, now) == FAILED


@routine
def _take(visit: Visit, limit: int) -> int:
    session = Session.at(visit.session)
    lock(session)
    count = reading.take_inline(session, visit.packets, limit)
    visit.origin, visit.generation = session.origin, session.generation
    unlock(session)
    return count


@export
def receive(visit: Visit, limit: int, timeout_ns: int, spin_ns: int) -> int:
    """Returns how many packets are in `visit.packets`, or FAILED."""
    if _is_interrupted(visit):
        return FAILED
    limit = min(limit, MAX_COMPILED_BATCH)
    count = _take(visit, limit)
    if count:
        return count
    now = visit.since = raw.clock_ns(time.CLOCK_MONOTONIC)
    deadline, spin_until = now + timeout_ns, now + min(spin_ns, timeout_ns)
    while True:
        sleeps = spin_until <= now < deadline
        has_ended = Session.at(visit.session).source_count == 0
        if sleeps or has_ended or now >= visit.next_look or (visit.has_fileno and now >= deadline):
            visit.next_look, visit.deadline = now + LOOK_NS, deadline if sleeps else 0
            if ask_python(visit, state.WAIT_FOR_PACKETS) == FAILED:
                return FAILED
        elif _is_interrupted(visit):
            return FAILED
        count = _take(visit, limit)
        if count or now >= deadline:
            return count
        raw.pause()
        now = raw.clock_ns(time.CLOCK_MONOTONIC)


@inline
def _length(parcel: Parcel, index: int) -> int:
    if parcel.echoes:
        return Packet.at(parcel.packets, index).length
    return raw.load64(parcel.lengths + 8 * index) if parcel.lengths else parcel.width


@routine
def _put(session: Session, parcel: Parcel, index: int) -> int:
    """From `index` on. Returns the first that found no room, or TOO_LARGE."""
    header, result = Send.at(parcel.header if parcel.header else _header()), 0
    while index < parcel.count:
        packet = Packet.at(parcel.packets, index)
        if not parcel.header:
            reading.write_reply_header(header, parcel.origin, packet)
        if not parcel.echoes:  # another thread may have changed `lengths` since it was checked
            payload = parcel.rows + index * parcel.width
            length = min(_length(parcel, index), parcel.width)
        else:
            payload, length = parcel.origin + packet.offset, packet.length
        result = writing.put_nth(session, index, header, payload, length)
        if result < 0:
            break
        index += 1
    writing.announce(session)
    return TOO_LARGE if result == TOO_LARGE else index


@export
def send(visit: Visit, parcel: Parcel, timeout_ns: int) -> int:
    """Returns how many were accepted in time, or FAILED."""
    session, sent, deadline = Session.at(visit.session), 0, -1
    if _is_interrupted(visit):
        return FAILED
    visit.longest = 0
    for index in range(parcel.count):
        length = _length(parcel, index)
        if raw.unlikely(not parcel.echoes and not raw.below(length, parcel.width + 1)):
            return ask_python(visit, state.BAD_LENGTHS)
        visit.longest = max(visit.longest, length)
    if visit.longest > session.max_datagram:
        return ask_python(visit, state.REFUSE)
    if session.unheard and ask_python(visit, state.BEFORE_SENDING) == FAILED:
        return FAILED
    while True:
        lock(session)
        before, sent = sent, _put(session, parcel, sent)
        unlock(session)
        if raw.likely(sent == parcel.count):
            break
        if sent == TOO_LARGE:
            return ask_python(visit, state.REFUSE)
        if deadline < 0 or sent > before:
            visit.since = raw.clock_ns(time.CLOCK_MONOTONIC)
            visit.deadline = deadline = visit.since + timeout_ns if deadline < 0 else deadline
        answer = ask_python(visit, state.WAIT_FOR_ROOM)
        if answer <= 0:
            return FAILED if answer == FAILED else sent
    if session.unheard and ask_python(visit, state.AFTER_SENDING) == FAILED:
        return FAILED
    return sent
