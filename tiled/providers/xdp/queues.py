"""The compiled half: the rings of a tile's AF_XDP sockets.

Each ring has room for every chunk that could be in it, so no producer here checks for space.
"""

import errno
import socket
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.providers.base import SEND_HASH_SHIFT, Frame
from tiled.providers.xdp.layout import (
    LEDGER_SHIFT,
    RING_NEED_WAKEUP,
    SENDER_SLOTS,
    Descriptor,
    Events,
    Queues,
    Ring,
    Socket,
)

SYS_RECVFROM: Final = syscall_number("recvfrom")
SYS_SENDTO: Final = syscall_number("sendto")
DONT_WAIT: Final = int(socket.MSG_DONTWAIT)
INDEX_MASK: Final = 0xFFFFFFFF


@inline
def waiting(ring: Ring) -> int:
    """How many entries the kernel has put in. The acquire makes them, and their frames, ours."""
    return (raw.load32_acquire(ring.producer) - ring.position) & INDEX_MASK


@inline
def untaken(ring: Ring) -> int:
    """How many of our entries the kernel has yet to read."""
    return (ring.position - raw.load32_once(ring.consumer)) & INDEX_MASK


@inline
def wants_wakeup(ring: Ring) -> bool:
    return raw.load32_once(ring.flags) & RING_NEED_WAKEUP != 0


@inline
def run_driver(own: Queues, xsk: Socket) -> None:
    """A driver that ran out of chunks stops until it is told, and a polled one never starts."""
    if xsk.busy_polls.load() or (xsk.zero_copy and wants_wakeup(xsk.fill)):
        Events.at(own.events).receive_calls += 1
        raw.syscall(SYS_RECVFROM, xsk.fd, 0, 0, DONT_WAIT, 0, 0)


@routine
def note_in_ledger(own: Queues, frames: int, count: int, held: int) -> None:
    for index in range(count):
        raw.store8(own.ledger + ((Frame.at(frames, index).chunk - own.pool) >> LEDGER_SHIFT), held)


@inline
def take(own: Queues, xsk: Socket, frames: int, count: int) -> None:
    ring = xsk.receive
    entries, position, mask = ring.entries, ring.position, ring.mask
    pool, chunk_mask, flags = own.pool, own.chunk_mask, xsk.frame_flags
    for index in range(count):
        descriptor = Descriptor.at(entries, (position + index) & mask)
        start = pool + descriptor.offset
        raw.prefetch(start)
        frame = Frame.at(frames, index)
        frame.chunk = start & chunk_mask
        frame.start = start
        frame.length = descriptor.length
        frame.flags = flags
    ring.position = position + count
    raw.store32_release(ring.consumer, position + count)
    if own.ledger:
        note_in_ledger(own, frames, count, 0)


@inline
def receive(queues: int, frames: int, limit: int) -> int:
    own = Queues.at(queues)
    for _ in range(own.socket_count):  # in turn, so that a flooded queue starves no other
        own.current = own.current + 1 if own.current + 1 < own.socket_count else 0
        xsk = Socket.at(own.sockets, own.current)
        count = min(waiting(xsk.receive), limit)
        if count:
            take(own, xsk, frames, count)
            return count
        run_driver(own, xsk)
    return 0


@inline
def refill(queues: int, frames: int, count: int) -> None:
    own = Queues.at(queues)
    ring = Socket.at(own.sockets, own.current).fill
    entries, position, mask, pool = ring.entries, ring.position, ring.mask, own.pool
    for index in range(count):
        raw.store64(entries + 8 * ((position + index) & mask), Frame.at(frames, index).chunk - pool)
    ring.position = position + count
    # The release also keeps our reads of those chunks ahead of the kernel's writes to them.
    raw.store32_release(ring.producer, position + count)
    if own.ledger:
        note_in_ledger(own, frames, count, 1)


