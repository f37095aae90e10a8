"""The loop. It is compiled once for each provider, named by the option `queues`."""

import select
import time
from typing import Final

from tiled.abi import tile as layout
from tiled.abi.counters import Counters
from tiled.abi.frames import QueueState
from tiled.abi.tile import MAX_READY, NEVER, RxSocket, Sender, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import ARCH, syscall_number
from tiled.providers.socket.native.calls import DONTWAIT
from tiled.tile import provider
from tiled.tile.delivery import bucket_of
from tiled.tile.fairness import is_crowded, note_turn
from tiled.tile.icmp import read_errors
from tiled.tile.kernel_receive import receive_kernel
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.receive import receive_fast
from tiled.tile.send import make_hot, send

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits", "run"]

SYS_EPOLL_PWAIT: Final = syscall_number("epoll_pwait")
SYS_PPOLL: Final = syscall_number("ppoll")
SYS_READ: Final = syscall_number("read")
SYS_RECVFROM: Final = syscall_number("recvfrom")
EPOLLERR: Final = select.EPOLLERR
EVENT_SIZE, EVENT_FD = (12, 4) if ARCH == "x86_64" else (16, 8)  # of struct epoll_event

# How often the kernel's sockets and the doorbells are looked at. The call costs 0.1 to 0.3 µs.
BUSY_POLL_NS: Final = 50_000
IDLE_POLL_NS: Final = 5_000
SHORTEST_NAP_NS: Final = 20_000
LONGEST_SLEEP_MS: Final = 250  # the heartbeat must go on

_scratch = raw.stack(256)


@routine
def _poll(tile: Tile, timeout_ms: int) -> int:
    """Find the sockets with datagrams, and the senders that rang."""
    events = address_of(tile.events)
    count = raw.syscall(SYS_EPOLL_PWAIT, tile.epoll, events, MAX_READY, timeout_ms, 0, 0)
    tile.ready_count = 0
    for index in range(count):
        fd = raw.load32(events + index * EVENT_SIZE + EVENT_FD)
        kind, record = (
            tile.watchers[fd] & layout.WATCHER_KIND,
            tile.watchers[fd] & ~layout.WATCHER_KIND,
        )
        if kind == layout.RX_SOCKET:
            if raw.load32(events + index * EVENT_SIZE) & EPOLLERR:
                read_errors(tile, RxSocket.at(record))
            if not tile.stop_at:
                place = tile.ready_count if RxSocket.at(record).cost_ns else 0  # floods go last
                tile.ready[tile.ready_count] = tile.ready[place]
                tile.ready[place] = record
                tile.ready_count += 1
        elif kind == layout.SENDER:
            raw.syscall(SYS_RECVFROM, fd, _scratch(), 256, DONTWAIT, 0, 0)
            make_hot(tile, Sender.at(record))
        elif kind == layout.MAIL:
            raw.syscall(SYS_READ, fd, _scratch(), 8)
    return count


@inline
def _nap(tile: Tile, nanoseconds: int) -> None:
    """epoll's own time-out is too coarse for pacing."""
    poll_fd = _scratch()
    timespec = poll_fd + 8
    raw.store64(poll_fd, tile.epoll | select.POLLIN << 32)
    raw.store64(timespec, 0)
    raw.store64(timespec + 8, nanoseconds)
    raw.syscall(SYS_PPOLL, poll_fd, 1, timespec, 0, 0)
    _poll(tile, 0)


@routine
def _sleep(tile: Tile) -> bool:
    """Ask everyone to wake us, look once more, and wait. True if nobody did."""
    if send(tile, True):
        return False
    undisturbed = False
    if not tile.queues or provider.arm(tile.queues):
        wait = tile.wake_at - tile.now
        if tile.outstanding:  # no event tells of a sent frame
            wait = min(wait, SHORTEST_NAP_NS + (tile.now - tile.last_work) // 4)
        Counters.at(tile.counters).sleeps += 1
        if wait < LONGEST_SLEEP_MS * 1_000_000:
            _nap(tile, wait)
        else:
            undisturbed = _poll(tile, LONGEST_SLEEP_MS) == 0
        tile.next_poll = raw.clock_ns(time.CLOCK_MONOTONIC) + IDLE_POLL_NS
    if tile.queues:
        provider.disarm(tile.queues)
    return undisturbed


@inline
def turn(tile: Tile) -> int:
    work = receive_fast(tile) if tile.queues else 0
    if work:
        note_turn(tile, 0)
    spins_on_sockets = not tile.queues and not tile.ready_count and tile.spin_ns != 0
    if tile.now >= tile.next_poll or spins_on_sockets or (tile.ready_count and is_crowded(tile)):
        _poll(tile, 0)
        tile.next_poll = tile.now + (BUSY_POLL_NS if work or tile.ready_count else IDLE_POLL_NS)
    if tile.ready_count:
        work += receive_kernel(tile)
    return work + send(tile, False)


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
            apply_edits(tile)
        if tile.queues and raw.unlikely(QueueState.at(tile.queues).fault.load() != 0):
            return layout.FAULTED

        work = turn(tile)

        if raw.unlikely(tile.stop_at != 0):
            _poll(tile, 0)
            work += send(tile, False)
            if now > tile.stop_at or not (work or tile.outstanding or tile.wake_at != NEVER):
                return layout.STOPPED
        elif not work:
            if now - tile.last_work < tile.spin_ns:
                raw.pause()
            elif _sleep(tile) and tile.queues:
                work = receive_fast(tile)
                counters.missed_wakeups += work != 0
                tile.now = raw.clock_ns(time.CLOCK_MONOTONIC)
