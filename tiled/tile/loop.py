"""The loop. It is compiled once for each provider, named by the option `queues`."""

import time

from tiled.abi import tile as layout
from tiled.abi.counters import Counters
from tiled.abi.frames import QueueState
from tiled.abi.tile import NEVER, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.tile.delivery import bucket_of
from tiled.tile.fairness import is_crowded, note_turn
from tiled.tile.idling import idle, note_work, stop_gathering
from tiled.tile.kernel_receive import receive_kernel
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.polling import BUSY_POLL_NS, IDLE_POLL_NS, poll
from tiled.tile.receive import receive_fast
from tiled.tile.send import send

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits", "run"]


@inline
def turn(tile: Tile) -> int:
    work = receive_fast(tile) if tile.queues else 0
    if work:
        note_turn(tile, 0)
    spins_on_sockets = not tile.queues and not tile.ready_count and tile.is_spinning != 0
    if tile.now >= tile.next_poll or spins_on_sockets or (tile.ready_count and is_crowded(tile)):
        poll(tile, 0)
        is_busy = work or tile.ready_count or tile.is_gathering
        tile.next_poll = tile.now + (BUSY_POLL_NS if is_busy else IDLE_POLL_NS)
    if tile.ready_count:
        work += receive_kernel(tile)
    sent = send(tile, False)
    if work + sent:
        note_work(tile, sent)
    return work + sent


@export
def run(tile: Tile) -> int:
    """Returns once it has been told to stop and has sent what it had, or its queues are broken."""
    counters, work = Counters.at(tile.counters), 0
    while True:
        now = raw.clock_ns(time.CLOCK_MONOTONIC)
        if work:
            counters.busy_ns += now - tile.now
            tile.last_work = now
        tile.now = now
        counters.heartbeat.store(now)
        if raw.unlikely(tile.posted.load() != tile.applied.load()):
            stop_gathering(tile)
            apply_edits(tile)
        if tile.queues and raw.unlikely(QueueState.at(tile.queues).fault.load() != 0):
            stop_gathering(tile)
            return layout.FAULTED

        work = turn(tile)

        if raw.unlikely(tile.stop_at != 0):
            poll(tile, 0)
            work += send(tile, False)
            if now > tile.stop_at or not (work or tile.outstanding or tile.wake_at != NEVER):
                return layout.STOPPED
        elif not work and idle(tile) and tile.queues:
            work = receive_fast(tile)
            counters.missed_wakeups += work != 0
            tile.now = raw.clock_ns(time.CLOCK_MONOTONIC)
