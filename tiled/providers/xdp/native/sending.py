"""The send and completion rings."""

import errno
from typing import Final

from tiled.abi import formats as f
from tiled.abi.frames import SEND_CHECKSUM, SEND_HASH_SHIFT, Frame
from tiled.abi.layout import HEADER_ROOM
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.providers.xdp.layout import (
    ASK_FOR_CHECKSUM,
    CONTINUED,
    HAS_METADATA,
    METADATA_ROOM,
    SENDER_SLOTS,
    Descriptor,
    Events,
    Queues,
    SendMetadata,
    Socket,
)
from tiled.providers.xdp.native.rings import DONT_WAIT, next_descriptor, untaken, waiting
from tiled.wire.checksum import fold, sum_addresses, sum_plain_ipv4

SYS_SENDTO: Final = syscall_number("sendto")


@routine
def transmit(own: Queues, xsk: Socket) -> bool:
    """Have the kernel send what was flushed. False if it cannot, because the link is down."""
    events = Events.at(own.events)
    left = untaken(xsk.send) - (xsk.send.position - xsk.flushed)
    while left > 0:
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
def free_after_its_last_piece(own: Queues, piece: int) -> None:
    number = (piece - own.send_area) // own.buffer_size
    left = raw.load8(own.pieces_out + number) - 1
    raw.store8(own.pieces_out + number, left)
    if not left:
        room = METADATA_ROOM * own.state.offloads_checksum
        frame = own.send_area + number * own.buffer_size + room
        raw.store64(own.spare + 8 * own.spare_count, frame)
        own.spare_count += 1


@inline
def reclaim(own: Queues, xsk: Socket) -> None:
    ring = xsk.completion
    count = waiting(ring)
    if count:
        entries, position, mask, base = ring.entries, ring.position, ring.mask, xsk.base
        if own.piece:
            for index in range(count):
                offset = raw.load64(entries + 8 * ((position + index) & mask))
                free_after_its_last_piece(own, base + offset)
        else:
            top = own.spare + 8 * own.spare_count
            for index in range(count):
                offset = raw.load64(entries + 8 * ((position + index) & mask))
                raw.store64(top + 8 * index, base + offset)
            own.spare_count += count
        ring.position = position + count
        raw.store32_release(ring.consumer, position + count)


@inline
def frames_in_ring(own: Queues, xsk: Socket) -> int:
    """Those that were flushed, and that the kernel has yet to take whole."""
    ring = xsk.send
    left = min(untaken(ring) - (ring.position - xsk.flushed), xsk.flushed - xsk.completion.position)
    frames = left
    if own.piece:
        for position in range(xsk.flushed - left, xsk.flushed):
            frames -= Descriptor.at(ring.entries, position & ring.mask).options & CONTINUED
    return frames


@routine
def complete(queues: int) -> int:
    own, out, unsent = Queues.at(queues), 0, 0
    for number in range(own.sender_count):
        xsk = Socket.at(own.sockets, number)
        if xsk.flushed != xsk.completion.position:
            moving = transmit(own, xsk)
            reclaim(own, xsk)
            unsent += frames_in_ring(own, xsk)
            if moving:  # else they leave once the link is up, and the tile may sleep meanwhile
                out += xsk.flushed - xsk.completion.position
    own.state.unsent = unsent
    return out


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
def ask_for_checksum(start: int) -> None:
    """The card sums only UDP, and starts from the pseudo-header's sum, which we put in place."""
    is_tagged = raw.load_be16(start + f.ETHERNET_TYPE) == f.TYPE_VLAN
    ip = start + f.ETHERNET + f.VLAN_TAG * is_tagged
    six = raw.load8(ip) >> 4 == 6
    udp = ip + (f.IPV6 if six else f.IPV4)
    if not six:
        raw.store16(ip + f.IPV4_CHECKSUM, fold(sum_plain_ipv4(ip)) ^ 0xFFFF)
    raw.store16(udp + f.UDP_CHECKSUM, fold(sum_addresses(ip, six) + raw.load16(udp + f.UDP_LENGTH)))
    metadata = SendMetadata.at(start - SendMetadata.SIZE)
    metadata.flags = ASK_FOR_CHECKSUM
    metadata.checksum_start, metadata.checksum_offset = udp - start, f.UDP_CHECKSUM


@inline
def describe(xsk: Socket, start: int, length: int, options: int) -> None:
    descriptor = next_descriptor(xsk.send)
    descriptor.offset, descriptor.length, descriptor.options = start - xsk.base, length, options


@routine
def describe_in_pieces(own: Queues, xsk: Socket, start: int, length: int, options: int) -> None:
    """The short piece goes first where it may: in copy mode each later one costs a page.

    It may only with checksums, whose pool is registered as unaligned. Elsewhere the kernel skips
    a piece that crosses a chunk's end.
    """
    pieces = (length + own.piece - 1) // own.piece
    raw.store8(own.pieces_out + (start - own.send_area) // own.buffer_size, pieces)
    size = own.piece
    if own.state.offloads_checksum:
        size = max(length - (pieces - 1) * own.piece, HEADER_ROOM)
    for _ in range(pieces - 1):
        describe(xsk, start, size, options | CONTINUED)
        start, length, size, options = start + size, length - size, own.piece, 0
    describe(xsk, start, length, options)


@inline
def submit(queues: int, frames: int, count: int) -> None:
    own = Queues.at(queues)
    own.spare_count -= count
    for index in range(count):
        frame, options = Frame.at(frames, index), 0
        xsk = Socket.at(own.senders[(frame.flags >> SEND_HASH_SHIFT) & (SENDER_SLOTS - 1)].load())
        if frame.flags & SEND_CHECKSUM:
            ask_for_checksum(frame.start)
            options = HAS_METADATA
        elif raw.unlikely(xsk.always_asks != 0):
            SendMetadata.at(frame.start - SendMetadata.SIZE).flags = ASK_FOR_CHECKSUM
            options = HAS_METADATA
        if own.piece:
            describe_in_pieces(own, xsk, frame.start, frame.length, options)
        else:
            describe(xsk, frame.start, frame.length, options)


@routine
def flush(queues: int) -> None:
    own = Queues.at(queues)
    for number in range(own.sender_count):
        xsk = Socket.at(own.sockets, number)
        if xsk.flushed != xsk.send.position:
            xsk.flushed = xsk.send.position
            raw.store32_release(xsk.send.producer, xsk.flushed)  # after descriptors and frames
            transmit(own, xsk)
            reclaim(own, xsk)  # at once, as the next `reserve` may come first