@routine
def transmit(own: Queues, xsk: Socket) -> bool:
    """Have the kernel send what was flushed. False if it cannot, because the link is down."""
    events = Events.at(own.events)
    left = untaken(xsk.send) - (xsk.send.position - xsk.flushed)
    while left > 0:
        if xsk.zero_copy:
            # Our index must be visible before we read the flag, or the driver may set it
            # just after, having seen no work, and sleep.
            raw.fence_full()
            if not (xsk.busy_polls.load() or wants_wakeup(xsk.send)):
                break
        events.send_calls += 1
        error = -raw.syscall(SYS_SENDTO, xsk.send_fd, 0, 0, DONT_WAIT, 0, 0)
        if error == errno.ENETDOWN:
            return False
        if error == errno.ENXIO and not xsk.zero_copy:  # from a driver, it means "not just now"
            own.state.fault.store(error)
            return False
        if xsk.zero_copy:
            return error == 0 or error == errno.EAGAIN or error == errno.EBUSY
        if error == errno.EBUSY:
            events.send_dropped += 1
        # In copy mode one call sends a limited number, and stops at a drop.
        before, left = left, untaken(xsk.send) - (xsk.send.position - xsk.flushed)
        if left == before:
            break  # the device's queue is full; `complete` tries again
    return True


@inline
def reclaim(own: Queues, ring: Ring) -> None:
    count = waiting(ring)
    if count:
        entries, position, mask, pool = ring.entries, ring.position, ring.mask, own.pool
        top = own.spare + 8 * own.spare_count
        for index in range(count):
            offset = raw.load64(entries + 8 * ((position + index) & mask))
            raw.store64(top + 8 * index, pool + offset)
        own.spare_count += count
        ring.position = position + count
        raw.store32_release(ring.consumer, position + count)


@routine
def complete(queues: int) -> int:
    own = Queues.at(queues)
    stuck = 0
    for number in range(own.sender_count):
        xsk = Socket.at(own.sockets, number)
        if xsk.flushed != xsk.completion.position:
            moving = transmit(own, xsk)
            reclaim(own, xsk.completion)
            if not moving:  # they leave once the link is up, and the tile may sleep meanwhile
                stuck += xsk.flushed - xsk.completion.position
    return own.send_chunks - own.spare_count - stuck


@inline
def reserve(queues: int, frames: int, limit: int) -> int:
    own = Queues.at(queues)
    if raw.unlikely(own.spare_count == 0):
        complete(queues)
    count, top = min(limit, own.spare_count), own.spare + 8 * (own.spare_count - 1)
    for index in range(count):
        Frame.at(frames, index).start = raw.load64(top - 8 * index)
    return count


@inline
def submit(queues: int, frames: int, count: int) -> None:
    own = Queues.at(queues)
    own.spare_count -= count
    for index in range(count):
        frame = Frame.at(frames, index)
        sender = own.senders[(frame.flags >> SEND_HASH_SHIFT) & (SENDER_SLOTS - 1)].load()
        ring = Socket.at(sender).send
        descriptor = Descriptor.at(ring.entries, ring.position & ring.mask)
        descriptor.offset, descriptor.length = frame.start - own.pool, frame.length
        ring.position += 1


@routine
def flush(queues: int) -> None:
    own = Queues.at(queues)
    for number in range(own.sender_count):
        xsk = Socket.at(own.sockets, number)
        if xsk.flushed != xsk.send.position:
            xsk.flushed = xsk.send.position
            raw.store32_release(xsk.send.producer, xsk.flushed)  # after descriptors and frames
            transmit(own, xsk)
            reclaim(own, xsk.completion)  # at once, as the next `reserve` may come first


@routine
def arm(queues: int) -> bool:
    """The kernel wakes whoever waits on a socket whose ring has frames, with no request."""
    own = Queues.at(queues)
    for number in range(own.socket_count):
        xsk = Socket.at(own.sockets, number)
        run_driver(own, xsk)
        if waiting(xsk.receive):
            return False
    return True


@inline
def disarm(queues: int) -> None:
    """A socket is readable exactly while its ring has frames: there is nothing to consume."""
