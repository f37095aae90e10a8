"""Every wait for packets. It is compiled, since no signal handler can raise half-way through.

There are two ways to be woken, and neither can mute the other:

- A receive sleeps on the futex in the control block. Any number of threads may, with one ticket.
  A tile wakes one of them, and that one wakes the rest.
- A descriptor, and a wait for several channels, listen to the doorbells.

The caller holds the session's lock, unless a function says that it takes it.
"""

import select
import socket
from typing import Final

from tiled.abi.layout import HUNG_UP, ConsumerControl, TileControl
from tiled.abi.session import RxRing, Session, TxRing
from tiled.client.native.locking import lock, unlock
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number
from tiled.ring.doorbell import as_timespec, wait_on_futex, wake_futex
from tiled.ring.reading import has_gained, lacking, share_of, wanted_head

SYS_PPOLL, SYS_RECVFROM = syscall_number("ppoll"), syscall_number("recvfrom")
SYS_READ, SYS_WRITE = syscall_number("read"), syscall_number("write")
DONTWAIT, POLLIN = int(socket.MSG_DONTWAIT), int(select.POLLIN)
EVERY_WAITER = LAST_TICKET = (1 << 31) - 1
RINGS_AT_ONCE: Final = 4096

_rings, _count, _timespec = raw.stack(RINGS_AT_ONCE), raw.stack(8), raw.stack(16)


@inline
def can_sleep(session: Session) -> bool:
    """Whether a tile would wake it."""
    return session.control != 0 and session.link >= 0


@inline
def _futex(session: Session) -> int:
    return address_of(ConsumerControl.at(session.control).futex)


@inline
def _pass_on_wake_up(session: Session) -> int:
    """Whoever first sees that the ticket is gone wakes those who still sleep on it.

    Returns the futex as it saw it. A second look could find the ticket gone, and those unwoken.
    """
    found = raw.load64_once(_futex(session))
    if session.has_unwoken and found != session.ticket:
        session.has_unwoken = 0
        if session.sleepers:
            wake_futex(_futex(session), EVERY_WAITER)
    return found


@inline
def _ask_for_futex(session: Session, share: int) -> bool:
    """Returns whether to sleep on `session.ticket`."""
    found = _pass_on_wake_up(session)
    joins = session.sleepers > 0 and found == session.ticket
    for index in range(session.source_count):
        source = RxRing.at(session.sources, index)
        wake_at, wanted = TileControl.at(source.release).wake_at, wanted_head(source, share)
        if not joins or wanted < wake_at.load():
            wake_at.store(wanted)
    if not joins:
        session.ticket, session.has_unwoken = session.ticket % LAST_TICKET + 1, 1
        if (
            raw.compare_and_swap(_futex(session), found, session.ticket) != found
            or found == HUNG_UP
        ):
            return False
    return not has_gained(session, share)


@routine
def sleep(session: Session, minimum: int, nanoseconds: int, interrupts: int, has_gil: bool) -> bool:
    """Takes the lock. Returns whether that many packets wait, and Python has nothing else to do.

    It does not sleep if `wake_sleepers` has been called more than `interrupts` times.
    """
    lock(session)
    share = share_of(session, minimum)
    is_due = 0 <= session.leftovers_until < session.generation
    if share and can_sleep(session) and session.interrupts <= interrupts and not is_due:
        if nanoseconds > 0 and _ask_for_futex(session, share):
            futex, ticket = _futex(session), session.ticket
            session.sleepers += 1
            unlock(session)
            thread = py.PyEval_SaveThread() if has_gil else 0
            wait_on_futex(futex, ticket, min(nanoseconds, session.longest_wait))
            if has_gil:
                py.PyEval_RestoreThread(thread)
            lock(session)
            session.sleepers -= 1
        if session.control:
            found = _pass_on_wake_up(session)
            if not session.sleepers and found == session.ticket:
                raw.compare_and_swap(_futex(session), session.ticket, 0)
        share = lacking(session, minimum)
    unlock(session)
    return share == 0 and not is_due


