"""What a tile does when it finds no work: it spins, sleeps or naps.

A wake-up costs as much as hundreds of packets. So under a steady one-way stream the tile naps, as a
card's interrupt moderation does: it asks for no wake-up, lets packets gather for `Tile.nap_ns`, and
wakes each consumer once for them all. It spins only where recent gaps say that work will come soon.
"""

import time
from typing import Final

from tiled.abi.counters import Counters
from tiled.abi.tile import NEVER, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.ring.publishing import announce
from tiled.tile import provider
from tiled.tile.polling import IDLE_POLL_NS, forget_ready, poll, wait_for
from tiled.tile.send import send

SYS_SCHED_YIELD: Final = syscall_number("sched_yield")

SHORTEST_WAIT_NS: Final = 20_000
LONGEST_SLEEP_MS: Final = 250  # the heartbeat must go on

# A gap below `nap_ns` adds one to the streak, and a longer one takes away two. So arrivals at
# random times are a stream once there is about one in each `nap_ns`.
STREAM, LONGEST_STREAK, EMPTY_NAP = 16, 24, 4
CONVERSATION_NS: Final = 20_000_000  # after a send, what comes may be an answer or the next request

# Likewise for gaps below `spin_ns`, after receiving and after sending. A new tile is hopeful.
WORTH_SPINNING, HOPELESS = -4, -8
TRY_AGAIN: Final = -256  # sleeping lengthens the gaps, so now and then one spin tests them
SHARED_CORE_NS: Final = 2_000  # a yield that takes this long ran another thread
SHARED_FOR_NS: Final = 1_000_000  # the scheduler passes over some yields, so it keeps asking
YIELD_EVERY_NS: Final = 10_000  # on a core of its own
CROWDED_CORE_NS: Final = 1_000_000  # a yield that takes this long ran a thread that never sleeps
NO_SPIN_NS: Final = 250_000_000  # the scheduler favours a thread that sleeps


@inline
def note_work(tile: Tile, sent: int) -> None:
    """After a turn that moved packets. The first after a gap learns from its length."""
    if tile.idle_since:
        gap, last = tile.now - tile.idle_since, tile.sent_last
        hope = tile.spin_hopes[last]
        if gap < tile.spin_ns or tile.is_spinning:  # a yield may outlast `spin_ns`
            tile.spin_hopes[last] = min(max(hope, HOPELESS) + 1, 0)
        else:
            tile.spin_hopes[last] = hope - 2 if hope > TRY_AGAIN else WORTH_SPINNING
        if tile.is_gathering or gap < tile.nap_ns:
            tile.streak = min(tile.streak + 1, LONGEST_STREAK)
        else:
            tile.streak = max(0, tile.streak - 2 * (gap // max(tile.nap_ns, 1)))
        tile.idle_since = 0
    tile.sent_last = sent != 0
    if sent:
        tile.no_nap_until, tile.is_gathering = tile.now + CONVERSATION_NS, 0


@inline
def stop_gathering(tile: Tile) -> None:
    tile.is_gathering = 0
    if tile.touched:
        announce(tile)


@inline
def _spin(tile: Tile) -> None:
    """A consumer on the same core runs first: it may be what the tile waits for."""
    if tile.now < tile.next_yield:
        raw.pause()
        return
    raw.syscall(SYS_SCHED_YIELD)
    away = raw.clock_ns(time.CLOCK_MONOTONIC) - tile.now
    if away > SHARED_CORE_NS:
        tile.shared_until = tile.now + SHARED_FOR_NS
    tile.next_yield = tile.now + (0 if tile.now < tile.shared_until else YIELD_EVERY_NS)
    if away > CROWDED_CORE_NS:
        tile.no_spin_until = tile.now + NO_SPIN_NS


@inline
def _nap(tile: Tile) -> None:
    """Only a sender or the control thread ends it early. It counts from the last look."""
    Counters.at(tile.counters).naps += 1
    left = min(tile.now + tile.nap_ns, tile.wake_at) - raw.clock_ns(time.CLOCK_MONOTONIC)
    if left > 0 and wait_for(tile.nap_epoll, left):
        forget_ready(tile, tile.nap_epoll)
    tile.is_gathering, tile.next_poll = 1, 0


@inline
def _sleep(tile: Tile) -> bool:
    """Ask everyone to wake us, look once more, and wait. True if nobody did."""
    undisturbed = False
    if not tile.queues or provider.arm(tile.queues):
        wait = tile.wake_at - tile.now
        if tile.outstanding:  # no event tells of a sent frame
            wait = min(wait, SHORTEST_WAIT_NS + (tile.now - tile.last_work) // 4)
        Counters.at(tile.counters).sleeps += 1
        if wait < LONGEST_SLEEP_MS * 1_000_000:
            wait_for(tile.epoll, wait)
            poll(tile, 0)
        else:
            undisturbed = poll(tile, LONGEST_SLEEP_MS) == 0
        tile.next_poll = raw.clock_ns(time.CLOCK_MONOTONIC) + IDLE_POLL_NS
    if tile.queues:
        provider.disarm(tile.queues)
    return undisturbed


@routine
def idle(tile: Tile) -> bool:
    """After a turn that found nothing. True if it slept, and nobody woke it."""
    may_nap = tile.nap_ns != 0 and (tile.idle_since == 0 or tile.is_gathering != 0)
    if not tile.idle_since:
        tile.idle_since, tile.next_yield = tile.now, 0
    elif tile.is_gathering:
        tile.streak -= EMPTY_NAP
    stop_gathering(tile)
    naps = may_nap and tile.streak >= STREAM and tile.now >= tile.no_nap_until
    tile.is_spinning = tile.spin_ns == NEVER or (
        not naps
        and tile.now - tile.idle_since < tile.spin_ns
        and tile.spin_hopes[tile.sent_last] >= WORTH_SPINNING
        and tile.now >= tile.no_spin_until
    )
    if tile.spin_ns == NEVER:
        raw.pause()
    elif tile.is_spinning:
        _spin(tile)
    elif send(tile, True):
        note_work(tile, 1)
    elif naps:
        _nap(tile)
    else:
        return _sleep(tile)
    return False
