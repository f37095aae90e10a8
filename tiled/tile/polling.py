"""The descriptors that a tile watches: sockets, doorbells, its mailbox and its queues."""

import select
from typing import Final

from tiled.abi import tile as layout
from tiled.abi.tile import MAX_READY, RxSocket, Sender, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import ARCH, syscall_number
from tiled.providers.socket.native.calls import DONTWAIT
from tiled.ring.doorbell import as_timespec
from tiled.tile.fairness import make_hot
from tiled.tile.icmp import read_errors

SYS_EPOLL_PWAIT: Final = syscall_number("epoll_pwait")
SYS_PPOLL: Final = syscall_number("ppoll")
SYS_READ: Final = syscall_number("read")
SYS_RECVFROM: Final = syscall_number("recvfrom")
EPOLLERR: Final = select.EPOLLERR
EVENT_SIZE, EVENT_FD = (12, 4) if ARCH == "x86_64" else (16, 8)  # of struct epoll_event

# How often the kernel's sockets and the doorbells are looked at. The call costs 0.1 to 0.3 µs.
BUSY_POLL_NS: Final = 50_000
IDLE_POLL_NS: Final = 5_000

_scratch = raw.stack(256)


@routine
def poll(tile: Tile, timeout_ms: int) -> int:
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
def wait_for(epoll: int, nanoseconds: int) -> bool:
    """Whether it has events. epoll's own time-out is too coarse."""
    poll_fd = _scratch()
    raw.store64(poll_fd, epoll | select.POLLIN << 32)
    return raw.syscall(SYS_PPOLL, poll_fd, 1, as_timespec(poll_fd + 8, nanoseconds), 0, 0) > 0


@inline
def forget_ready(tile: Tile, epoll: int) -> None:
    """The events of a second epoll, which `poll` finds too."""
    raw.syscall(SYS_EPOLL_PWAIT, epoll, address_of(tile.events), MAX_READY, 0, 0, 0)