@routine
def wake_sleepers(session: Session) -> None:
    """For this process's own reasons."""
    session.interrupts += 1
    if session.sleepers and session.control:
        raw.compare_and_swap(_futex(session), session.ticket, 0)
        _pass_on_wake_up(session)


@routine
def _ask_for_doorbell(session: Session, minimum: int) -> bool:
    """Returns whether to wait for it. Beside another listener, any packet rings it."""
    share = share_of(session, minimum)
    if not share or not session.control:
        return share != 0
    is_alone = session.flag < 0 and not session.pollers
    for index in range(session.source_count):
        source = RxRing.at(session.sources, index)
        ring_at = TileControl.at(source.release).ring_at
        ring_at.store(wanted_head(source, share) if is_alone else 0)
    asleep = ConsumerControl.at(session.control).asleep
    asleep.store(asleep.load() + 1)
    return not has_gained(session, share)


@inline
def _drain_doorbells(session: Session) -> None:
    """Not while a thread is about to poll them, which would miss the ring."""
    for index in range(session.sink_count if not session.pollers else 0):
        doorbell = TxRing.at(session.sinks, index).doorbell
        raw.syscall(SYS_RECVFROM, doorbell, _rings(), RINGS_AT_ONCE, DONTWAIT, 0, 0)


@routine
def _update_flag(session: Session) -> None:
    is_ready = lacking(session, 1) == 0
    if not is_ready:
        _drain_doorbells(session)
        is_ready = not _ask_for_doorbell(session, 1)
    is_ready |= session.never_waits != 0
    if is_ready != (session.is_raised != 0):
        count, session.is_raised = _count(), is_ready
        raw.store64(count, 1)
        raw.syscall(SYS_WRITE if is_ready else SYS_READ, session.flag, count, 8)


@inline
def update_readiness(session: Session) -> None:
    """After each receive: keeps `Channel.fileno` readable just while one would not wait."""
    if raw.unlikely(session.flag >= 0):
        _update_flag(session)


@inline
def _add_fd(fds: int, count: int, fd: int) -> int:
    raw.store64(fds + 8 * count, fd & 0xFFFFFFFF | POLLIN << 32)  # struct pollfd
    return count + 1


@routine
def poll_doorbells(sessions: int, count: int, minimum: int, nanoseconds: int, fds: int) -> bool:
    """Takes each lock, and lets go of the interpreter's. Returns whether a socket has hung up.

    `sessions` has two words for each: its address, and one for us. `fds` has room for all their
    descriptors.
    """
    watched = 0
    for index in range(count):
        session = Session.at(raw.load64(sessions + 16 * index))
        lock(session)
        may_sleep = _ask_for_doorbell(session, minimum)
        nanoseconds = min(nanoseconds, session.longest_wait) if may_sleep else 0
        session.pollers += 1
        if session.link >= 0:
            watched = _add_fd(fds, watched, session.link)
            for tile in range(session.sink_count):
                watched = _add_fd(fds, watched, TxRing.at(session.sinks, tile).doorbell)
        raw.store64(sessions + 16 * index + 8, watched)
        unlock(session)
    thread = py.PyEval_SaveThread()
    raw.syscall(SYS_PPOLL, fds, watched, as_timespec(_timespec(), nanoseconds), 0, 0)
    py.PyEval_RestoreThread(thread)
    first = every_event = 0
    for index in range(count):
        session, events = Session.at(raw.load64(sessions + 16 * index)), 0
        for place in range(first, raw.load64(sessions + 16 * index + 8)):
            events |= raw.load16(fds + 8 * place + 6)
        first, every_event = raw.load64(sessions + 16 * index + 8), every_event | events
        lock(session)
        session.pollers -= 1
        if events:
            _drain_doorbells(session)
            update_readiness(session)
        unlock(session)
    return every_event & ~POLLIN != 0
