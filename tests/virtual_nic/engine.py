"""The card's main loop."""

import time

from tests.virtual_nic import layout
from tests.virtual_nic.completions import notify, publish
from tests.virtual_nic.frames import flow_hash
from tests.virtual_nic.layout import Card, CompletionQueue, WorkQueue
from tests.virtual_nic.port import look_at_link, passes, to_host, transmit
from tests.virtual_nic.receive import FROM_HOST, FROM_WIRE, UNMATCHED, WAIT, flush_receives, steer
from tests.virtual_nic.send import BURST, serve_sends
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number

__all__ = ["flow_hash", "look_at_link", "serve"]

SYS_READ, SYS_PPOLL = syscall_number("read"), syscall_number("ppoll")
CONTROL, HOST, WIRE = range(3)  # Card.watches
DRIFT = 25_000  # the card's crystal gains one part in so many
MIN_NAP, MAX_NAP = 20_000, 1_000_000
timespec = raw.stack(16)


@routine
def tick(card: Card) -> None:
    card.now = raw.clock_ns(time.CLOCK_MONOTONIC)
    age = card.now - card.clock_origin
    age += age // DRIFT
    card.cycles = age // 1_000_000 * card.clock_khz + age % 1_000_000 * card.clock_khz // 1_000_000
    raw.store64_once(card.clock_page, raw.swap64(card.cycles))


@routine
def from_wire(card: Card) -> int:
    frame = address_of(card.incoming)
    for done in range(BURST):
        length, card.held = card.held, 0
        if not length:
            length = raw.syscall(SYS_READ, card.wire, frame, layout.MAX_FRAME)
        if length <= 0:
            return done
        tick(card)
        if passes(card, length):
            outcome = steer(card, frame, length, FROM_WIRE)
            if outcome == UNMATCHED:
                to_host(card, frame, length)
            elif outcome == WAIT:
                card.held = length
                return done
    return BURST


@routine
def from_host(card: Card) -> int:
    frame = address_of(card.outgoing)
    for done in range(BURST):
        length = raw.syscall(SYS_READ, card.host, frame, layout.MAX_FRAME)
        if length <= 0:
            return done
        transmit(card, frame, length, FROM_HOST)
    return BURST


@routine
def serve_queues(card: Card) -> int:
    moved, slot = 0, card.send_queues
    while raw.load64(slot):
        moved += serve_sends(card, WorkQueue.at(raw.load64(slot)))
        slot += 8
    slot = card.receive_queues
    while raw.load64(slot):
        flush_receives(card, WorkQueue.at(raw.load64(slot)))
        slot += 8
    slot = card.completion_queues
    while raw.load64(slot):
        if publish(card, CompletionQueue.at(raw.load64(slot))):
            card.last_busy = card.now
        notify(card, CompletionQueue.at(raw.load64(slot)))
        slot += 8
    return moved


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
