"""A tile's end of a ring: filling slots, and waking the consumer. The other end is `reading`."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.counters import RX_RING_FULL, Counters
from tiled.abi.frames import MAX_BATCH, Frame
from tiled.abi.layout import (
    AFTER_LOSS,
    CHUNK_SHIFT,
    HARDWARE_TIME,
    PLACED,
    SLOT_BUSY,
    ConsumerControl,
    Ring,
    Slot,
    TileControl,
    TileStatus,
)
from tiled.abi.placing import Hole, Placer
from tiled.abi.tile import NEVER, RingProducer, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.ring.doorbell import ring_doorbell, wake_futex
from tiled.ring.run import Run, flags_of, frame_back_of

LONG_FRAME: Final = 2048  # above this, the C library's copy is quicker than ours
SWAP, COPY, COPY_LONG = range(3)  # each has a routine, so that its loop has the registers
SLOT_PLACE: Final = offset_of(Slot, "chunk")  # and the interface, as one word
SLOT_SHAPE: Final = offset_of(Slot, "length")  # and the four fields after it


@routine
def read_cursor(producer: RingProducer) -> None:
    """Learn what the consumer has released. Its word is believed only if it is possible."""
    if producer.cursor:
        # Pairs with the consumer's release store: it has finished reading those chunks.
        cursor = raw.load64_acquire(producer.cursor)
        if producer.limit - producer.mask - 1 < cursor <= producer.announced:
            producer.limit = cursor + producer.mask + 1
            TileStatus.at(producer.status).cursor.store(cursor)


@inline
def _copy_frame(target: int, frame: int, length: int) -> None:
    """Not a byte more, since what follows may be another channel's. A frame has at least 32."""
    if raw.likely(length >= 64):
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
def fill_slot(
    slot: Slot, sequence: int, base: int, frame: Frame, run: Run, length: int, how: int
) -> None:
    """Of `run`, only the shape, the interface and the time matter."""
    headers, is_stamped = frame_back_of(run.shape), flags_of(run.shape) & HARDWARE_TIME
    chunk, start, held, place = frame.chunk, frame.start, slot.chunk, headers
    timestamp = frame.timestamp if is_stamped else run.now
    # An observer checks the sequence again after it reads. The fence puts the mark
    # before the new fields, so a read that mixes two packets fails that check.
    slot.sequence.store(SLOT_BUSY)
    raw.fence_release()
    if how == SWAP:
        frame.chunk = base + (held << CHUNK_SHIFT)
        held, place = (chunk - base) >> CHUNK_SHIFT, headers + start - chunk
    elif how == COPY_LONG:
        raw.copy(base + (held << CHUNK_SHIFT), start, headers + length)
    else:
        _copy_frame(base + (held << CHUNK_SHIFT), start, headers + length)
    slot.timestamp = timestamp
    raw.store64(address_of(slot) + SLOT_PLACE, held | run.interface << 32)
    raw.store64(address_of(slot) + SLOT_SHAPE, run.shape + (place << 16) + length)
    slot.sequence.release(sequence)


@inline
def _fill_slots(producer: RingProducer, run: Run, count: int, how: int) -> None:
    sequence, slots, mask, base = producer.head, producer.slots, producer.mask, producer.base
    for index in range(count):
        frame = Frame.at(run.frames, index)
        fill_slot(Slot.at(slots, sequence & mask), sequence, base, frame, run, frame.length, how)
        sequence += 1
    producer.head = sequence


@routine
def _copy_into(producer: RingProducer, run: Run, count: int) -> None:
    _fill_slots(producer, run, count, COPY)


@routine
def _copy_long_into(producer: RingProducer, run: Run, count: int) -> None:
    _fill_slots(producer, run, count, COPY_LONG)


@routine
def fill_or_place(
    producer: RingProducer, slot: Slot, sequence: int, frame: Frame, run: Run
) -> None:
    """For a ring with a placer, and so with no observer."""
    placer, headers, length = Placer.at(producer.placer), frame_back_of(run.shape), frame.length
    timestamp = frame.timestamp if flags_of(run.shape) & HARDWARE_TIME else run.now
    payload = frame.start + headers
    start = raw.call_pointer(placer.code, producer.placer, payload, run.shape + length, timestamp)
    if not start:
        fill_slot(slot, sequence, producer.base, frame, run, length, COPY_LONG)
        return
    start -= payload
    target, end = producer.base + (slot.chunk << CHUNK_SHIFT) + headers, start + placer.hole.length
    fill_slot(slot, sequence, producer.base, frame, run, start, COPY)
    raw.copy(target + start, address_of(placer.hole), Hole.SIZE)
    raw.copy(target + end, payload + end, length - end)
    raw.store16(target - f.UDP + f.UDP_LENGTH, start)
    slot.length, slot.flags = length, slot.flags | PLACED


@routine
def _place_into(producer: RingProducer, run: Run, count: int) -> None:
    for index in range(count):
        slot = Slot.at(producer.slots, producer.head & producer.mask)
        fill_or_place(producer, slot, producer.head, Frame.at(run.frames, index), run)
        producer.head += 1


