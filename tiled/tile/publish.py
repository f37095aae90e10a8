"""Putting datagrams in rings, and telling consumers."""

from typing import Final, NamedTuple

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.providers.base import Frame
from tiled.providers.socket.messages import HEADROOM
from tiled.shm.counters import RX_RING_FULL, RX_TOO_LARGE, Counters
from tiled.shm.doorbell import ring_doorbell
from tiled.shm.layout import (
    CHUNK_SHIFT,
    HARDWARE_TIME,
    HEADER_ROOM,
    IPV6,
    SLOT_BUSY,
    AccountTile,
    Ring,
    Slot,
)
from tiled.tile.state import BUCKET_BITS, BY_FIELD, BY_PORT, Binding, Channel, Outlet, Tile
from tiled.wire import formats as f
from tiled.wire.addresses import destination_of, flow_hash, is_multicast, pick, source_of

_SPREAD: Final = 0x2545F4914F6CDD1D
LONG_FRAME: Final = 2048  # above this, the C library's copy is quicker than ours
SLOT_PLACE: Final = offset_of(Slot, "chunk")  # and the interface, as one word
SLOT_SHAPE: Final = offset_of(Slot, "length")  # and the four fields after it


class Run(NamedTuple):
    """Frames in a row with the same kind of headers, for the same rings."""

    frames: int  # the `length` of each is that of its payload
    size: int
    shape: int
    interface: int
    now: int


class Datagram(NamedTuple):
    chunk: int  # 0 if it owns no chunk; then every ring copies it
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


@inline
def shape_of(frame_back: int, ip_back: int, flags: int) -> int:
    """What the slots of a run have in common, placed as in their last word."""
    return frame_back << 32 | ip_back << 48 | flags << 56


@inline
def _copy_frame(target: int, frame: int, length: int) -> None:
    """Not a byte more, since what follows may be another channel's. A frame has at least 32."""
    if raw.unlikely(length > LONG_FRAME):
        raw.copy(target, frame, length)
    elif raw.likely(length >= 64):
        raw.copy(target, frame, 64)
        done = 64
        while done < length - 64:
            raw.copy(target + done, frame + done, 64)
            done += 64
        raw.copy(target + length - 64, frame + length - 64, 64)
    else:
        raw.copy(target, frame, 32)
        raw.copy(target + length - 32, frame + length - 32, 32)


@inline
def _fill_slots(outlet: Outlet, run: Run, count: int, swaps: bool) -> None:
    sequence, slots, mask, base = outlet.head, outlet.slots, outlet.mask, outlet.base
    headers, is_stamped = run.shape >> 32 & 0xFFFF, run.shape >> 56 & HARDWARE_TIME
    shape, interface = run.shape + (headers << 16), run.interface << 32
    for index in range(count):
        frame, slot = Frame.at(run.frames, index), Slot.at(slots, sequence & mask)
        chunk, start, length, held = frame.chunk, frame.start, frame.length, slot.chunk
        timestamp = frame.timestamp if is_stamped else run.now
        # An observer checks the sequence again after it reads. The fence puts the mark
        # before the new fields, so a read that mixes two packets fails that check.
        slot.sequence.store(SLOT_BUSY)
        raw.fence_release()
        if swaps:
            frame.chunk = base + (held << CHUNK_SHIFT)
            held, length = (chunk - base) >> CHUNK_SHIFT, length | (start - chunk) << 16
        else:
            _copy_frame(base + (held << CHUNK_SHIFT), start, headers + length)
        slot.timestamp = timestamp
        raw.store64(address_of(slot) + SLOT_PLACE, held | interface)
        raw.store64(address_of(slot) + SLOT_SHAPE, shape + length)
        slot.sequence.release(sequence)
        sequence += 1
    outlet.head = sequence


@routine
def _copy_into(outlet: Outlet, run: Run, count: int) -> None:
    _fill_slots(outlet, run, count, False)


@routine
def _room_after_all(outlet: Outlet, wanted: int) -> int:
    """How many of `wanted` the ring takes. The rest are counted as its loss."""
    read_cursor(outlet)
    room, dropped = min(outlet.limit - outlet.head, wanted), Ring.at(outlet.ring).dropped
    dropped.store(dropped.load() + wanted - room)
    return room


