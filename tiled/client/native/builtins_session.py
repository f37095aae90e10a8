"""The built-ins that wait, or change a session's rings. See `tiled.client.native.builtins`."""

from tiled.abi.layout import Send, TileControl, TileStatus
from tiled.abi.session import HEARD_PEERS, Reading, Sending, Session, TxRing
from tiled.client.native import waiting
from tiled.client.native.locking import lock, unlock
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.cpython import integer
from tiled.jit.layout import address_of
from tiled.ring.reading import lacking, use_reading
from tiled.ring.sends import record_size
from tiled.ring.writing import announce, put


@export
def has_unread(self: int, arguments: int, count: int) -> int:
    """(minimum=1) -> whether that many wait, or a ring is half full."""
    session = Session.at(py.PyLong_AsLongLong(self))
    lock(session)
    unread = lacking(session, integer(arguments, 0) if count else 1) == 0
    unlock(session)
    return py.PyLong_FromLongLong(unread)


@export
def sleep(self: int, arguments: int, count: int) -> int:
    """(minimum, nanoseconds, interrupts): see `waiting.sleep`."""
    session = Session.at(py.PyLong_AsLongLong(self))
    minimum, nanoseconds = integer(arguments, 0), integer(arguments, 1)
    is_ready = waiting.sleep(session, minimum, nanoseconds, integer(arguments, 2), True)
    return py.PyLong_FromLongLong(is_ready)


@export
def poll_doorbells(self: int, arguments: int, count: int) -> int:
    """(sessions, count, minimum, nanoseconds, fds): see `waiting.poll_doorbells`."""
    sessions, count, minimum = integer(arguments, 0), integer(arguments, 1), integer(arguments, 2)
    nanoseconds, fds = integer(arguments, 3), integer(arguments, 4)
    return py.PyLong_FromLongLong(
        waiting.poll_doorbells(sessions, count, minimum, nanoseconds, fds)
    )


@export
def wake_sleepers(self: int, arguments: int, count: int) -> int:
    """(): ends each thread's `sleep`. Any earlier use of the session has ended by then."""
    session = Session.at(py.PyLong_AsLongLong(self))
    lock(session)
    waiting.wake_sleepers(session)
    unlock(session)
    return py.PyLong_FromLongLong(0)


@export
def update_readiness(self: int, arguments: int, count: int) -> int:
    """(): for whoever has taken packets by other means."""
    session = Session.at(py.PyLong_AsLongLong(self))
    lock(session)
    waiting.update_readiness(session)
    unlock(session)
    return py.PyLong_FromLongLong(0)


@export
def stop_rings(self: int, arguments: int, count: int) -> int:
    """(): from now on every call finds no packets and no room."""
    session = Session.at(py.PyLong_AsLongLong(self))
    lock(session)
    waiting.wake_sleepers(session)
    session.source_count = session.sink_count = session.unreleased = session.unannounced = 0
    session.next_reading = session.control = session.frames = 0
    unlock(session)
    return py.PyLong_FromLongLong(0)


@inline
def _move_unsent(session: Session, old: Sending) -> int:
    """Returns how many the new send rings could not take."""
    dropped = 0
    for index in range(old.sink_count):
        sink = TxRing.at(old.sinks, index)
        position = taken = TileStatus.at(sink.status).send_taken
        while position < sink.head:
            record = sink.ring + (position & (sink.size - 1))
            length = Send.at(record).length
            dropped += put(session, Send.at(record), record + Send.SIZE, length) < 0
            position += record_size(length)
        TileControl.at(sink.control).send_head.store(taken)  # so the daemon counts none as left
    announce(session)
    return dropped


@export
def use_rings(self: int, arguments: int, count: int) -> int:
    """(reading, sending, control, backlog, old sending) -> how many datagrams were dropped.

    They are addresses, and the last three may be 0. A backlog is read first, and what no tile took
    of the old send rings is sent first.
    """
    session, sending = Session.at(py.PyLong_AsLongLong(self)), Sending.at(integer(arguments, 1))
    reading, backlog, old = integer(arguments, 0), integer(arguments, 3), integer(arguments, 4)
    lock(session)
    use_reading(session, Reading.at(backlog if backlog else reading))
    session.next_reading = reading if backlog else 0
    session.leftovers_until = session.generation if old and not backlog else -1
    session.sink_count, session.sinks = sending.sink_count, sending.sinks
    session.max_datagram, session.has_interfaces = sending.max_datagram, sending.has_interfaces
    session.control = integer(arguments, 2)
    raw.fill(address_of(session.heard), 0, HEARD_PEERS)
    dropped = _move_unsent(session, Sending.at(old)) if old else 0
    unlock(session)
    return py.PyLong_FromLongLong(dropped)