@routine
def fill_holes(producer: RingProducer, placer: Placer) -> None:
    """Make whole again the packets that the consumer has not released."""
    read_cursor(producer)
    for sequence in range(min(producer.limit - producer.mask - 1, producer.head), producer.head):
        slot = Slot.at(producer.slots, sequence & producer.mask)
        if slot.flags & PLACED:
            payload = producer.base + (slot.chunk << CHUNK_SHIFT) + slot.payload
            start = payload + raw.load16(payload - f.UDP + f.UDP_LENGTH)
            offset, length = Hole.at(start).offset, Hole.at(start).length
            if offset + length <= placer.size:  # else it was on an earlier board
                raw.copy(start, placer.board + offset, length)
                raw.store_be16(payload - f.UDP + f.UDP_LENGTH, f.UDP + slot.length)
                slot.flags &= ~PLACED


@routine
def _swap_into(producer: RingProducer, run: Run, count: int) -> None:
    _fill_slots(producer, run, count, SWAP)


@routine
def _reload_cursor_and_count_drops(producer: RingProducer, wanted: int) -> int:
    """How many of `wanted` the ring takes. The rest are counted as its loss."""
    read_cursor(producer)
    room, dropped = min(producer.limit - producer.head, wanted), Ring.at(producer.ring).dropped
    dropped.store(dropped.load() + wanted - room)
    return room


@routine
def _flag_after_loss(producer: RingProducer) -> None:
    """Before that slot is announced."""
    Slot.at(producer.slots, producer.after_loss & producer.mask).flags |= AFTER_LOSS
    producer.after_loss, Ring.at(producer.ring).loss_due = NEVER, 0


@routine
def note_loss(producer: RingProducer) -> None:
    """The ring's next packet gets AFTER_LOSS."""
    if producer.after_loss < producer.head:
        _flag_after_loss(producer)
    producer.after_loss, Ring.at(producer.ring).loss_due = producer.head, producer.head + 1


@inline
def offer(tile: Tile, first_producer: int, run: Run) -> int:
    """Publish to each ring what it has room for. Returns how many at least one took.

    A ring that swaps takes the frames' chunks, and leaves others in their place. Frames that own
    no chunk are copied into the slots' chunks.
    """
    address, most = first_producer, 0
    while address:
        producer, count = RingProducer.at(address), run.size
        address = producer.next
        if raw.unlikely(producer.limit - producer.head < count):
            count = _reload_cursor_and_count_drops(producer, count)
            if not count:
                note_loss(producer)
                continue
        if producer.head == producer.announced:
            producer.next_touched, tile.touched = tile.touched, address_of(producer)
        if not producer.stride and Frame.at(run.frames).chunk:
            _swap_into(producer, run, count)
        elif raw.unlikely(producer.placer != 0):
            _place_into(producer, run, count)
        elif Frame.at(run.frames).length > LONG_FRAME:
            _copy_long_into(producer, run, count)
        else:
            _copy_into(producer, run, count)
        if raw.unlikely(count < run.size):
            note_loss(producer)
        most = max(most, count)
    return most


@inline
def publish(tile: Tile, first_producer: int, run: Run) -> None:
    taken = offer(tile, first_producer, run)
    tile.delivered += taken
    if raw.unlikely(taken < run.size):
        Counters.at(tile.counters).rx_dropped[RX_RING_FULL] += run.size - taken


@inline
def _wake(producer: RingProducer, counters: Counters) -> None:
    """A consumer's threads wait on its futex, and its descriptor waits for the doorbell."""
    control, wants = ConsumerControl.at(producer.control), TileControl.at(producer.cursor)
    if control.futex.load() > 0 and producer.head >= wants.wake_at.load():
        counters.consumer_wakeups += 1
        control.futex.store(0)
        wake_futex(address_of(control.futex), 1)  # which wakes the rest, at its own cost
    ticket = control.asleep.load()
    if ticket != producer.woken_for and producer.head >= wants.ring_at.load():
        producer.woken_for = ticket
        counters.consumer_wakeups += 1
        ring_doorbell(producer.doorbell)


@routine
def announce(tile: Tile) -> None:
    """Make the batch visible, and wake the consumers that have said that they sleep."""
    counters = Counters.at(tile.counters)
    # If we die between the count and the last head, our successor moves the other heads.
    counters.announcing.store(counters.published + tile.delivered)
    raw.fence_release()
    counters.published += tile.delivered
    address, tile.delivered = tile.touched, 0
    while address:
        producer = RingProducer.at(address)
        if raw.unlikely(producer.after_loss < producer.head):
            _flag_after_loss(producer)
        producer.announced = producer.head
        Ring.at(producer.ring).head.release(producer.head)
        address = producer.next_touched
    counters.announcing.release(0)

    # A consumer says that it sleeps, then looks at the head. We did the reverse, so with a
    # full fence on each side at least one of us sees the other.
    raw.fence_full()
    while tile.touched:
        producer = RingProducer.at(tile.touched)
        tile.touched = producer.next_touched
        if producer.cursor:
            _wake(producer, counters)
            # Keeps the status block's copy of the cursor close, for the daemon that comes after us.
            if producer.limit - producer.head < producer.mask - (producer.mask >> 3):
                read_cursor(producer)


@inline
def end_batch(tile: Tile) -> None:
    """After a nap, a consumer that was woken too soon would run before the tile has caught up."""
    if tile.touched and (not tile.is_gathering or tile.delivered + tile.batch > MAX_BATCH):
        announce(tile)
