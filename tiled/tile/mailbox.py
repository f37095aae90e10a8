"""The tile's side of the mailbox through which its control thread changes it."""

from tiled.abi import tile as layout
from tiled.abi.layout import CHUNK_SHIFT, Ring, Slot, TileStatus
from tiled.abi.placing import Placer
from tiled.abi.tile import NEVER, Edit, RingProducer, Sender, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number
from tiled.ring.publishing import fill_holes, note_loss, read_cursor
from tiled.tile.send import add_sender, remove_sender

SYS_SCHED_YIELD = syscall_number("sched_yield")


@inline
def _protect(producer: RingProducer, status: TileStatus) -> None:
    """Stop overwriting what this consumer has not released. A new one has a cursor below 0."""
    cursor = status.cursor.load()
    if not status.placed.load():
        wanted = cursor if cursor >= 0 else producer.head
        if cursor < 0:  # what was lost so far is not its loss
            producer.after_loss, Ring.at(producer.ring).loss_due = NEVER, 0
        cursor = min(max(wanted, producer.head - producer.mask - 1), producer.head)
        # A tile that was killed may have overwritten a few more than it announced.
        while cursor < producer.head:
            if Slot.at(producer.slots, cursor & producer.mask).sequence.load() == cursor:
                break
            cursor += 1
        status.overwritten = max(0, cursor - wanted)
        status.dropped_before = Ring.at(producer.ring).dropped.load()
        status.cursor.store(cursor)
        status.placed.release(1)
    producer.status, producer.limit = address_of(status), cursor + producer.mask + 1
    read_cursor(producer)


@export
def apply_edits(tile: Tile) -> None:
    posted = tile.posted.acquire()
    for index in range(tile.edit_count):
        edit = Edit.at(tile.edits, index)
        if edit.action == layout.STORE:
            raw.store64(edit.target, edit.value)
        elif edit.action == layout.PROTECT:
            _protect(RingProducer.at(edit.target), TileStatus.at(edit.value))
        elif edit.action == layout.RELEASE or edit.action == layout.FREEZE:
            producer = RingProducer.at(edit.target)
            read_cursor(producer)
            producer.status = producer.cursor = 0
            if edit.action == layout.RELEASE:  # a frozen ring keeps what was not released
                producer.limit = NEVER
        elif edit.action == layout.ADD_SENDER:
            add_sender(tile, Sender.at(edit.target))
        elif edit.action == layout.REMOVE_SENDER:
            remove_sender(tile, Sender.at(edit.target), edit.value != 0)
        elif edit.action == layout.NOTE_LOSS:
            note_loss(RingProducer.at(edit.target))
        elif edit.action == layout.FILL_HOLES:
            fill_holes(RingProducer.at(edit.target), Placer.at(edit.value))
    tile.ready_count = 0  # a socket may be gone
    tile.epoch += 1
    tile.applied.release(posted)
    while tile.paused.acquire():
        raw.syscall(SYS_SCHED_YIELD)


@export
def mark_chunks(ring: Ring, stride: int, first: int, marks: int, count: int) -> int:
    """Add one to the byte in `marks` of each chunk that a swapping ring's slots name.

    `first` is the offset of the pool's first chunk. Returns how many name no chunk at all.
    """
    strays = 0
    for index in range(ring.depth):
        offset = (Slot.at(address_of(ring) + Ring.SIZE, index).chunk << CHUNK_SHIFT) - first
        if offset % stride or not raw.below(offset // stride, count):
            strays += 1
        else:
            raw.store8(marks + offset // stride, raw.load8(marks + offset // stride) + 1)
    return strays


@export
def post_edits(tile: Tile) -> None:
    """For the control thread, since Python has no barriers."""
    tile.posted.release(tile.posted.load() + 1)


@export
def edits_are_applied(tile: Tile) -> bool:
    return tile.applied.acquire() == tile.posted.load()
