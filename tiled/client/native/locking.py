"""Keeps threads apart once a user's compiled code, which may run unlocked, shares a session.

Until then the interpreter lock does that, and these cost one test. Whoever holds this lock must
not wait for the interpreter's.
"""

from typing import Final

from tiled.abi.session import Session
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number

SYS_SCHED_YIELD: Final = syscall_number("sched_yield")
SPINS: Final = 200


@routine
def _wait_for_turn(session: Session, ticket: int) -> None:
    spins = 0
    while session.serving.acquire() != ticket:
        spins += 1
        if spins < SPINS:
            raw.pause()
        else:
            raw.syscall(SYS_SCHED_YIELD)


@inline
def lock(session: Session) -> None:
    """By ticket, so that a thread that polls cannot keep the others out."""
    if session.is_shared:
        ticket = raw.fetch_add(address_of(session.tickets), 1)
        if raw.unlikely(session.serving.acquire() != ticket):
            _wait_for_turn(session, ticket)


@inline
def unlock(session: Session) -> None:
    if session.is_shared:
        session.serving.release(session.serving.load() + 1)
