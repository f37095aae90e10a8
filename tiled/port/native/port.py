"""The compiled half of `tiled.client.port`: all that a library's compiled code needs of a channel.

`port` is `Port.address`. The caller holds the interpreter lock, which keeps other threads out.
"""

import time

from tiled.abi.layout import Ring, Send
from tiled.abi.session import RxRing, Session
from tiled.client.native.locking import SYS_SCHED_YIELD
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.ring import reading, writing
from tiled.ring.reading import write_reply_header

__all__ = ["can_send", "flush", "reserve", "take", "wait", "write_reply_header"]


@inline
def take(port: int, packets: int, limit: int) -> tuple[int, int]:
    """Release the last batch, and describe up to `limit` more `Packet`s at `packets`.

    Returns how many, and the address that their offsets count from.
    """
    session = Session.at(port)
    return reading.take_inline(session, packets, limit), session.origin


@inline
def reserve(port: int, header: Send, length: int) -> int:
    """Add a datagram, and return where to write its payload; else FULL or TOO_LARGE."""
    return writing.reserve(Session.at(port), header, length)


@inline
def can_send(port: int) -> bool:
    """False for an observer, and once the channel is closed: FULL is then for good."""
    return Session.at(port).sink_count != 0


@inline
def flush(port: int) -> None:
    """Hand the tiles what was reserved."""
    if Session.at(port).unannounced:
        writing.announce(Session.at(port))


@inline
def _has_packets(rings: int, count: int) -> bool:
    for index in range(count):
        ring = RxRing.at(rings, index)
        if Ring.at(ring.ring).head.load() != ring.cursor:
            return True
    return False


@inline
def wait(port: int, now: int, until: int) -> tuple[bool, int]:
    """Spin without the interpreter lock, while the caller holds `Port.memory`.

    Times are monotonic nanoseconds. Returns whether a packet waits, and how long the last
    `sched_yield` took.
    """
    rings, count = Session.at(port).sources, Session.at(port).source_count
    thread, before = py.PyEval_SaveThread(), now
    while now < until and not _has_packets(rings, count):
        raw.syscall(SYS_SCHED_YIELD)  # the tile or the peer may need this very core
        before, now = now, raw.clock_ns(time.CLOCK_MONOTONIC)
    found = _has_packets(rings, count)
    py.PyEval_RestoreThread(thread)
    return found, now - before