@inline
def offer(tile: Tile, first_outlet: int, run: Run) -> int:
    """Publish to each ring what it has room for. Returns how many at least one took.

    A ring that swaps takes the frames' chunks, and leaves others in their place. Frames that own
    no chunk are copied into the slots' chunks.
    """
    address, most = first_outlet, 0
    while address:
        outlet, count = Outlet.at(address), run.size
        address = outlet.next
        if raw.unlikely(outlet.limit - outlet.head < count):
            count = _room_after_all(outlet, count)
            if not count:
                continue
        if outlet.head == outlet.announced:
            outlet.next_touched, tile.touched = tile.touched, address_of(outlet)
        if outlet.stride or not Frame.at(run.frames).chunk:
            _copy_into(outlet, run, count)
        else:
            _fill_slots(outlet, run, count, True)
        most = max(most, count)
    return most


@inline
def publish(tile: Tile, first_outlet: int, run: Run) -> None:
    taken = offer(tile, first_outlet, run)
    tile.delivered += taken
    if raw.unlikely(taken < run.size):
        Counters.at(tile.counters).rx_dropped[RX_RING_FULL] += run.size - taken


@inline
def shard_of(channel: Channel, position: int, ip: int, six: bool, payload: int, length: int) -> int:
    if channel.shard_by == BY_PORT:
        return position % channel.shards
    if channel.shard_by == BY_FIELD:
        if length < channel.field_offset + channel.field_bytes:
            return 0
        word = raw.load64(payload + channel.field_offset)
        unused = 64 - 8 * channel.field_bytes
        word = raw.swap64(word) if channel.field_is_big else word << unused
        value = raw.shift_right(word, unused + channel.field_shift)
        if channel.shards & (channel.shards - 1) == 0:
            return value & (channel.shards - 1)
        # The field is unsigned, and `%` is not.
        return (raw.shift_right(value, 1) % channel.shards * 2 + (value & 1)) % channel.shards
    high, low = source_of(ip, six)
    return pick(flow_hash(high, low, raw.load32(payload - f.UDP)), channel.shards)


@inline
def _run_of_one(tile: Tile, datagram: Datagram) -> Run:
    frame = tile.single
    frame.chunk, frame.start = datagram.chunk, datagram.frame
    frame.length, frame.timestamp = datagram.length, datagram.timestamp
    shape = shape_of(
        datagram.payload - datagram.frame, datagram.payload - datagram.ip, datagram.flags
    )
    return Run(address_of(frame), 1, shape, datagram.interface, datagram.timestamp)


@routine
def deliver(tile: Tile, binding: Binding, datagram: Datagram) -> int:
    """Publish one datagram, or count the drop. Returns the chunk that is free."""
    channel, shard, length = Channel.at(binding.channel), 0, datagram.length
    # Behind unusually long headers, a copy ring's chunk holds a little less.
    headers = datagram.payload - datagram.frame
    room = channel.max_datagram + min(0, HEADER_ROOM - headers)
    if raw.unlikely(not datagram.chunk) and channel.max_datagram <= tile.inbox.capacity:
        room = min(room, tile.inbox.capacity + HEADROOM - headers)  # and so does one of the pool
    if length > room:
        Counters.at(tile.counters).rx_dropped[RX_TOO_LARGE] += 1
        return datagram.chunk
    if channel.shards > 1:
        six = datagram.flags & IPV6 != 0
        shard = shard_of(channel, binding.position, datagram.ip, six, datagram.payload, length)
    publish(tile, channel.outlets[shard], _run_of_one(tile, datagram))
    return tile.single.chunk


@routine
def tap(tile: Tile, channel: Channel, datagram: Datagram) -> None:
    """Copy a sent frame for a capture."""
    offer(tile, channel.tap, _run_of_one(tile, datagram))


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
                ring_doorbell(outlet.doorbell)
            # Keeps the account's copy of the cursor close, for the daemon that comes after us.
            if outlet.limit - outlet.head < outlet.mask - (outlet.mask >> 3):
                read_cursor(outlet)
