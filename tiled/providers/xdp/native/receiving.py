"""The receive and fill rings."""

from typing import Final

from tiled.abi.frames import BORROWED, HARDWARE_TIME, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.providers.clock import CLOCK_SHIFT, Clock
from tiled.providers.xdp.layout import (
    CONTINUED,
    JOINED_FRAMES,
    LEDGER_SHIFT,
    METADATA_ROOM,
    OFFSET_SHIFT,
    TIMESTAMP,
    Descriptor,
    Events,
    Queues,
    Socket,
)
from tiled.providers.xdp.native.rings import DONT_WAIT, next_descriptor, waiting

SYS_RECVFROM: Final = syscall_number("recvfrom")


@inline
def poll_driver(own: Queues, xsk: Socket) -> None:
    if xsk.busy_polls.load():
        Events.at(own.events).receive_calls += 1
        raw.syscall(SYS_RECVFROM, xsk.fd, 0, 0, DONT_WAIT, 0, 0)


@routine
def note_in_ledger(own: Queues, frames: int, count: int, held: int) -> None:
    for index in range(count):
        chunk = Frame.at(frames, index).chunk
        if chunk:
            raw.store8(own.ledger + ((chunk - own.pool) >> LEDGER_SHIFT), held)


@inline
def take_plain(own: Queues, xsk: Socket, frames: int, count: int) -> None:
    ring = xsk.receive
    entries, position, mask = ring.entries, ring.position, ring.mask
    base, chunk_mask, flags = xsk.base, own.chunk_mask, xsk.frame_flags
    for index in range(count):
        descriptor = Descriptor.at(entries, (position + index) & mask)
        start = base + descriptor.offset
        raw.prefetch(start)
        frame = Frame.at(frames, index)
        frame.chunk = start & chunk_mask
        frame.start = start
        frame.length = descriptor.length
        frame.flags = flags
    ring.position = position + count


@inline
def start_of(xsk: Socket, descriptor: Descriptor) -> int:
    offset = descriptor.offset
    return xsk.base + (offset & (1 << OFFSET_SHIFT) - 1) + raw.shift_right(offset, OFFSET_SHIFT)


@inline
def give_back(own: Queues, xsk: Socket, address: int) -> None:
    """The chunk that has this address. The kernel sees it only after the next `refill`."""
    ring = xsk.fill
    offset = (address & own.chunk_mask) - xsk.base
    raw.store64(ring.entries + 8 * (ring.position & ring.mask), offset)
    ring.position += 1


@inline
def join(own: Queues, xsk: Socket, descriptor: Descriptor, end: int, target: int) -> int:
    """Copy a frame's pieces into a row, and return its length.

    The program has checked the IP length, so only padding can lie beyond `max_frame`.
    """
    raw.copy(target - TIMESTAMP, start_of(xsk, descriptor) - TIMESTAMP, TIMESTAMP)
    length = 0
    while True:
        start, size = start_of(xsk, descriptor), min(descriptor.length, own.max_frame - length)
        raw.copy(target + length, start, size)
        give_back(own, xsk, start)
        length += size
        if not descriptor.options & CONTINUED or xsk.receive.position == end:
            return length
        descriptor = next_descriptor(xsk.receive)


@routine
def take_any(own: Queues, xsk: Socket, frames: int, pieces: int, limit: int) -> int:
    """Frames that may come in several pieces, or in chunks that the queue must have back."""
    end, count, joined = xsk.receive.position + pieces, 0, 0
    while xsk.receive.position != end and count < limit and joined < JOINED_FRAMES:
        descriptor, frame = next_descriptor(xsk.receive), Frame.at(frames, count)
        frame.chunk, frame.flags = 0, xsk.frame_flags
        frame.start, frame.length = start_of(xsk, descriptor), descriptor.length
        raw.prefetch(frame.start)
        if descriptor.options & CONTINUED:
            frame.start = own.joined + joined * own.buffer_size + METADATA_ROOM
            frame.length = join(own, xsk, descriptor, end, frame.start)
            frame.flags |= BORROWED
            joined += 1
        elif frame.flags & BORROWED:
            give_back(own, xsk, frame.start)
        else:
            frame.chunk = frame.start & own.chunk_mask
        count += 1
    return count


@routine
def read_times(clock: Clock, frames: int, count: int) -> None:
    for index in range(count):
        frame = Frame.at(frames, index)
        stamp = raw.load64(frame.start - TIMESTAMP)
        if stamp and raw.below(stamp - clock.cycles + clock.reach, 2 * clock.reach):
            since = (stamp - clock.cycles) * clock.scale >> CLOCK_SHIFT
            frame.timestamp = clock.nanoseconds + since
            frame.flags |= HARDWARE_TIME


@inline
def take(own: Queues, xsk: Socket, frames: int, pieces: int, limit: int) -> int:
    count = min(pieces, limit)
    if raw.likely(xsk.is_plain != 0):
        take_plain(own, xsk, frames, count)
    else:
        count = take_any(own, xsk, frames, pieces, limit)
    raw.store32_release(xsk.receive.consumer, xsk.receive.position)
    clock = xsk.clock.acquire()
    if clock:
        read_times(Clock.at(clock), frames, count)
    if own.ledger:
        note_in_ledger(own, frames, count, 0)
    return count


@inline
def receive(queues: int, frames: int, limit: int) -> int:
    own = Queues.at(queues)
    for _ in range(own.socket_count):  # in turn, so that a flooded queue starves no other
        own.current = own.current + 1 if own.current + 1 < own.socket_count else 0
        xsk = Socket.at(own.sockets, own.current)
        pieces = waiting(xsk.receive)
        if pieces:
            return take(own, xsk, frames, pieces, limit)
        poll_driver(own, xsk)
    return 0


@inline
def refill(queues: int, frames: int, count: int) -> None:
    own = Queues.at(queues)
    xsk = Socket.at(own.sockets, own.current)
    ring = xsk.fill
    entries, position, mask, base = ring.entries, ring.position, ring.mask, xsk.base
    for index in range(count):
        chunk = Frame.at(frames, index).chunk
        if chunk:
            raw.store64(entries + 8 * (position & mask), chunk - base)
            position += 1
    ring.position = position
    # The release also keeps our reads of those chunks ahead of the kernel's writes to them.
    raw.store32_release(ring.producer, position)
    if own.ledger:
        note_in_ledger(own, frames, count, 1)


@routine
def arm(queues: int) -> bool:
    """The kernel wakes whoever waits on a socket whose ring has frames, with no request."""
    own = Queues.at(queues)
    for number in range(own.socket_count):
        xsk = Socket.at(own.sockets, number)
        poll_driver(own, xsk)
        if waiting(xsk.receive):
            return False
    return True


@inline
def disarm(queues: int) -> None:
    """A socket is readable exactly while its ring has frames: there is nothing to consume."""
