"""Putting datagrams in rings, and telling consumers."""

import socket
from typing import Final, NamedTuple

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.jit.machine import syscall_number
from tiled.shm.counters import RX_RING_FULL, RX_TOO_LARGE, Counters
from tiled.shm.layout import CHUNK_SHIFT, IPV6, SLOT_BUSY, AccountTile, Ring, Slot
from tiled.tile.state import BUCKET_BITS, BY_FIELD, BY_PORT, Binding, Channel, Outlet, Tile
from tiled.wire import formats as f
from tiled.wire.addresses import destination_of, flow_hash, is_multicast, pick, source_of

SYS_SENDTO: Final = syscall_number("sendto")
QUIETLY: Final = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_SPREAD: Final = 0x2545F4914F6CDD1D
SLOT_PLACE: Final = offset_of(Slot, "chunk")  # and the interface, as one word
SLOT_SHAPE: Final = offset_of(Slot, "length")  # and the four fields after it


class Datagram(NamedTuple):
    chunk: int  # 0 if it lies in no chunk; then no ring of its channel swaps
    frame: int
    ip: int
    payload: int
    length: int
    flags: int
    interface: int
    timestamp: int


@inline
def _bucket(high: int, low: int, port: int) -> int:
    return raw.shift_right(
        (high + low + raw.shift_right(low, 32) + port) * _SPREAD, 64 - BUCKET_BITS
    )


@export
def bucket_of(high: int, low: int, port: int) -> int:
    return _bucket(high, low, port)


@inline
def find_binding(tile: Tile, ip: int, six: bool, port: int, interface: int) -> int:
    """A binding to the datagram's own destination if there is one, else one to any address."""
    high, low = destination_of(ip, six)
    address = tile.exact[_bucket(high, low, port)] if tile.has_exact else 0
    while address:
        binding = Binding.at(address)
        same = (binding.low ^ low) | (binding.high ^ high) | (binding.port ^ port) == 0
        if raw.likely(same and (binding.interface == 0 or binding.interface == interface)):
            wanted = binding.source_high, binding.source_low
            if not wanted[0] | wanted[1] or wanted == source_of(ip, six):
                return address
        address = binding.next
    address = 0 if is_multicast(high, low) else tile.wildcards[2 * port + six]
    while address:
        binding = Binding.at(address)
        if raw.likely(binding.interface == 0 or binding.interface == interface):
            break
        address = binding.next
    return address


@routine
def read_cursor(outlet: Outlet) -> None:
    """Learn what the consumer has released. Its word is believed only if it is possible."""
    if outlet.cursor:
        # Pairs with the consumer's release store: it has finished reading those chunks.
        cursor = raw.load64_acquire(outlet.cursor)
        if outlet.limit - outlet.mask - 1 < cursor <= outlet.announced:
            outlet.limit = cursor + outlet.mask + 1
            AccountTile.at(outlet.account).cursor.store(cursor)


@routine
def _has_room_after_all(outlet: Outlet) -> bool:
    read_cursor(outlet)
    if outlet.head < outlet.limit:
        return True
    dropped = Ring.at(outlet.ring).dropped
    dropped.store(dropped.load() + 1)
    return False


@inline
def _claim(tile: Tile, outlet: Outlet) -> Slot:
    sequence = outlet.head
    if sequence == outlet.announced:
        outlet.next_touched, tile.touched = tile.touched, address_of(outlet)
    slot = Slot.at(outlet.slots, sequence & outlet.mask)
    # An observer checks the sequence again after it reads. The fence puts the mark
    # before the new fields, so a read that mixes two packets fails that check.
    slot.sequence.store(SLOT_BUSY)
    raw.fence_release()
    return slot


@inline
def _describe(outlet: Outlet, slot: Slot, chunk: int, payload: int, datagram: Datagram) -> None:
    sequence = outlet.head
    outlet.head = sequence + 1
    shape = datagram.length | payload << 16 | (datagram.payload - datagram.frame) << 32
    shape |= (datagram.payload - datagram.ip) << 48 | datagram.flags << 56
    slot.timestamp = datagram.timestamp
    raw.store64(address_of(slot) + SLOT_PLACE, chunk | datagram.interface << 32)
    raw.store64(address_of(slot) + SLOT_SHAPE, shape)
    slot.sequence.release(sequence)


