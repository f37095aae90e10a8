"""A tile's end of a ring: filling slots, and waking the consumer. The other end is `reading`."""

from typing import Final, NamedTuple

from tiled.abi.counters import RX_RING_FULL, Counters
from tiled.abi.layout import (
    CHUNK_SHIFT,
    HARDWARE_TIME,
    SLOT_BUSY,
    AccountTile,
    Ring,
    Slot,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.providers.base import Frame
from tiled.ring.doorbell import ring_doorbell
from tiled.worker.layout import Outlet, Tile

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
