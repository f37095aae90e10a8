"""The card's main loop."""

from tests.card import layout
from tests.card.frames import flow_hash
from tests.card.layout import Card
from tests.card.port import BURST, from_wire, look_at_link, tick, transmit
from tests.card.queues import serve_queues
from tests.card.receive import FROM_HOST
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number

__all__ = ["flow_hash", "look_at_link", "serve"]

SYS_READ, SYS_PPOLL = syscall_number("read"), syscall_number("ppoll")
CONTROL, HOST, WIRE = range(3)  # Card.watches
MIN_NAP, MAX_NAP = 20_000, 1_000_000
timespec = raw.stack(16)


@routine
def from_host(card: Card) -> int:
    frame = address_of(card.outgoing)
    for done in range(BURST):
        length = raw.syscall(SYS_READ, card.host, frame, layout.MAX_FRAME)
        if length <= 0:
            return done
        transmit(card, frame, length, FROM_HOST)
    return BURST


@export
def serve(card: Card, duration: int) -> None:
    """Move frames for that long, or until Python is needed.

    A doorbell is a plain store, so the model polls: the longer it was idle, the less often.
    """
    tick(card)
    until, nap, timeout = card.now + duration, 0, timespec()
    while card.now < until and not card.alarm:
        raw.store64(timeout, 0)
        raw.store64(timeout + 8, nap)
        card.watches[WIRE].seen = 0
        raw.syscall(SYS_PPOLL, address_of(card.watches), 2 if card.held else 3, timeout, 0, 0)
        tick(card)
        if card.watches[CONTROL].seen:  # first, so that a dead program's memory is left alone
            return
        moved = from_wire(card) if card.held or card.watches[WIRE].seen else 0
        moved += from_host(card) if card.watches[HOST].seen else 0
        moved += serve_queues(card)
        if moved:
            card.last_busy, nap = card.now, 0
        elif raw.load64(card.completion_queues):
            nap = min(max(MIN_NAP, (card.now - card.last_busy) // 8), MAX_NAP)
        else:
            nap = max(0, until - card.now)