@inline
def swap_in(tile: Tile, outlet: Outlet, datagram: Datagram) -> int:
    """Put the datagram's chunk in a ring that has room. Returns the chunk that was there."""
    base = outlet.base
    slot = _claim(tile, outlet)
    evicted = base + (slot.chunk << CHUNK_SHIFT)
    chunk = (datagram.chunk - base) >> CHUNK_SHIFT
    _describe(outlet, slot, chunk, datagram.payload - datagram.chunk, datagram)
    return evicted


@inline
def copy_in(tile: Tile, outlet: Outlet, datagram: Datagram) -> None:
    slot = _claim(tile, outlet)
    headers = datagram.payload - datagram.frame
    target = outlet.base + (slot.chunk << CHUNK_SHIFT)
    raw.copy(target, datagram.frame, headers + datagram.length)
    _describe(outlet, slot, slot.chunk, headers, datagram)


@inline
def _shard(channel: Channel, position: int, datagram: Datagram) -> int:
    if channel.shard_by == BY_PORT:
        return position % channel.shards
    if channel.shard_by == BY_FIELD:
        if datagram.length < channel.field_offset + channel.field_bytes:
            return 0
        word = raw.load64(datagram.payload + channel.field_offset)
        unused = 64 - 8 * channel.field_bytes
        word = raw.swap64(word) if channel.field_is_big else word << unused
        value = raw.shift_right(word, unused + channel.field_shift)
        # The field is unsigned, and `%` is not.
        return (raw.shift_right(value, 1) % channel.shards * 2 + (value & 1)) % channel.shards
    high, low = source_of(datagram.ip, datagram.flags & IPV6 != 0)
    return pick(flow_hash(high, low, raw.load32(datagram.payload - f.UDP)), channel.shards)


@routine
def deliver(tile: Tile, binding: Binding, datagram: Datagram) -> int:
    """Publish to every ring of the shard, or count the drop. Returns the chunk that is free."""
    books, channel, free = Counters.at(tile.counters), Channel.at(binding.channel), datagram.chunk
    if datagram.length > channel.max_datagram:
        books.rx_dropped[RX_TOO_LARGE] += 1
        return free
    address = channel.outlets[
        _shard(channel, binding.position, datagram) if channel.shards > 1 else 0
    ]
    frame_length = datagram.payload + datagram.length - datagram.frame
    taken, reason = False, RX_RING_FULL
    while address:
        outlet = Outlet.at(address)
        address = outlet.next
        if 0 < outlet.stride < frame_length:  # the largest payload, behind unusual headers
            dropped = Ring.at(outlet.ring).dropped
            dropped.store(dropped.load() + 1)
            reason = RX_TOO_LARGE
        elif outlet.head < outlet.limit or _has_room_after_all(outlet):
            taken = True
            if outlet.stride:
                copy_in(tile, outlet, datagram)
            else:
                free = swap_in(tile, outlet, datagram)
    if taken:
        tile.delivered += 1
    else:
        books.rx_dropped[reason] += 1
    return free


@routine
def announce(tile: Tile) -> None:
    """Make the batch visible, and wake the consumers that have said that they sleep."""
    books = Counters.at(tile.counters)
    address = tile.touched
    while address:
        outlet = Outlet.at(address)
        outlet.announced = outlet.head
        Ring.at(outlet.ring).head.release(outlet.head)
        address = outlet.next_touched
    books.published += tile.delivered
    tile.delivered = 0

    # A consumer says that it sleeps, then looks at the head. We did the reverse, so with a
    # full fence on each side at least one of us sees the other.
    raw.fence_full()
    while tile.touched:
        outlet = Outlet.at(tile.touched)
        tile.touched = outlet.next_touched
        if outlet.cursor:
            ticket = raw.load64_once(outlet.asleep)
            if ticket != outlet.woken_for:
                outlet.woken_for = ticket
                books.consumer_wakeups += 1
                raw.syscall(SYS_SENDTO, outlet.doorbell, address_of(outlet), 1, QUIETLY, 0, 0)
            # Keeps the account's copy of the cursor close, for the daemon that comes after us.
            if outlet.limit - outlet.head < outlet.mask - (outlet.mask >> 3):
                read_cursor(outlet)
